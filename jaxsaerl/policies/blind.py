"""Actors that ignore what they see: for reference batches, and as trivial baselines."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Box, Discrete
from jaxsaerl.policies.turn import Turn


class _Blind:
    alone = False

    def share(self, context: Any) -> None:
        return None

    def prepare(self, member: jax.Array, context: Any) -> jax.Array:
        return member


@dataclass(frozen=True)
class RandomActor(_Blind):
    """Uniformly random actions. A member is a random key."""

    actions: Discrete | Box

    def act(self, weights: jax.Array, observations: jax.Array, turn: Turn) -> jax.Array:
        key, space, count = jax.random.fold_in(weights, turn.step), self.actions, len(observations)
        if isinstance(space, Discrete):
            return jax.random.randint(key, (count,), 0, space.size)
        low, high = jnp.array([space.low]), jnp.array([space.high])
        return jax.random.uniform(key, (count, space.size), minval=low, maxval=high)


class ConstantActor(_Blind):
    """One action, held. A member is that action."""

    def act(self, weights: jax.Array, observations: jax.Array, turn: Turn) -> jax.Array:
        return jnp.broadcast_to(weights, (len(observations), *weights.shape))
