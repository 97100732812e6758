"""Searches whose members can stay keys until they play: Canonical ES, and Open-ES."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import rankdata

from jaxsaerl.search import noise
from jaxsaerl.search.base import Draw, beats, mix


class KeyedState(NamedTuple):
    mean: jax.Array
    optimiser: optax.OptState | None


def log_weights(parents: int) -> jax.Array:
    """Canonical ES's: in proportion to ln(μ + 1/2) − ln i for the i-th best, and summing to 1."""
    weights = math.log(parents + 0.5) - jnp.log(jnp.arange(1, parents + 1))
    return weights / weights.sum()


@dataclass(frozen=True, eq=False)
class KeyedSearch:
    """A `Search` around one mean, with a fixed step size.

    With `parents` it is Canonical ES (Chrabaszcz et al. 2018). Without, it is Open-ES: mirrored
    noise, centred ranks and Adam.
    """

    population: int
    noise: Any
    step_size: float
    learning_rate: float
    parents: int | None
    keyed: bool
    """Whether `ask` gives `noise.members`. Otherwise it gives points, as a surrogate needs."""
    centred = True

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> KeyedState:
        return KeyedState(
            points[0], None if self.parents else optax.scale_by_adam().init(points[0])
        )

    def ask(self, key: jax.Array, state: KeyedState) -> tuple[jax.Array, KeyedState]:
        members = noise.members(key, self.population, mirrored=not self.parents)
        if self.keyed:
            return members, state
        return state.mean[None] + self.step_size * jax.vmap(self.noise.vector)(members), state

    def choose(self, held: Draw, new: Draw) -> Draw:
        return mix(beats(new.scores, held.scores), new, held)

    def _combine(self, points: jax.Array, weights: jax.Array, state: KeyedState) -> jax.Array:
        if self.keyed:
            return self.noise.combine(points, weights)
        return weights @ (points - state.mean[None]) / self.step_size

    def tell(
        self,
        key: jax.Array,
        points: jax.Array,
        returns: jax.Array,
        state: KeyedState,
        progress: Any,
    ) -> KeyedState:
        if self.parents:
            # Members are alike, so a tie that goes to the earlier one is broken at random.
            top, best = jax.lax.top_k(returns, self.parents)
            weights = jnp.where(jnp.isfinite(top), log_weights(self.parents), 0)
            step = self.step_size * self._combine(points[best], weights, state)
            after = KeyedState(state.mean + step, None)
        else:
            ranks = (rankdata(returns) - 1) / (self.population - 1) - 0.5
            gradient = self._combine(points, ranks / (self.population * self.step_size), state)
            step, optimiser = optax.scale_by_adam().update(gradient, state.optimiser)
            after = KeyedState(state.mean + self.learning_rate * step, optimiser)
        informed = returns.min() < returns.max()
        return jax.tree.map(lambda new, old: jnp.where(informed, new, old), after, state)

    def focus(self, state: KeyedState) -> jax.Array:
        return state.mean

    def inject(self, state: KeyedState, point: jax.Array) -> KeyedState:
        return state._replace(mean=point)

    def metrics(self, before: KeyedState, after: KeyedState) -> dict[str, jax.Array]:
        return {}
