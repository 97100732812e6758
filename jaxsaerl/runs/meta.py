"""Meta-training: from settings to a run."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsaerl.errors import InputError
from jaxsaerl.runs import launch
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.fields import check, flatten, refuse_unknown
from jaxsaerl.settings.meta import (
    CUSTOM,
    MamlSettings,
    MetaAlgorithm,
    PartitionSettings,
    TaskSettings,
)
from jaxsaerl.settings.run import RunSettings

if TYPE_CHECKING:
    from jaxsaerl.envs.tasks.family import TaskFamily


def meta_train(
    algorithm: str,
    tasks: "str | TaskFamily",
    iterations: int,
    *,
    out: str | os.PathLike[str] | None = None,
    resume_if_exists: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Meta-train on a family of tasks, and write the run to a folder.

    Args:
        algorithm: "maml" trains one model; "esnps" one more for each part of the goals.
        tasks: A built-in family's name, or your own `TaskFamily`.
        iterations: The number of meta-updates.
        out: The run's folder. By default runs/ALGORITHM-FAMILY-seedSEED.
        resume_if_exists: Continue the run that the same call began in `out`, if there is one.
        **settings: Any option of `jaxsaerl meta-train`, such as `meta_batch=20`.

    Returns:
        The content of summary.json, and `folder`.
    """
    algorithm = check("algorithm", MetaAlgorithm, algorithm)
    settings = {**settings, "tasks": tasks, "iterations": iterations}
    if out is None:
        name = task_settings(settings).tasks.removeprefix(CUSTOM)
        out = Path("runs", f"{algorithm}-{name}-seed{RunSettings.pick(settings).seed}")
    if isinstance(settings.get("start_from"), str | os.PathLike):
        source = RunFolder(RunFolder(settings["start_from"]).path.absolute())
        settings["start_from"] = str(source.path) if RunFolder(out).holds_run() else source
    return launch.start("meta", algorithm, settings, out, resume_if_exists)


def task_settings(values: Mapping[str, Any]) -> TaskSettings:
    """The resolved `TaskSettings` among `values`, whose `tasks` may be a user's own family."""
    tasks = values.get("tasks")
    if hasattr(tasks, "simulator"):
        values = {**values, "tasks": f"{CUSTOM}{values['tasks'].name}"}
    return TaskSettings.pick(values).resolve()


def make_family(settings: TaskSettings, own: Any) -> "TaskFamily":
    """The checked family that `settings` name; `own` is the object if it is the user's."""
    from jaxsaerl.envs.tasks import built_in_family
    from jaxsaerl.envs.tasks.checks import check_shapes, checked

    if not settings.tasks.startswith(CUSTOM):
        return checked(built_in_family(settings), settings.goal_low, settings.goal_high)
    if not hasattr(own, "simulator"):
        raise InputError(
            f"this run's family, {settings.tasks.removeprefix(CUSTOM)!r}, is made by your own "
            "code. From Python, pass it as `tasks` again (with resume_if_exists=True to train on)."
        )
    family = checked(own, settings.goal_low, settings.goal_high)
    check_shapes(family)
    return family


def read_meta_config(folder: RunFolder) -> dict[str, Any]:
    """The config.json of a run, which must be one of meta-training."""
    config = folder.read_config()
    if config["kind"] != "meta":
        raise InputError(
            f"{folder.path} holds a {config['algorithm']} run, which has no meta-trained model. "
            "Give a folder that `jaxsaerl meta-train` wrote, or use `jaxsaerl evaluate`."
        )
    return config


def prepare(algorithm: str, values: Mapping[str, Any]) -> launch.Job:
    """Check the settings of a meta-training run, and make its trainer.

    A new run gives `start_from` as a `RunFolder`, which is checked now, before anything is
    written. A resumed one gives a path, which is read only if the first step is still to come.
    """
    new_source = isinstance(values.get("start_from"), RunFolder)
    if new_source:
        values = {**values, "start_from": str(values["start_from"].path)}
    algorithm = check("algorithm", MetaAlgorithm, algorithm)
    refuse_unknown(values, RunSettings, TaskSettings, MamlSettings, PartitionSettings)
    run, tasks, maml = RunSettings.pick(values), task_settings(values), MamlSettings.pick(values)
    parts = PartitionSettings.pick(values)
    if algorithm == "maml" and parts != PartitionSettings():
        raise InputError("maml trains no specialists. Use esnps for --depth and --warm-start.")
    parts = parts.resolve(maml.iterations, pretrained=maml.start_from is not None)
    draws_weights = algorithm == "esnps" and parts.warm_start is None
    if new_source and not draws_weights and maml.initial_std != MamlSettings.initial_std:
        raise InputError("--start-from brings its own spread of actions. Leave out --initial-std.")
    maml = replace(
        maml,
        rollouts=maml.rollouts or tasks.defaults.rollouts,
        inner_rate=maml.inner_rate or tasks.defaults.inner_rate,
    )

    from jaxsaerl.compilation import enable_cache
    from jaxsaerl.meta import assemble

    enable_cache()
    family = make_family(tasks, values["tasks"])
    groups = (parts,) if algorithm == "esnps" else ()
    trainer = assemble.trainer(family, maml, parts if groups else None, run.seed)
    if (source := maml.start_from) is not None:
        trainer.first_base = cache(
            lambda: assemble.base_for(trainer, _read_policy(source, tasks), source)
        )
        if new_source:
            trainer.first_base()
    settings = flatten(run, tasks, replace(maml, chunk=trainer.sampler.play.chunk), *groups)
    protocol = {
        "horizon": family.horizon,
        "observation_size": family.simulator.observation_size,
        "action_size": family.simulator.action_size,
        "goals": trainer.regions[0].tolist(),
    }
    return launch.Job(settings, protocol, trainer)


def _read_policy(path: str, tasks: TaskSettings) -> Any:
    folder = RunFolder(path)
    source = TaskSettings.pick(read_meta_config(folder)["settings"])
    scale = source.velocity_scale
    if scale and tasks.velocity_scale not in (None, scale):
        raise InputError(f"{path} observes other velocities. Add --velocity-scale {scale:g}.")
    # Its weights on the position are still random, and would meet the largest of the inputs.
    if source.hide_position and tasks.physics and not tasks.hide_position:
        raise InputError(f"{path} has never observed its position. Add --hide-position.")
    return folder.read_policy()
