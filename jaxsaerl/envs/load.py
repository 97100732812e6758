"""From settings to an environment."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import CompiledEnvironment, Environment
from jaxsaerl.envs.compiled import check_sizes
from jaxsaerl.envs.delayed import delayed
from jaxsaerl.envs.history import with_history
from jaxsaerl.settings import own
from jaxsaerl.settings.catalogue import parse_env
from jaxsaerl.settings.environment import EnvSettings

_MODULES = {"atari": "envpool", "mujoco": "envpool"}


def load(settings: EnvSettings) -> Environment:
    env = _simulated(settings.canonical())
    env = with_history(env, settings.history) if settings.history else env
    return delayed(env) if not own.is_own(settings.env) and parse_env(settings.env).delayed else env


def _simulated(settings: EnvSettings) -> Environment:
    """Import only the simulator that is named, so that a broken one stops no other."""
    if own.is_own(settings.env):
        return _load_own(own.part("env", settings.env), settings)
    name = parse_env(settings.env)
    module = import_module(f"jaxsaerl.envs.{_MODULES.get(name.simulator, name.simulator)}")
    try:
        return getattr(module, f"load_{name.simulator}")(name, settings)
    except Exception as error:
        if isinstance(error, InputError) or not name.arguments:
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        raise InputError(
            f"{settings.env} could not be made with these arguments: {cause}"
        ) from error


def _load_own(made: Any, settings: EnvSettings) -> Environment:
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not hasattr(env, "step_env") and hasattr(env, "observation_space"):
        from jaxsaerl.envs.gymnasium import from_gymnasium

        assert isinstance(settings.env, own.Own)
        return from_gymnasium(env, settings.env.make, settings)
    if not hasattr(env, "step_env") and not hasattr(env, "action_size"):
        raise InputError(
            f"--env {settings.env} gives a {type(env).__name__}, which is no Gymnasium, gymnax or "
            "Brax environment."
        )
    if settings.workers or settings.step_timeout:
        raise InputError(f"{settings.env} is compiled. Leave out --workers and --step-timeout.")
    try:
        loaded = _traced(env, params, settings)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the environment {settings.env} fails when JAX traces it: {type(error).__name__}: "
            + str(error).partition("\n")[0]
        ) from error
    core = getattr(env, "unwrapped", env)
    return replace(loaded, protocol=loaded.protocol | {"arguments": raw.attributes_of([core, env])})


def _traced(env: Any, params: Any, settings: EnvSettings) -> CompiledEnvironment:
    if hasattr(env, "step_env"):
        from jaxsaerl.envs.gymnax import from_gymnax

        loaded = from_gymnax(env, env.default_params if params is None else params, settings)
    else:
        from jaxsaerl.envs.brax import from_brax

        loaded = from_brax(env, settings)
    if not settings.env_format:  # A step of Brax's physics would take long to compile.
        check_sizes(loaded, settings.env, rewards=hasattr(env, "step_env"))
    return loaded
