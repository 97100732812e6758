"""A population that the processes of a distributed run play between them."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from jaxsaerl.rollout.base import Collector, Episodes, Request
from jaxsaerl.runtime import hosts


@dataclass(frozen=True)
class DividedCollector:
    """A `Collector` whose members are always the first process's.

    Each process computes them too, but GPUs do not give the same bits.
    """

    local: Collector
    _shares: dict[Request, Request] = field(default_factory=dict)
    compiled = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    def episodes(
        self, request: Request, members: Any, context: Any, round_: Any, playing: Any = None
    ) -> Episodes:
        if request.members == 1:
            return self.local.episodes(request, members, context, round_, playing)
        rows = hosts.own_rows(request.members)
        share = replace(request, members=len(rows), first_member=int(rows[0]))
        share = self._shares.setdefault(request, share)
        playing = np.ones(request.members, bool) if playing is None else playing
        members, context, playing = hosts.from_first((members, context, playing))
        played = self.local.episodes(share, members[rows], context, round_, playing[rows])
        return hosts.gather(played, request.members)

    def for_seed(self, seed: Any) -> Self:
        return replace(self, local=self.local.for_seed(seed))
