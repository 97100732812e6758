"""gymnax's environments, fully compiled."""

import logging
from dataclasses import asdict
from functools import partial
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.environment import Environment

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.actions import Box, Discrete
from jaxsaerl.envs.base import TRUNCATED, CompiledEnvironment, numbers_in
from jaxsaerl.settings.catalogue import EnvName
from jaxsaerl.settings.environment import EnvSettings

_NEVER = 2**31 - 1
_logger = logging.getLogger("jaxsaerl")


def _observation(raw: Any) -> jax.Array:
    return jnp.atleast_1d(raw).astype(jnp.float32)


def _is_plain(value: Any) -> bool:
    return np.size(value) == 1 and np.asarray(value).dtype.kind in "biufU"


def _is_wrapped(env: Any) -> bool:
    """If not, `step_env` does all that `step` does, and spares the reset that it computes."""
    own = (getattr(getattr(env, name, None), "__func__", None) for name in ("reset", "step"))
    plain = isinstance(env, Environment) and [*own] == [Environment.reset, Environment.step]
    return hasattr(env, "step") and not plain


def _has_own_cut(env: Any) -> bool:
    return getattr(type(env), "is_truncated", None) not in (None, Environment.is_truncated)


def _wrapped_step(env: Any, key: jax.Array, state: Any, action: Any, params: Any) -> tuple:
    """`step`, but at the time limit it gives the last observation, and not the next episode's."""
    # Wrappers give either `done` or both `terminated` and `truncated`.
    seen, after, reward, *ends, info = env.step(key, state, action, params)
    endless = params.replace(max_steps_in_episode=_NEVER)
    last, _, _, *own_ends, own_info = env.step(key, state, action, endless)
    ended = jnp.any(jnp.array(own_ends))
    timed_out = jnp.any(jnp.array(ends)) & ~ended
    # A cut from below the wrappers has already reset, which leaves nothing to bootstrap from.
    cut = ended & ~jnp.any(own_ends[0]) & ~jnp.any(own_info.get("truncated", False))
    return jnp.where(timed_out, last, seen), after, reward, ended, {**info, TRUNCATED: cut}


def _cut_step(env: Any, key: jax.Array, state: Any, action: Any, params: Any) -> tuple:
    """`step_env`, for an environment with an `is_truncated` of its own."""
    seen, after, reward, terminated, info = env.step_env(key, state, action, params)
    cut = jnp.any(env.is_truncated(after, params)) & ~jnp.any(terminated)
    return seen, after, reward, jnp.any(terminated) | cut, {**info, TRUNCATED: cut}


def _has_mask(step: Any, state: Any, params: Any) -> bool:
    def look(state: Any) -> Any:
        info = step(jax.random.key(0), state, jnp.int32(0), params)[-1]
        return info.get("action_mask") if isinstance(info, dict) else None

    return jax.eval_shape(look, state) is not None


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
    steps = settings.max_episode_frames or int(params.max_steps_in_episode)
    protocol = {key: value for key, value in asdict(params).items() if _is_plain(value)}
    reset_env, step_env = env.reset_env, env.step_env
    if settings.wrappers is not False and _is_wrapped(env):
        reset_env, step_env = env.reset, partial(_wrapped_step, env)
        params, protocol["wrapped"] = params.replace(max_steps_in_episode=steps), True
    elif settings.wrappers is not False and _has_own_cut(env):
        step_env, params = partial(_cut_step, env), params.replace(max_steps_in_episode=steps)

    def reset(key: jax.Array) -> tuple[jax.Array, Any]:
        observation, state = reset_env(key, params)
        return _observation(observation), state

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        action = action if discrete else action.reshape(space.shape)
        observation, after, reward, terminated, *_, info = step_env(key, state, action, params)
        info = {key: value for key, value in numbers_in(info).items() if key != "discount"}
        reward, terminated = jnp.reshape(reward, ()), jnp.reshape(terminated, ())
        return _observation(observation), after, reward.astype(jnp.float32), terminated, info

    actions = Discrete(int(space.n)) if discrete else Box.of(space.low, space.high, space.shape)
    key, action = jax.random.key(0), jnp.zeros(actions.shape, actions.dtype)
    observation, state = jax.eval_shape(reset, key)
    jax.eval_shape(step, key, state, action)  # A wrong argument may fail only here.
    if discrete and settings.action_masks is not False and _has_mask(step_env, state, params):
        _logger.warning(
            "%s has an action mask, which a gymnax reset cannot give, so it is ignored and "
            "forbidden actions are taken. Write it as a Gymnasium environment, or accept that with "
            "--no-action-masks.",
            settings.env,
        )
    return CompiledEnvironment(
        observation_shape=observation.shape,
        actions=actions,
        max_steps=steps,
        env_bytes=40 * sum(leaf.size for leaf in jax.tree.leaves((observation, state))),
        protocol=protocol,
        raw={} if discrete else {"action_shape": list(space.shape)},
        reset=reset,
        step=step,
    )
