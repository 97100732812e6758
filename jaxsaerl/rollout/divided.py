"""A population that the processes of a distributed run play between them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxsaerl import hosts
from jaxsaerl.rollout.base import Episodes, Player, Request

# Of each member's numbers, so many show whether all processes hold the same population.
_WITNESSED = 64


@dataclass(frozen=True)
class DividedPlayer:
    """No weights travel: every process has drawn the same members from the same keys."""

    share: Player
    rows: np.ndarray

    @classmethod
    def of(cls, make: Callable[[Request], Player], request: Request) -> "DividedPlayer":
        rows = hosts.own_rows(request.members)
        return cls(make(replace(request, members=len(rows), first_member=int(rows[0]))), rows)

    def play(self, members: Any, context: Any, round_: int) -> Episodes:
        played = self.share.play(members[self.rows], context, round_)
        # Where members are only keys, the context holds their centre.
        shared = (leaf.ravel()[:_WITNESSED] for leaf in jax.tree.leaves(context))
        return hosts.gather(played, len(members), witness=[members[:, :_WITNESSED], *shared])

    def for_seed(self, seed: int) -> "DividedPlayer":
        return replace(self, share=self.share.for_seed(seed))

    def close(self) -> None:
        self.share.close()
