"""The random embedding: a Gaussian matrix A, with x = A y."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

# A is drawn in this many slabs, so that the random bits never take as much memory again.
_SLABS = 32


class Basis(NamedTuple):
    """A drawn embedding. It is 680 MB on Atari, so it is cached, and only its key is kept."""

    matrix: jax.Array
    """A, [size, code_size], and a few spare rows that fill the last slab."""
    inverse_gram: jax.Array | None
    """(AᵀA)⁺, [code_size, code_size]. Only `encode` needs it."""


_product = partial(jnp.matmul, precision="highest")


@dataclass(frozen=True)
class RandomEmbedding:
    size: int
    code_size: int

    def draw(self, key: jax.Array, for_encoding: bool) -> Basis:
        """A ~ N(0, 1)."""
        slab = (-(-self.size // _SLABS), self.code_size)
        slabs = jax.lax.map(lambda k: jax.random.normal(k, slab), jax.random.split(key, _SLABS))
        matrix = slabs.reshape(-1, self.code_size)
        if not for_encoding:
            return Basis(matrix, None)
        spare = matrix[self.size :]
        gram = _product(matrix.T, matrix) - _product(spare.T, spare)
        return Basis(matrix, jnp.linalg.pinv(gram, hermitian=True))

    def encode(self, basis: Basis, vectors: jax.Array) -> jax.Array:
        """y = A⁺ x for vectors [n, size]. The paper writes A⁻¹, but A is not square."""
        chex.assert_shape(vectors, (None, self.size))
        assert basis.inverse_gram is not None
        padded = jnp.pad(vectors, ((0, 0), (0, len(basis.matrix) - self.size)))
        return _product(_product(padded, basis.matrix), basis.inverse_gram)

    def decode(self, basis: Basis, codes: jax.Array) -> jax.Array:
        """x = A y for codes [n, code_size]."""
        chex.assert_shape(codes, (None, self.code_size))
        # The barrier stops XLA from swapping the factors, after which it would transpose A.
        return jax.lax.optimization_barrier(_product(basis.matrix, codes.T))[: self.size].T
