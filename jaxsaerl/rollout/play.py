"""The right player for an environment, and the two rounds that are played outside training."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxsaerl import hosts
from jaxsaerl.envs.base import CompiledEnvironment, Environment, PooledEnvironment
from jaxsaerl.policies.blind import RandomActor
from jaxsaerl.rollout.base import Actor, Player, Request, Stream, stream_key
from jaxsaerl.rollout.compiled import CompiledPlayer
from jaxsaerl.rollout.divided import DividedPlayer
from jaxsaerl.rollout.pooled import PooledPlayer

_REFERENCE_EPISODES = 4
_REFERENCE_STEPS = 512


def make_player(env: Environment, actor: Actor, request: Request) -> Player:
    if hosts.count() > 1 and request.members > 1:
        return DividedPlayer.of(partial(_local_player, env, actor), request)
    return _local_player(env, actor, request)


def _local_player(env: Environment, actor: Actor, request: Request) -> Player:
    if isinstance(env, PooledEnvironment):
        return PooledPlayer(env, actor, request)
    assert isinstance(env, CompiledEnvironment)
    return CompiledPlayer(env, actor, request)


def make_tester(
    env: Environment, actor: Actor, seed: int, episodes: int, threads: int | None = None
) -> Player:
    """A player for one member, whose round 0 is the test of the run with this seed."""
    request = Request(seed=seed, stream=Stream.TEST, members=1, episodes=episodes, threads=threads)
    return make_player(env, actor, request)


def mean_return(tester: Player, vector: Any, context: Any) -> float:
    return float(np.mean(np.asarray(tester.play(vector[None], context, 0).returns, float)))


def reference_batch(env: Environment, seed: int, size: int) -> tuple[Any, int]:
    """`size` observations drawn from random play, and the frames that this took."""
    env = replace(env, max_steps=min(env.max_steps, _REFERENCE_STEPS))
    request = Request(
        seed=seed,
        stream=Stream.REFERENCE,
        members=1,
        episodes=_REFERENCE_EPISODES,
        transitions=True,
    )
    keys = jax.random.split(stream_key(seed, Stream.REFERENCE, 1))
    with closing(make_player(env, RandomActor(env.actions), request)) as player:
        episodes = jax.device_get(player.play(keys[:1], None, 0))
    places = np.argwhere(episodes.transitions.live)
    drawn = jax.random.choice(keys[1], len(places), (size,), replace=len(places) < size)
    observations = episodes.transitions.observations[tuple(places[np.asarray(drawn)].T)]
    return observations, int(episodes.steps.sum()) * env.frames_per_step
