"""Adapting a meta-trained run: to held-out tasks for a score, or to one goal for its policy."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import goal_search, own
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import flatten, refuse_unknown
from jaxsaerl.settings.meta import (
    NEED_SPECIALISTS,
    AdaptSettings,
    MamlSettings,
    MetaTestSettings,
    TaskSettings,
)
from jaxsaerl.settings.run import DeviceSettings

if TYPE_CHECKING:
    from jaxsaerl.envs.families import TaskFamily
    from jaxsaerl.meta.models import AdaptedPolicy
    from jaxsaerl.meta.tester import Tester


def meta_test(
    folder: str | os.PathLike[str], *, tasks: "TaskFamily | str | None" = None, **settings: Any
) -> dict[str, Any]:
    """Adapt a run's models to held-out tasks, and report the returns and the cost.

    Args:
        folder: A folder that `meta_train` wrote.
        tasks: The family again, if the run was trained on your own.
        **settings: Any option of `jaxsaerl meta-test`, such as `method="esnps"`.

    Returns:
        What `jaxsaerl meta-test --json` prints. `returns` holds the mean return on fresh rollouts
        after 0, 1, 2, ... steps, and `intervals` half the width of each one's 95% interval.
        `episode_lengths` and `blown_up` describe those rollouts. For a best of many,
        `selected_returns` and `selected_intervals` are from the rollouts that chose the winners.

        One task's cost is `gradient_steps`, `episodes` and `frames`, and `step_episodes` has the
        episodes up to each step. Rollouts that only measure are not counted. By task there are
        `goals`, `task_returns`, `task_measures` (mean outcomes), and `task_alphas` or `codes`.
        maml-long adds the `tuning` of its rate, and goal-search its `oracle_return`.
    """
    refuse_unknown(settings, MetaTestSettings, DeviceSettings)
    test, devices = MetaTestSettings.pick(for_run(folder, settings)), DeviceSettings.pick(settings)

    from jaxsaerl.runtime import hardware

    with hardware.using(devices):
        return held_out(open_tester(folder, tasks, test, test.test_tasks), test)


def for_run(folder: str | os.PathLike[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, whose method is by default the run's own."""
    searches = RunFolder(folder).read_meta_config()["algorithm"] == goal_search.NAME
    return {"method": goal_search.NAME if searches else AdaptSettings.method, **settings}


def shared_by(test: MetaTestSettings) -> MetaTestSettings:
    """What one tester fixes: tests that agree in this can run on the same one."""
    free = ("method", "alpha", "delta", "noise", "sigma", "episodes")
    usual = {name: getattr(MetaTestSettings, name) for name in free}
    return test if test.method == goal_search.NAME else replace(test, **usual)


def held_out(tester: "Tester", test: MetaTestSettings) -> dict[str, Any]:
    """The result of `meta_test`. Methods run on one tester share their common steps."""
    physics = {"physics": tester.tasks.physics, "pipeline": tester.tasks.pipeline}
    settings = flatten(replace(test, rollouts=tester.rollouts)) | physics
    return files.plain({"tasks": tester.tasks.tasks, **settings, **tester.test(test)})


def adapt(
    folder: str | os.PathLike[str],
    goal: ArrayLike | None = None,
    *,
    env: Any = None,
    tasks: "TaskFamily | str | None" = None,
    **settings: Any,
) -> "AdaptedPolicy":
    """Adapt a run to one task, and return the best policy that this saw. Its `save` writes it.

    Args:
        folder: A folder that `meta_train` wrote.
        goal: A goal of the run's family, such as a point, or a velocity in m/s. On the direction
            families 0 means backward, and 2 forward. The method never sees it.
        env: For a goal-search run, in place of a goal: any environment with the same spaces.
        tasks: The family again, if the run was trained on your own.
        **settings: Any option of `jaxsaerl meta-test` but `test_tasks`.
    """
    refuse_unknown(settings, AdaptSettings, DeviceSettings)
    how, devices = AdaptSettings.pick(for_run(folder, settings)), DeviceSettings.pick(settings)
    if (goal is None) == (env is None):
        raise InputError("give the task to adapt to: either --goal or --env.")
    if env is not None and how.method != goal_search.NAME:
        raise InputError(
            "only a goal-search run adapts to an --env. Give a --goal, or train with goal-search."
        )
    if env is not None and (how.physics or how.pipeline):
        raise InputError("an --env brings its own physics. Leave out --physics and --pipeline.")
    played = None if env is None else EnvSettings(**own.adopt({"env": env})).canonical()

    from jaxsaerl.runtime import hardware

    with hardware.using(devices):
        tester = open_tester(folder, tasks, how, 1, with_family=played is None)
        if played is None:
            return tester.adapt(goal, how)
        return tester.adapt_to(played, RunFolder(folder).read_config()["protocol"]["horizon"], how)


def open_tester(
    path: str | os.PathLike[str],
    family: "TaskFamily | str | None",
    how: AdaptSettings,
    count: int,
    with_family: bool = True,
) -> "Tester":
    """Load a run's models, and check that they can adapt to `count` tasks as `how` says."""
    folder = RunFolder(path)
    config, searches = folder.read_meta_config(), how.method == goal_search.NAME
    saved = own.supply(config["settings"], {"tasks": family})
    if searches != (config["algorithm"] == goal_search.NAME):
        raise InputError(
            f"{folder.path} was trained by {config['algorithm']}, so it cannot adapt by "
            f"{how.method}. Leave out --method."
        )
    policy = folder.read_policy()
    saved |= {x: v for x in ("goal_low", "goal_high") if (v := getattr(how, x, None)) is not None}
    if how.method in NEED_SPECIALISTS:
        _require_specialists(folder, how.method, saved, policy.arrays["iterations"])
    if how.physics or how.pipeline:
        same = how.physics == saved["physics"]
        pipeline = how.pipeline or (saved["pipeline"] if same else None)
        kept = saved["substeps"] if pipeline == saved["pipeline"] else None
        saved = {**saved, "physics": how.physics, "pipeline": pipeline, "substeps": kept}
    tasks = TaskSettings.pick(saved).resolve()

    from jaxsaerl.algorithms.meta import make_family
    from jaxsaerl.meta.models import open_models
    from jaxsaerl.meta.tester import Tester
    from jaxsaerl.runtime.compilation import enable_cache

    enable_cache()
    training = None if searches else MamlSettings.pick(saved)
    if training and training.rollouts:
        rollouts = how.rollouts or training.rollouts * tasks.defaults.test_multiple
        if rollouts != training.rollouts:
            training = replace(training, rollouts=rollouts, chunk=None)
    made = make_family(tasks) if with_family else None
    return Tester(made, open_models(policy, made, folder.path), tasks, training, how, count)


def _require_specialists(
    folder: RunFolder, method: str, saved: Mapping[str, Any], iterations: Any
) -> None:
    if len(iterations) == 1:
        raise InputError(
            f"--method {method} needs specialists, and {folder.path} has only a base model. Train "
            f"them with `jaxsaerl meta-train esnps --tasks {saved['tasks']}` (--start-from and "
            "--warm-start reuse this base), or use --method maml or psne."
        )
    if not iterations[1:].all():
        raise InputError(
            f"--method {method} needs specialists, and {folder.path} has not yet trained them "
            f"all. Finish it with `jaxsaerl resume {folder.path}`."
        )


def parse_goal(goal: Any) -> Any:
    """A goal, which the command line gives as text. Only its family knows the right shape."""
    with suppress(TypeError, ValueError):
        values = np.asarray(goal.split(",") if isinstance(goal, str) else goal, float)
        if np.isfinite(values).all():
            return values.squeeze().tolist()
    raise InputError(f"--goal must be finite numbers, such as 1.5 or 0.3,-0.2, not {goal!r}.")
