"""The learner for discrete actions: a dueling Q-network that explores ε-greedily."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import masked
from jaxsaerl.learner.critic import Critic, CriticState
from jaxsaerl.learner.networks import Params
from jaxsaerl.learner.replay import Batch
from jaxsaerl.settings.learner import QLearnerSettings


@dataclass(frozen=True, eq=False)
class QLearner:
    """A `Learner` whose critic is its policy: the best action has the highest advantage."""

    critic: Critic
    settings: QLearnerSettings
    critic_steps = 1

    def init(self, key: jax.Array) -> CriticState:
        return self.critic.init(key)

    def actor(self, state: CriticState) -> Params:
        return state.params[0]

    reported = actor

    def with_actor(self, state: CriticState, actor: Params) -> CriticState:
        return state._replace(params=[actor], targets=[actor])

    def epsilon(self, progress: Any) -> jax.Array:
        """From 1 down to its final value, linearly."""
        left = jnp.maximum(1 - progress / self.settings.exploration_fraction, 0)
        return self.settings.final_epsilon + (1 - self.settings.final_epsilon) * left

    def act(
        self, key: jax.Array, actor: Params, inputs: jax.Array, progress: Any, allowed: Any = None
    ) -> jax.Array:
        """Each branch explores by itself."""
        space: Any = self.critic.env.actions
        advantages = self.critic.network.apply(actor, inputs)[0][:, 1:]
        best = space.argmax(masked(advantages, allowed))
        luck = jax.random.uniform(key, (len(inputs), space.size + best[0].size))
        drawn = space.argmax(masked(luck[:, : space.size], allowed))
        explores = luck[:, space.size :].reshape(best.shape) < self.epsilon(progress)
        return jnp.where(explores, drawn, best)

    def value(self, state: CriticState, inputs: jax.Array, outputs: jax.Array) -> jax.Array:
        return self.critic.value(state, inputs, outputs)

    def update(
        self, key: jax.Array, state: CriticState, batches: Batch, rate: jax.Array
    ) -> tuple[CriticState, dict[str, jax.Array]]:
        state, loss = jax.lax.scan(partial(self.critic.update, rate=rate), state, batches)
        return state, {"critic_loss": loss}
