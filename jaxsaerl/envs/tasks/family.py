"""A family of tasks: a simulator, and goals that change the reward, the end or the dynamics."""

import inspect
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
    reset: Callable[..., tuple[Any, jax.Array]]
    """A key to (state, observation [O]). If the dynamics depend on the task, it takes (key, task),
    and keeps in the state what `step` needs."""
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array, Outcome]]
    """(state, action [A]) to (state, observation [O], outcome)."""
    block: int = 0
    """For a costly `step`: a CPU steps this many episodes at a time, and skips ended ones."""

    @cached_property
    def takes_task(self) -> bool:
        """Whether `reset` needs a second argument."""
        try:
            inspect.signature(self.reset).bind(None)
        except TypeError:
            return True
        return False

    def start(self, key: jax.Array, goal: jax.Array) -> tuple[Any, jax.Array]:
        return self.reset(key, goal) if self.takes_task else self.reset(key)

    @cached_property
    def observation_size(self) -> int:
        """O, found without running anything. With tasks, ask the family."""
        return int(jax.eval_shape(self.reset, jax.random.key(0))[1].shape[0])


class Pool(Protocol):
    """N episodes stepped from the host. A state is a vector of S values."""

    def reset(self, ids: np.ndarray | None = None) -> np.ndarray:
        """Start the episodes `ids` anew, or all, and return their states [n, S]."""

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


@dataclass(frozen=True)
class GymnasiumTasks:
    make: Callable[[Any], Any]
    """A task to its Gymnasium environment."""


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


def _its_own(goal: jax.Array, outcome: Outcome, action: jax.Array) -> jax.Array:
    raise TypeError("a Gymnasium environment pays its own rewards.")


def _never(goal: jax.Array, outcome: Outcome) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class TaskFamily:
    """Tasks that differ in their goal, which the policy never sees."""

    name: str
    simulator: Simulator | PooledSimulator | GymnasiumTasks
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
    blows_up_at: float = 1e18
    """The size of an observation or a reward that shows a diverged simulation. The default is
    about where float32 can no longer hold a square, so it assumes no unit."""

    @classmethod
    def from_gymnasium(
        cls, name: str, make: Callable[[Any], Any], goals: ArrayLike, horizon: int
    ) -> "TaskFamily":
        """A family for `goal-search`, whose tasks may differ in anything but their spaces.

        Args:
            name: What its runs are called.
            make: A function from a task, a float or an array, to a new Gymnasium environment.
            goals: The least and the greatest task.
            horizon: Steps after which an episode is cut.
        """
        return cls(name, GymnasiumTasks(make), horizon, goals, _its_own)

    @cached_property
    def observation_size(self) -> int:
        """O, of a simulator in JAX or a pool."""
        simulator: Any = self.simulator
        if not isinstance(simulator, Simulator):
            return simulator.observation_size

        def first(key: jax.Array) -> jax.Array:
            return simulator.start(key, self.sample(key, jax.numpy.asarray(self.goals)))[1]

        return int(jax.eval_shape(first, jax.random.key(0)).shape[0])

    @property
    def action_size(self) -> int:
        assert not isinstance(self.simulator, GymnasiumTasks)
        return self.simulator.action_size
