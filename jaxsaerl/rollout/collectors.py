"""The right collector for an environment, and the reference batch of random play."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxsaerl.envs.base import CompiledEnvironment, Environment, PooledEnvironment
from jaxsaerl.policies.blind import RandomActor
from jaxsaerl.rollout.base import Collector, Request, Stream, stream_key
from jaxsaerl.rollout.compiled import CompiledCollector
from jaxsaerl.rollout.divided import DividedCollector
from jaxsaerl.rollout.pooled import PooledCollector, Shared
from jaxsaerl.runtime import hosts, memory

_REFERENCE_EPISODES = 4
_REFERENCE_STEPS = 512


def make_collector(env: Environment, seed: int, threads: int | None = None) -> Collector:
    local: Any
    if isinstance(env, PooledEnvironment):
        local = PooledCollector(env, np.uint32(seed), Shared(threads or memory.usable_cores()))
    else:
        assert isinstance(env, CompiledEnvironment)
        local = CompiledCollector(env, np.uint32(seed))
    return DividedCollector(local) if hosts.count() > 1 else local


def reference_batch(env: Environment, seed: int, size: int) -> tuple[np.ndarray, int]:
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
        episodes = jax.device_get(collector.episodes(request, keys[:1], None, 0))
    places = np.argwhere(episodes.transitions.live)
    drawn = jax.random.choice(keys[1], len(places), (size,), replace=len(places) < size)
    observations = episodes.transitions.observations[tuple(places[np.asarray(drawn)].T)]
    return observations, int(episodes.steps.sum()) * env.frames_per_step
