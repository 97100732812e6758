"""Settings of `meta-train goal-search`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings import learner, meta
from jaxsaerl.settings.fields import Frames, Settings, flag, flatten, names, refuse_unknown
from jaxsaerl.settings.run import RunSettings

NAME = "goal-search"


@dataclass(frozen=True, kw_only=True)
class GoalSearchSettings(Settings):
    """goal-search."""

    frames: Frames
    """Training frames, such as 200k."""
    schedule_frames: Frames | None = None
    """Frames over which the learning rate falls. By default the budget that the run began with."""
    test_every: Frames | None = None
    """Frames between tests. By default only the last step is tested."""
    hidden: tuple[int, ...] = (128, 128)
    """Widths of the policy's ReLU layers."""


GROUPS: tuple[type[Settings], ...] = (
    *(meta.TaskSettings, GoalSearchSettings, RunSettings, learner.OffPolicySettings),
    *(learner.ActorCriticSettings, learner.CriticSettings, learner.CriticNetworkSettings),
)
# The bodies' steps are short, so neighbouring ones are alike and need fewer updates than sac's.
PRESET: dict[str, Any] = {"replay_size": 500_000}
PRESET |= {"num_envs": 8, "critic_updates": 0.5, "batch_size": 128, "actor_delay": 2}


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in sorted(given.keys() & {*names(*meta.GROUPS)} - {*names(*GROUPS)}):
        fix = "Give --frames" if name == "iterations" else "Leave it out"
        raise InputError(f"{flag(name)} is for maml and esnps, not {NAME}. {fix}.")
    refuse_unknown(given, *GROUPS)
    values = flatten(*(group.pick({**PRESET, **given}) for group in GROUPS))
    tasks = meta.TaskSettings.pick(values).resolve()
    hidden = given.get("hide_position", tasks.physics is not None)
    return values | flatten(tasks) | {"hide_position": hidden}
