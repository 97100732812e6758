"""Fixed stretches of play in games that start again as they end, for PPO and A3C."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.arrays import where
from jaxsaerl.envs.base import CompiledEnvironment, GameError, PooledEnvironment
from jaxsaerl.errors import RunError
from jaxsaerl.rollout.base import is_sound, like, strong


class Acting(NamedTuple):
    """A learner as it plays. Both take the observations of all N games."""

    decide: Callable[[Any, Any], tuple[Any, Any]]
    """step, observations -> actions, and what the learner wants kept of the decision"""
    value: Callable[[Any], Any]


class Segment(NamedTuple):
    """All but the last lead with [steps, games]."""

    observations: Any
    decisions: Any
    rewards: Any
    ended: Any
    """The next observation's value says nothing of this step: an episode or a life is over."""
    tails: Any
    """The value of the state in which a time limit cut the episode, and otherwise 0."""
    returns: Any
    """Of the episode that this step completed, and otherwise NaN."""
    last_values: Any


class Games(NamedTuple):
    observations: Any
    states: Any
    steps: Any
    returns: Any


def start(env: CompiledEnvironment, key: jax.Array, count: int) -> Games:
    first = strong(jax.vmap(env.reset)(jax.random.split(key, count)))
    return Games(first[0], first[1], jnp.zeros(count, int), jnp.zeros(count))


def play_segment(
    env: CompiledEnvironment, key: jax.Array, games: Games, acting: Acting, length: int
) -> tuple[Games, Segment]:
    """A step that blows up earns nothing, and ends its episode."""
    count = len(games.steps)

    def advance(games: Games, t: jax.Array) -> tuple[Games, Segment]:
        step_key, reset_key = jax.random.split(jax.random.fold_in(key, t))
        actions, decisions = acting.decide(t, games.observations)
        keys = jax.random.split(step_key, count)
        seen, states, rewards, terminated = jax.vmap(env.step)(keys, games.states, actions)
        sound = jnp.isfinite(rewards) & jnp.isfinite(seen).reshape(count, -1).all(axis=1)
        rewards, terminated = jnp.where(sound, rewards, 0), terminated | ~sound
        after = like(Games(seen, states, games.steps + 1, games.returns + rewards), games)
        cut = ~terminated & (after.steps >= env.max_steps)
        ended, zeros = terminated | cut, jnp.zeros(count)
        tails = jax.lax.cond(
            cut.any(), lambda: jnp.where(cut, acting.value(seen), 0), lambda: zeros
        )
        returns = jnp.where(ended & sound, after.returns, jnp.nan)

        def restarted() -> Games:
            fresh = start(env, reset_key, count)
            return jax.tree.map(lambda new, old: where(ended, new, old), fresh, after)

        step = Segment(games.observations, decisions, rewards, ended, tails, returns, None)
        return jax.lax.cond(ended.any(), restarted, lambda: after), step

    games, segment = jax.lax.scan(advance, games, jnp.arange(length))
    return games, segment._replace(last_values=acting.value(games.observations))


class PooledSegments:
    """`play_segment` on the host. Its games cannot be saved."""

    def __init__(
        self, env: PooledEnvironment, seeds: list[int], threads: int, stop: threading.Event
    ) -> None:
        self._env, self._pool, self._stop = env, env.make_pool(seeds, threads), stop
        self._all = np.arange(len(seeds), dtype=np.int32)
        self._observations: Any = None
        self._steps, self._returns, self._lives = np.zeros((3, len(seeds)))

    def play(self, acting: Acting, length: int) -> Segment:
        if self._observations is None:
            self._observations = self._blaming(self._pool.reset)
        steps = [self._step(acting, t) for t in range(length)]
        segment = jax.tree.map(lambda *leaves: np.stack(leaves), *steps)
        return segment._replace(last_values=acting.value(self._observations))

    @staticmethod
    def _blaming(call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except GameError as error:
            raise error.blaming(f"game {error.game}") from None

    def _step(self, acting: Acting, t: int) -> Segment:
        if self._stop.is_set():
            raise CancelledError
        before = self._observations
        actions, decisions = jax.device_get(acting.decide(t, before))
        if not is_sound(actions).all():
            raise RunError(
                "the policy's actions are NaN. Train again with a lower --learning-rate."
            )
        seen, rewards, terminated, cut, lives = self._blaming(self._pool.step, actions, self._all)
        sound = np.isfinite(rewards)
        if not self._env.screen:
            sound &= np.isfinite(seen).reshape(len(seen), -1).all(axis=1)
        rewards, terminated = np.where(sound, rewards, 0), terminated | ~sound
        self._steps, self._returns = self._steps + 1, self._returns + rewards
        cut = ~terminated & (cut | (self._steps >= self._env.max_steps))
        over = ended = terminated | cut
        if lives is not None:  # The standard on Atari: a lost life ends what is learnt from.
            lost, self._lives = lives < self._lives, np.where(over, 0, lives)
            ended, cut = over | lost, cut & ~lost
        tails = np.where(cut, acting.value(seen) if cut.any() else 0, 0).astype(np.float32)
        returns = np.where(over & sound, self._returns, np.nan).astype(np.float32)
        self._observations = seen.copy()
        if over.any():
            self._observations[over] = self._blaming(self._pool.reset, self._all[over])
            self._steps[over] = self._returns[over] = 0
        return Segment(before, decisions, rewards, ended, tails, returns, None)
