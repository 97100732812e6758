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


class State(NamedTuple):
    mean: jax.Array
    optimiser: Any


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

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> State:
        return State(points[0], None if self.parents else optax.scale_by_adam().init(points[0]))

    def ask(self, key: jax.Array, state: State) -> tuple[jax.Array, State]:
        members = noise.members(key, self.population, mirrored=not self.parents)
        if self.keyed:
            return members, state
        return state.mean[None] + self.step_size * jax.vmap(self.noise.vector)(members), state

    def choose(self, held: Draw, new: Draw) -> Draw:
        return mix(beats(new.scores, held.scores), new, held)

    def _combine(self, points: jax.Array, weights: jax.Array, state: State) -> jax.Array:
        if self.keyed:
            return self.noise.combine(points, weights)
        return weights @ (points - state.mean[None]) / self.step_size

    def tell(
        self, key: jax.Array, points: jax.Array, returns: jax.Array, state: State, progress: Any
    ) -> State:
        if self.parents:
            # Members are alike, so a tie that goes to the earlier one is broken at random.
            top, best = jax.lax.top_k(returns, self.parents)
            weights = jnp.where(jnp.isfinite(top), log_weights(self.parents), 0)
            step = self.step_size * self._combine(points[best], weights, state)
            after = State(state.mean + step, None)
        else:
            ranks = (rankdata(returns) - 1) / (self.population - 1) - 0.5
            slope = self._combine(points, ranks / (self.population * self.step_size), state)
            step, optimiser = optax.scale_by_adam().update(slope, state.optimiser)
            after = State(state.mean + self.learning_rate * step, optimiser)
        informed = returns.min() < returns.max()
        return jax.tree.map(lambda new, old: jnp.where(informed, new, old), after, state)

    def focus(self, state: State) -> jax.Array:
        return state.mean

    def move(self, state: State, point: jax.Array) -> State:
        return state._replace(mean=point)

    def metrics(self, before: State, after: State) -> dict[str, jax.Array]:
        return {}
