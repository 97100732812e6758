"""What every rollout takes and gives. Arrays lead with [members, episodes]."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxsaerl import hardware
from jaxsaerl.envs.base import Environment
from jaxsaerl.policies.turn import Turn

# Members that share weights. With more, a convolution's activations would leave a CPU's cache.
_IMAGES_AT_ONCE = 64


class Stream(IntEnum):
    """A use of randomness. Streams never share a key or a simulator's seed."""

    TRAIN = 0
    TEST = 1
    REFERENCE = 2
    SEARCH = 3
    VALIDATION = 4


def stream_key(seed: Any, stream: Stream, index: Any) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), index)


class Actor(Protocol):
    """Pure functions of one member."""

    @property
    def alone(self) -> bool:
        """Whether members are better played one by one than under `vmap`."""

    def share(self, context: Any) -> Any:
        """Weights that all members have in common, or None. `act` then gets (own, shared)."""

    def prepare(self, member: Any, context: Any) -> Any:
        """Work that is done once for all of a member's steps. Returns its weights."""

    def act(self, weights: Any, observations: jax.Array, turn: Turn) -> jax.Array:
        """Actions for observations [n, ...]; -1 or NaN where the member has no sound one."""


class Team(NamedTuple):
    """The weights of members that act together."""

    own: Any
    shared: Any

    @classmethod
    def of(cls, actor: Actor, members: Any, context: Any) -> "Team":
        return cls(jax.vmap(actor.prepare, (0, None))(members, context), actor.share(context))

    def act(self, actor: Actor, observations: jax.Array, turn: Turn) -> jax.Array:
        """Observations and actions are flat: [members * episodes, ...]."""

        def act_one(own: Any, seen: jax.Array) -> jax.Array:
            return actor.act(own if self.shared is None else (own, self.shared), seen, turn)

        members = len(jax.tree.leaves(self.own)[0])
        by_member = observations.reshape(members, -1, *observations.shape[1:])
        large = members > _IMAGES_AT_ONCE and observations.ndim > 2
        if large and self.shared is not None and hardware.on_cpu():
            pairs = (self.own, by_member)
            actions = jax.lax.map(lambda pair: act_one(*pair), pairs, batch_size=_IMAGES_AT_ONCE)
        else:
            actions = jax.vmap(act_one)(self.own, by_member)
        return actions.reshape(-1, *actions.shape[2:])


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a player plays each round, and what it keeps."""

    seed: int
    stream: Stream
    members: int
    episodes: int
    """Each member's. Within a round, episode e has the same start for every member."""
    chunk: int | None = None
    """Members in play at once; all of them by default."""
    threads: int | None = None
    stall_steps: int | None = None
    """Cut an episode after this many steps in a row without a reward."""
    moments: bool = False
    view: Callable[[Any], Any] = lambda observations: observations
    """What the moments are taken of, for NumPy and JAX."""
    transitions: bool = False
    kept_steps: int | None = None
    """Cut or pad transitions to this T, and keep only the newest frame of each screen."""
    first_member: int = 0
    """The number of the first, where other processes play those before it."""

    def describe(self, member: int, episode: int) -> str:
        if self.stream == Stream.TRAIN:
            return f"member {self.first_member + member}"
        return f"{self.stream.name.lower()} episode {episode}"


class Transitions(NamedTuple):
    """Padded with zeros to [members, episodes, T, ...]. Only steps that are `live` happened."""

    observations: Any
    """T + 1 of them: step t leads from observation t to observation t + 1."""
    actions: Any
    rewards: Any
    terminated: Any
    """The task ended the episode, so nothing follows."""
    truncated: Any
    """The time limit ended it, so a value may be bootstrapped."""
    live: Any


class Episodes(NamedTuple):
    returns: Any
    """NaN for an episode that met an action or reward that is not finite, which ends it."""
    steps: Any
    observation_mean: Any = None
    """Over the observations that were acted on, like `observation_variance`."""
    observation_variance: Any = None
    transitions: Transitions | None = None


class Player(Protocol):
    def play(self, members: Any, context: Any, round_: int) -> Episodes:
        """Play the starts of this round, which depend on nothing that was played before."""

    def for_seed(self, seed: int) -> "Player":
        """A player of another run's starts, which shares what this one has compiled."""

    def close(self) -> None: ...


def restack(env: Environment, earlier: Callable[[Any], jax.Array], ages: jax.Array) -> jax.Array:
    """Whole observations from kept ones. `earlier(k)` gives those k [n] steps back, and `ages` [n]
    are the steps since each episode began, whose first frame fills its stack."""
    if not env.screen:
        return earlier(0).astype(jnp.float32)
    depths = reversed(range(env.observation_shape[0]))
    return jnp.stack([earlier(jnp.minimum(back, ages)) for back in depths], axis=1)


def is_sound(actions: Any) -> Any:
    """Which of the actions [n] (discrete) or [n, size] may go to a simulator. NumPy or JAX."""
    return actions >= 0 if actions.ndim == 1 else (abs(actions) < float("inf")).all(axis=1)


def strong(tree: Any) -> Any:
    """With no weak types, which would change in a loop."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def like(new: Any, old: Any) -> Any:
    """`new` in the types of `old`: some environments' first step changes those of their state."""
    return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype).reshape(b.shape), new, old)


def welford(mean: Any, variance: Any, observations: Any, count: Any) -> tuple[Any, Any]:
    """A mean and variance after their `count`-th observation. NumPy or JAX."""
    change = observations - mean
    mean = mean + change / count
    return mean, variance + (change * (observations - mean) - variance) / count
