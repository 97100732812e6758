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

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> ncs.State:
        return self.algorithm.init(key, points, -returns, self.params)  # evosax minimises.

    def ask(self, key: jax.Array, state: ncs.State) -> tuple[jax.Array, ncs.State]:
        return self.algorithm.ask(key, state, self.params)

    def choose(self, held: Draw, new: Draw) -> Draw:
        return mix(beats(new.scores, held.scores), new, held)

    def tell(
        self, key: jax.Array, points: jax.Array, returns: jax.Array, state: Any, progress: Any
    ) -> ncs.State:
        noise = self.params.threshold_std * jnp.maximum(1 - progress, 0)
        params = self.params.replace(threshold_std=noise)
        return self.algorithm.tell(key, points, -returns, state, params)[0]

    def focus(self, state: ncs.State) -> jax.Array:
        return state.best_solution

    def kept(self, state: ncs.State) -> jax.Array:
        return state.population

    def move(self, state: ncs.State, point: jax.Array) -> ncs.State:
        raise TypeError("NCS has no centre.")

    def metrics(self, before: ncs.State, after: ncs.State) -> dict[str, jax.Array]:
        judged = after.generation_counter > 0
        return {
            "step_sizes": before.std,
            "diversity": jnp.where(judged, after.diversity.mean(), jnp.nan),
            "acceptance_rate": jnp.where(judged, after.accepted.mean(), jnp.nan),
        }
