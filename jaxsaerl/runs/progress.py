"""Following a run: progress on stderr, and copies of its log for TensorBoard and a callback."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from jaxsaerl.base.files import plain
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.fields import short_count, short_score

Listener = Callable[[dict[str, Any]], Any]
_BAR_WIDTH = 12
_BAR_SECONDS, _LOG_SECONDS = 0.2, 5.0
# The metrics worth a glance, where an algorithm has them.
_SHOWN = {
    "return_mean": "mean",
    "best_return": "best",
    "validation_return": "policy",
    "test_return": "test",
}
notices = logging.getLogger("jaxsaerl.progress")
"""Says that long work goes on. While it is disabled, no progress of any kind is shown."""


@contextmanager
def silenced(quiet: bool) -> Iterator[None]:
    before, notices.disabled = notices.disabled, notices.disabled or quiet
    try:
        yield
    finally:
        notices.disabled = before


def announce(text: str) -> None:
    if not notices.disabled:
        with suppress(OSError):
            print(text, file=sys.stderr, flush=True)


class Progress:
    """Shows lines of metrics.jsonl against a budget in `unit`, which is "frames" or "step": as a
    bar on a terminal or in a notebook, and as plain lines in a log.

    A stderr that fails is ignored: Ctrl-C also ends a `tee`, and the run has yet to be saved.
    """

    def __init__(self, unit: str, budget: int) -> None:
        self._unit, self._budget = unit, budget
        self._live: Live | None = None
        self._notebook = "ipykernel" in sys.modules and not notices.disabled
        if sys.stderr.isatty() and not self._notebook and not notices.disabled:
            console = Console(stderr=True)
            self._live = Live(Text("compiling"), console=console, redirect_stdout=False)
        self._bar = self._notebook or self._live is not None
        self._returns: dict[str, str] = {}
        self._pending = ""
        self._next_time = 0.0

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._show()
            if self._live:
                self._live.stop()
            elif self._notebook:
                print(file=sys.stderr)

    def update(self, line: Mapping[str, Any], most_seconds_left: float) -> None:
        for key, label in _SHOWN.items():
            if isinstance(value := plain(line.get(key)), float):
                self._returns[key] = f"{label} {short_score(value, 1)}"
        sides = (
            [f"{line['turn']} plays, {line['elite_from']} leads"] if "elite_from" in line else []
        )
        share, seconds = min(1.0, line[self._unit] / self._budget), max(line["seconds"], 1e-9)
        left = min(seconds * (1 - share) / max(share, 1e-18), most_seconds_left, 1e9)
        share = seconds / (seconds + max(left, 0))
        bar = ("█" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "░")
        parts = [
            bar if self._bar else f"{share:4.0%}",
            f"step {line['step']}",
            f"{short_count(line['frames'])} frames",
            f"{short_count(line['frames'] / seconds)}/s",
            f"{timedelta(seconds=round(max(left, 0)))} left",
        ]
        self._pending = "  ".join([*parts, *self._returns.values(), *sides])
        if time.monotonic() >= self._next_time:
            with suppress(OSError):
                self._show()

    def _show(self) -> None:
        if not self._pending:
            return
        if self._live:
            self._live.update(Text(self._pending))
        elif self._notebook:
            print(f"\r{self._pending:<100}", end="", file=sys.stderr, flush=True)
        else:
            announce(self._pending)
        self._pending = ""
        self._next_time = time.monotonic() + (_BAR_SECONDS if self._bar else _LOG_SECONDS)


def _tensorboard(stack: ExitStack, folder: RunFolder) -> Listener:
    from tensorboardX import SummaryWriter

    writers: list[Any] = []

    def write(line: dict[str, Any]) -> None:
        if not writers:  # Purging hides what an earlier attempt logged after its last checkpoint.
            place = str(folder.path / "tensorboard")
            writers.append(stack.enter_context(SummaryWriter(place, purge_step=line["frames"])))
        for name, value in line.items():
            if isinstance(value, int | float) and name != "frames":
                writers[0].add_scalar(name, value, line["frames"])

    return write


def listeners(
    stack: ExitStack, folder: RunFolder, seed: int, tensorboard: bool, callback: Listener | None
) -> list[Listener]:
    found = [_tensorboard(stack, folder)] if tensorboard else []
    return [*found, lambda line: callback({"seed": seed, **line})] if callback else found
