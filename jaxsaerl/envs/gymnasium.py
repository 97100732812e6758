"""Any Gymnasium environment, run in worker processes."""

import math
import pickle
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import load_env_creator

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.envs import raw
from jaxsaerl.envs.actions import Box, Discrete
from jaxsaerl.envs.base import LONGEST_EPISODE, EnvError, PooledEnvironment, episode_limit
from jaxsaerl.envs.spaces import actions_of, layout_of, observed_shape
from jaxsaerl.envs.worker import layers
from jaxsaerl.envs.workers import WorkerPool, Workers
from jaxsaerl.runtime.memory import usable_cores
from jaxsaerl.settings.catalogue import EnvName
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.own import is_own

_STEP_SECONDS = 60.0
_KEEP_STATISTICS = (wrappers.NormalizeObservation, wrappers.NormalizeReward)


def find_spec(name: str) -> Any:
    if name not in gymnasium.registry:
        raise unknown("Gymnasium environment", name, gymnasium.registry)
    return gymnasium.registry[name]


def maker(name: EnvName, **options: Any) -> Callable[[], Any]:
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
    """`env` is one that `make` gave. It is only read: a user's code is played in workers alone."""
    name = settings.env
    if hasattr(env, "num_envs"):
        raise InputError(f"{name} is a vector of environments. Give a factory of one.")
    _refuse_running_statistics(env, settings)
    layout = layout_of(env.observation_space, settings)
    actions, form = actions_of(getattr(env, "action_space", None), name)
    form["observations"], limit = layout, _time_limit(env)
    attributes = raw.attributes_of(list(layers(env)))
    start = partial(_start_workers, settings, _pickled(make, name), _registry())
    if getattr(make, "args", None) != (env,):  # The user's own object is theirs to close.
        env.close()
    with closing(start(form, 1)) as probe:
        if isinstance(actions, Discrete) and settings.action_masks is not False:
            masked = _ask(probe, "has_mask", settings.env_format)
            if masked or not settings.env_format:
                form["masked"] = actions.sizes if masked else None
        length = episode_limit(settings, limit, partial(_trial, probe, form, actions))

    def keeps_state() -> bool:
        """Whether one episode differs when it is played again, or leaves other attributes."""
        with closing(start(form, 1)) as probe:
            results = []
            for _ in range(2):
                _trial(probe, form, actions, held=False, most=length["max_steps"], digest=True)
                results.append(_ask(probe, "trial_result", None))
        return results[0] != results[1]

    shape, workers = observed_shape(form), start(form, settings.workers or usable_cores())
    return PooledEnvironment(
        observation_shape=shape,
        actions=actions,
        **length,
        env_bytes=1_000_000 + 16 * math.prod(shape),
        protocol={"arguments": attributes} if is_own(name) else {},
        raw=form,
        close=workers.close,
        make_pool=lambda seeds, threads: WorkerPool(workers, seeds),
        replayable=False,  # Every round gets its seeds anew, which here costs only a reset.
        shares_instances=True,
        keeps_state=keeps_state,
    )


def _time_limit(env: Any) -> int | None:
    """The steps after which it cuts its own episodes, if it says."""
    limits: list[Any] = [
        x._max_episode_steps for x in layers(env) if isinstance(x, wrappers.TimeLimit)
    ]
    *_, core = layers(env)
    if hasattr(core, "ale") and (frames := core.ale.getInt("max_num_frames_per_episode")) > 0:
        limits.append(frames)  # A step takes one frame or more, so ALE's own cut comes first.
    limits.append(getattr(getattr(env, "spec", None), "max_episode_steps", None))
    return min(filter(None, limits), default=None)


def _refuse_running_statistics(env: Any, settings: EnvSettings) -> None:
    for layer in layers(env) if not settings.env_format else ():
        if isinstance(layer, _KEEP_STATISTICS) and layer.update_running_mean:
            raise InputError(
                f"{settings.env} has {type(layer).__name__}, whose statistics each instance keeps "
                "for itself, so tests and the saved policy would see others. Remove it: training "
                "does its own normalising."
            )


def _pickled(make: Callable[[], Any], name: str) -> bytes:
    try:
        return cloudpickle.dumps(make)
    except Exception as error:
        raise InputError(
            f"{name} cannot be sent to a worker process ({error}). Give a function that makes it."
        ) from error


def _registry() -> dict[str, bytes]:
    """For the workers, which have not run the user's script and cannot import from it."""
    specs = {}
    for name, spec in gymnasium.registry.items():
        with suppress(Exception):
            entry: Any = spec.entry_point
            if isinstance(entry, str) and entry.startswith("__main__:"):
                entry = load_env_creator(entry)
            specs[name] = cloudpickle.dumps(replace(spec, entry_point=entry))
    return specs


def _start_workers(
    settings: EnvSettings, make: bytes, registry: dict[str, bytes], form: dict, count: int
) -> Workers:
    patience = settings.step_timeout or _STEP_SECONDS
    return Workers(settings.env, pickle.dumps((make, registry, form)), count, patience)


def _ask(probe: Workers, verb: str, value: Any) -> Any:
    """None if the environment fails. Training meets the same fault, and says whose it was."""
    try:
        return probe.run(verb, [0], [0], [value])[0]
    except EnvError:
        return None


def _trial(
    probe: Workers,
    form: dict,
    actions: Discrete | Box,
    held: bool,
    most: int = LONGEST_EPISODE,
    digest: bool = False,
) -> int:
    """The steps of one episode. The worker plays it alone, which is many times faster."""
    _ask(probe, "start_trial", (form, asdict(actions), held, digest))
    steps, over = 0, False
    while not over and steps < most:
        more, over = _ask(probe, "continue_trial", most - steps) or (0, True)
        steps += more
    return steps
