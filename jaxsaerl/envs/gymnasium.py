"""Any Gymnasium environment, run in worker processes."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium import spaces

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.envs import channels, raw
from jaxsaerl.envs.base import Box, Discrete, PooledEnvironment, arguments_of
from jaxsaerl.envs.gymnasium_wrappers import layers, time_limit, warn_of_statistics
from jaxsaerl.envs.workers import WorkerPool, Workers
from jaxsaerl.runtime.memory import usable_cores
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.own import is_own

_EPISODE_STEPS = 1000
_STEP_SECONDS = 60.0
_logger = logging.getLogger("jaxsaerl")


def _layout(space: Any, name: str) -> dict[str, Any]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return {"parts": [[key, _layout(part, name)] for key, part in parts]}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return {"one_hot": np.ravel(sizes).tolist(), "start": np.ravel(space.start).tolist()}
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        pixels = space.dtype == np.uint8 and np.max(getattr(space, "high", 1)) == 255
        return {"shape": list(space.shape), "scale": 1 / 255 if pixels else 1}
    raise InputError(
        f"{name} has {type(space).__name__} observations. Wrap it to give Box, Discrete, "
        "MultiDiscrete or MultiBinary ones, or a Dict or Tuple of them."
    )


def _actions(space: Any, name: str) -> tuple[Discrete | Box, dict[str, Any]]:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n)), {"first_action": int(space.start)}
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f":
        form = {"action_shape": list(space.shape), "action_type": str(space.dtype)}
        return Box.of(space.low, space.high, space.shape), form
    raise InputError(
        f"{name} has the actions {space}. Wrap it to take Discrete ones, or a Box of floats."
    )


def find_spec(name: str) -> Any:
    if name not in gymnasium.registry:
        raise unknown("Gymnasium environment", name, gymnasium.registry)
    return gymnasium.registry[name]


def load_gymnasium(name: str, settings: EnvSettings) -> PooledEnvironment:
    spec = find_spec(name)
    # The spec itself goes to the workers, whose registries lack what the user has added.
    limit = settings.max_episode_frames or spec.max_episode_steps
    make = partial(gymnasium.make, spec, max_episode_steps=limit, disable_env_checker=True)
    try:
        env = make()
    except Exception as error:
        raise InputError(f"{settings.env} could not be made: {error}".splitlines()[0]) from error
    return from_gymnasium(env, make, settings)


def from_gymnasium(env: Any, make: Callable[[], Any], settings: EnvSettings) -> PooledEnvironment:
    """`env` is one that `make` gave, of which only the spaces are read."""
    name = settings.env
    if hasattr(env, "num_envs"):
        raise InputError(f"{name} is a vector of environments. Give a factory of one.")
    layout = _layout(env.observation_space, name)
    actions, form = _actions(getattr(env, "action_space", None), name)
    if channels.come_first(tuple(layout.get("shape", ())), settings):
        layout["channels_first"] = True
    form["observations"], shape = layout, raw.shape_of(layout)
    limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
    if limit and (settings.max_episode_frames or 0) > limit:
        raise InputError(
            f"{name} cuts its own episodes at {limit:,} steps. Lower --max-episode-frames, or "
            "raise its max_episode_steps."
        )
    limit, arguments = time_limit(env), arguments_of(list(layers(env)))
    if not limit and not settings.max_episode_frames:
        _logger.warning(
            "%s states no time limit, so its episodes are cut at %d steps. --max-episode-frames "
            "sets another.",
            name,
            _EPISODE_STEPS,
        )
    warn_of_statistics(env, name)
    try:
        recipe = cloudpickle.dumps((make, form))
    except Exception as error:
        raise InputError(
            f"{name} cannot be sent to a worker process ({error}). Give a function that makes it."
        ) from error
    if getattr(make, "args", None) != (env,):  # The user's own object is theirs to close.
        env.close()
    count, patience = settings.workers or usable_cores(), settings.step_timeout or _STEP_SECONDS
    workers = Workers(name, recipe, count, patience)
    return PooledEnvironment(
        observation_shape=shape,
        actions=actions,
        max_steps=settings.max_episode_frames or limit or _EPISODE_STEPS,
        env_bytes=1_000_000 + 16 * math.prod(shape),
        protocol={"arguments": arguments} if is_own(name) else {},
        raw=form,
        close=workers.close,
        make_pool=lambda seeds, threads: WorkerPool(workers, seeds),
        # Every round gets its seeds anew, which here costs only a reset.
        replayable=False,
        splits=False,
    )
