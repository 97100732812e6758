"""The one training loop: budget, tests, log, checkpoints and signals for any algorithm."""

import errno
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax

from jaxsaerl.algorithms.base import MOST_IDLE_STEPS, Algorithm, Metrics, Source
from jaxsaerl.base import files
from jaxsaerl.base.errors import RunError
from jaxsaerl.runs import checkpoint
from jaxsaerl.runs.checkpoint import Position
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.progress import Progress
from jaxsaerl.runs.signals import TESTING, Signalled, Watch
from jaxsaerl.runtime.compilation import compile_timer
from jaxsaerl.runtime.loops import Limit

_CHECKPOINT_SECONDS = 60.0
_CHECKPOINT_SHARE = 0.02
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EACCES)
_logger = logging.getLogger("jaxsaerl")


@dataclass(frozen=True)
class Plan:
    """The settings that the loop reads. The budget is in frames or in iterations (steps)."""

    frames: int | None = None
    iterations: int | None = None
    test_every: int | None = None
    max_seconds: float | None = None
    checkpoint_seconds: float | None = None
    stop_at: float | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{field.name: settings.get(field.name) for field in fields(cls)})

    def limit(self, at: Position) -> Limit:
        """What is left before the next test, which is at the budget's end or sooner."""
        steps = self.iterations - at.step if self.iterations else sys.maxsize
        frames = self.frames - at.frames if self.frames else sys.maxsize
        if self.test_every:
            frames = min(frames, self.test_every - at.frames % self.test_every)
        return Limit(steps, frames)

    def is_spent(self, at: Position) -> bool:
        return min(self.limit(at)) <= 0 or self.is_reached(at.validation_return)

    def is_reached(self, validated: float | None) -> bool:
        return self.stop_at is not None and validated is not None and validated >= self.stop_at


class _Clock:
    """Training time: the wall clock without compilation and tests."""

    def __init__(self, compiling: Callable[[], float]) -> None:
        self._compiling, self._offset = compiling, 0.0
        self.set(0.0)

    def read(self) -> float:
        return time.perf_counter() - self._compiling() + self._offset

    def set(self, seconds: float) -> None:
        self._offset += seconds - self.read()


def _lines(records: list[Metrics], at: Position, seconds: float) -> list[dict[str, Any]]:
    """The log lines of the steps after `at`, which share the time since then evenly."""
    lines, frames = [], at.frames
    for count, record in enumerate(records, 1):
        frames += int(record["frames"])
        elapsed = at.seconds + (seconds - at.seconds) * count / len(records)
        line = {"step": at.step + count, "frames": frames, "seconds": round(elapsed, 6)}
        lines.append(line | {k: v for k, v in record.items() if k not in line})
    return lines


class Run(NamedTuple):
    folder: RunFolder
    """Locked by the caller."""
    plan: Plan
    seed: int = 0
    listeners: Sequence[Callable[[dict[str, Any]], Any]] = ()
    """Each is called with every line that has been logged."""
    config: Mapping[str, Any] | None = None
    """A changed config.json, which is written only once the run is known to go on."""
    device: Any = None
    """Where its state lives, and so where it trains, if seeds have devices of their own."""


class _Track:
    """Holds one run's last whole step: `state`, `at` and the log always agree."""

    def __init__(self, algorithm: Algorithm, run: Run, source: Callable, watch: Watch) -> None:
        self.folder, self.plan, seed, self.listeners, config, device = run
        self.algorithm, self.watch, key = algorithm, watch, jax.random.key(seed)
        self.state, self.at = checkpoint.restore(run.folder, watch.call(algorithm.init, key))
        if not self.at.step and (given := source()):  # So resuming needs no source.
            self.state = watch.call(algorithm.init, key, given)
        if device:
            self.state = jax.device_put(self.state, device)
        if config:
            files.write_json(run.folder.config, config)
        self.saved_step, self._moved, self._seconds_before = self.at.step, self.at, self.at.seconds

    @property
    def limit(self) -> Limit:
        return Limit(0, 0) if self.plan.is_spent(self.at) else self.plan.limit(self.at)

    def record(self, state: Any, records: list[Metrics], elapsed: float) -> dict[str, Any]:
        """Log steps that ended after `elapsed` seconds of this invocation. Returns the last."""
        seconds, limit = max(self._seconds_before + elapsed, self.at.seconds + 1e-6), self.limit
        lines = _lines(records, self.at, seconds)
        last = lines[-1]
        validated = files.plain(last.get("validation_return"))
        due = len(lines) >= limit.steps or last["frames"] - self.at.frames >= limit.frames
        if due or self.plan.is_reached(validated):
            last |= self._test(state)
        self.folder.log(lines)
        self.state = state
        self.at = Position(
            last["step"], last["frames"], last["seconds"], last.get("test_return"), validated
        )
        for listen, line in product(self.listeners, lines):
            listen(files.plain(line))
        if self.at.frames > self._moved.frames:
            self._moved = self.at
        elif self.at.step - self._moved.step >= MOST_IDLE_STEPS:
            raise RunError(
                f"no frame has been played since step {self._moved.step}, because every policy's "
                "first action is NaN or infinite. Train again with smaller weights or steps."
            )
        return last

    def _test(self, state: Any) -> dict[str, float]:
        tested = self.watch.call(self.algorithm.test, state, doing=TESTING)
        if failed := tested.get("test_failed"):
            _logger.warning("%d test episodes met NaN or infinity, and are left out.", failed)
        return tested

    def save(self) -> None:
        if self.at.step > self.saved_step:
            checkpoint.save(self.folder, self.state, self.at)
            self.saved_step = self.at.step
        if self.at.step and (policy := self.algorithm.saved(self.state)):
            self.folder.write_policy(policy)

    def summarise(self) -> dict[str, Any]:
        """A stop on time is tested here and not in the log, which must not depend on timing."""
        at = self.at
        tested = at.test_return
        if tested is None:
            tested = self._test(self.state)["test_return"]
        return {
            "finished": self.plan.is_spent(at),
            "steps": at.step,
            "frames": at.frames,
            "seconds": at.seconds,
            "frames_per_second": at.frames / at.seconds,
            "test_return": tested,
        }


class _Schedule:
    """When the tracks are next saved: rarely enough that it takes little of the time."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._next = seconds, seconds or _CHECKPOINT_SECONDS

    def save_if_due(self, tracks: Sequence[_Track], elapsed: float, clock: _Clock) -> None:
        if elapsed >= self._next:
            for track in tracks:
                track.save()
            now = clock.read()
            pause = max(_CHECKPOINT_SECONDS, (now - elapsed) / _CHECKPOINT_SHARE)
            self._next = now + (self._seconds or pause)


@contextmanager
def _saving_on_failure(tracks: Sequence[_Track]) -> Iterator[None]:
    """Neither a signal nor an error need cost the whole steps."""
    try:
        yield
    except (Signalled, Exception) as error:
        if getattr(error, "errno", None) not in _DISK_FAULTS:
            for track in tracks:
                track.save()
        if isinstance(error, Signalled):
            _logger.warning("Stopped; `resume` goes on after step %d.", tracks[0].at.step)
        raise


def run(
    algorithm: Algorithm, runs: Sequence[Run], source: Callable[[], Source | None] = lambda: None
) -> list[dict[str, Any]]:
    """Train runs that differ only in their seeds, each from its newest checkpoint on, and return
    their summaries."""
    plan = runs[0].plan
    unit = ("frames", plan.frames) if plan.frames else ("step", plan.iterations or 1)
    deadline, schedule = plan.max_seconds or math.inf, _Schedule(plan.checkpoint_seconds)
    with Watch() as watch, closing(algorithm), compile_timer() as compiling:
        tracks = [_Track(algorithm, one, source, watch) for one in runs]
        for track in tracks:
            if track.limit.steps:
                track.folder.summary.unlink(missing_ok=True)
        with _saving_on_failure(tracks):
            with Progress(*unit) as progress:
                clock, elapsed = _Clock(compiling), 0.0
                while elapsed < deadline and any(track.limit.steps for track in tracks):
                    schedule.save_if_due(tracks, elapsed, clock)
                    states, limits = zip(*((t.state, t.limit) for t in tracks), strict=True)
                    doing = f"on step {tracks[0].at.step + 1}"
                    results = watch.call(algorithm.advance, states, limits, doing=doing)
                    elapsed, pairs = max(clock.read(), 1e-6), zip(tracks, results, strict=True)
                    lines = [t.record(state, rows, elapsed) for t, (state, rows) in pairs if rows]
                    if any("test_return" in line for line in lines):
                        clock.set(elapsed)
                    progress.update(min(lines, key=itemgetter("frames")), deadline - elapsed)
            for track in tracks:
                track.save()
            summaries = [files.plain(track.summarise()) for track in tracks]
        for track, summary in zip(tracks, summaries, strict=True):
            files.write_json(track.folder.summary, summary)
    return [x | {"folder": str(t.folder.path)} for t, x in zip(tracks, summaries, strict=True)]
