"""How far a surrogate is believed: its recent record at ranking the policies that then played."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# A new surrogate has the benefit of the doubt, as if it had this record over so many generations.
_PRIOR_RECORD, _PRIOR_GENERATIONS = 0.5, 10
_MEMORY = 100
# A ranking of this many members is one generation's worth of evidence.
_MEMBERS = 6
# Chance strays about 0.04 from 0 over that memory.
_REFUTED, _NO_TRUST, _FULL_TRUST = -0.08, 0.05, 0.2


class Record(NamedTuple):
    agreement: jax.Array
    """A running mean of rank correlations."""
    generations: jax.Array

    @classmethod
    def new(cls) -> "Record":
        return cls(jnp.array(_PRIOR_RECORD, float), jnp.array(_PRIOR_GENERATIONS, float))

    @property
    def trust(self) -> jax.Array:
        """From 0, for a ranking that chance could match, to 1."""
        return jnp.clip((self.agreement - _NO_TRUST) / (_FULL_TRUST - _NO_TRUST), 0, 1)

    @property
    def refuted(self) -> jax.Array:
        """Whether it ranks worse than chance. Noisy returns hide a good critic's merit, so one
        that is merely not trusted may still try its RL actor now and then."""
        return self.agreement < _REFUTED

    def after(self, correlation: jax.Array, members: int = _MEMBERS) -> "Record":
        """A correlation of NaN, as when a sparse reward leaves all returns tied, counts as 0."""
        weight = min(max(members // _MEMBERS, 1), _PRIOR_GENERATIONS)
        generations = jnp.minimum(self.generations + weight, _MEMORY)
        change = weight * (jnp.nan_to_num(correlation) - self.agreement) / generations
        return Record(self.agreement + change, generations)
