"""Brax's environments, fully compiled."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import jax
import mujoco

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.actions import Box
from jaxsaerl.envs.base import TRUNCATED, CompiledEnvironment
from jaxsaerl.envs.compiled import compile_env
from jaxsaerl.settings.catalogue import EnvName
from jaxsaerl.settings.environment import EnvSettings

# As `brax.envs.create` has it.
_EPISODE_STEPS = 1000


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the notices that Brax prints when it is imported and when it loads a model."""
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)  # Its own writes MUJOCO_LOG.TXT too.
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        mujoco.set_mju_user_warning(handler)


def load_brax(name: EnvName, settings: EnvSettings) -> CompiledEnvironment:
    with quietly():
        from brax import envs

        try:
            env = envs.get_environment(name.name, backend=settings.pipeline, **name.arguments)
        except (ValueError, NotImplementedError) as error:
            raise InputError(
                f"{name} cannot use --pipeline {settings.pipeline} ({error}). Use generalized."
            ) from None
    return from_brax(env, settings, settings.max_episode_frames or _EPISODE_STEPS)


def _without_episodes(env: Any) -> tuple[Any, int | None]:
    """`env` with no automatic reset, which hides the last observation, and its own time limit."""
    from brax.envs.wrappers.training import AutoResetWrapper, EpisodeWrapper

    env, limits = env.env if isinstance(env, AutoResetWrapper) else env, []
    layer = env
    while layer is not None:
        if isinstance(layer, EpisodeWrapper):
            limits.append(-(-layer.episode_length // layer.action_repeat))
        layer = getattr(layer, "__dict__", {}).get("env")
    return env, min(limits, default=None)


def from_brax(env: Any, settings: EnvSettings, limit: int | None = None) -> CompiledEnvironment:
    env, own_limit = _without_episodes(env)

    # On a GPU, the default precision of a matrix product can wreck the physics.
    @jax.default_matmul_precision("highest")
    def reset(key: jax.Array) -> tuple[Any, ...]:
        state = env.reset(key)
        return state.obs, state, {}

    @jax.default_matmul_precision("highest")
    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        # Brax writes into its input's `metrics`, and some environments add keys.
        after = env.step(state.replace(metrics=dict(state.metrics), info=dict(state.info)), action)
        ended, info = after.done > 0, dict(after.metrics)
        if "truncation" in after.info:
            info[TRUNCATED] = ended & (after.info["truncation"] > 0)
        return after.obs, after.replace(metrics=state.metrics), after.reward, ended, info

    # Brax's environments scale this range to their actuators' own.
    actions = Box.of(-1.0, 1.0, (env.action_size,))
    protocol = {"step_duration": round(float(env.dt), 6)} if hasattr(env, "dt") else {}
    return compile_env(
        reset, step, actions, own_limit or limit, settings, bytes_a_value=80, protocol=protocol
    )
