"""How far a surrogate is believed: its recent record at ranking the policies that then played."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# A new surrogate has the benefit of the doubt, as if it had this record over so many generations.
_PRIOR_RECORD, _PRIOR_GENERATIONS = 0.5, 5
_MEMORY = 40
# Chance seldom keeps up the first of these records. The second earns full trust.
_NO_TRUST, _FULL_TRUST = 0.05, 0.2


class Record(NamedTuple):
    agreement: jax.Array
    """A running mean of rank correlations."""
    generations: jax.Array

    @classmethod
    def new(cls) -> "Record":
        return cls(jnp.array(_PRIOR_RECORD, float), jnp.array(_PRIOR_GENERATIONS, float))

    @property
    def trust(self) -> jax.Array:
        """From 0, where the search runs as if it had no surrogate, to 1."""
        return jnp.clip((self.agreement - _NO_TRUST) / (_FULL_TRUST - _NO_TRUST), 0, 1)

    def after(self, correlation: jax.Array) -> "Record":
        """A correlation of NaN, as when all returns tie, is no evidence."""
        generations = jnp.minimum(self.generations + 1, _MEMORY)
        updated = Record(self.agreement + (correlation - self.agreement) / generations, generations)
        return jax.tree.map(lambda a, b: jnp.where(jnp.isnan(correlation), a, b), self, updated)
