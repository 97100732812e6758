"""What gymnax, Brax and Playground share: from their raw steps to a `CompiledEnvironment`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs import raw
from jaxsaerl.envs.actions import Box, Discrete, masked
from jaxsaerl.envs.base import LONGEST_EPISODE, CompiledEnvironment, episode_limit, numbers_in
from jaxsaerl.envs.spaces import layout_of, observed_shape
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.own import is_own

_SAMPLED_RESETS = 16


def _as_parts(observation: Any) -> Any:
    if hasattr(observation, "_asdict"):
        observation = observation._asdict()
    if isinstance(observation, Mapping):
        return {key: _as_parts(part) for key, part in observation.items()}
    return observation if isinstance(observation, tuple) else jnp.atleast_1d(observation)


def compile_env(
    raw_reset: Callable[[jax.Array], tuple[Any, Any, Any]],
    raw_step: Callable[[jax.Array, Any, jax.Array], tuple[Any, Any, Any, Any, Any]],
    actions: Discrete | Box,
    limit: int | None,
    settings: EnvSettings,
    *,
    bytes_a_value: int,
    protocol: dict[str, Any],
    form: dict[str, Any] | None = None,
) -> CompiledEnvironment:
    """An environment whose observations are laid out for a policy, with any masks.

    Args:
        raw_reset: key -> observation, state, info
        raw_step: key, state, action -> observation, state, reward, ended, info
        actions: What `raw_step` takes.
        limit: The steps after which it cuts its own episodes, if it says.
        settings: The run's.
        bytes_a_value: The memory of a step, for each number of the state.
        protocol: As in `Environment`.
        form: What its actions need of a form: see `envs.raw`.
    """

    def first_step(key: jax.Array) -> tuple[Any, ...]:
        first, state, _ = raw_reset(key)
        second, *_, info = raw_step(key, state, jnp.zeros(actions.shape, actions.dtype))
        return _as_parts(first), _as_parts(second), state, raw.find_mask(_as_parts(second), info)

    first, second, state, mask = jax.eval_shape(first_step, jax.random.key(0))
    if len({str(jax.tree.map(np.shape, x)) for x in (first, second)}) > 1:
        raise InputError(
            f"the environment {settings.env} gives observations of the shape "
            f"{jax.tree.map(np.shape, second)} from a step, but {jax.tree.map(np.shape, first)} "
            "from a reset."
        )
    # A simulator's own tasks have their channels last already.
    as_they_come = replace(settings, channels_first=False)
    layout = layout_of(first, settings if is_own(settings.env) else as_they_come)
    obeys = settings.action_masks is not False and not settings.env_format
    branches = actions.sizes if isinstance(actions, Discrete) and mask is not None and obeys else []
    form = {**(form or {}), "observations": layout} | ({"masked": branches} if branches else {})
    shape = observed_shape(form)
    if list(shape) == layout.get("shape") and layout.get("sides", [0])[0] == 0:
        del form["observations"]

    def seen(observation: Any, info: Any) -> jax.Array:
        observation = _as_parts(observation)
        values = raw.observation(layout, observation, jnp)
        if not branches:
            return values
        mask = raw.find_mask(observation, info)  # A reset has no info, so it may have no mask.
        allowed = raw.flat_mask(np.ones(actions.size) if mask is None else mask, branches, jnp)
        return raw.with_masks(values[None], allowed[None], branches, jnp)[0]

    def reset(key: jax.Array) -> tuple[jax.Array, Any]:
        observation, state, info = raw_reset(key)
        return seen(observation, info), state

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        observation, state, reward, ended, info = raw_step(key, state, action)
        reward, ended = jnp.reshape(reward, ()).astype(jnp.float32), jnp.reshape(ended, ())
        return seen(observation, info), state, reward, ended, numbers_in(info)

    env = CompiledEnvironment(
        observation_shape=shape,
        actions=actions,
        max_steps=0,
        env_bytes=bytes_a_value * sum(leaf.size for leaf in jax.tree.leaves((first, state))),
        protocol=protocol,
        raw=form,
        reset=reset,
        step=step,
    )
    if branches:  # A mask of the wrong size fails only here.
        jax.eval_shape(step, jax.random.key(0), state, jnp.zeros(actions.shape, actions.dtype))
    return replace(env, **episode_limit(settings, limit, _trial_of(env)))


def like(new: Any, old: Any) -> Any:
    """`new` in the types of `old`: some environments' first step changes those of their state."""
    return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype).reshape(b.shape), new, old)


def _trial_of(env: CompiledEnvironment) -> Callable[[bool], int]:
    """The steps of an episode of random actions, or of one action that is held."""
    space = env.actions

    def act(key: jax.Array, seen: jax.Array, held: jax.Array) -> jax.Array:
        draws = jnp.where(held, 0, jax.random.uniform(key, (1, space.size), minval=-1))
        if isinstance(space, Discrete):
            return space.argmax(masked(draws, env.allowed(seen[None])))[0]
        return space.from_unit(draws)[0]

    @jax.jit
    def play(held: jax.Array) -> jax.Array:
        def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            steps, _, seen, state = carry
            keys = jax.random.split(jax.random.fold_in(jax.random.key(0), steps))
            seen, state, reward, ended, _ = env.step(keys[0], state, act(keys[1], seen, held))
            return like((steps + 1, ended | ~jnp.isfinite(reward), seen, state), carry)

        first = jax.tree.map(jnp.asarray, (0, False, *env.reset(jax.random.key(0))))
        return jax.lax.while_loop(lambda x: (x[0] < LONGEST_EPISODE) & ~x[1], advance, first)[0]

    return lambda held: int(play(held))


def check_sizes(env: CompiledEnvironment, name: str, rewards: bool) -> None:
    """Refuse observations, and first rewards if asked, that are too large at a few starts."""

    def look(key: jax.Array) -> dict[str, jax.Array]:
        seen, state = env.reset(key)
        if not rewards:
            return {"an observation": seen}
        action = jnp.zeros(env.actions.shape, env.actions.dtype)
        return {"an observation": seen, "a reward": env.step(key, state, action)[2]}

    keys = jax.random.split(jax.random.key(0), _SAMPLED_RESETS)
    for kind, values in jax.device_get(jax.jit(jax.vmap(look))(keys)).items():
        # An episode that meets NaN or infinity is left out when it is played.
        if fault := raw.beyond_limit(kind, np.where(np.isfinite(values), values, 0)):
            raise InputError(f"the environment {name} gives {fault}.")
