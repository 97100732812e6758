"""MuJoCo Playground's environments, fully compiled. They are an extra."""

from typing import Any

import jax

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.envs.actions import Box
from jaxsaerl.envs.base import CompiledEnvironment
from jaxsaerl.envs.brax import quietly
from jaxsaerl.envs.compiled import compile_env
from jaxsaerl.settings.catalogue import EnvName
from jaxsaerl.settings.environment import EnvSettings


def registry() -> Any:
    try:
        with quietly():
            import mujoco_playground
    except ImportError:
        raise InputError(
            'MuJoCo Playground is not installed. In the clone, run: pip install ".[playground]"'
        ) from None
    return mujoco_playground.registry


def _observation(state: Any) -> jax.Array:
    """A robot also gives what only a critic in simulation could know."""
    return state.obs["state"] if isinstance(state.obs, dict) else state.obs


def load_playground(name: EnvName, settings: EnvSettings) -> CompiledEnvironment:
    """The arguments override its config. Its physics is MJX, in JAX."""
    if name.arguments.get("impl", "jax") != "jax":
        raise InputError(
            f"{name} needs impl='jax'. MuJoCo Warp keeps the contacts of all episodes in one "
            "buffer, so they cannot end and restart apart. Leave out impl."
        )
    known = registry()
    if name.name not in known.ALL_ENVS:
        raise unknown("Playground environment", name.name, known.ALL_ENVS)
    config = known.get_default_config(name.name)
    with quietly():
        env = known.load(name.name, config, {"impl": "jax", **name.arguments})
    repeat = name.arguments.get("action_repeat", config.action_repeat)
    length = name.arguments.get("episode_length", config.episode_length)

    @jax.default_matmul_precision("highest")
    def reset(key: jax.Array) -> tuple[Any, ...]:
        state = env.reset(key)
        return _observation(state), state, {}

    @jax.default_matmul_precision("highest")
    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        reward, ended = 0.0, False
        for _ in range(repeat):  # It writes into its input's dictionaries.
            state = env.step(state.replace(metrics={**state.metrics}, info={**state.info}), action)
            reward, ended = reward + state.reward, ended | (state.done > 0)
        return _observation(state), state, reward, ended, state.metrics

    actions = Box.of(-1.0, 1.0, (env.action_size,))
    limit = settings.max_episode_frames or -(-length // repeat)
    protocol = {"task": name.name, "action_repeat": repeat}
    return compile_env(reset, step, actions, limit, settings, bytes_a_value=80, protocol=protocol)
