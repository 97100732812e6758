"""An environment whose observation is its latest few, oldest first along the last axis.

Before an episode's first they are zeros.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import CompiledEnvironment, Environment, Pool, PooledEnvironment, Stepped


def pushed(history: Any, newest: Any) -> Any:
    """NumPy or JAX."""
    xp = np if isinstance(newest, np.ndarray) else jnp
    return xp.concatenate([history[..., newest.shape[-1] :], newest], axis=-1)


class _HistoryPool:
    def __init__(self, pool: Pool, shape: tuple[int, ...]) -> None:
        self._pool, self._seen, self.skip = pool, np.zeros(shape, np.float32), pool.skip

    def reset(self, envs: np.ndarray | None = None) -> np.ndarray:
        which = np.arange(len(self._seen)) if envs is None else envs
        self._seen[which] = pushed(np.zeros_like(self._seen[which]), self._pool.reset(envs))
        return self._seen[which]

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Stepped:
        stepped = self._pool.step(actions, envs)
        self._seen[envs] = pushed(self._seen[envs], stepped.observations)
        return stepped._replace(observations=self._seen[envs])

    def traced(self) -> None:
        """The simulator's own step would give one observation."""


def with_history(env: Environment, length: int) -> Environment:
    if length == 1:
        return env
    if env.screen:
        raise InputError("an Atari screen already holds four frames. Leave out --history.")
    *sides, width = env.observation_shape
    shape = (*sides, width * length)
    common: dict[str, Any] = {
        "observation_shape": shape,
        "raw": env.raw | {"observations": env.layout, "history": length},
        "env_bytes": env.env_bytes + 16 * int(np.prod(shape)),
    }
    if isinstance(env, PooledEnvironment):
        make = env.make_pool
        return replace(
            env,
            make_pool=lambda seeds, n: _HistoryPool(make(seeds, n), (len(seeds), *shape)),
            **common,
        )
    assert isinstance(env, CompiledEnvironment)

    def reset(key: jax.Array) -> tuple[jax.Array, Any]:
        observation, state = env.reset(key)
        seen = pushed(jnp.zeros(shape), observation)
        return seen, (state, seen)

    def step(key: jax.Array, carried: Any, action: jax.Array) -> tuple[Any, ...]:
        observation, state, *rest = env.step(key, carried[0], action)
        seen = pushed(carried[1], observation)
        return seen, (state, seen), *rest

    return replace(env, reset=reset, step=step, **common)
