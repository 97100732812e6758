"""PE-SAERL's random embedding (Tang et al. 2022): weights x = A y, for a short code y."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
from flax import struct

__all__ = ["Basis", "decode", "encode", "random"]

# A is drawn in this many slabs, so that the random bits never take as much memory again.
_SLABS = 32
_product = partial(jnp.matmul, precision="highest")


class Basis(struct.PyTreeNode):
    """A drawn embedding, as a pytree. Its `matrix` is A, [size, code_size]."""

    rows: jax.Array
    """A, and a few spare rows that fill the last slab. Dropping them would copy it."""
    inverse_gram: jax.Array | None
    """(AᵀA)⁺, [code_size, code_size]."""
    size: int = struct.field(pytree_node=False)

    @property
    def matrix(self) -> jax.Array:
        return self.rows[: self.size]


def random(key: jax.Array, size: int, code_size: int, *, encodes: bool = True) -> Basis:
    """Line 6 of Algorithm 1: a matrix A [size, code_size] whose entries are N(0, 1).

    One that only decodes can leave out `encodes`, and with it a pseudo-inverse. On Atari A takes
    680 MB, so save its key and draw it again.

    >>> js.embedding.random(jax.random.key(0), size=1000, code_size=10).matrix.shape
    (1000, 10)
    """
    chex.assert_scalar_positive(size)
    chex.assert_scalar_positive(code_size)
    slab = (-(-size // _SLABS), code_size)
    slabs = jax.lax.map(lambda k: jax.random.normal(k, slab), jax.random.split(key, _SLABS))
    rows = slabs.reshape(-1, code_size)
    if not encodes:
        return Basis(rows, None, size)
    gram = _product(rows.T, rows) - _product(rows[size:].T, rows[size:])
    return Basis(rows, jnp.linalg.pinv(gram, hermitian=True), size)


def encode(embedding: Basis, weights: jax.Array) -> jax.Array:
    """Line 7: y = A⁺ x, from `weights` [..., size] to codes [..., code_size].

    The paper writes A⁻¹, but A is not square. So y is the code whose decoding lies nearest to x,
    and that keeps only about code_size / size of a random x's squared length.

    >>> embedding = js.embedding.random(jax.random.key(0), size=1000, code_size=2)
    >>> weights = js.embedding.decode(embedding, jnp.array([1.0, -2.0]))
    >>> js.embedding.encode(embedding, weights).round(2).tolist()
    [1.0, -2.0]
    """
    chex.assert_shape(weights, (..., embedding.size))
    if embedding.inverse_gram is None:
        raise TypeError("this embedding only decodes. Draw it with encodes=True.")
    spare = len(embedding.rows) - embedding.size
    padded = jnp.pad(weights.reshape(-1, embedding.size), ((0, 0), (0, spare)))
    codes = _product(_product(padded, embedding.rows), embedding.inverse_gram)
    return codes.reshape(*weights.shape[:-1], -1)


def decode(embedding: Basis, codes: jax.Array) -> jax.Array:
    """Line 9: x = A y, from `codes` [..., code_size] to weights [..., size].

    `pe-fcps-ncs` adds these to an anchor, where the paper as printed plays them alone.

    >>> embedding = js.embedding.random(jax.random.key(0), size=1000, code_size=10)
    >>> js.embedding.decode(embedding, jnp.zeros((6, 3, 10))).shape
    (6, 3, 1000)
    """
    chex.assert_shape(codes, (..., embedding.rows.shape[1]))
    columns = _product(embedding.rows, codes.reshape(-1, codes.shape[-1]).T)
    # The barrier stops XLA from swapping the factors, after which it would transpose A.
    weights = jax.lax.optimization_barrier(columns)[: embedding.size].T
    return weights.reshape(*codes.shape[:-1], -1)
