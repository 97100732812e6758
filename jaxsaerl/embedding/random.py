"""The random embedding: a Gaussian matrix A, with x = A y."""

from dataclasses import dataclass
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp


class Basis(NamedTuple):
    """A drawn embedding. It is 680 MB on Atari, so it is cached, and only its key is kept."""

    rows: jax.Array
    """The transpose of A, [code_size, size]."""
    inverse_gram: jax.Array | None
    """(AᵀA)⁺, [code_size, code_size]. Only `encode` needs it."""


@dataclass(frozen=True)
class RandomEmbedding:
    size: int
    code_size: int

    def draw(self, key: jax.Array, for_encoding: bool) -> Basis:
        """A ~ N(0, 1), a row at a time, so that the random bits never take as much again."""
        keys = jax.random.split(key, self.code_size)
        rows = jax.lax.map(lambda row_key: jax.random.normal(row_key, (self.size,)), keys)
        if not for_encoding:
            return Basis(rows, None)
        gram = jnp.matmul(rows, rows.T, precision="highest")
        return Basis(rows, jnp.linalg.pinv(gram, hermitian=True))

    def encode(self, basis: Basis, vectors: jax.Array) -> jax.Array:
        """y = A⁺ x for vectors [n, size]. The paper writes A⁻¹, but A is not square."""
        chex.assert_shape(vectors, (None, self.size))
        assert basis.inverse_gram is not None
        projected = jnp.matmul(vectors, basis.rows.T, precision="highest")
        return jnp.matmul(projected, basis.inverse_gram, precision="highest")

    def decode(self, basis: Basis, codes: jax.Array) -> jax.Array:
        """x = A y for codes [n, code_size]."""
        chex.assert_shape(codes, (None, self.code_size))
        return jnp.matmul(codes, basis.rows, precision="highest")
