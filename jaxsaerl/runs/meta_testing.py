"""Adapting a meta-trained run: to held-out tasks for a score, or to one goal for its policy."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from jaxsaerl.base.errors import InputError
from jaxsaerl.runs import files
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import own
from jaxsaerl.settings.fields import flatten, refuse_unknown
from jaxsaerl.settings.launch import DeviceSettings
from jaxsaerl.settings.meta import (
    NEED_SPECIALISTS,
    AdaptSettings,
    MamlSettings,
    MetaTestSettings,
    TaskSettings,
)

if TYPE_CHECKING:
    from jaxsaerl.envs.tasks.family import TaskFamily
    from jaxsaerl.meta.tester import AdaptedPolicy, Tester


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
    """
    refuse_unknown(settings, MetaTestSettings, DeviceSettings)
    test, devices = MetaTestSettings.pick(settings), DeviceSettings.pick(settings)
    RunFolder(folder).read_meta_config()  # A mistake need not wait for JAX.

    from jaxsaerl.runtime import hardware

    with hardware.using(devices):
        return held_out(open_tester(folder, tasks, test, test.test_tasks), test)


def shared_by(test: MetaTestSettings) -> MetaTestSettings:
    """What one tester fixes: tests that agree in this can run on the same one."""
    free = ("method", "alpha", "delta", "noise", "sigma")
    return replace(test, **{name: getattr(MetaTestSettings, name) for name in free})


def held_out(tester: "Tester", test: MetaTestSettings) -> dict[str, Any]:
    """The result of `meta_test`. Methods run on one tester share their common steps."""
    physics = {"physics": tester.tasks.physics, "pipeline": tester.tasks.pipeline}
    settings = flatten(replace(test, rollouts=tester.training.rollouts)) | physics
    return files.plain({"tasks": tester.tasks.tasks, **settings, **tester.test(test)})


def adapt(
    folder: str | os.PathLike[str],
    goal: ArrayLike,
    *,
    tasks: "TaskFamily | str | None" = None,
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
    refuse_unknown(settings, AdaptSettings, DeviceSettings)
    how, devices = AdaptSettings.pick(settings), DeviceSettings.pick(settings)

    from jaxsaerl.runtime import hardware

    with hardware.using(devices):
        return open_tester(folder, tasks, how, 1).adapt(goal, how)


def open_tester(
    path: str | os.PathLike[str], family: "TaskFamily | str | None", how: AdaptSettings, count: int
) -> "Tester":
    """Load a run's models, and check that they can adapt to `count` tasks as `how` says."""
    folder = RunFolder(path)
    saved = own.supply(folder.read_meta_config()["settings"], {"tasks": family})
    policy = folder.read_policy()
    if how.method in NEED_SPECIALISTS:
        _require_specialists(folder, how.method, saved, policy.arrays["iterations"])
    if how.physics or how.pipeline:
        same = how.physics == saved["physics"]
        pipeline = how.pipeline or (saved["pipeline"] if same else None)
        saved = {**saved, "physics": how.physics, "pipeline": pipeline}
    tasks, training = TaskSettings.pick(saved).resolve(), MamlSettings.pick(saved)
    assert training.rollouts is not None
    rollouts = how.rollouts or training.rollouts * tasks.defaults.test_multiple
    if rollouts != training.rollouts:
        training = replace(training, rollouts=rollouts, chunk=None)

    from jaxsaerl.meta.assemble import require_fit
    from jaxsaerl.meta.saved import unpack
    from jaxsaerl.meta.tester import Tester
    from jaxsaerl.runs.meta import make_family
    from jaxsaerl.runtime.compilation import enable_cache

    enable_cache()
    made, models = make_family(tasks), unpack(policy)
    require_fit(models, made, folder.path)
    return Tester(made, models, tasks, training, how, count)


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
