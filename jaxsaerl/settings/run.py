"""Settings of the training loop, whatever the algorithm."""

from dataclasses import dataclass
from typing import Annotated

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings.fields import Count, Frames, Range, Seed, Settings

_EPISODES_TO_STOP, _EPISODES_TO_KEEP_A_START = 12, 4


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """What every run has."""

    seed: Seed = 0
    """All of the run's randomness derives from this."""
    max_seconds: float | None = None
    """Stop after the step that passes this much training time; `resume` goes on from there."""
    checkpoint_seconds: float | None = None
    """Time between checkpoints. By default 60 s, or longer if saving would take over 2%."""


@dataclass(frozen=True, kw_only=True)
class BudgetSettings(Settings):
    """How long a run on one environment lasts, and when it is tested."""

    frames: Frames
    """Training frames, such as 10M or 1e7. On Atari an action takes four."""
    schedule_frames: Frames | None = None
    """Frames over which schedules run. By default the budget that the run began with."""
    test_every: Frames | None = None
    """Frames between tests. By default only the last step is tested."""
    test_episodes: int = 30
    """Episodes in a test. They are not counted, and never choose a policy."""
    start_from: str | None = None
    """A run whose policy this one starts as, with its network and normalisation."""


@dataclass(frozen=True, kw_only=True)
class EliteSettings(Settings):
    """Which policy a run reports."""

    validation_episodes: Count | None = None
    """Keep the policy that scores highest over this many more episodes, which are counted, and
    report it if the latest is worse. By default 4 to 20 for saerl, 10 for NCS on Atari, 12 with
    --stop-at and 4 with --start-from. Otherwise 0: the last policy is reported, or in a kept
    population the fittest."""
    stop_at: Annotated[float, Range(-1e30, 1e30)] | None = None
    """End the run once a policy's mean return in validation reaches this."""

    def resolved_episodes(self, started: bool = False) -> int:
        """A run that has `started` from another's policy must not save a worse one."""
        if self.stop_at is None and self.validation_episodes is None:
            return _EPISODES_TO_KEEP_A_START * started
        if self.stop_at is None:
            return self.validation_episodes or 0
        if self.validation_episodes == 0:
            raise InputError(
                "--stop-at reads validation, and this run has --validation-episodes 0. Train with "
                "more, or leave --stop-at out."
            )
        return self.validation_episodes or _EPISODES_TO_STOP
