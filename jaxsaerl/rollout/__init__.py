"""Collectors, which play policies in compiled or pooled environments."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.base import CompiledEnvironment, Environment, PooledEnvironment
from jaxsaerl.policies.baselines import RandomActor
from jaxsaerl.rollout.base import Collector, Episodes, Request, Stream, stream_key
from jaxsaerl.rollout.compiled import CompiledCollector
from jaxsaerl.rollout.pooled import PooledCollector
from jaxsaerl.rollout.shards import PoolResources
from jaxsaerl.runtime import hosts, memory

_REFERENCE_EPISODES = 4
_REFERENCE_STEPS = 512


def make_collector(env: Environment, seed: Any, threads: int | None = None) -> Collector:
    local: Any
    if isinstance(env, PooledEnvironment):
        resources = PoolResources(threads or memory.usable_cores())
        local = PooledCollector(env, np.uint32(seed), resources)
    else:
        assert isinstance(env, CompiledEnvironment)
        local = CompiledCollector(env, seed)
    return DividedCollector(local) if hosts.count() > 1 else local


def reference_batch(env: Environment, seed: Any, size: int) -> tuple[jax.Array, Any]:
    """`size` observations drawn from random play, and the frames that this took."""
    env = replace(env, max_steps=min(env.max_steps, _REFERENCE_STEPS))
    request = Request(
        actor=RandomActor(env),
        stream=Stream.REFERENCE,
        episodes=_REFERENCE_EPISODES,
        transitions=True,
    )
    keys = jax.random.split(stream_key(seed, Stream.REFERENCE, 1))
    with closing(make_collector(env, seed)) as collector:
        episodes = collector.episodes(request, keys[:1], None, 0)
    assert episodes.transitions
    seen, live = episodes.transitions.observations[0], episodes.transitions.live[0]
    # The live steps in a random order, which repeats only if there are too few.
    order = jnp.argsort(jax.random.uniform(keys[1], live.shape) + ~live, axis=None)
    drawn = jnp.unravel_index(order[jnp.arange(size) % live.sum()], live.shape)
    return jnp.asarray(seen[drawn]), episodes.steps.sum() * env.frames_per_step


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
