"""From the settings of meta-training to its job."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from jaxsaerl.algorithms.goal_search import GoalSearch
from jaxsaerl.algorithms.maml import Maml
from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Box
from jaxsaerl.envs.families import (
    GoalSpace,
    GymnasiumTasks,
    TaskFamily,
    check_shapes,
    checked,
    conditioned,
)
from jaxsaerl.envs.locomotion import built_in_family
from jaxsaerl.meta.models import MamlModels, open_models
from jaxsaerl.rollout import make_collector
from jaxsaerl.runs.driver import Driver
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.job import Job
from jaxsaerl.settings import algorithms, goal_search, meta, own
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.meta import TaskSettings


def make_family(settings: TaskSettings) -> TaskFamily:
    """The checked family that `settings` name."""
    if not own.is_own(settings.tasks):
        return checked(built_in_family(settings), settings.goal_low, settings.goal_high)
    family = checked(own.part("tasks", settings.tasks), settings.goal_low, settings.goal_high)
    check_shapes(family)
    return family


def _prepare_goal_search(given: Mapping[str, Any]) -> Job:
    values = goal_search.checked(given)
    family = make_family(TaskSettings.pick(values))
    goals = GoalSpace.of(family)
    env = conditioned(family, goals)
    if not isinstance(env.actions, Box):
        raise InputError(f"goal-search needs continuous actions, and {family.name} has choices.")
    of_sac = algorithms.defaults("sac") | values | {"env": family.name, "network": "mlp"}
    method = GoalSearch(GoalSearch.resolve(of_sac, env), env, family, goals)
    protocol = {
        "horizon": family.horizon,
        "observation_size": env.observation_shape[0] - goals.size,
        "action_size": env.actions.size,
        "goals": np.asarray(family.goals).tolist(),
    }
    driver = Driver(method, make_collector(env, values["seed"]))
    settings = {name: method.settings[name] for name in values}
    return Job(settings, protocol, driver, close_env=env.close)


def prepare(algorithm: str, values: Mapping[str, Any]) -> Job:
    if algorithm == goal_search.NAME:
        return _prepare_goal_search(values)
    run, tasks, maml, parts = meta.checked(algorithm, values)
    family = make_family(tasks)
    if isinstance(family.simulator, GymnasiumTasks):
        raise InputError(
            f"{algorithm} plays thousands of episodes at once, so it needs a Simulator in JAX. "
            f"Train {family.name} with goal-search."
        )
    groups = (parts,) if algorithm == "esnps" else ()
    method = Maml(family, maml, parts if groups else None)
    sampler: Any = method.sampler.for_seed(run.seed)
    settings = flatten(run, tasks, replace(maml, chunk=sampler.collector.chunk), *groups)
    protocol = {
        "horizon": family.horizon,
        "observation_size": family.observation_size,
        "action_size": family.action_size,
        "goals": method.regions[0].tolist(),
    }
    if (source := maml.start_from) is None:
        return Job(settings, protocol, Driver(method, sampler))

    @cache
    def first_base() -> Any:
        given = open_models(_read_policy(source, tasks), family, source)
        draws_weights = algorithm == "esnps" and parts.warm_start is None
        usual = (meta.original_settings(tasks.tasks)["initial_std"], tasks.defaults.initial_std)
        if isinstance(given, MamlModels) and not draws_weights and maml.initial_std not in usual:
            raise InputError(
                "--start-from brings its own spread of actions. Leave out --initial-std."
            )
        return method.first_models(given, source), None

    return Job(settings, protocol, Driver(method, sampler, first_base), check_source=first_base)


def _read_policy(path: str, tasks: TaskSettings) -> Any:
    folder = RunFolder(path)
    source = TaskSettings.pick(folder.read_meta_config()["settings"])
    scale = source.velocity_scale
    if scale and tasks.velocity_scale not in (None, scale):
        raise InputError(f"{path} observes other velocities. Add --velocity-scale {scale:g}.")
    # Its weights on the position are still random, and would meet the largest of the inputs.
    if source.hide_position and tasks.physics and not tasks.hide_position:
        raise InputError(f"{path} has never observed its position. Add --hide-position.")
    return folder.read_policy()
