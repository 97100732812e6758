"""An environment that pays an episode's whole return at its last step."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.base import CompiledEnvironment, Environment, Pool, PooledEnvironment, Stepped


class _DelayedPool:
    def __init__(self, pool: Pool, count: int, max_steps: int) -> None:
        self._pool, self._max_steps, self.skip = pool, max_steps, pool.skip
        self._owed, self._steps = np.zeros(count), np.zeros(count, int)

    def reset(self, envs: np.ndarray | None = None) -> np.ndarray:
        which = slice(None) if envs is None else envs
        self._owed[which] = self._steps[which] = 0
        return self._pool.reset(envs)

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Stepped:
        stepped = self._pool.step(actions, envs)
        self._owed[envs] += stepped.rewards
        self._steps[envs] += 1
        last = stepped.terminated | stepped.truncated | (self._steps[envs] == self._max_steps)
        return stepped._replace(rewards=np.where(last, self._owed[envs], 0).astype(np.float32))

    def traced(self) -> None:
        """The simulator's own step would pay at once."""


def delayed(env: Environment) -> Environment:
    if isinstance(env, PooledEnvironment):
        make = env.make_pool
        return replace(
            env, make_pool=lambda seeds, n: _DelayedPool(make(seeds, n), len(seeds), env.max_steps)
        )
    assert isinstance(env, CompiledEnvironment)

    def reset(key: jax.Array) -> tuple[jax.Array, Any]:
        observation, state = env.reset(key)
        return observation, (state, jnp.zeros(()), jnp.int32(0))

    def step(key: jax.Array, carried: Any, action: jax.Array) -> tuple[Any, ...]:
        state, owed, steps = carried
        observation, state, reward, terminated, info = env.step(key, state, action)
        paid = jnp.where(terminated | (steps + 1 == env.max_steps), owed + reward, 0)
        return observation, (state, owed + reward, steps + 1), paid, terminated, info

    return replace(env, reset=reset, step=step)
