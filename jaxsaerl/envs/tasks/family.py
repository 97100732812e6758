"""A family of tasks: one simulator, and goals that change only the reward and the end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

Outcome = Mapping[str, jax.Array]
"""What one step did, for the reward to read. Scalar entries are averaged into test results."""

Region = np.ndarray
"""A set of goals. For the default sampler and split it is a box, [low, high]: [2] or [2, G]."""


@dataclass(frozen=True)
class Simulator:
    """One episode as pure JAX functions. `step` receives actions already clipped to ±1."""

    action_size: int
    reset: Callable[[jax.Array], tuple[Any, jax.Array]]
    """A key to (state, observation [O])."""
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array, Outcome]]
    """(state, action [A]) to (state, observation [O], outcome)."""
    block: int = 0
    """For a costly `step`: a CPU steps this many episodes at a time, and skips ended ones."""

    @cached_property
    def observation_size(self) -> int:
        """O, found without running anything."""
        return int(jax.eval_shape(self.reset, jax.random.key(0))[1].shape[0])


class Pool(Protocol):
    """N episodes stepped from the host. A state is a vector of S values."""

    def reset(self) -> np.ndarray:
        """Start all N anew, and return their states [N, S]."""

    def step(self, actions: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Step the n episodes `ids`: their states [n, S], and whether each has ended [n]."""


@dataclass(frozen=True)
class PooledSimulator:
    """A simulator outside JAX, with pure functions that read its states."""

    action_size: int
    observation_size: int
    open: Callable[[list[int]], Pool]
    """One seed for each episode, to a pool."""
    observe: Callable[[jax.Array], jax.Array]
    outcome: Callable[[jax.Array, jax.Array], Outcome]
    """The states before and after a step, to what it did."""


def uniform(key: jax.Array, region: jax.Array) -> jax.Array:
    """A goal drawn evenly from the box `region`."""
    low, high = region
    return jax.random.uniform(key, low.shape, minval=low, maxval=high)


def slices(region: Region, count: int) -> np.ndarray:
    """Cut the box `region` across its longest side into `count` equal boxes, stacked."""
    low, high = region
    cut = np.arange(low.size).reshape(low.shape) == np.argmax(high - low)
    edges = pairwise(np.linspace(low, high, count + 1))
    return np.array([[np.where(cut, a, low), np.where(cut, b, high)] for a, b in edges])


def halve(region: Region) -> tuple[Region, Region]:
    """Two `slices`, so that a square's axes take turns."""
    lower, upper = slices(region, 2)
    return lower, upper


def _never(goal: jax.Array, outcome: Outcome) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class TaskFamily:
    """Tasks that differ in their goal, which the policy never sees."""

    name: str
    simulator: Simulator | PooledSimulator
    horizon: int
    goals: ArrayLike
    """The `Region` of all goals."""
    reward: Callable[[jax.Array, Outcome, jax.Array], jax.Array]
    """(goal, outcome, clipped action) to one step's reward."""
    ends: Callable[[jax.Array, Outcome], Any] = _never
    """(goal, outcome) to whether this step is the episode's last."""
    sample: Callable[[jax.Array, jax.Array], jax.Array] = uniform
    """(key, region) to one goal."""
    split: Callable[[Region], tuple[Region, Region]] = halve
    """A region to its two parts, for the specialists of ESNPS."""
