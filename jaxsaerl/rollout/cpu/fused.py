"""A lane's episodes with the pool's step compiled into the loop.

Until one of them ends the batch is fixed, so XLA can call the simulator itself. On two cores that
makes Atari about a tenth faster than a visit to Python at every step.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.actions import is_valid
from jaxsaerl.envs.base import Pool, PooledEnvironment, TracedStep
from jaxsaerl.policies.turn import Turn
from jaxsaerl.rollout.base import Actor, Request, Stream
from jaxsaerl.rollout.tally import Tally
from jaxsaerl.runtime import compilation

# The host regains control this often, so that a signal is answered.
_MOST_STEPS = 256
_LEAST_STEPS, _MOST_LANES = 250, 32


def pays(env: PooledEnvironment, request: Request, lanes: int) -> bool:
    """The loop is compiled for each pool, which pays only for a few that last and play long."""
    lasting = env.replayable and request.stream in (Stream.TRAIN, Stream.VALIDATION)
    plain = request.actor.alone and not (request.moments or request.transitions)
    return plain and lasting and env.max_steps >= _LEAST_STEPS and lanes <= _MOST_LANES


class _Progress(NamedTuple):
    steps: Any
    observations: Any
    rewards: Any
    """[_MOST_STEPS, envs]"""
    terminated: Any
    unbroken: Any
    """Whether all episodes can go on."""


def _compile(actor: Actor, pool: TracedStep) -> Callable[..., _Progress]:
    def loop(weights: Any, observations: jax.Array, turn: Turn, end: Any) -> _Progress:
        def going(carry: tuple[Any, ...]) -> jax.Array:
            done = carry[2]
            return done.unbroken & (done.steps < jnp.minimum(_MOST_STEPS, end - turn.step))

        def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            handle, actions, done = carry
            handle, seen, rewards, terminated = pool.step(handle, actions)
            actions = actor.act(weights, seen, turn._replace(step=turn.step + done.steps + 1))
            unbroken = (is_valid(actions) & jnp.isfinite(rewards) & ~terminated).all()
            rewards = done.rewards.at[done.steps].set(rewards)
            return handle, actions, _Progress(done.steps + 1, seen, rewards, terminated, unbroken)

        actions = actor.act(weights, observations, turn)
        rewards, ended = jnp.zeros((_MOST_STEPS, len(actions))), jnp.zeros(len(actions), bool)
        done = _Progress(0, observations, rewards, ended, is_valid(actions).all())
        done = jax.lax.while_loop(going, advance, (pool.handle, actions, done))[2]
        # The program holds the pool's address. A callback keeps it out of the persistent cache.
        jax.debug.callback(lambda _: None, done.steps)
        return done

    return compilation.jit(loop, compilation.ONE_CORE)


class FusedLoop:
    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._pool: Pool | None = None
        self._loop: Callable[..., _Progress] | None = None

    def play(
        self,
        pool: Pool,
        weights: Any,
        observations: np.ndarray,
        seeds: np.ndarray,
        tally: Tally,
        envs: np.ndarray,
        stop: threading.Event,
    ) -> tuple[int, np.ndarray, np.ndarray]:
        """Play until an episode ends. Returns the step, the observations and which `envs` go on."""
        if pool is not self._pool:
            traced = pool.traced()
            self._pool, self._loop = pool, _compile(self._actor, traced) if traced else None
        t, going = 0, np.ones(len(envs), bool)
        while self._loop and going.all() and not stop.is_set():
            end = int(tally.deadlines(envs).min())
            done = jax.device_get(self._loop(weights, observations, Turn(t, seeds), end))
            tally.add_rewards(envs, t, done.rewards[: done.steps])
            t, observations = t + int(done.steps), done.observations
            going = (
                np.isfinite(tally.returns[envs]) & ~done.terminated & (t < tally.deadlines(envs))
            )
            if not done.unbroken:
                break
        return t, observations, going
