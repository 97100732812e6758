"""Perturbations that are kept as keys, and drawn again whenever they are needed.

A member is three uint32: a key's data, and 1 if its noise is mirrored.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.base.arrays import split


def members(key: jax.Array, population: int, mirrored: bool) -> jax.Array:
    """[population, 3]. If they are mirrored, the second half mirrors the first."""
    numbers = jnp.arange(population, dtype=jnp.uint32)
    signs, numbers = jnp.divmod(numbers, population // 2 if mirrored else population)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
    return jnp.column_stack([jax.random.key_data(keys), signs])


def _draw(member: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    return jax.random.normal(jax.random.wrap_key_data(member[:2]), (size,)), 1.0 - 2 * member[2]


@dataclass(frozen=True)
class FullNoise:
    """N(0, 1) for every weight."""

    size: int

    def vector(self, member: jax.Array) -> jax.Array:
        values, sign = _draw(member, self.size)
        return sign * values

    def combine(self, members: jax.Array, weights: jax.Array) -> jax.Array:
        """Σ weight · noise, with one noise in memory at a time."""

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            return total + weights[index] * self.vector(members[index])

        return jax.lax.fori_loop(0, len(members), add, jnp.zeros(self.size))


@dataclass(frozen=True, eq=False)
class LowRankNoise:
    """A Bᵀ / √rank for each kernel, as in EGGROLL, and N(0, 1) for other weights.

    Every entry has a variance of 1, and a generation's sum has a far higher rank than one member.
    """

    shapes: Mapping[str, tuple[int, ...]]
    rank: int

    @property
    def _drawn(self) -> dict[tuple[str, int], tuple[int, ...]]:
        drawn = {}
        for name, shape in self.shapes.items():
            factors = [(*shape[:-1], self.rank), (self.rank, shape[-1])]
            for index, part in enumerate(factors if len(shape) > 1 else [shape]):
                drawn[name, index] = part
        return drawn

    @property
    def values(self) -> int:
        """That one member draws."""
        return sum(math.prod(shape) for shape in self._drawn.values())

    def factors(self, member: jax.Array) -> dict[str, Any]:
        """By name: a kernel's pair (A [..., rank], Bᵀ [rank, out]), or another array's noise."""
        values, sign = _draw(member, self.values)
        parts = split(values, self._drawn)
        return {
            name: (parts[name, 0], sign / math.sqrt(self.rank) * parts[name, 1])
            if len(shape) > 1
            else sign * parts[name, 0]
            for name, shape in self.shapes.items()
        }

    def combine(self, members: jax.Array, weights: jax.Array) -> jax.Array:
        """Σ weight · noise, as one product for each kernel."""
        factors = jax.vmap(self.factors)(members)
        sums = (
            jnp.einsum("m,m...r,mro->...o", weights, *part)
            if isinstance(part, tuple)
            else weights @ part
            for part in (factors[name] for name in self.shapes)
        )
        return jnp.concatenate([part.ravel() for part in sums])
