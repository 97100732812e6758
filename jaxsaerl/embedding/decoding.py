"""How three things relate: the points that the search moves, the codes that the surrogate
scores, and the policy vectors that play. All lead with [processes].
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.embedding.random import Basis, RandomEmbedding


class Anchors(NamedTuple):
    anchors: jax.Array
    best_vectors: jax.Array
    """Each process's best so far, and its next anchor."""
    best_returns: jax.Array


DecodingState = Anchors | jax.Array | None


class Space(NamedTuple):
    """What the search's points [n, dimensions] mean in one generation."""

    vectors: Callable[[jax.Array], jax.Array]
    """The policies that they stand for."""
    codes: Callable[[jax.Array], jax.Array]
    """What the surrogate reads of them."""


class Restart(NamedTuple):
    decoding: DecodingState
    points: jax.Array
    returns: jax.Array
    """-inf where they are not known."""


class Decoding:
    """No embedding: points, codes and vectors are one thing. Subclasses change what differs."""

    phase: int | None = None
    """Generations for which a basis lasts, or None for the whole run."""

    def space(self, basis: Any, state: DecodingState) -> Space:
        codes = partial(self.encode, basis)
        return Space(lambda points: self.decode(basis, state, points, codes(points)), codes)

    def play(
        self, points: jax.Array, vectors: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The points that the search is told of, and the policies that play."""
        return points, vectors

    def draw(self, key: jax.Array) -> Basis | None:
        return None

    def init(self, key: jax.Array, vectors: jax.Array) -> tuple[jax.Array, Any]:
        """The first points, and the decoding's own state."""
        return vectors, None

    def encode(self, basis: Any, points: jax.Array) -> jax.Array:
        return points

    def decode(self, basis: Any, state: Any, points: jax.Array, codes: jax.Array) -> jax.Array:
        """The vectors that play for the chosen candidates."""
        return points

    def observe(self, state: Any, vectors: jax.Array, returns: jax.Array) -> Any:
        """The state once these vectors have played. A failed one's return is -inf."""
        return state

    def recentre(self, key: jax.Array, state: Any, reported: jax.Array) -> Restart | None:
        """What the search restarts from at a new basis, where `reported` is the run's policy.

        None lets the search go on as it is.
        """
        return None


@dataclass(frozen=True)
class Candidate(Decoding):
    """Mutate all the weights, encode only to score, and play the chosen candidate itself."""

    embedding: RandomEmbedding

    def draw(self, key: jax.Array) -> Basis:
        return self.embedding.draw(key, for_encoding=True)

    def encode(self, basis: Basis, points: jax.Array) -> jax.Array:
        return self.embedding.encode(basis, points)


class Literal(Candidate):
    """Algorithm 1 as printed: play A A⁺ x for a fresh A, which keeps d / D of x's energy."""

    phase = 1

    def play(
        self, points: jax.Array, vectors: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A decoded policy takes its point's place, except that line 2 plays the initial ones."""
        vectors = jnp.where(first, points, vectors)
        return vectors, vectors

    def decode(self, basis: Basis, state: None, points: jax.Array, codes: jax.Array) -> jax.Array:
        return self.embedding.decode(basis, codes)


@dataclass(frozen=True)
class Subspace(Decoding):
    """Search among codes, and play anchor + A y. Reconstructed: see docs/pe-saerl.md."""

    embedding: RandomEmbedding
    phase: int = 30

    def draw(self, key: jax.Array) -> Basis:
        return self.embedding.draw(key, for_encoding=False)

    def _origins(self, state: Anchors) -> jax.Array:
        return jnp.zeros((len(state.anchors), self.embedding.code_size))

    def init(self, key: jax.Array, vectors: jax.Array) -> tuple[jax.Array, Anchors]:
        state = Anchors(vectors, vectors, jnp.full(len(vectors), -jnp.inf, float))
        return self._origins(state), state

    def decode(
        self, basis: Basis, state: Anchors, points: jax.Array, codes: jax.Array
    ) -> jax.Array:
        return state.anchors + self.embedding.decode(basis, codes)

    def observe(self, state: Anchors, vectors: jax.Array, returns: jax.Array) -> Anchors:
        # A tie goes to the newer policy, so that anchors can cross a plateau.
        better = jnp.isfinite(returns) & (returns >= state.best_returns)
        return state._replace(
            best_vectors=jnp.where(better[:, None], vectors, state.best_vectors),
            best_returns=jnp.where(better, returns, state.best_returns),
        )

    def recentre(self, key: jax.Array, state: Anchors, reported: jax.Array) -> Restart:
        moved = state._replace(anchors=state.best_vectors)
        return Restart(moved, self._origins(state), state.best_returns)


@dataclass(frozen=True)
class SharedSubspace(Decoding):
    """anchor + A y with one anchor, for a search that averages or crosses its members."""

    embedding: RandomEmbedding
    population: int
    spread: float
    """Of the first points. The very first is the anchor itself."""
    phase: int = 30

    def draw(self, key: jax.Array) -> Basis:
        return self.embedding.draw(key, for_encoding=False)

    def init(self, key: jax.Array, vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = jax.random.normal(key, (self.population, self.embedding.code_size))
        return self.spread * noise.at[0].set(0), vectors[0]

    def decode(
        self, basis: Basis, state: jax.Array, points: jax.Array, codes: jax.Array
    ) -> jax.Array:
        return state[None] + self.embedding.decode(basis, codes)

    def recentre(self, key: jax.Array, state: jax.Array, reported: jax.Array) -> Restart:
        points, anchor = self.init(key, reported[None])
        return Restart(anchor, points, jnp.full(self.population, -jnp.inf, float))
