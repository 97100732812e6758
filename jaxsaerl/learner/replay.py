"""The replay buffer: rings of the latest steps, episode after episode.

An episode of T steps takes T + 1 rows, the last of which holds only an observation. Environments
that play at the same time each write a ring of their own, a lane. A screen is kept as its newest
uint8 frame, and stacked again when it is drawn.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.base import Environment
from jaxsaerl.rollout.base import Steps, Transition, restack
from jaxsaerl.runtime.loops import shared_max

# Whole episodes are copied in pieces, so that the work follows the steps and not the padding.
# Pieces grow with the population, so that their number does not.
_PIECE, _EPISODES_A_PIECE = 256, 32
_LEAST_ROWS = 1024


class Rows(NamedTuple):
    observations: jax.Array
    actions: jax.Array
    rewards: jax.Array
    terminated: jax.Array
    acted: jax.Array
    """False in an episode's last row."""
    ages: jax.Array
    """Steps since the episode began."""
    outcomes: jax.Array | None = None


class Store(NamedTuple):
    rows: Rows
    end: jax.Array
    """[lanes]: where in each the next row goes."""
    filled: jax.Array


class Batch(NamedTuple):
    """Q(observation, action) should be reward + discount · V(next observation)."""

    observations: jax.Array
    actions: jax.Array
    rewards: jax.Array
    discounts: jax.Array
    """0 after a termination, but not after a time limit."""
    next_observations: jax.Array
    usable: jax.Array
    next_allowed: jax.Array | None = None
    """The action masks at the next observations, if there are any."""
    outlying: jax.Array | None = None
    """Whether a reward is far beyond the usual ones."""

    def seen_as(self, view: Callable[[jax.Array], jax.Array]) -> "Batch":
        return self._replace(
            observations=view(self.observations), next_observations=view(self.next_observations)
        )


@dataclass(frozen=True, eq=False)
class Replay:
    env: Environment
    capacity: int
    lanes: int = 1
    recency: float = 1
    """A draw lies this power of a uniform number back in its lane, so above 1 it favours new
    steps."""

    def for_steps(self, steps: int) -> "Replay":
        """No larger than it must be if a lane gets so many steps. Each may take two rows."""
        rows = max(2 * steps, _LEAST_ROWS)
        return replace(self, capacity=min(self.capacity, self.lanes * rows))

    @property
    def _length(self) -> int:
        return self.capacity // self.lanes

    @property
    def _row(self) -> tuple[tuple[int, ...], Any]:
        shape = self.env.observation_shape
        if self.env.screen:
            return shape[1:], jnp.uint8
        return shape, jnp.uint8 if self._in_bytes else jnp.float32

    @property
    def _in_bytes(self) -> bool:
        """Whether each number of a picture is a byte over 255, so that a byte keeps it exactly."""
        env = self.env
        pictures = len(env.observation_shape) == 3 and not env.screen
        return pictures and (env.binary or env.layout.get("scale", 1) != 1)

    @property
    def bytes(self) -> int:
        shape, dtype = self._row
        row = math.prod(shape) * jnp.dtype(dtype).itemsize + 4 * self.env.actions.size + 10
        return self.capacity * row

    def init(self) -> Store:
        (shape, dtype), size, space = self._row, self.capacity, self.env.actions
        rows = Rows(
            jnp.zeros((size, *shape), dtype),
            jnp.zeros((size, *space.shape), space.dtype),
            jnp.zeros(size),
            jnp.zeros(size, bool),
            jnp.zeros(size, bool),
            jnp.zeros(size, jnp.int32),
            jnp.zeros((size, self.env.relabelling.width)) if self.env.relabelling else None,
        )
        return Store(rows, *jnp.zeros((2, self.lanes), jnp.int32))

    def _written(self, rows: Rows, places: jax.Array, new: Rows) -> Rows:
        """Places beyond the end are dropped."""
        seen = jnp.round(255 * new.observations) if self._in_bytes else new.observations
        new = new._replace(observations=jnp.nan_to_num(seen).astype(rows.observations.dtype))
        return jax.tree.map(lambda a, b: a.at[places].set(b, mode="drop"), rows, new)

    def add_episodes(self, store: Store, transitions: Transition, kept: jax.Array) -> Store:
        """Append the whole episodes of the members that are `kept` [members] to a single lane."""
        steps = (transitions.live.sum(axis=2) * kept[:, None]).ravel()
        episodes = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), transitions)
        lengths = jnp.where(steps > 0, steps + 1, 0)
        ends, size = jnp.cumsum(lengths), _PIECE * -(-len(steps) // _EPISODES_A_PIECE)
        first = jnp.maximum(ends[-1] - self._length, 0)  # Earlier rows would be overwritten.

        def copy(piece: jax.Array, rows: Rows) -> Rows:
            numbers = first + piece * size + jnp.arange(size)
            episode = jnp.minimum(jnp.searchsorted(ends, numbers, side="right"), len(ends) - 1)
            t = numbers - (ends - lengths)[episode]
            new = Rows._make(
                [*(part[episode, t] for part in episodes[:4]), t < steps[episode], t, None]
            )
            places = self._place(0, store.end[0] + numbers)
            return self._written(rows, jnp.where(numbers < ends[-1], places, self.capacity), new)

        rows = jax.lax.fori_loop(0, shared_max(-((first - ends[-1]) // size)), copy, store.rows)
        return self._grown(store, rows, ends[-1:])

    def add_steps(self, store: Store, played: Steps) -> Store:
        """Append each environment's steps to its lane, in one scatter."""
        steps, ages = played.transitions, played.ages
        # A step takes over the row of its observation, unless it begins an episode.
        grown = jnp.cumsum(1 + (ages == 0), axis=0)
        count = ages.shape[1]
        own, lanes = store.end[None] + grown - 2, jnp.arange(count)[None]
        last = jnp.concatenate([ages[1:] == 0, jnp.ones((1, count), bool)])
        after = jnp.where(last, self._place(lanes, own + 1), self.capacity)
        places = jnp.concatenate([self._place(lanes, own), after])
        seen, following = (
            x[:, :, -1] if self.env.screen else x
            for x in (steps.observations, played.next_observations)
        )
        live = steps.live.reshape(*ages.shape, *[1] * (seen.ndim - 2))
        acted = Rows(
            seen, steps.actions, steps.rewards, steps.terminated, steps.live, ages, played.outcomes
        )
        reached = acted._replace(
            observations=jnp.where(live, following, seen), acted=jnp.zeros_like(last), ages=ages + 1
        )
        new = jax.tree.map(lambda *pair: jnp.concatenate(pair), acted, reached)
        return self._grown(store, self._written(store.rows, places, new), grown[-1])

    def _grown(self, store: Store, rows: Rows, count: jax.Array) -> Store:
        filled = jnp.minimum(store.filled + count, self._length)
        return Store(rows, (store.end + count) % self._length, filled)

    def _place(self, lanes: jax.Array | int, positions: jax.Array) -> jax.Array:
        return lanes * self._length + positions % self._length

    def shifted(self, places: jax.Array, by: Any) -> jax.Array:
        return self._place(places // self._length, places + by)

    def following(self, column: jax.Array) -> jax.Array:
        """Each row's successor in its lane."""
        return column[self.shifted(jnp.arange(self.capacity), 1)]

    def episodes(self, store: Store) -> tuple[jax.Array, jax.Array]:
        """For each row, whether it is a step of an episode that is stored from its start to its
        end, and a number for that episode. A lane's newest episode may not have ended."""
        places, ages = jnp.arange(self.capacity), store.rows.ages
        lanes = jnp.minimum(places // self._length, self.lanes - 1)
        back = (store.end[lanes] - 1 - places) % self._length
        newest = ages[self._place(lanes, store.end[lanes] - 1)]
        whole = store.rows.acted & (back > newest) & (back + ages < store.filled[lanes])
        return whole, jnp.cumsum(store.rows.acted & (ages == 0))[self.shifted(places, -ages)]

    def draw(self, key: jax.Array, store: Store, count: int) -> jax.Array:
        # The oldest rows of a full ring have lost the frames before them.
        lost = self.env.observation_shape[0] if self.env.screen else 0
        usable = jnp.minimum(store.filled, self._length - lost)
        ends = jnp.cumsum(usable)
        drawn = jax.random.randint(key, (count,), 0, ends[-1])
        lanes = jnp.minimum(jnp.searchsorted(ends, drawn, side="right"), self.lanes - 1)
        back = drawn - (ends - usable)[lanes]
        back = (back * (back / usable[lanes]) ** (self.recency - 1)).astype(int)
        return self._place(lanes, store.end[lanes] - 1 - back)

    def _observations(self, store: Store, places: jax.Array) -> jax.Array:
        kept, ages = store.rows.observations, store.rows.ages[places]
        seen = restack(self.env, lambda back: kept[self.shifted(places, -back)], ages)
        return seen * jnp.float32(1 / 255) if self._in_bytes else seen

    def observations(self, key: jax.Array, store: Store, count: int) -> jax.Array:
        """Of steps drawn at random."""
        return self._observations(store, self.draw(key, store, count))

    def sample(
        self,
        key: jax.Array,
        store: Store,
        count: int,
        n_step: int,
        discount: float,
        reach: Any = None,
        standardise: Callable[[jax.Array, jax.Array], jax.Array] = lambda places, rewards: rewards,
    ) -> Batch:
        """Steps drawn at random, with up to `n_step` rewards each. A traced `reach` may lower
        that."""
        rows, places, times = store.rows, self.draw(key, store, count), jnp.arange(n_step)[None]
        ahead = self.shifted(places[:, None], times)
        # After a lost life on Atari, the episode's rows go on beyond its end.
        rewards, ends, code = rows.rewards[ahead], rows.terminated[ahead], jnp.zeros((count, 0))
        if self.env.relabelling and rows.outcomes is not None:
            keys = jax.random.split(jax.random.fold_in(key, 1), count)
            relabel = jax.vmap(self.env.relabelling.apply)
            code, rewards, ends = relabel(keys, rows.actions[ahead], rows.outcomes[ahead])
            ends &= rows.acted[ahead]
        going = jnp.cumsum(~rows.acted[ahead] + ends.astype(int), axis=1) == ends
        going &= times < (n_step if reach is None else reach)
        rewards = jnp.where(going, standardise(ahead, rewards) * discount**times, 0)
        steps = going.sum(axis=1)
        seen, following = (
            self._observations(store, x) for x in (places, self.shifted(places, steps))
        )
        if width := code.shape[1]:
            seen, following = (x.at[:, -width:].set(code) for x in (seen, following))
        return Batch(
            seen,
            rows.actions[places],
            rewards.sum(axis=1),
            jnp.where((going & ends).any(axis=1), 0, discount**steps),
            following,
            going[:, 0],
            self.env.allowed(following),
        )


def resized(arrays: Mapping[str, np.ndarray], blank: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A checkpoint's arrays, with each `Store` as large as in `blank`, since a budget sizes it."""
    arrays = dict(arrays)
    for store in [key.removesuffix("end") for key in arrays if key.endswith("store/end")]:
        end, filled = arrays[f"{store}end"], arrays[f"{store}filled"]
        old, new = (len(x.get(f"{store}rows/ages", ())) for x in (arrays, blank))
        if old == new or not new:
            continue
        before, after = old // len(end), new // len(end)
        kept = np.minimum(filled, after)
        lanes, places = np.nonzero(np.arange(after) < kept[:, None])
        sources = lanes * before + (end[lanes] - kept[lanes] + places) % before
        for key in [key for key in arrays if key.startswith(f"{store}rows/")]:
            rows = np.zeros((new, *arrays[key].shape[1:]), arrays[key].dtype)
            rows[lanes * after + places] = arrays[key][sources]
            arrays[key] = rows
        arrays[f"{store}end"], arrays[f"{store}filled"] = kept % after, kept
    return arrays
