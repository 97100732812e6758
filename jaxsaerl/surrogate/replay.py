"""A ring of the latest real steps, episode after episode.

An episode of T steps takes T + 1 rows, the last of which holds only an observation. A screen is
kept as its newest uint8 frame, and stacked again when it is drawn.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.rollout.base import Transitions, restack

# Rows are copied this many at a time, so that the work follows the steps and not the padding.
_PIECE = 256


class Rows(NamedTuple):
    observations: jax.Array
    actions: jax.Array
    rewards: jax.Array
    terminated: jax.Array
    acted: jax.Array
    """False in an episode's last row."""
    ages: jax.Array
    """Steps since the episode began."""


class Store(NamedTuple):
    rows: Rows
    end: jax.Array
    """Where the next row goes."""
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


@dataclass(frozen=True, eq=False)
class Replay:
    env: Environment
    capacity: int

    @property
    def _row(self) -> tuple[tuple[int, ...], Any]:
        shape = self.env.observation_shape
        if self.env.screen:
            return shape[1:], jnp.uint8
        return shape, jnp.float16 if len(shape) == 3 else jnp.float32

    @property
    def bytes(self) -> int:
        shape, dtype = self._row
        row = math.prod(shape) * jnp.dtype(dtype).itemsize + 4 * self.env.actions.size + 10
        return self.capacity * row

    def init(self) -> Store:
        (shape, dtype), size, space = self._row, self.capacity, self.env.actions
        discrete = isinstance(space, Discrete)
        rows = Rows(
            jnp.zeros((size, *shape), dtype),
            jnp.zeros(size, jnp.int32) if discrete else jnp.zeros((size, space.size)),
            jnp.zeros(size),
            jnp.zeros(size, bool),
            jnp.zeros(size, bool),
            jnp.zeros(size, jnp.int32),
        )
        return Store(rows, jnp.int32(0), jnp.int32(0))

    def add(self, store: Store, transitions: Transitions, sound: jax.Array) -> Store:
        """Append the episodes of the members that are `sound` [members]."""
        steps = (transitions.live.sum(axis=2) * sound[:, None]).ravel()
        games = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), transitions)
        lengths = jnp.where(steps > 0, steps + 1, 0)
        ends = jnp.cumsum(lengths)

        def copy(piece: jax.Array, rows: Rows) -> Rows:
            numbers = piece * _PIECE + jnp.arange(_PIECE)
            game = jnp.minimum(jnp.searchsorted(ends, numbers, side="right"), len(ends) - 1)
            t = numbers - (ends - lengths)[game]
            new = Rows(
                jnp.nan_to_num(games.observations[game, t].astype(rows.observations.dtype)),
                games.actions[game, t],
                games.rewards[game, t],
                games.terminated[game, t],
                acted=t < steps[game],
                ages=t,
            )
            places = jnp.where(numbers < ends[-1], (store.end + numbers) % self.capacity, 2**30)
            return jax.tree.map(lambda a, b: a.at[places].set(b, mode="drop"), rows, new)

        rows = jax.lax.fori_loop(0, -(-ends[-1] // _PIECE), copy, store.rows)
        end, filled = store.end + ends[-1], store.filled + ends[-1]
        return Store(rows, end % self.capacity, jnp.minimum(filled, self.capacity))

    def _draw(self, key: jax.Array, store: Store, count: int) -> jax.Array:
        # The oldest rows of a full ring have lost the frames before them.
        lost = self.env.observation_shape[0] if self.env.screen else 0
        usable = jnp.minimum(store.filled, self.capacity - lost)
        return (store.end - 1 - jax.random.randint(key, (count,), 0, usable)) % self.capacity

    def _observations(self, store: Store, places: jax.Array) -> jax.Array:
        kept = store.rows.observations
        return restack(
            self.env, lambda back: kept[(places - back) % self.capacity], store.rows.ages[places]
        )

    def observations(self, key: jax.Array, store: Store, count: int) -> jax.Array:
        """Of steps drawn at random."""
        return self._observations(store, self._draw(key, store, count))

    def sample(
        self, key: jax.Array, store: Store, count: int, lookahead: int, discount: float
    ) -> Batch:
        """Steps drawn at random, with up to `lookahead` rewards each."""
        rows, places = store.rows, self._draw(key, store, count)
        ahead = (places[:, None] + jnp.arange(lookahead)[None]) % self.capacity
        going = jnp.cumprod(rows.acted[ahead], axis=1).astype(bool)
        rewards = jnp.where(going, rows.rewards[ahead] * discount ** jnp.arange(lookahead)[None], 0)
        steps, ended = going.sum(axis=1), (going & rows.terminated[ahead]).any(axis=1)
        return Batch(
            self._observations(store, places),
            rows.actions[places],
            rewards.sum(axis=1),
            jnp.where(ended, 0, discount**steps),
            self._observations(store, (places + steps) % self.capacity),
            going[:, 0],
        )
