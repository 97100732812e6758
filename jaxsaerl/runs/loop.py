"""The one training loop: budget, tests, log, checkpoints and signals for any trainer."""

import logging
import math
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, fields
from typing import Any, Self

import jax

from jaxsaerl.compilation import compile_timer
from jaxsaerl.errors import StalledError
from jaxsaerl.runs import checkpoint, files
from jaxsaerl.runs.checkpoint import Position
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.progress import Progress
from jaxsaerl.runs.signals import Signalled, Watch
from jaxsaerl.trainer import Limit, Record, Trainer

_CHECKPOINT_SECONDS = 60.0
_CHECKPOINT_SHARE = 0.02
_MOST_IDLE_STEPS = 100
_logger = logging.getLogger("jaxsaerl")


@dataclass(frozen=True)
class Plan:
    """The settings that the loop reads. The budget is in frames or in iterations (steps)."""

    frames: int | None = None
    iterations: int | None = None
    test_every: int | None = None
    max_seconds: float | None = None
    checkpoint_seconds: float | None = None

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
        return min(self.limit(at)) <= 0


class _Clock:
    """Training time: the wall clock without compilation and tests."""

    def __init__(self, seconds: float, compiling: Callable[[], float]) -> None:
        self._compiling, self._offset = compiling, 0.0
        self.set(seconds)

    def read(self) -> float:
        return time.perf_counter() - self._compiling() + self._offset

    def set(self, seconds: float) -> None:
        self._offset += seconds - self.read()


def _lines(records: list[Record], at: Position, seconds: float) -> list[dict[str, Any]]:
    """The log lines of the steps after `at`, which share the time since then evenly."""
    lines, frames = [], at.frames
    for count, record in enumerate(records, 1):
        frames += int(record.frames)
        elapsed = at.seconds + (seconds - at.seconds) * count / len(records)
        line = {"step": at.step + count, "frames": frames, "seconds": round(elapsed, 6)}
        lines.append({**line, **record.metrics})
    return lines


class _Loop:
    """Holds the last whole step: `state`, `at` and the log always agree."""

    def __init__(self, trainer: Trainer, folder: RunFolder, plan: Plan, watch: Watch) -> None:
        self.trainer, self.folder, self.plan, self.watch = trainer, folder, plan, watch
        self.state, self.at = checkpoint.restore(folder, watch.call(trainer.init))
        self.saved_step = self.at.step

    def train(self, clock: _Clock, progress: Progress) -> None:
        deadline = self.at.seconds + (self.plan.max_seconds or math.inf)
        next_save = self.at.seconds + (self.plan.checkpoint_seconds or _CHECKPOINT_SECONDS)
        moved = self.at
        while not self.plan.is_spent(self.at):
            line = self._advance(clock)
            if self.at.frames > moved.frames:
                moved = self.at
            elif self.at.step - moved.step >= _MOST_IDLE_STEPS:
                raise StalledError(
                    f"no frame has been played since step {moved.step}, because every policy's "
                    "first action is NaN or infinite. Train again with smaller weights or steps."
                )
            progress.update(line, deadline - self.at.seconds)
            if self.at.seconds >= deadline:
                return
            if self.at.seconds >= next_save:
                self.save()
                now = clock.read()
                pause = max(_CHECKPOINT_SECONDS, (now - self.at.seconds) / _CHECKPOINT_SHARE)
                next_save = now + (self.plan.checkpoint_seconds or pause)

    def _advance(self, clock: _Clock) -> dict[str, Any]:
        limit = self.plan.limit(self.at)
        state, records = self.watch.call(
            lambda: jax.block_until_ready(self.trainer.advance(self.state, self.at.step, limit))
        )
        lines = _lines(records, self.at, max(clock.read(), self.at.seconds + 1e-6))
        last = lines[-1]
        if len(lines) >= limit.steps or last["frames"] - self.at.frames >= limit.frames:
            last["test_return"] = self.watch.call(self.trainer.test, state)
            clock.set(last["seconds"])
        size = self.folder.log(lines)
        self.state = state
        self.at = Position(
            last["step"], last["frames"], last["seconds"], size, last.get("test_return")
        )
        return last

    def save(self) -> None:
        if self.at.step > self.saved_step:
            checkpoint.save(self.folder, self.state, self.at)
            self.saved_step = self.at.step
        if self.at.step:
            self.folder.write_policy(self.trainer.policy(self.state))

    def summarise(self) -> dict[str, Any]:
        """A stop on time is tested here and not in the log, which must not depend on timing."""
        at = self.at
        tested = at.test_return
        if tested is None:
            tested = self.watch.call(self.trainer.test, self.state)
        return {
            "finished": self.plan.is_spent(at),
            "steps": at.step,
            "frames": at.frames,
            "seconds": at.seconds,
            "frames_per_second": at.frames / at.seconds,
            "test_return": tested,
        }


def run(trainer: Trainer, folder: RunFolder, plan: Plan) -> dict[str, Any]:
    """Train in a locked folder from its newest checkpoint on, and return the summary."""
    unit = ("frames", plan.frames) if plan.frames else ("step", plan.iterations or 1)
    with Watch() as watch, closing(trainer), compile_timer() as compiling:
        loop = _Loop(trainer, folder, plan, watch)
        if not plan.is_spent(loop.at):
            folder.summary.unlink(missing_ok=True)
        try:
            with Progress(*unit) as progress:
                loop.train(_Clock(loop.at.seconds, compiling), progress)
            loop.save()
            summary = files.plain(loop.summarise())
        except Signalled:
            loop.save()
            _logger.warning("Stopped; `resume` goes on after step %d.", loop.at.step)
            raise
        except OSError:
            raise
        except Exception:  # Such as a simulator's fault, which need not cost the whole steps.
            loop.save()
            raise
        files.write_json(folder.summary, summary)
    return summary
