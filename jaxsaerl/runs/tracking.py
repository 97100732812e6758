"""Copies of a run's log for TensorBoard and for the user's own tracker."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from jaxsaerl.runs.folder import RunFolder

Listener = Callable[[dict[str, Any]], Any]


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
