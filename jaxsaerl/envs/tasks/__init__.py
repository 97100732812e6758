"""Families of tasks for meta-RL. A simulator is imported only when a family needs it."""

from dataclasses import replace

from jaxsaerl.envs.tasks.family import TaskFamily
from jaxsaerl.envs.tasks.locomotion import BODIES, locomotion, weak_leg
from jaxsaerl.envs.tasks.navigation import NAVIGATION
from jaxsaerl.settings.meta import WEAK_LEG, TaskSettings


def built_in_family(settings: TaskSettings) -> TaskFamily:
    """The family that resolved `settings` name, with its own range of goals."""
    if settings.tasks == NAVIGATION.name:
        return NAVIGATION
    assert settings.velocity_scale is not None
    body = replace(
        BODIES[settings.tasks.split("-")[0]],
        velocity_scale=settings.velocity_scale,
        hide_position=settings.hide_position,
    )
    if settings.pipeline is None:
        from jaxsaerl.envs.tasks.mujoco_body import mujoco_simulator

        return locomotion(settings.tasks, body, mujoco_simulator(body))
    from jaxsaerl.envs.tasks.brax_body import brax_simulator

    make = weak_leg if settings.tasks == WEAK_LEG else locomotion
    return make(settings.tasks, body, brax_simulator(body, settings.pipeline, settings.substeps))
