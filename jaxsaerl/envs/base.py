"""What rollouts and policies know of an environment: its actions, and two ways to step it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError, RunError
from jaxsaerl.envs.raw import masks_in, shape_of
from jaxsaerl.settings.environment import EnvSettings

# Below any output, and finite, so that a forbidden action's probability times its logarithm is 0.
FORBIDDEN = -1e30
LONGEST_EPISODE = 100_000
"""Steps after which an environment that states no limit is taken never to end."""
_USUAL_STEPS = 1000
Info = Mapping[str, Any]
"""Numbers that a step reports beside its reward, such as success or cost."""
OUTCOME = "outcome"
TRUNCATED = "jaxsaerl/truncated"
"""A key of a compiled step's info: whether the end that it gives is the simulator's own cut."""


@dataclass(frozen=True)
class Discrete:
    """One of `size` actions, or with `branches` one from each of several sets.

    A network has an output for each of the `size` choices, branch after branch.
    """

    size: int
    branches: tuple[int, ...] = ()

    @classmethod
    def several(cls, branches: Sequence[int]) -> "Discrete":
        return cls(int(sum(branches)), tuple(map(int, branches)))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one action."""
        return (len(self.branches),) if self.branches else ()

    dtype = np.int32

    @property
    def sizes(self) -> list[int]:
        """Of its branches, of which a plain choice has one."""
        return [*(self.branches or [self.size])]

    def split(self, outputs: jax.Array) -> list[jax.Array]:
        """Outputs [..., size], by branch."""
        return jnp.split(outputs, np.cumsum(self.branches, dtype=int)[:-1], axis=-1)

    def within_branches(self, function: Callable, outputs: jax.Array) -> jax.Array:
        """Such as a softmax, applied to each branch apart."""
        return jnp.concatenate([function(part) for part in self.split(outputs)], axis=-1)

    def argmax(self, outputs: jax.Array) -> jax.Array:
        chosen = [part.argmax(axis=-1) for part in self.split(outputs)]
        return jnp.stack(chosen, axis=-1) if self.branches else chosen[0]

    def sample(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        return self.argmax(logits + jax.random.gumbel(key, logits.shape))

    def one_hot(self, actions: jax.Array) -> jax.Array:
        """[n, size], with a 1 in each branch."""
        if not self.branches:
            return jax.nn.one_hot(actions, self.size)
        return jnp.hstack([jax.nn.one_hot(actions[:, i], n) for i, n in enumerate(self.branches)])


def is_valid(actions: Any) -> Any:
    """Which of the actions [n, ...] may go to a simulator."""
    valid = actions >= 0 if actions.dtype.kind == "i" else abs(actions) < np.inf
    return valid if actions.ndim == 1 else valid.all(axis=1)


def masked(outputs: jax.Array, allowed: jax.Array | None) -> jax.Array:
    """Outputs [n, size] whose argmax and softmax never give a forbidden action."""
    return outputs if allowed is None else jnp.where(allowed, outputs, FORBIDDEN)


@dataclass(frozen=True)
class Box:
    """A vector of actions, each within its finite bounds."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    dtype = np.float32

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


class Relabelling(NamedTuple):
    """How stored steps are given another goal. Each step's info has its `OUTCOME` [width]."""

    width: int
    apply: Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array, jax.Array]]
    """key, actions [n, ...], outcomes [n, width] -> a new goal's code, which ends each
    observation, and the rewards [n] and terminations [n] under it"""


@dataclass(frozen=True, kw_only=True, eq=False)
class Environment:
    observation_shape: tuple[int, ...]
    screen: bool = False
    """Observations are uint8 [frames, height, width]. Otherwise float32, with channels last."""
    binary: bool = False
    """Each number of an observation is 0 or 1, and so has no unit."""
    control_suite: bool = False
    """It is of the DeepMind Control Suite, whose steps are short, and whose episodes never fail."""
    actions: Discrete | Box
    max_steps: int
    sampled_steps: int | None = None
    """Set if it has no limit and is played to its own end: the length of a trial episode."""
    frames_per_step: int = 1
    env_bytes: int
    """Roughly the memory of one environment in play."""
    protocol: dict[str, Any]
    """Facts for config.json that the settings leave unsaid."""
    raw: dict[str, Any] = field(default_factory=dict)
    """Where the simulator's own observations and actions differ from these: see `envs.raw`."""
    settings: Any = None
    """The `EnvSettings` that it was loaded from."""
    relabelling: Relabelling | None = None
    close: Callable[[], None] = field(default=lambda: None)
    """End any processes that its pools share. A later pool starts them again."""

    @property
    def open_ended(self) -> bool:
        return self.sampled_steps is not None

    @property
    def usual_steps(self) -> int:
        """What a buffer for one episode should hold."""
        if self.sampled_steps is None:
            return self.max_steps
        return min(self.max_steps, max(_USUAL_STEPS, 2 * self.sampled_steps))

    @property
    def layout(self) -> dict[str, Any]:
        """Of one raw observation: see `envs.raw`."""
        return self.raw.get("observations", {"shape": list(self.observation_shape), "scale": 1})

    def newest(self, observations: Any) -> Any:
        """Without their history and their masks."""
        if "observations" not in self.raw:
            return observations
        width = self.observation_shape[-1] // self.raw.get("history", 1)
        return observations[..., -width:][..., : shape_of(self.layout)[-1]]

    def allowed(self, observations: Any) -> Any:
        """The action masks [n, size], if it has any. They end each observation's last axis."""
        return masks_in(observations, self.actions.size) if self.raw.get("masked") else None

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
            actions=Discrete(actions["size"], tuple(actions.get("branches", ())))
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
    step: Callable[[jax.Array, Any, jax.Array], tuple[jax.Array, Any, jax.Array, jax.Array, Info]]
    """key, state, action -> observation, state, reward, terminated, info"""


def episode_limit(
    settings: EnvSettings, own: int | None, trial: Callable[[bool], int]
) -> dict[str, Any]:
    """An environment's `max_steps` and `sampled_steps`, if it cuts its episodes at `own` steps.

    `trial(held)` counts the steps of an episode of random actions, or of one action that is held.
    """
    wanted = settings.max_episode_frames
    if own and wanted and wanted > own and not settings.env_format:
        raise InputError(
            f"{settings.env} cuts its own episodes at {own:,} steps. Lower --max-episode-frames, "
            "or raise its own limit."
        )
    if own or wanted:
        return {"max_steps": min(filter(None, (own, wanted)))}
    longest = 0
    for held in (True, False):
        if (longest := max(longest, trial(held))) >= LONGEST_EPISODE:
            raise InputError(
                f"{settings.env} states no time limit, and a trial episode had not ended after "
                f"{LONGEST_EPISODE:,} steps. Give --max-episode-frames."
            )
    return {"max_steps": LONGEST_EPISODE, "sampled_steps": longest}


def pushed(history: Any, newest: Any) -> Any:
    """The latest few observations, oldest first along the last axis. NumPy or JAX."""
    xp = np if isinstance(newest, np.ndarray) else jnp
    return xp.concatenate([history[..., newest.shape[-1] :], newest], axis=-1)


def like(new: Any, old: Any) -> Any:
    """`new` in the types of `old`: some environments' first step changes those of their state."""
    return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype).reshape(b.shape), new, old)


def numbers_in(info: Any, shape: tuple[int, ...] = ()) -> Info:
    """The entries of a simulator's `info` that are one number for each environment."""
    entries = info.items() if isinstance(info, Mapping) else ()
    return {
        str(name): value
        for name, value in entries
        if (isinstance(value, bool | int | float) or hasattr(value, "dtype"))
        and np.shape(value) == shape
        and getattr(getattr(value, "dtype", np.dtype(float)), "kind", "O") in "biuf"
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
    info: Callable[[], Info] = dict
    """Called only where it is read, so that most training does not pay for it."""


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
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class PooledEnvironment(Environment):
    make_pool: Callable[[Sequence[int], int], Pool]
    """one seed an environment, threads -> pool"""
    replayable: bool
    """Whether a start depends only on the seed and the count of resets, not on earlier play."""
    shares_instances: bool = False
    """Whether its pools borrow from one set of instances, and so cannot step at the same time."""
    keeps_state: Callable[[], bool] = field(default=lambda: False)
    """Whether an instance's episode may depend on those that it played before. It may play some."""
