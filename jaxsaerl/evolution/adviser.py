"""The surrogate at work: it scores the search's points, learns, and moves the scout."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.evolution.scout import Scout, Scouting
from jaxsaerl.surrogate.base import Played
from jaxsaerl.surrogate.trust import Record

# A critic that is refuted goes on learning at this share of its rate, to earn trust back.
_LEAST_EFFORT = 0.125
# The critic's updates for each of the scout's steps, so that values settle before they are used.
_FITS = 2


class Space(NamedTuple):
    """What the search's points [n, dimensions] mean in one generation."""

    vectors: Any
    """points -> policy vectors"""
    codes: Any
    """points -> what the surrogate reads"""


@dataclass(frozen=True, eq=False)
class Adviser:
    surrogate: Any
    """A `Surrogate`. One that `fits` by updates also has the critic's `fit` and `slope`."""
    reads_vectors: bool
    scouting: Scouting | None
    fits: bool = False

    def learn(
        self,
        key: jax.Array,
        state: Any,
        scout: Scout | None,
        played: Played,
        space: Space,
        standing: Record,
    ) -> tuple[Any, Scout | None]:
        """The surrogate's state and the scout after a real generation."""
        fit_key, sample_key = jax.random.split(key)
        observed = self.surrogate.observe(state, played)
        if self.fits:
            effort = jnp.where(standing.refuted, _LEAST_EFFORT, 1)
            due = effort * self.surrogate.updates_due(state, observed)
            best = played.codes[played.returns.argmax()]
            observed, scout = self._fit(fit_key, observed, scout, due, best, space)
        if scout is not None and self.scouting and self.scouting.generations:

            def score(points: jax.Array) -> jax.Array:
                return self.surrogate.score(observed, space.codes(points))

            count = jnp.ceil(standing.trust * self.scouting.generations).astype(int)
            scout = self.scouting.sample(sample_key, scout, score, count)
        return observed, scout

    def _fit(
        self, key: jax.Array, state: Any, scout: Any, due: jax.Array, best: jax.Array, space: Space
    ) -> tuple[Any, Any]:
        """Update the critic `due` times on average, with the scout's gradient steps in between."""

        def vector_of(point: jax.Array) -> jax.Array:
            return space.vectors(point[None])[0]

        def round_(index: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            state, scout = carry
            keys = jax.random.split(jax.random.fold_in(key, index), _FITS + 1)
            guide = best if scout is None else vector_of(scout.point)
            state = jax.lax.fori_loop(
                0, _FITS, lambda i, state: self.surrogate.fit(keys[i], state, guide), state
            )
            if self.scouting and self.scouting.follow_gradient:
                vector, pull_back = jax.vjp(vector_of, scout.front)
                (slope,) = pull_back(self.surrogate.slope(keys[-1], state, vector))
                scout = self.scouting.follow(scout, slope)
            return state, scout

        rounds = jnp.floor(due / _FITS + jax.random.uniform(key)).astype(int)
        return jax.lax.fori_loop(0, rounds, round_, (state, scout))
