"""The scout: a policy that only the surrogate moves, between real generations.

The search never sees the surrogate's scores. It takes over the scout's point only if that wins a
real episode, so a wrong surrogate costs episodes but does not mislead it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import rankdata
from jaxsaerl.knobs import K

_SAMPLES = 32


class Scout(NamedTuple):
    point: jax.Array
    """What plays: a running mean of `front`, which is steadier than it."""
    front: jax.Array
    optimiser: Any

    @classmethod
    def at(cls, point: jax.Array) -> "Scout":
        return cls(point, point, optax.scale_by_adam().init(point))


def climb(scout: Scout, direction: jax.Array, rate: float, smoothing: float) -> Scout:
    """One step of Adam up `direction`, after which `point` closes this share of its gap."""
    change, optimiser = optax.scale_by_adam().update(direction, scout.optimiser)
    front = scout.front + rate * change
    return Scout(scout.point + smoothing * (front - scout.point), front, optimiser)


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
            return climb(scout, slope, self.step_size / K("sdiv", 10), smoothing=1.0)

        return jax.lax.fori_loop(0, count, generation, scout)

    def follow(self, scout: Scout, slope: jax.Array) -> Scout:
        return climb(scout, slope, self.gradient_rate * K("alr", 1), K("ema", 0.05))
