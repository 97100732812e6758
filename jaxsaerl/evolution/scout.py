"""The scout: a policy that only the surrogate moves, between real generations.

The search never sees the surrogate's scores. It takes over the scout's point only if that plays
as well as its own centre from the same start, so a wrong surrogate costs little but episodes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import rankdata

_SAMPLES, _SAMPLED_RATE, _SMOOTHING = 32, 0.1, 0.05
# A scout that is not trusted plays in this share of the generations, and must make up this many
# lost duels before a win counts.
_LEAST_PLAY, _MOST_DEBT = 0.25, 2


class Scout(NamedTuple):
    point: jax.Array
    """What plays: a running mean of `front`, which is steadier than it."""
    front: jax.Array
    optimiser: Any
    debt: jax.Array
    """Lost duels that it has not made up."""

    @classmethod
    def at(cls, point: jax.Array, debt: int = 0) -> "Scout":
        return cls(point, point, optax.scale_by_adam().init(point), jnp.int32(debt))

    def shifted(self, change: jax.Array) -> "Scout":
        return self._replace(point=self.point + change, front=self.front + change)

    def after_duel(
        self, own: jax.Array, centre: jax.Array, trust: jax.Array, burden: int = 0
    ) -> tuple["Scout", jax.Array]:
        """The scout after these two returns, and whether the search should take its point."""
        adopted = jnp.isfinite(own) & (own >= centre) & (self.debt == 0)
        most = burden + jnp.round(_MOST_DEBT * (1 - trust)).astype(int)
        debt = jnp.clip(self.debt + (own < centre) - (own > centre), 0, most)
        return self._replace(debt=debt), adopted


def burden_of_proof(population: int) -> int:
    """Duels that a new scout must win before one counts: one for each doubling beyond 4 members.

    A duel is decided by one start. The more episodes a search spends on each of its own steps, the
    less of its progress should hang on that.
    """
    return max(population // 4, 1).bit_length() - 1


def plays(key: jax.Array, trust: jax.Array) -> jax.Array:
    return jax.random.uniform(key) < jnp.maximum(trust, _LEAST_PLAY)


def climb(scout: Scout, direction: jax.Array, rate: float, smoothing: float) -> Scout:
    """One step of Adam up `direction`, after which `point` closes this share of its gap."""
    change, optimiser = optax.scale_by_adam().update(direction, scout.optimiser)
    front = scout.front + rate * change
    return Scout(scout.point + smoothing * (front - scout.point), front, optimiser, scout.debt)


def sampled_slope(
    key: jax.Array, score: Callable[[jax.Array], jax.Array], point: jax.Array, step_size: float
) -> jax.Array:
    """Open-ES's direction from one mirrored generation that only `score` judges."""
    noise = jax.random.normal(key, (_SAMPLES // 2, len(point)))
    scores = score(point[None] + step_size * jnp.concatenate([noise, -noise]))
    ranks = rankdata(jnp.where(jnp.isnan(scores), -jnp.inf, scores)) / _SAMPLES
    return jnp.subtract(*jnp.split(ranks, 2)) @ noise


@dataclass(frozen=True)
class Scouting:
    """How a scout is moved."""

    generations: int
    follow_gradient: bool
    step_size: float
    """The search's."""
    gradient_rate: float

    def sample(self, key: jax.Array, scout: Scout, score: Callable, count: jax.Array) -> Scout:
        """`count` generations that only the surrogate scores."""

        def generation(index: jax.Array, scout: Scout) -> Scout:
            own = jax.random.fold_in(key, index)
            slope = sampled_slope(own, score, scout.front, self.step_size)
            return climb(scout, slope, _SAMPLED_RATE * self.step_size, smoothing=1.0)

        return jax.lax.fori_loop(0, count, generation, scout)

    def follow(self, scout: Scout, slope: jax.Array) -> Scout:
        return climb(scout, slope, self.gradient_rate, _SMOOTHING)
