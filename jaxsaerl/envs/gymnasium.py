"""Any Gymnasium environment, run in worker processes."""

import logging
import math
import pickle
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import cloudpickle
import gymnasium

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.envs import channels, raw
from jaxsaerl.envs.actions import Discrete
from jaxsaerl.envs.base import NO_TIME_LIMIT, EnvError, PooledEnvironment, arguments_of
from jaxsaerl.envs.gymnasium_wrappers import layers, time_limit, warn_of_statistics
from jaxsaerl.envs.spaces import actions_of, layout_of
from jaxsaerl.envs.workers import WorkerPool, Workers
from jaxsaerl.runtime.memory import usable_cores
from jaxsaerl.settings.catalogue import EnvName
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.own import is_own

_EPISODE_STEPS = 1000
_STEP_SECONDS = 60.0
_logger = logging.getLogger("jaxsaerl")


def find_spec(name: str) -> Any:
    if name not in gymnasium.registry:
        raise unknown("Gymnasium environment", name, gymnasium.registry)
    return gymnasium.registry[name]


def maker(name: EnvName, **options: Any) -> Callable[[], Any]:
    # The spec itself goes to the workers, whose registries lack what the user has added.
    options = {"disable_env_checker": True, **name.arguments, **options}
    return partial(gymnasium.make, find_spec(name.name), **options)


def load_gymnasium(name: EnvName, settings: EnvSettings) -> PooledEnvironment:
    limit = settings.max_episode_frames or name.arguments.get("max_episode_steps")
    make = maker(name, max_episode_steps=limit or find_spec(name.name).max_episode_steps)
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
    layout = layout_of(env.observation_space, name)
    actions, form = actions_of(getattr(env, "action_space", None), name)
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
    if limit and (settings.max_episode_frames or 0) > limit:
        _logger.warning(
            "%s cuts its episodes at %d steps, before --max-episode-frames.", name, limit
        )
    if not limit and not settings.max_episode_frames:
        _logger.warning(NO_TIME_LIMIT, name, _EPISODE_STEPS)
    warn_of_statistics(env, name)
    try:
        recipe = cloudpickle.dumps(make)
    except Exception as error:
        raise InputError(
            f"{name} cannot be sent to a worker process ({error}). Give a function that makes it."
        ) from error
    if isinstance(actions, Discrete) and settings.action_masks is not False:
        branches = [*(actions.branches or [actions.size])]
        form["masked"] = branches if _has_masks(recipe, name, settings) else None
        shape = raw.masked_shape(shape, actions.size) if form["masked"] else shape
    if getattr(make, "args", None) != (env,):  # The user's own object is theirs to close.
        env.close()
    count, patience = settings.workers or usable_cores(), settings.step_timeout or _STEP_SECONDS
    workers = Workers(name, pickle.dumps((recipe, form)), count, patience)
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


def _has_masks(recipe: bytes, name: str, settings: EnvSettings) -> bool:
    """Only a reset tells, and a user's environment is never played in this process."""
    patience = settings.step_timeout or _STEP_SECONDS
    with closing(Workers(name, pickle.dumps((recipe, {})), 1, patience)) as workers:
        try:
            return workers.run("probe", [0], [0], [0])[0]
        except EnvError:
            return False  # Training meets the same fault, and says whose episode it was.
