"""Adapting a meta-trained run: to held-out tasks for a score, or to one goal for its policy."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from jaxsaerl.errors import InputError
from jaxsaerl.runs import files
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.meta import make_family, read_meta_config, task_settings
from jaxsaerl.settings.fields import flatten, refuse_unknown
from jaxsaerl.settings.meta import AdaptSettings, MamlSettings, MetaTestSettings

if TYPE_CHECKING:
    from jaxsaerl.envs.tasks.family import TaskFamily
    from jaxsaerl.meta.tester import AdaptedPolicy, Tester

_NEED_SPECIALISTS = ("esnps", "esnps-simple", "best-specialist")


def meta_test(
    folder: str | os.PathLike[str], *, tasks: "TaskFamily | None" = None, **settings: Any
) -> dict[str, Any]:
    """Adapt a run's models to held-out tasks, and report the returns and the cost.

    Args:
        folder: A folder that `meta_train` wrote.
        tasks: The family again, if the run was trained on your own.
        **settings: Any option of `jaxsaerl meta-test`, such as `method="esnps"`.

    Returns:
        What `jaxsaerl meta-test --json` prints. `returns` holds the mean return on fresh rollouts
        after 0, 1, 2, ... steps, and `intervals` half the width of each one's 95% interval.
    """
    refuse_unknown(settings, MetaTestSettings)
    test = MetaTestSettings.pick(settings)
    return held_out(open_tester(folder, tasks, test, test.test_tasks), test)


def held_out(tester: "Tester", test: MetaTestSettings) -> dict[str, Any]:
    """The result of `meta_test`. Methods run on one tester share their common steps."""
    physics = {"physics": tester.tasks.physics, "pipeline": tester.tasks.pipeline}
    settings = flatten(replace(test, rollouts=tester.training.rollouts)) | physics
    return files.plain({"tasks": tester.tasks.tasks, **settings, **tester.test(test)})


def adapt(
    folder: str | os.PathLike[str],
    goal: ArrayLike,
    *,
    tasks: "TaskFamily | None" = None,
    **settings: Any,
) -> "AdaptedPolicy":
    """Adapt a run's models to one goal, and return the policy.

    Args:
        folder: A folder that `meta_train` wrote.
        goal: A goal of the run's family, such as a point, or a velocity in m/s. On the direction
            families 0 means backward, and 2 forward.
        tasks: The family again, if the run was trained on your own.
        **settings: Any option of `jaxsaerl meta-test` but `test_tasks`.
    """
    refuse_unknown(settings, AdaptSettings)
    how = AdaptSettings.pick(settings)
    return open_tester(folder, tasks, how, 1).adapt(goal, how)


def open_tester(
    path: str | os.PathLike[str], own: "TaskFamily | None", how: AdaptSettings, count: int
) -> "Tester":
    """Load a run's models, and check that they can adapt to `count` tasks as `how` says."""
    folder = RunFolder(path)
    saved, policy = read_meta_config(folder)["settings"], folder.read_policy()
    if how.method in _NEED_SPECIALISTS:
        _require_specialists(folder, how.method, saved, policy.arrays["iterations"])
    if how.physics or how.pipeline:
        same = how.physics == saved["physics"]
        pipeline = how.pipeline or (saved["pipeline"] if same else None)
        saved = {**saved, "physics": how.physics, "pipeline": pipeline}
    tasks, training = task_settings(saved), MamlSettings.pick(saved)
    if own is not None and task_settings({"tasks": own}).tasks != tasks.tasks:
        raise InputError(f"{folder.path} was trained on {tasks.tasks}. Pass that family or none.")
    assert training.rollouts is not None
    rollouts = how.rollouts or training.rollouts * tasks.defaults.test_multiple
    if rollouts != training.rollouts:
        training = replace(training, rollouts=rollouts, chunk=None)

    from jaxsaerl.compilation import enable_cache
    from jaxsaerl.meta.assemble import require_fit
    from jaxsaerl.meta.saved import unpack
    from jaxsaerl.meta.tester import Tester

    enable_cache()
    family, models = make_family(tasks, own), unpack(policy)
    require_fit(models, family, folder.path)
    return Tester(family, models, tasks, training, how, count)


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
