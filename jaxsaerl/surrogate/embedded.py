"""A surrogate behind an embedding that changes as the run goes on."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxsaerl.surrogate.base import History, Played, Surrogate, remember


class Embedding(Protocol):
    """From policy vectors [n, size] to codes [n, code_size]."""

    def init(self, key: jax.Array, size: int) -> Any:
        """The state before any policy has played."""

    def refresh(self, key: jax.Array, state: Any, remembered: History, latest: Played) -> Any:
        """Adapt to the policies that the search now plays. The codes of both are vectors."""

    def encode(self, state: Any, vectors: jax.Array) -> jax.Array:
        """The codes, which must not change between two calls of `refresh`."""


class EmbeddedState(NamedTuple):
    key: jax.Array
    embedding: Any
    vectors: History
    """Kept so that they can be encoded again: codes from two embeddings cannot be compared."""
    surrogate: Any


@dataclass(frozen=True)
class Embedded:
    """A `Surrogate` whose codes are whole policy vectors."""

    embedding: Embedding
    surrogate: Surrogate
    archive_size: int
    refresh: int

    def init(self, key: jax.Array, code_size: int) -> EmbeddedState:
        embedding = self.embedding.init(key, code_size)
        codes = jax.eval_shape(self.embedding.encode, embedding, jnp.zeros((1, code_size)))
        vectors = History.empty(self.archive_size, code_size)
        surrogate = self.surrogate.init(key, codes.shape[1])
        return EmbeddedState(jax.random.key_data(key), embedding, vectors, surrogate)

    def observe(self, state: EmbeddedState, played: Played) -> EmbeddedState:
        vectors, generation = remember(state.vectors, played), played.generations[0]

        def add() -> tuple[Any, Any]:
            codes = self.embedding.encode(state.embedding, played.codes)
            surrogate = self.surrogate.observe(state.surrogate, played._replace(codes=codes))
            return state.embedding, surrogate

        def renew() -> tuple[Any, Any]:
            key = jax.random.fold_in(jax.random.wrap_key_data(state.key), generation)
            embedding = self.embedding.refresh(key, state.embedding, vectors, played)
            codes = self.embedding.encode(embedding, vectors.codes)
            blank = self.surrogate.init(key, codes.shape[1])
            return embedding, self.surrogate.observe(blank, Played(codes, *vectors[1:]))

        embedding, surrogate = jax.lax.cond(generation % self.refresh == 0, renew, add)
        return EmbeddedState(state.key, embedding, vectors, surrogate)

    def score(self, state: EmbeddedState, codes: jax.Array) -> jax.Array:
        return self.surrogate.score(state.surrogate, self.embedding.encode(state.embedding, codes))
