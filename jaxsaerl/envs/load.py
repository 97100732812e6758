"""From settings to an environment, with the wrappers that any simulator can have."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import (
    CompiledEnvironment,
    Environment,
    Pool,
    PooledEnvironment,
    Stepped,
    pushed,
)
from jaxsaerl.runtime import compilation
from jaxsaerl.settings import own
from jaxsaerl.settings.catalogue import parse_env
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import refuse_unknown

_MODULES = {"gymnasium": "gymnasium"}
_MODULES |= dict.fromkeys(("atari", "mujoco", "envpool"), "envpool")
_MODULES |= dict.fromkeys(("gymnax", "brax", "playground"), "compiled")


def load(settings: EnvSettings) -> Environment:
    settings, custom = settings.canonical(), own.is_own(settings.env)
    # Constants that it keeps must not be tracers. This compiles each operation on them, though.
    with jax.ensure_compile_time_eval() if custom or compilation.tracing() else nullcontext():
        env = with_history(_custom(settings) if custom else _named(settings), settings.history or 1)
    env = delayed(env) if not custom and parse_env(settings.env).delayed else env
    return replace(env, settings=settings)


def make_env(env: Any, **settings: Any) -> Environment:
    """An environment for the factories of `jaxsaerl.algorithms`, and for `train`.

    Args:
        env: Whatever `train` takes as `env`.
        **settings: Its options for the environment, such as `max_episode_frames` or `history`.

    Returns:
        An object with `observation_shape`, `actions` and `max_steps`. A compiled one also has the
        pure functions `reset(key)`, which gives an observation and a state, and
        `step(key, state, action)`, which gives those, the reward, the termination and the info.
    """
    refuse_unknown(settings, EnvSettings)
    return load(EnvSettings.pick(own.adopt({"env": env, **settings})))


def _named(settings: EnvSettings) -> Environment:
    """Import only the simulator that is named, so that a broken one stops no other."""
    name = parse_env(settings.env)
    module = import_module(f"jaxsaerl.envs.{_MODULES[name.simulator]}")
    try:
        return getattr(module, f"load_{name.simulator}")(name, settings)
    except Exception as error:
        if isinstance(error, InputError) or not name.arguments:
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        raise InputError(
            f"{settings.env} could not be made with these arguments: {cause}"
        ) from error


def _custom(settings: EnvSettings) -> Environment:
    from jaxsaerl.envs.compiled import from_compiled
    from jaxsaerl.envs.gymnasium import from_gymnasium

    made = own.part("env", settings.env)
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not hasattr(env, "step_env") and hasattr(env, "observation_space"):
        assert isinstance(settings.env, own.Own)
        return from_gymnasium(env, settings.env.make, settings)
    if hasattr(env, "step_env") or hasattr(env, "action_size"):
        return from_compiled(env, params, settings)
    raise InputError(
        f"--env {settings.env} gives a {type(env).__name__}, which is no Gymnasium, gymnax or "
        "Brax environment."
    )


def with_history(env: Environment, length: int) -> Environment:
    """`env`, whose observation is its latest few. Before an episode's first they are zeros."""
    if length == 1:
        return env
    if env.screen:
        raise InputError("an Atari screen already holds four frames. Leave out --history.")
    shape = (*env.observation_shape[:-1], env.observation_shape[-1] * length)

    def start(xp: Any, batch: tuple[int, ...], seen: Any) -> tuple[Any, ...]:
        history = pushed(xp.zeros((*batch, *shape), np.float32), seen)
        return (history,), history

    def step(xp: Any, kept: tuple, seen: Any, reward: Any, ended: Any) -> tuple[Any, ...]:
        history = pushed(kept[0], seen)
        return (history,), history, reward

    return replace(
        _wrapped(env, _Wrapper(start, step)),
        observation_shape=shape,
        raw=env.raw | {"observations": env.layout, "history": length},
        env_bytes=env.env_bytes + 16 * math.prod(shape),
    )


def delayed(env: Environment) -> Environment:
    """`env`, which pays an episode's whole return at its last step."""

    def start(xp: Any, batch: tuple[int, ...], seen: Any) -> tuple[Any, ...]:
        return (xp.zeros(batch), xp.zeros(batch, np.int32)), seen

    def step(xp: Any, kept: tuple, seen: Any, reward: Any, ended: Any) -> tuple[Any, ...]:
        owed, steps = kept[0] + reward, kept[1] + 1
        paid = xp.where(ended | (steps == env.max_steps), owed, 0)
        return (owed, steps), seen, paid.astype(np.float32)

    return _wrapped(env, _Wrapper(start, step))


class _Wrapper(NamedTuple):
    """Pure functions that keep a tuple of arrays through an episode. `xp` is NumPy or JAX's."""

    start: Callable[..., tuple[Any, ...]]
    """xp, the shape of the batch, observations -> kept, observations"""
    step: Callable[..., tuple[Any, ...]]
    """xp, kept, observations, rewards, ends -> kept, observations, rewards"""


class _WrappedPool(Pool):
    def __init__(self, pool: Pool, wrapper: _Wrapper, blank: np.ndarray) -> None:
        self._pool, self._wrapper = pool, wrapper
        self._kept = wrapper.start(np, (len(blank),), blank)[0]

    def _keep(self, envs: Any, kept: tuple) -> None:
        for every, some in zip(self._kept, kept, strict=True):
            every[envs] = some

    def reset(self, envs: np.ndarray | None = None) -> np.ndarray:
        seen = self._pool.reset(envs)
        kept, seen = self._wrapper.start(np, (len(seen),), seen)
        self._keep(slice(None) if envs is None else envs, kept)
        return seen

    def skip(self, episodes: np.ndarray) -> None:
        self._pool.skip(episodes)

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Stepped:
        stepped, kept = self._pool.step(actions, envs), tuple(x[envs] for x in self._kept)
        ended = stepped.terminated | stepped.truncated
        kept, seen, rewards = self._wrapper.step(np, kept, *stepped[:2], ended)
        self._keep(envs, kept)
        return stepped._replace(observations=seen, rewards=rewards)


def _wrapped(env: Environment, wrapper: _Wrapper) -> Environment:
    if isinstance(env, PooledEnvironment):

        def make_pool(seeds: Any, threads: int) -> Pool:
            blank = np.zeros((len(seeds), *env.observation_shape), np.float32)
            return _WrappedPool(env.make_pool(seeds, threads), wrapper, blank)

        return replace(env, make_pool=make_pool)
    assert isinstance(env, CompiledEnvironment)

    def reset(key: jax.Array) -> tuple[jax.Array, Any]:
        seen, state = env.reset(key)
        kept, seen = wrapper.start(jnp, (), seen)
        return seen, (state, *kept)

    def step(key: jax.Array, states: Any, action: jax.Array) -> tuple[Any, ...]:
        seen, state, reward, ended, info = env.step(key, states[0], action)
        kept, seen, reward = wrapper.step(jnp, states[1:], seen, reward, ended)
        return seen, (state, *kept), reward, ended, info

    return replace(env, reset=reset, step=step)
