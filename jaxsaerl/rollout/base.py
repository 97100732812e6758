"""What a collector takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import RunError
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.envs.base import LONGEST_EPISODE, Environment
from jaxsaerl.policies.policy import Turn
from jaxsaerl.runtime import hardware

Array = Any
"""NumPy's from a pooled environment, and JAX's from a compiled one."""
Act = Callable[[Any, Array, Array], tuple[Array, Any]]
"""(step of this call, observations, steps since each episode began) -> actions, their extras"""
Carry = TypeVar("Carry")
# Members that share weights. With more, a convolution's activations would leave a CPU's cache.
_IMAGES_AT_ONCE = 64
# Saved runs' tests depend on these. Validation, which is part of training, shares its range.
_RANGES = 4
_SEEDS_A_STREAM = 2**31 // _RANGES - 1


class Stream(IntEnum):
    """A use of randomness. Streams never share a key, and tests never share a simulator's seed."""

    TRAIN = 0
    TEST = 1
    REFERENCE = 2
    SEARCH = 3
    VALIDATION = 4


def stream_key(seed: Any, stream: Stream, index: Any) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), index)


def episode_seeds(seed: int, stream: Stream, round_: int, count: int) -> np.ndarray:
    """One positive int32 an episode, from a range that tests and training never share."""
    sequence = np.random.SeedSequence([seed, stream, round_])
    drawn = sequence.generate_state(count) % _SEEDS_A_STREAM
    return (1 + stream % _RANGES * _SEEDS_A_STREAM + drawn).astype(np.uint32)


def atari_skips(episodes: Any) -> Any:
    """The resets to skip before these episodes of a new Atari pool.

    The emulator's own random state follows the count of resets, whatever the seed. A reset costs
    milliseconds, so the counts repeat after as many episodes as a usual test has.
    """
    return episodes % 30


class Transition(NamedTuple):
    """Steps of play. The leading axes are those of the `Episodes` or `Steps` that hold them."""

    observations: Array
    actions: Array
    rewards: Array
    terminated: Array
    """The task ended the episode, so nothing follows."""
    truncated: Array
    """A time limit ended it, so a value may be bootstrapped."""
    live: Array
    """False for padding, and for a step whose reward or observation was not finite."""


class Episodes(NamedTuple):
    """Whole episodes. Arrays lead with [members, episodes]."""

    returns: Array
    """NaN for an episode that was not played, or that met an action or reward that is not
    finite."""
    steps: Array
    observation_mean: Array = None
    """Over the observations that were acted on, like `observation_variance`."""
    observation_variance: Array = None
    transitions: Transition | None = None
    """Padded with zeros to T steps. Step t leads from observation t to observation t + 1."""
    info: dict[str, dict[str, Array]] | None = None
    """For each number in the simulator's `info`, its "last" value and its "sum". They are NaN for
    an episode that never gave it."""

    def info_means(self) -> dict[str, dict[str, float]]:
        """The means of `info` over the episodes that gave each number, and their count."""
        return {
            name: {kind: float(mean_of_known(values)) for kind, values in kinds.items()}
            | {"episodes": int(np.sum(~np.isnan(kinds["last"])))}
            for name, kinds in (self.info or {}).items()
        }


class Steps(NamedTuple):
    """A stretch of play in which episodes restart as they end. Arrays lead with [steps, envs]."""

    transitions: Transition
    """On Atari a lost life counts as terminated, though the episode goes on."""
    next_observations: Array
    """Before any restart."""
    ages: Array
    """Steps since the episode began."""
    returns: Array
    """Of the episode that this step completed, and otherwise NaN."""
    extras: Any
    """What the policy wanted kept of each decision, such as its log probability."""
    outcomes: Array = None
    """For an environment whose steps can be relabelled."""


class Envs(NamedTuple):
    """Environments in mid-episode. Arrays lead with [envs]."""

    observations: Array
    states: Any
    """The simulator's own, or for a pool what brings it back here."""
    steps: Array
    returns: Array


class Actor(Protocol):
    """Pure functions of one member of a population.

    One that remembers also has a `memory`, which is its width, and `recur` as a `Policy` has.
    """

    @property
    def alone(self) -> bool:
        """Whether members are better played one by one than under `vmap`."""

    def share(self, context: Any) -> Any:
        """Weights that all members have in common, or None. `act` then gets (own, shared)."""

    def prepare(self, member: Any, context: Any) -> Any:
        """Work that is done once for all of a member's steps. Returns its weights."""

    def act(self, weights: Any, observations: jax.Array, turn: Turn) -> jax.Array:
        """Actions for observations [n, ...]; -1 or NaN where its outputs are not finite."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """What `Collector.episodes` plays and keeps. Make it once: it is compiled once."""

    actor: Actor
    stream: Stream = Stream.TRAIN
    members: int = 1
    episodes: int = 1
    """Each member's. Within a round, episode e has the same start for every member."""
    chunk: int | None = None
    """Members in play at once; all of them by default."""
    stall_steps: int | None = None
    """Cut an episode after this many steps in a row without a reward."""
    moments: bool = False
    view: Callable[[Any], Any] = lambda observations: observations
    """What the moments are taken of, for NumPy and JAX."""
    transitions: bool = False
    info: bool = False
    kept_steps: int | None = None
    """Cut or pad transitions to this T, and keep only the newest frame of each screen."""
    first_member: int = 0
    """The number of the first, where other processes play those before it."""

    def describe(self, member: int, episode: int) -> str:
        if self.stream == Stream.TRAIN:
            return f"member {self.first_member + member}"
        return f"{self.stream.name.lower()} episode {episode}"


class Collector(Protocol):
    """Plays one environment for one seed. Code that calls it runs compiled and pooled alike."""

    @property
    def seed(self) -> Any: ...

    @property
    def compiled(self) -> bool:
        """Whether its methods can be traced into a larger program."""

    def episodes(
        self, request: Request, members: Array, context: Any, round_: Any, playing: Array = None
    ) -> Episodes:
        """Each member's episodes, or those of the `playing` [members] ones.

        A round's starts depend on nothing that was played before.
        """

    def start(self, key: jax.Array, count: int) -> Envs:
        """Environments for `steps`."""

    def steps(
        self, envs: Envs, act: Act, length: int, key: Any, cut: Array = False
    ) -> tuple[Envs, Steps]:
        """Go on for `length` steps. The first truncates the episodes that are `cut` [envs]."""

    def repeat(
        self, body: Callable[..., tuple[Carry, Any]], times: int, carry: Carry, *fixed: Any
    ) -> tuple[Carry, Any]:
        """`jax.lax.scan` for a `body(collector, carry, *fixed)` that plays. It may donate the
        arrays of its carry. Give a method, since each `body` is compiled once."""

    def for_seed(self, seed: Any) -> Self:
        """The collector of another seed, which compiles nothing again."""

    def close(self) -> None:
        """Free the simulators, and make a call under way on another thread end soon."""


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

    def recur(
        self, actor: Any, observations: jax.Array, turn: Turn, memory: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """`act`, and what each episode then remembers."""
        if memory is None:
            return self.act(actor, observations, turn), None
        members = len(jax.tree.leaves(self.own)[0])
        seen, memory = (x.reshape(members, -1, *x.shape[1:]) for x in (observations, memory))
        results = jax.vmap(actor.recur, (0, 0, None, 0))(self.own, seen, turn, memory)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)


def refuse_endless(env: Environment, played: Episodes) -> Episodes:
    """`played`, unless it cut an episode that should have run to its own end."""
    steps = played.steps
    if env.open_ended and not isinstance(steps, jax.core.Tracer) and steps.max() >= LONGEST_EPISODE:
        raise RunError(
            f"the environment states no time limit, and an episode had not ended after "
            f"{LONGEST_EPISODE:,} steps. Give --max-episode-frames, to `evaluate` or to a new run. "
            "With --start-from, that keeps this run's policy."
        )
    return played


def blank_memory(actor: Actor, episodes: int) -> Any:
    width = getattr(actor, "memory", 0)
    return np.zeros((episodes, width), np.float32) if width else None


def restack(env: Environment, earlier: Callable[[Any], jax.Array], ages: jax.Array) -> jax.Array:
    """Whole observations from kept ones. `earlier(k)` gives those k [n] steps back, and `ages` [n]
    are the steps since each episode began, whose first frame fills its stack."""
    if not env.screen:
        return earlier(0).astype(jnp.float32)
    depths = reversed(range(env.observation_shape[0]))
    return jnp.stack([earlier(jnp.minimum(back, ages)) for back in depths], axis=1)


def welford(mean: Array, variance: Array, observations: Array, count: Any) -> tuple[Array, Array]:
    """A mean and variance after their `count`-th observation."""
    change = observations - mean
    mean = mean + change / count
    return mean, variance + (change * (observations - mean) - variance) / count
