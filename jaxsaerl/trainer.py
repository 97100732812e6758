"""What an algorithm offers the training loop."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

State = TypeVar("State")


class Limit(NamedTuple):
    """How far `advance` may go: it returns, at the latest, with the step that reaches either."""

    steps: int
    frames: int


class Record(NamedTuple):
    """One finished step."""

    frames: int
    """Frames that this step used."""
    metrics: Mapping[str, Any]
    """Numbers or small arrays. Whatever is not finite is logged as null."""


class SavedPolicy(NamedTuple):
    """A policy as plain data, independent of any library's state classes."""

    description: Mapping[str, Any]
    """JSON that says which network the arrays fill."""
    arrays: Mapping[str, np.ndarray]


class Trainer(Protocol[State]):
    """An algorithm bound to its environment. Its state is an immutable pytree of arrays.

    Randomness derives from the seed and `step`, and whatever a trainer caches outside its
    state must be recoverable from them: that is what makes resuming exact.

    One whose steps are compiled also has `blocks` and `begin`, with which many seeds can advance
    in one call: see `jaxsaerl.blocks`.
    """

    def init(self) -> State:
        """The state before the first step. It uses no frames, and is the checkpoint's template."""

    def advance(self, state: State, step: int, limit: Limit) -> tuple[State, list[Record]]:
        """Take one or more steps after the first `step`. How many must not change the results."""

    def test(self, state: State) -> float:
        """The current policy's mean return on episodes that training never sees."""

    def policy(self, state: State) -> SavedPolicy:
        """The current policy. Runs nothing on the device, which a dropped step may still hold."""

    def for_seed(self, seed: int) -> "Trainer[State]":
        """The trainer of the same run with another seed, which compiles nothing again."""

    def close(self) -> None:
        """Free the simulators, and make a step under way on another thread end soon."""
