"""What rollouts and policies know of an environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np


@dataclass(frozen=True)
class Discrete:
    """One of `size` actions."""

    size: int


@dataclass(frozen=True)
class Box:
    """A vector of actions, each within its finite bounds."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    def to_unit(self, actions: Any) -> Any:
        """Actions [n, size], scaled so that the bounds are −1 and 1."""
        low, high = np.array([[self.low], [self.high]], np.float32)
        return (2 * actions - (high + low)) / np.where(high > low, high - low, 1)

    @classmethod
    def of(cls, low: Any, high: Any, shape: Sequence[int]) -> "Box":
        return cls(*(tuple(np.broadcast_to(b, shape).ravel().tolist()) for b in (low, high)))


@dataclass(frozen=True, kw_only=True, eq=False)
class Environment:
    observation_shape: tuple[int, ...]
    screen: bool = False
    """Observations are uint8 [frames, height, width]. Otherwise float32, with channels last."""
    actions: Discrete | Box
    max_steps: int
    frames_per_step: int = 1
    game_bytes: int
    """Roughly the memory of one game in play."""
    protocol: dict[str, Any]
    """Facts for config.json that the settings leave unsaid."""

    @property
    def observation_dtype(self) -> type:
        return np.uint8 if self.screen else np.float32


@dataclass(frozen=True, kw_only=True, eq=False)
class CompiledEnvironment(Environment):
    """Pure functions of one game, with no time limit and no automatic reset."""

    reset: Callable[[jax.Array], tuple[jax.Array, Any]]
    """key -> observation, state"""
    step: Callable[[jax.Array, Any, jax.Array], tuple[jax.Array, Any, jax.Array, jax.Array]]
    """key, state, action -> observation, state, reward, terminated"""


class TracedStep(NamedTuple):
    """A step of all of a pool's games that can be called inside `jit`."""

    handle: Any
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array, jax.Array, jax.Array]]
    """handle, actions -> handle, observations, rewards, terminations"""


class Pool(Protocol):
    """Games that run on the host."""

    def reset(self) -> np.ndarray:
        """Start every game's next episode, and return the observations."""

    def step(self, actions: np.ndarray, games: np.ndarray) -> tuple[np.ndarray, ...]:
        """Step only `games`. Returns their observations, rewards and terminations, in order."""

    def traced(self) -> TracedStep | None:
        """None where the simulator or the system has no such step."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PooledEnvironment(Environment):
    make_pool: Callable[[Sequence[int], int], Pool]
    """one seed a game, threads -> pool"""
    replayable: bool
    """Whether a start depends only on the seed and the count of resets, not on earlier play."""
