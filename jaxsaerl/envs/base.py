"""What rollouts and policies know of an environment."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxsaerl.base.errors import InputError, RunError

_MOST_ITEMS = 16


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

    def from_unit(self, actions: Any) -> Any:
        """The inverse of `to_unit`. Rounding never takes an action outside its bounds."""
        low, high = np.array([[self.low], [self.high]], np.float32)
        least = np.where(low < np.array([self.low]), np.nextafter(low, high), low)
        most = np.where(high > np.array([self.high]), np.nextafter(high, low), high)
        return ((high + low) / 2 + (high - low) / 2 * actions).clip(least, most)

    @classmethod
    def of(cls, low: Any, high: Any, shape: Sequence[int]) -> "Box":
        bounds = np.array([np.broadcast_to(b, shape).ravel() for b in (low, high)], float)
        if not (abs(bounds) < 1e30).all():
            raise InputError(
                "the environment's actions have no finite bounds, so a policy's outputs cannot be "
                "scaled to them. Give its action space bounds."
            )
        return cls(*map(tuple, bounds.tolist()))


@dataclass(frozen=True, kw_only=True, eq=False)
class Environment:
    observation_shape: tuple[int, ...]
    screen: bool = False
    """Observations are uint8 [frames, height, width]. Otherwise float32, with channels last."""
    actions: Discrete | Box
    max_steps: int
    frames_per_step: int = 1
    env_bytes: int
    """Roughly the memory of one environment in play."""
    protocol: dict[str, Any]
    """Facts for config.json that the settings leave unsaid."""
    raw: dict[str, Any] = field(default_factory=dict)
    """Where the simulator's own observations and actions differ from these: see `envs.raw`."""
    close: Callable[[], None] = field(default=lambda: None)
    """End any processes that its pools share. A later pool starts them again."""

    def spaces(self) -> dict[str, Any]:
        """All that a saved policy needs to know of its environment, as JSON."""
        shape, actions = list(self.observation_shape), asdict(self.actions)
        return {"observations": shape, "screen": self.screen, "actions": actions, "raw": self.raw}

    @staticmethod
    def of_spaces(spaces: dict[str, Any]) -> "Environment":
        """An environment with these `spaces`, which cannot be played."""
        actions = spaces["actions"]
        return Environment(
            observation_shape=tuple(spaces["observations"]),
            screen=spaces["screen"],
            actions=Discrete(**actions)
            if "size" in actions
            else Box(*map(tuple, actions.values())),
            raw=spaces["raw"],
            max_steps=0,
            env_bytes=0,
            protocol={},
        )

    @property
    def observation_dtype(self) -> type:
        return np.uint8 if self.screen else np.float32


@dataclass(frozen=True, kw_only=True, eq=False)
class CompiledEnvironment(Environment):
    """Pure functions of one environment, with no time limit and no automatic reset."""

    reset: Callable[[jax.Array], tuple[jax.Array, Any]]
    """key -> observation, state"""
    step: Callable[[jax.Array, Any, jax.Array], tuple[jax.Array, Any, jax.Array, jax.Array]]
    """key, state, action -> observation, state, reward, terminated"""


def arguments_of(layers: Sequence[Any]) -> dict[str, Any]:
    """The plain attributes of a new environment and its wrappers, which tell its variants apart."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return len(value) <= _MOST_ITEMS and all(map(is_plain, value))
        return isinstance(value, int | float | str) and len(str(value)) <= 200

    return {
        f"{type(layer).__name__}.{name}": value
        for layer in layers
        for name, value in getattr(layer, "__dict__", {}).items()
        if is_plain(value) and not name.startswith("_")
    }


class TracedStep(NamedTuple):
    """A step of all of a pool's envs that can be called inside `jit`."""

    handle: Any
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array, jax.Array, jax.Array]]
    """handle, actions -> handle, observations, rewards, terminations"""


class Stepped(NamedTuple):
    """What a step did to some of a pool's envs."""

    observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    """By the simulator itself. The time limit is the caller's to apply."""
    lives: np.ndarray | None = None


class EnvError(Exception):
    """One of a pool's envs failed. Whoever plays it knows whose it is."""

    def __init__(self, env: str, index: int, fault: str) -> None:
        super().__init__(env, index, fault)
        self.env, self.index, self.fault = env, index, fault

    def blaming(self, player: str) -> RunError:
        return RunError(
            f"the environment {self.env} failed for {player}: it {self.fault}. The run keeps its "
            "last whole step: fix the environment, then resume."
        )


class Pool(Protocol):
    """Environments that run on the host."""

    def reset(self, envs: np.ndarray | None = None) -> np.ndarray:
        """Start the next episode of `envs`, or of all, and return their observations."""

    def skip(self, episodes: np.ndarray) -> None:
        """Skip `episodes[i]` episodes of environment i, as if they had been played."""

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Stepped:
        """Step only `envs`. The results are in their order."""

    def traced(self) -> TracedStep | None:
        """None where the simulator or the system has no such step."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PooledEnvironment(Environment):
    make_pool: Callable[[Sequence[int], int], Pool]
    """one seed an environment, threads -> pool"""
    replayable: bool
    """Whether a start depends only on the seed and the count of resets, not on earlier play."""
    splits: bool = True
    """Whether several pools can step at the same time."""
