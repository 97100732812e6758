"""gymnax's environments, fully compiled."""

from dataclasses import asdict
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Box, CompiledEnvironment, Discrete
from jaxsaerl.settings.environment import EnvSettings


def _observation(raw: Any) -> jax.Array:
    return jnp.atleast_1d(raw).astype(jnp.float32)


def _is_plain(value: Any) -> bool:
    return np.size(value) == 1 and np.asarray(value).dtype.kind in "biufU"


def load_gymnax(name: str, settings: EnvSettings) -> CompiledEnvironment:
    env, params = gymnax.make(name)
    return from_gymnax(env, params, settings)


def from_gymnax(env: Any, params: Any, settings: EnvSettings) -> CompiledEnvironment:
    space = env.action_space(params)
    if not hasattr(space, "n") and not hasattr(space, "low"):
        raise InputError(
            f"{settings.env} has {type(space).__name__} actions. Wrap it as Discrete or Box."
        )
    discrete = hasattr(space, "n")

    def reset(key: jax.Array) -> tuple[jax.Array, Any]:
        observation, state = env.reset_env(key, params)
        return _observation(observation), state

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        # `step_env` spares the reset that `step` computes every time.
        action = action if discrete else action.reshape(space.shape)
        observation, after, reward, terminated, *_ = env.step_env(key, state, action, params)
        reward, terminated = jnp.reshape(reward, ()), jnp.reshape(terminated, ())
        return _observation(observation), after, reward.astype(jnp.float32), terminated

    observation, state = jax.eval_shape(reset, jax.random.key(0))
    return CompiledEnvironment(
        observation_shape=observation.shape,
        actions=Discrete(int(space.n)) if discrete else Box.of(space.low, space.high, space.shape),
        max_steps=settings.max_episode_frames or int(params.max_steps_in_episode),
        env_bytes=40 * sum(leaf.size for leaf in jax.tree.leaves((observation, state))),
        protocol={key: value for key, value in asdict(params).items() if _is_plain(value)},
        raw={} if discrete else {"action_shape": list(space.shape)},
        reset=reset,
        step=step,
    )
