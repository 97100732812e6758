"""Pictures whose channels come first, as policies take them: with their channels last."""

from dataclasses import replace
from typing import Any

import jax

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import CompiledEnvironment
from jaxsaerl.settings.environment import EnvSettings


def come_first(shape: tuple[int, ...], settings: EnvSettings) -> bool:
    if settings.channels_first is None:
        return len(shape) == 3 and shape[0] < min(shape[1:])
    if settings.channels_first and len(shape) != 3:
        raise InputError(f"--channels-first is for pictures, not the shape {shape}. Leave it out.")
    return settings.channels_first


def moved_last(env: CompiledEnvironment) -> CompiledEnvironment:
    def moved(observation: jax.Array, *rest: Any) -> Any:
        return observation.transpose(1, 2, 0), *rest

    channels, *sides = shape = env.observation_shape
    return replace(
        env,
        observation_shape=(*sides, channels),
        raw=env.raw | {"observations": {"shape": list(shape), "scale": 1, "channels_first": True}},
        reset=lambda key: moved(*env.reset(key)),
        step=lambda key, state, action: moved(*env.step(key, state, action)),
    )
