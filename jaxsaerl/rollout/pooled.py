"""The collector of environments that run on the host: EnvPool and Gymnasium.

A pool cannot be saved. So `Envs` counts each one's resets and keeps the actions of the episode
under way, and a resumed run repeats both.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import RunError
from jaxsaerl.envs.base import OUTCOME, EnvError, Pool, PooledEnvironment, is_valid
from jaxsaerl.rollout.base import (
    Act,
    Envs,
    Episodes,
    Request,
    Steps,
    Stream,
    Transition,
    episode_seeds,
    refuse_endless,
)
from jaxsaerl.rollout.shards import PoolResources, Shards

# Of an episode. One that has lasted longer starts again when the run is resumed.
_KEPT_ACTIONS, _KEPT_WITH_NO_LIMIT = 2**15, 2**13
_logger = logging.getLogger("jaxsaerl")


class PooledCollector:
    """A `Collector` that builds its pools when they are first needed, and keeps them."""

    compiled = False

    def __init__(self, env: PooledEnvironment, seed: Any, resources: PoolResources) -> None:
        self.env, self.seed, self._resources, self._stop = env, seed, resources, threading.Event()
        self._shards: dict[Request, Shards] = {}
        self._restarting = _RestartingPool(env, int(seed), resources.cores, self._stop)
        self._has_trained = False

    def _note_training(self, needs_earlier_play: bool) -> None:
        """Training that begins past its first episodes has been resumed, on new instances."""
        if not self._has_trained and needs_earlier_play and self.env.keeps_state():
            _logger.warning(
                "This environment keeps state between episodes, which a checkpoint cannot hold. "
                "So the resumed run will not repeat exactly."
            )
        self._has_trained = True

    def episodes(
        self, request: Request, members: Any, context: Any, round_: Any, playing: Any = None
    ) -> Episodes:
        if request.stream == Stream.TRAIN:
            self._note_training(self.env.shares_instances and round_ > 0)
        if (shards := self._shards.get(request)) is None:
            shards = Shards(self.env, request, int(self.seed), self._resources, self._stop)
            self._shards[request] = shards
        playing = np.ones(request.members, bool) if playing is None else np.asarray(playing)
        try:
            return refuse_endless(self.env, shards.play(members, context, int(round_), playing))
        except BaseException:
            self.close()
            raise

    def start(self, key: jax.Array, count: int) -> Envs:
        env = self.env
        most = _KEPT_WITH_NO_LIMIT if env.open_ended else _KEPT_ACTIONS
        kept, zeros = (count, min(env.max_steps, most)), np.zeros(count, np.int32)
        actions = np.zeros((*kept, *env.actions.shape), env.actions.dtype)
        observations: np.ndarray = np.zeros((count, *env.observation_shape), env.observation_dtype)
        return Envs(observations, Trail(zeros, actions, zeros), zeros, np.zeros(count, np.float32))

    def steps(
        self, envs: Envs, act: Act, length: int, key: Any, cut: Any = False
    ) -> tuple[Envs, Steps]:
        self._note_training(envs.states.resets.any())
        return self._restarting.steps(envs, act, length, np.asarray(cut))

    def repeat(self, body: Callable, times: int, carry: Any, *fixed: Any) -> tuple[Any, Any]:
        # The caller's arrays are what a signal saves, so `body` gets copies to donate.
        carry = jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, carry)
        outputs = []
        for _ in range(times):
            carry, output = body(self, carry, *fixed)
            outputs.append(output)
        return carry, jax.tree.map(lambda *leaves: np.stack(leaves), *outputs)

    def for_seed(self, seed: Any) -> "PooledCollector":
        return PooledCollector(self.env, seed, self._resources)

    @property
    def closed(self) -> bool:
        """As it also is after a call has failed or been interrupted."""
        return self._stop.is_set()

    def close(self) -> None:
        self._stop.set()
        while self._shards:
            self._shards.popitem()[1].close()
        self._restarting.close()


class Trail(NamedTuple):
    """How a pool's environments came to be where they are."""

    resets: np.ndarray
    actions: np.ndarray
    lives: np.ndarray


def _same(one: Any, other: Any) -> bool:
    return one is other or np.array_equal(one, other, equal_nan=True)


class _RestartingPool:
    """`Collector.steps` on a pool, whose episodes restart as they end."""

    def __init__(
        self, env: PooledEnvironment, seed: int, cores: int, stop: threading.Event
    ) -> None:
        self._env, self._seed, self._cores, self._stop = env, seed, cores, stop
        self._pool: Pool | None = None
        self._place: Envs | None = None  # Unknown after an interruption.

    def close(self) -> None:
        self._pool = None

    def steps(self, envs: Envs, act: Act, length: int, cut: np.ndarray) -> tuple[Envs, Steps]:
        place, self._place = self._place, None
        there = place is not None and jax.tree.all(jax.tree.map(_same, place, envs))
        envs, pool = jax.tree.map(np.array, envs), self._pool  # Copies, to be changed in place.
        try:
            if pool is None or not there:
                pool = self._pool = self._return_to(envs)
            steps = [self._step(pool, envs, act, t, cut & (t == 0)) for t in range(length)]
        except EnvError as error:
            raise error.blaming(f"environment {error.index}") from None
        self._place = envs
        return envs, jax.tree.map(lambda *leaves: np.stack(leaves), *steps)

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise CancelledError

    def _restart(self, pool: Pool, envs: Envs, which: np.ndarray) -> None:
        if which.any():
            envs.observations[which] = pool.reset(np.flatnonzero(which).astype(np.int32))
            envs.states.resets[which] += 1
            for array in (envs.steps, envs.returns, envs.states.actions, envs.states.lives):
                array[which] = 0

    def _return_to(self, envs: Envs) -> Pool:
        """A pool that is where `envs` say. Those that it cannot reach start new episodes."""
        count, (resets, actions, _) = len(envs.steps), envs.states
        seeds = episode_seeds(self._seed, Stream.TRAIN, 0, count).tolist()
        pool, started = self._env.make_pool(seeds, min(self._cores, count)), resets > 0
        pool.skip(np.maximum(resets - 1, 0))
        seen, going = np.zeros_like(envs.observations), started.copy()
        if started.any():
            seen[started] = pool.reset(np.flatnonzero(started).astype(np.int32))
        for t in range(min(envs.steps.max(), actions.shape[1])):
            self._check_stop()
            if len(ids := np.flatnonzero(going & (envs.steps > t)).astype(np.int32)):
                stepped = pool.step(actions[ids, t], ids)
                seen[ids], going[ids] = stepped[0], ~(stepped.terminated | stepped.truncated)
        arrived = going & (seen == envs.observations).reshape(count, -1).all(axis=1)
        if (started & ~arrived).any():
            _logger.warning(
                "The episodes under way could not be played again, so new ones take their place, "
                "and the resumed run will not repeat exactly."
            )
        self._restart(pool, envs, ~arrived)
        return pool

    def _step(self, pool: Pool, envs: Envs, act: Act, t: int, cut: np.ndarray) -> Steps:
        self._check_stop()
        before, ages, trail = envs.observations.copy(), envs.steps.copy(), envs.states
        actions, extras = jax.device_get(act(t, before, ages))
        if not is_valid(actions).all():
            raise RunError(
                "the policy's actions are NaN. Train again with a lower --learning-rate."
            )
        ids = np.arange(len(ages), dtype=np.int32)
        seen, rewards, terminated, truncated, lives, info = pool.step(actions, ids)
        live = np.isfinite(rewards)
        if not self._env.screen:
            live &= np.isfinite(seen).reshape(len(seen), -1).all(axis=1)
        rewards, terminated = np.where(live, rewards, 0).astype(np.float32), terminated | ~live
        trail.actions[ids, np.minimum(ages, trail.actions.shape[1] - 1)] = actions
        envs.observations[:], envs.steps[:] = seen, ages + 1
        envs.returns[:] += rewards
        truncated = ~terminated & (truncated | cut | (envs.steps >= self._env.max_steps))
        ended = terminated | truncated
        if lives is not None:  # The standard on Atari: a lost life ends what is learnt from.
            lost, trail.lives[:] = lives < trail.lives, lives
            terminated, truncated = terminated | lost, truncated & ~lost
        returns = np.where(ended & live, envs.returns, np.nan)
        self._restart(pool, envs, ended)
        step = Transition(before, actions, rewards, terminated, truncated, live)
        outcomes = info()[OUTCOME] if self._env.relabelling else None
        return Steps(step, seen, ages, returns, extras, outcomes)
