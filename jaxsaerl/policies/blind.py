"""Actors that ignore what they see: for reference batches, and as trivial baselines."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Discrete, Environment, masked
from jaxsaerl.policies.turn import Turn


class Weightless:
    """An actor whose member needs no preparing."""

    alone = False

    def share(self, context: Any) -> None:
        return None

    def prepare(self, member: jax.Array, context: Any) -> jax.Array:
        return member


@dataclass(frozen=True)
class RandomActor(Weightless):
    """Uniformly random actions, among those allowed. A member is a random key."""

    env: Environment

    def act(self, weights: jax.Array, observations: jax.Array, turn: Turn) -> jax.Array:
        key, space, count = (
            jax.random.fold_in(weights, turn.step),
            self.env.actions,
            len(observations),
        )
        allowed = self.env.allowed(observations)
        if isinstance(space, Discrete) and (space.branches or allowed is not None):
            return space.sample(key, masked(jnp.zeros((count, space.size)), allowed))
        if isinstance(space, Discrete):
            return jax.random.randint(key, (count,), 0, space.size)
        low, high = jnp.array([space.low]), jnp.array([space.high])
        return jax.random.uniform(key, (count, space.size), minval=low, maxval=high)


@dataclass(frozen=True)
class ConstantActor(Weightless):
    """One action, held, or the nearest that is allowed. A member is that action."""

    env: Environment

    def act(self, weights: jax.Array, observations: jax.Array, turn: Turn) -> jax.Array:
        held, space = (
            jnp.broadcast_to(weights, (len(observations), *weights.shape)),
            self.env.actions,
        )
        if not isinstance(space, Discrete) or (allowed := self.env.allowed(observations)) is None:
            return held

        def nearness(chosen: jax.Array) -> jax.Array:
            places = jnp.arange(chosen.shape[1])[None]
            return -jnp.abs(places - chosen.argmax(axis=1, keepdims=True))

        return space.argmax(masked(space.within_branches(nearness, space.one_hot(held)), allowed))
