"""Settings of the training loop, whatever the algorithm, and of how one invocation runs it.

The latter are not saved, so a run may go on in another way.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings.fields import AUTO, Count, Frames, Range, Seed, Settings, check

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
    schedule_frames: Frames = AUTO
    """Frames over which schedules run. By default the budget that the run began with."""
    test_every: Frames | None = None
    """Frames between tests. By default only the last step is tested."""
    test_episodes: int = 30
    """Episodes in a test. They are not counted, and never choose a policy."""
    start_from: str | None = None
    """A run whose policy this one starts as, with its network and normalisation."""

    @property
    def planned_frames(self) -> int:
        """The budget, or the schedule if that is longer."""
        return max(self.frames, self.schedule_frames or 0)


@dataclass(frozen=True, kw_only=True)
class EliteSettings(Settings):
    """Which policy a run reports."""

    validation_episodes: Count = AUTO
    """Keep the policy that scores highest over this many more episodes, which are counted, and
    report it if the latest is worse. By default up to 10 for NCS, dqn and saerl on Atari, 12 with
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


MOST_RUNS = 100_000


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """The hardware."""

    device: Literal["cpu", "gpu", "tpu"] | None = None
    """By default an accelerator, if JAX finds one."""
    devices: int | None = None
    """How many of this machine's to use. By default all."""


@dataclass(frozen=True, kw_only=True)
class LocalSettings(DeviceSettings):
    """The hardware, and other logs."""

    seeds_at_once: int | None = None
    """Seeds that train together. By default as many as fit the accelerators, and on a CPU one, or
    enough to fill its cores with EnvPool's environments."""
    tensorboard: bool = False
    """Also log to tensorboard/ in the run's folder."""
    quiet: bool = False
    """Show no progress. Warnings and results still show."""


@dataclass(frozen=True, kw_only=True)
class LaunchSettings(LocalSettings):
    """The hardware, and other logs."""

    distributed: bool = False
    """Share the run among a job's processes, which all give the same command. Slurm and TPU VMs
    need no more; elsewhere add the next three."""
    coordinator: str | None = None
    """HOST:PORT of process 0."""
    processes: Annotated[int, Range(1, 2**20)] | None = None
    """How many processes share the run."""
    process: Annotated[int, Range(0, 2**20)] | None = None
    """This one's number, from 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [value is not None for value in (self.coordinator, self.processes, self.process)]
        if any(given) and not (all(given) and self.distributed):
            raise InputError(
                "--coordinator, --processes and --process go together, with --distributed."
            )
        if self.distributed and (self.seeds_at_once or 1) > 1:
            raise InputError("--distributed trains seeds in turn. Leave out --seeds-at-once.")
        if self.coordinator is not None:
            port = re.fullmatch(r".+:(\d{1,5})", self.coordinator)
            if not port or not 0 < int(port[1]) < 2**16:
                raise InputError(f"--coordinator must be HOST:PORT, not {self.coordinator!r}.")
        if self.processes and (self.process or 0) >= self.processes:
            raise InputError(f"--process counts from 0, so it must be below {self.processes}.")


def parse_seeds(given: Any) -> list[int]:
    """The seeds that "0-31", "1,3,10-12", one number or several stand for."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    seeds: list[int] = []
    for item in given if several else str(given).split(","):
        span = re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", str(item))
        first, last = (check("seeds", Seed, end) for end in (span.groups() if span else [item] * 2))
        if last < first:
            raise InputError(f"--seeds {item} runs backward. Use {last}-{first}.")
        if len(seeds) + last - first >= MOST_RUNS:
            raise InputError(f"--seeds names more than {MOST_RUNS:,} runs. Give fewer.")
        seeds += range(first, last + 1)
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"--seeds must name at least one seed, and each once, not {given!r}.")
    return seeds
