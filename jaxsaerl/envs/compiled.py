"""Environments that JAX compiles: gymnax, Brax and MuJoCo Playground.

Each library is imported only when it is asked for, so that a broken one stops no other.
"""

import inspect
import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError, blaming, unknown
from jaxsaerl.base.imports import import_without_plotting
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import (
    LONGEST_EPISODE,
    TRUNCATED,
    Box,
    CompiledEnvironment,
    Discrete,
    episode_limit,
    like,
    masked,
    numbers_in,
)
from jaxsaerl.envs.spaces import layout_of, observed_shape
from jaxsaerl.envs.worker import attributes_of
from jaxsaerl.settings.catalogue import EnvName
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.own import is_own

_SAMPLED_RESETS = 16


def _as_parts(observation: Any) -> Any:
    if hasattr(observation, "_asdict"):
        observation = observation._asdict()
    if isinstance(observation, Mapping):
        return {key: _as_parts(part) for key, part in observation.items()}
    return observation if isinstance(observation, tuple) else jnp.atleast_1d(observation)


def _compiled(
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


def _check_sizes(env: CompiledEnvironment, name: str, rewards: bool) -> None:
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


def from_compiled(env: Any, params: Any, settings: EnvSettings) -> CompiledEnvironment:
    """A gymnax or Brax environment of the user's own."""
    if settings.workers or settings.step_timeout:
        raise InputError(f"{settings.env} is compiled. Leave out --workers and --step-timeout.")
    gymnax = hasattr(env, "step_env")
    with blaming(f"the environment {settings.env} fails when JAX traces it"):
        if gymnax:
            loaded = _from_gymnax(env, env.default_params if params is None else params, settings)
        else:
            loaded = _from_brax(env, settings)
        if not settings.env_format:  # A step of Brax's physics would take long to compile.
            _check_sizes(loaded, settings.env, rewards=gymnax)
    attributes = attributes_of([getattr(env, "unwrapped", env), env])
    return replace(loaded, protocol=loaded.protocol | {"arguments": attributes})


# gymnax

_NEVER = 2**31 - 1


def _is_plain(value: Any) -> bool:
    return np.size(value) == 1 and np.asarray(value).dtype.kind in "biufU"


def _is_wrapped(env: Any) -> bool:
    """If not, `step_env` does all that `step` does, and spares the reset that it computes."""
    from gymnax.environments.environment import Environment

    own = (getattr(getattr(env, name, None), "__func__", None) for name in ("reset", "step"))
    plain = isinstance(env, Environment) and [*own] == [Environment.reset, Environment.step]
    return hasattr(env, "step") and not plain


def _has_own_cut(env: Any) -> bool:
    from gymnax.environments.environment import Environment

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
    gymnax = import_without_plotting("gymnax")
    fields = asdict(gymnax.make(name.name)[1]).keys()
    env, params = gymnax.make(
        name.name, **{k: v for k, v in name.arguments.items() if k not in fields}
    )
    own = {key: value for key, value in name.arguments.items() if key in fields}
    loaded = _from_gymnax(env, params.replace(**own), settings)
    return replace(loaded, binary=name.name.endswith("-MinAtar"))


def _from_gymnax(env: Any, params: Any, settings: EnvSettings) -> CompiledEnvironment:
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
    return _compiled(
        reset, step, actions, limit, settings, bytes_a_value=40, protocol=protocol, form=form
    )


# Brax

# As `brax.envs.create` has it.
_EPISODE_STEPS = 1000


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the notices that Brax prints when it is imported and when it loads a model."""
    import mujoco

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
    return _from_brax(env, settings, settings.max_episode_frames or _EPISODE_STEPS)


def _brax_layers(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        env = getattr(env, "__dict__", {}).get("env")


def _from_brax(env: Any, settings: EnvSettings, limit: int | None = None) -> CompiledEnvironment:
    from brax.envs.wrappers.training import AutoResetWrapper, EpisodeWrapper

    env = env.env if isinstance(env, AutoResetWrapper) else env  # It hides the last observation.
    cutting = (x for x in _brax_layers(env) if isinstance(x, EpisodeWrapper))
    limit = min((math.ceil(x.episode_length / x.action_repeat) for x in cutting), default=limit)
    stock = all(type(x).__module__.startswith("brax.") for x in _brax_layers(env))
    if stock and not limit and not settings.max_episode_frames:  # This spares a long trial.
        raise InputError(
            f"{settings.env} has no episode_length, and a good policy never ends its episodes. "
            "Give --max-episode-frames, or make it with `brax.envs.create`."
        )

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
    return _compiled(reset, step, actions, limit, settings, bytes_a_value=80, protocol=protocol)


# MuJoCo Playground, which is an extra


def playground_registry() -> Any:
    try:
        with quietly():
            import mujoco_playground
    except ImportError:
        raise InputError(
            'MuJoCo Playground is not installed. In the clone, run: pip install ".[playground]"'
        ) from None
    return mujoco_playground.registry


def _unprivileged(state: Any) -> jax.Array:
    """A robot also gives what only a critic in simulation could know."""
    return state.obs["state"] if isinstance(state.obs, dict) else state.obs


def load_playground(name: EnvName, settings: EnvSettings) -> CompiledEnvironment:
    """The arguments override its config. Its physics is MJX, in JAX."""
    if name.arguments.get("impl", "jax") != "jax":
        raise InputError(
            f"{name} needs impl='jax'. MuJoCo Warp keeps the contacts of all episodes in one "
            "buffer, so they cannot end and restart apart. Leave out impl."
        )
    known = playground_registry()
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
        return _unprivileged(state), state, {}

    @jax.default_matmul_precision("highest")
    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        reward, ended = 0.0, False
        for _ in range(repeat):  # It writes into its input's dictionaries.
            state = env.step(state.replace(metrics={**state.metrics}, info={**state.info}), action)
            reward, ended = reward + state.reward, ended | (state.done > 0)
        return _unprivileged(state), state, reward, ended, state.metrics

    actions = Box.of(-1.0, 1.0, (env.action_size,))
    limit = settings.max_episode_frames or -(-length // repeat)
    protocol = {"task": name.name, "action_repeat": repeat}
    made = _compiled(reset, step, actions, limit, settings, bytes_a_value=80, protocol=protocol)
    return replace(made, control_suite=name.name in known.dm_control_suite.ALL_ENVS)
