"""NCS as a generation's `Search`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.search import ncs
from jaxsaerl.search.base import Draw, beats, mix


@dataclass(frozen=True, eq=False)
class Processes:
    algorithm: ncs.NCS
    params: Any
    centred = False

    @property
    def population(self) -> int:
        return self.algorithm.population_size

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> ncs.NcsState:
        return self.algorithm.init(key, points, -returns, self.params)  # evosax minimises.

    def ask(self, key: jax.Array, state: ncs.NcsState) -> tuple[jax.Array, ncs.NcsState]:
        return self.algorithm.ask(key, state, self.params)

    def choose(self, held: Draw, new: Draw) -> Draw:
        return mix(beats(new.scores, held.scores), new, held)

    def tell(
        self,
        key: jax.Array,
        points: jax.Array,
        returns: jax.Array,
        state: ncs.NcsState,
        progress: Any,
    ) -> ncs.NcsState:
        noise = self.params.threshold_std * jnp.maximum(1 - progress, 0)
        params = self.params.replace(threshold_std=noise)
        return self.algorithm.tell(key, points, -returns, state, params)[0]

    def focus(self, state: ncs.NcsState) -> jax.Array:
        return state.best_solution

    def kept(self, state: ncs.NcsState) -> jax.Array:
        return state.population

    def inject(self, state: ncs.NcsState, point: jax.Array) -> ncs.NcsState:
        raise TypeError("NCS has no centre.")

    def metrics(self, before: ncs.NcsState, after: ncs.NcsState) -> dict[str, jax.Array]:
        judged = after.generation_counter > 0
        return {
            "step_sizes": before.std,
            "diversity": jnp.where(judged, after.diversity.mean(), jnp.nan),
            "acceptance_rate": jnp.where(judged, after.accepted.mean(), jnp.nan),
        }
