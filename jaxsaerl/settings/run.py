"""Settings of the training loop, whatever the algorithm."""

from dataclasses import dataclass

from jaxsaerl.settings.fields import Frames, Seed, Settings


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
