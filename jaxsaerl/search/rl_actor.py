"""The RL actor: a policy that only the surrogate moves, and the gate on its injection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import rankdata

_SAMPLES, _SAMPLED_RATE, _SMOOTHING = 32, 0.1, 0.05
# An actor that is not trusted plays in this share of the generations, and must make up this many
# lost comparisons before a win counts.
_LEAST_PLAY, _MOST_DEBT = 0.25, 2


class RlActor(NamedTuple):
    point: jax.Array
    """What plays: a running mean of `front`, which is steadier than it."""
    front: jax.Array
    optimiser: optax.OptState
    debt: jax.Array
    """Lost comparisons that it has not made up."""

    @classmethod
    def at(cls, point: jax.Array, debt: int = 0) -> "RlActor":
        return cls(point, point, optax.scale_by_adam().init(point), jnp.int32(debt))

    def shifted(self, change: jax.Array) -> "RlActor":
        return self._replace(point=self.point + change, front=self.front + change)

    def compared(
        self, own: jax.Array, centre: jax.Array, trust: jax.Array, burden: int = 0
    ) -> tuple["RlActor", jax.Array]:
        """The actor after these two returns, and whether the search should take its point."""
        injected = jnp.isfinite(own) & (own >= centre) & (self.debt == 0)
        most = burden + jnp.round(_MOST_DEBT * (1 - trust)).astype(int)
        debt = jnp.clip(self.debt + (own < centre) - (own > centre), 0, most)
        return self._replace(debt=debt), injected


def burden_of_proof(population: int) -> int:
    """Comparisons that a new actor must win before one counts: one for each doubling beyond 4
    members.

    A comparison is decided by one start. The more episodes a search spends on each of its own
    steps, the less of its progress should hang on that.
    """
    return max(population // 4, 1).bit_length() - 1


def plays(key: jax.Array, trust: jax.Array) -> jax.Array:
    return jax.random.uniform(key) < jnp.maximum(trust, _LEAST_PLAY)


def climb(actor: RlActor, direction: jax.Array, rate: float, smoothing: float) -> RlActor:
    """One step of Adam up `direction`, after which `point` closes this share of its gap."""
    change, optimiser = optax.scale_by_adam().update(direction, actor.optimiser)
    front = actor.front + rate * change
    return RlActor(actor.point + smoothing * (front - actor.point), front, optimiser, actor.debt)


def sampled_gradient(
    key: jax.Array, score: Callable[[jax.Array], jax.Array], point: jax.Array, step_size: float
) -> jax.Array:
    """Open-ES's direction from one mirrored generation that only `score` judges."""
    noise = jax.random.normal(key, (_SAMPLES // 2, len(point)))
    scores = score(point[None] + step_size * jnp.concatenate([noise, -noise]))
    ranks = rankdata(jnp.where(jnp.isnan(scores), -jnp.inf, scores)) / _SAMPLES
    return jnp.subtract(*jnp.split(ranks, 2)) @ noise


@dataclass(frozen=True)
class ActorTraining:
    """How an actor is moved."""

    generations: int
    follow_gradient: bool
    step_size: float
    """The search's."""
    gradient_rate: float

    def sample(self, key: jax.Array, actor: RlActor, score: Callable, count: jax.Array) -> RlActor:
        """`count` generations that only the surrogate scores."""

        def generation(index: jax.Array, actor: RlActor) -> RlActor:
            own = jax.random.fold_in(key, index)
            gradient = sampled_gradient(own, score, actor.front, self.step_size)
            return climb(actor, gradient, _SAMPLED_RATE * self.step_size, smoothing=1.0)

        return jax.lax.fori_loop(0, count, generation, actor)

    def follow(self, actor: RlActor, gradient: jax.Array) -> RlActor:
        return climb(actor, gradient, self.gradient_rate, _SMOOTHING)
