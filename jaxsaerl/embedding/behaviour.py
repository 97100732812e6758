"""The behaviour embedding: what a policy does in states that the population has visited."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import restack
from jaxsaerl.surrogate.base import History, Played

# Softens the argmax just enough that a nearly changed mind shows in the code.
_SHARPNESS = 8.0


class Probes(NamedTuple):
    observations: jax.Array
    context: Context
    """As it was when they were drawn, so that a policy's code holds still until the next draw."""


@dataclass(frozen=True, eq=False)
class Behaviour:
    env: Environment
    policy: Policy
    probes: int

    def init(self, key: jax.Array, size: int) -> Probes:
        shape = (self.probes, *self.env.observation_shape)
        return Probes(jnp.zeros(shape, self.env.observation_dtype), self.policy.blank_context())

    def refresh(self, key: jax.Array, state: Probes, remembered: History, latest: Played) -> Probes:
        """Draw the probes from the steps of the latest generation, but for members that failed."""
        seen = latest.transitions.observations
        live = latest.transitions.live & jnp.isfinite(latest.returns)[:, None, None]
        drawn = jax.random.choice(key, live.size, (self.probes,), p=live.ravel().astype(float))
        member, episode, t = jnp.unravel_index(drawn, live.shape)
        probes = restack(self.env, lambda back: seen[member, episode, t - back], t)
        return Probes(jnp.where(live.any(), probes, state.observations), latest.context)

    def encode(self, state: Probes, vectors: jax.Array) -> jax.Array:
        """[n, probes · actions]: continuous actions in [−1, 1], or the odds of discrete ones."""

        def encode_one(vector: jax.Array) -> jax.Array:
            outputs = self.policy.preferences(vector, state.context, state.observations)
            if isinstance(space := self.env.actions, Discrete):
                return space.within_branches(jax.nn.softmax, _SHARPNESS * outputs).ravel()
            return jnp.tanh(outputs).ravel()

        return self.policy.each(encode_one, vectors)
