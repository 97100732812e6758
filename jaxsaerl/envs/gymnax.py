"""gymnax's environments, fully compiled."""

import inspect
from dataclasses import asdict
from functools import partial
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.environment import Environment

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs import raw
from jaxsaerl.envs.actions import Box, Discrete
from jaxsaerl.envs.base import TRUNCATED, CompiledEnvironment
from jaxsaerl.envs.compiled import compile_env
from jaxsaerl.settings.catalogue import EnvName
from jaxsaerl.settings.environment import EnvSettings

_NEVER = 2**31 - 1


def _is_plain(value: Any) -> bool:
    return np.size(value) == 1 and np.asarray(value).dtype.kind in "biufU"


def _is_wrapped(env: Any) -> bool:
    """If not, `step_env` does all that `step` does, and spares the reset that it computes."""
    own = (getattr(getattr(env, name, None), "__func__", None) for name in ("reset", "step"))
    plain = isinstance(env, Environment) and [*own] == [Environment.reset, Environment.step]
    return hasattr(env, "step") and not plain


def _has_own_cut(env: Any) -> bool:
    cut = getattr(env, "is_truncated", None)  # A wrapper forwards this.
    return getattr(cut, "__func__", cut) not in (None, Environment.is_truncated)


def _with_limit(params: Any, steps: int) -> Any:
    stated = hasattr(params, "max_steps_in_episode")
    return params.replace(max_steps_in_episode=steps) if stated else params


def _uncut(env: Any) -> Any:
    """A copy of `env` and its wrappers in which `is_truncated` never holds."""
    copy = object.__new__(type(env))
    for name, value in vars(env).items():
        vars(copy)[name] = _uncut(value) if hasattr(value, "step_env") else value
    vars(copy)["is_truncated"] = lambda state, params: jnp.array(False)
    return copy


def _wrapped_step(
    env: Any, uncut: Any, key: jax.Array, state: Any, action: Any, params: Any
) -> tuple:
    """`step`, but at a cut it gives the last observation, and not the next episode's first."""
    # Wrappers give either `done` or both `terminated` and `truncated`.
    seen, after, reward, *ends, info = env.step(key, state, action, params)
    last, _, _, terminated, *_ = uncut.step(key, state, action, _with_limit(params, _NEVER))
    ended = jnp.any(jnp.array(ends))
    cut = ended & ~jnp.any(terminated)
    seen = jax.tree.map(partial(jnp.where, cut), last, seen)
    return seen, after, reward, ended, {**info, TRUNCATED: cut}


def _cut_step(env: Any, key: jax.Array, state: Any, action: Any, params: Any) -> tuple:
    """`step_env`, for an environment with an `is_truncated` of its own."""
    seen, after, reward, terminated, info = env.step_env(key, state, action, params)
    cut = jnp.any(env.is_truncated(after, params)) & ~jnp.any(terminated)
    return seen, after, reward, jnp.any(terminated) | cut, {**info, TRUNCATED: cut}


def _asked_mask(env: Any, state: Any, params: Any) -> dict[str, Any]:
    """As info, the mask from a method that takes the state, and perhaps the parameters."""
    for name in raw.MASK_NAMES:
        if callable(method := getattr(env, name, None)):
            while hasattr(state, "env_state") and method.__self__ is not env:
                state = state.env_state  # A wrapper's state holds that of its environment.
            return {name: method(*(state, params)[: len(inspect.signature(method).parameters)])}
    return {}


def load_gymnax(name: EnvName, settings: EnvSettings) -> CompiledEnvironment:
    """An argument sets the parameter of its name, or else goes to the constructor."""
    fields = asdict(gymnax.make(name.name)[1]).keys()
    env, params = gymnax.make(
        name.name, **{k: v for k, v in name.arguments.items() if k not in fields}
    )
    own = {key: value for key, value in name.arguments.items() if key in fields}
    return from_gymnax(env, params.replace(**own), settings)


def from_gymnax(env: Any, params: Any, settings: EnvSettings) -> CompiledEnvironment:
    space = env.action_space(params)
    if not hasattr(space, "n") and not hasattr(space, "low"):
        raise InputError(
            f"{settings.env} has {type(space).__name__} actions. Wrap it as Discrete or Box."
        )
    discrete = hasattr(space, "n")
    actions = Discrete(int(space.n)) if discrete else Box.of(space.low, space.high, space.shape)
    protocol = {key: value for key, value in asdict(params).items() if _is_plain(value)}
    bare, own_cut = settings.env_format == 1, _has_own_cut(env)
    stated = None if own_cut and not bare else getattr(params, "max_steps_in_episode", None)
    limit = settings.max_episode_frames or (stated and int(stated))
    reset_env, step_env = env.reset_env, env.step_env
    if _is_wrapped(env) and not bare:
        reset_env, step_env = env.reset, partial(_wrapped_step, env, _uncut(env))
        params, protocol["wrapped"] = _with_limit(params, limit) if limit else params, True
    elif own_cut and not bare:
        step_env, params = partial(_cut_step, env), _with_limit(params, limit) if limit else params

    def reset(key: jax.Array) -> tuple[Any, ...]:
        observation, state = reset_env(key, params)
        return observation, state, _asked_mask(env, state, params)

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        action = action if discrete else action.reshape(space.shape)
        observation, after, reward, ended, *_, info = step_env(key, state, action, params)
        told = info.items() if isinstance(info, dict) else ()
        info = _asked_mask(env, after, params) | {k: v for k, v in told if k != "discount"}
        return observation, after, reward, ended, info

    form = {} if discrete else {"action_shape": list(space.shape)}
    return compile_env(
        reset, step, actions, limit, settings, bytes_a_value=40, protocol=protocol, form=form
    )
