"""Fuzzy-classification pre-selection (FCPS; Zhou, Zhang, Zhang and Zhou 2019)."""

from dataclasses import dataclass
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxsaerl.surrogate.base import Played, remember


class Archive(NamedTuple):
    """The latest evaluated policies, oldest first."""

    codes: jax.Array
    returns: jax.Array
    """NaN marks an empty place."""


def promising(returns: jax.Array) -> jax.Array:
    """Labels [n]: 1 for the better half of the returns, and 0 for the rest and for NaN.

    Returns that tie across the middle share the places that are left, so if all tie, all get 1/2.
    """
    filled = ~jnp.isnan(returns)
    ordered = jnp.sort(jnp.where(filled, -returns, jnp.inf))
    above = jnp.searchsorted(ordered, -returns, side="left")
    tied = jnp.searchsorted(ordered, -returns, side="right") - above
    return jnp.where(filled, jnp.clip((filled.sum() / 2 - above) / jnp.maximum(tied, 1), 0, 1), 0)


def membership(
    distances: jax.Array, labels: jax.Array, neighbours: int, fuzziness: float
) -> jax.Array:
    """Keller's rule Σ u w / Σ w over the nearest `neighbours`, with w = distance^(−2 / (m − 1)).

    Both arrays are [n], and an infinite distance has no vote. Weights are taken relative to the
    nearest, so they cannot overflow, and neighbours at distance 0 share the whole vote.
    """
    chex.assert_equal_shape([distances, labels])
    negated, nearest = jax.lax.top_k(-distances, min(neighbours, len(labels)))
    closeness = jnp.where(negated == negated[0], 1, negated[0] / negated)
    weights = closeness ** (2 / (fuzziness - 1))
    vote = jnp.sum(weights * labels[nearest]) / jnp.sum(weights)
    return jnp.where(jnp.isfinite(negated[0]), vote, 0.5)


@dataclass(frozen=True)
class FuzzyNeighbours:
    """Scores a code by its membership of the promising class."""

    archive_size: int = 192
    neighbours: int = 3
    fuzziness: float = 2.0

    def init(self, key: jax.Array, code_size: int) -> Archive:
        size = self.archive_size
        return Archive(jnp.zeros((size, code_size)), jnp.full(size, jnp.nan, float))

    def observe(self, state: Archive, played: Played) -> Archive:
        chex.assert_shape(played.codes, (len(played.returns), state.codes.shape[1]))
        return remember(state, played)

    def score(self, state: Archive, codes: jax.Array) -> jax.Array:
        labels = promising(state.returns)

        def score_one(code: jax.Array) -> jax.Array:
            distances = jnp.linalg.norm(state.codes - code[None], axis=1)
            distances = jnp.where(jnp.isnan(state.returns), jnp.inf, distances)
            return membership(distances, labels, self.neighbours, self.fuzziness)

        return jax.lax.map(score_one, codes)
