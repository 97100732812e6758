"""What a learner has seen: its replay buffer, and the scales of its rewards and observations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Box
from jaxsaerl.learner.replay import Batch, Replay, Store
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import Transition
from jaxsaerl.settings.learner import N_STEP_WITH_TERMINATIONS, CriticSettings

# Rewards are scaled to this root mean square, so that one learning rate serves every task.
_REWARD_SIZE = 0.1
_MOST_BATCHES = 128


class Experience(NamedTuple):
    store: Store
    steps: jax.Array
    """Real steps so far."""
    reward_power: jax.Array
    """Their mean squared reward."""
    context: Context

    @classmethod
    def none_yet(cls, replay: Replay, policy: Policy) -> "Experience":
        return cls(replay.init(), jnp.zeros(()), jnp.zeros(()), policy.blank_context())

    def counting(self, transitions: Transition, counted: jax.Array) -> "Experience":
        """With the `counted` ones among `transitions` in its totals."""
        steps = self.steps + counted.sum()
        excess = jnp.sum(transitions.rewards**2 - self.reward_power, where=counted)
        power = self.reward_power + excess / jnp.maximum(steps, 1)
        return self._replace(steps=steps, reward_power=power)

    def sample(self, key: jax.Array, replay: Replay, size: int, settings: CriticSettings) -> Batch:
        """A batch with scaled rewards, and with continuous actions in [−1, 1]."""
        n_step = settings.n_step or N_STEP_WITH_TERMINATIONS
        reach = settings.n_step or jnp.where(self.store.rows.terminated.any(), n_step, 1)
        batch = replay.sample(key, self.store, size, n_step, settings.discount, reach)
        scale = _REWARD_SIZE * jax.lax.rsqrt(jnp.where(self.reward_power > 0, self.reward_power, 1))
        space = replay.env.actions
        actions = space.to_unit(batch.actions) if isinstance(space, Box) else batch.actions
        return batch._replace(rewards=scale * batch.rewards, actions=actions)


def standardised(policy: Policy, context: Context, observations: jax.Array) -> jax.Array:
    """Raw observations as the policy's first layer sees them."""
    seen = policy.view(observations)
    return seen if context.moments is None else context.moments.standardise(seen)


def batch_multiple(envs: int, settings: CriticSettings) -> int:
    """How many batches are joined into one where so many environments play at once."""
    assert settings.envs_a_batch
    return min(-(-envs // settings.envs_a_batch), _MOST_BATCHES)


def update_share(envs: int, settings: CriticSettings) -> float:
    """The share of their steps that earn updates. So updates in sequence stay bounded."""
    assert settings.envs_a_batch
    return min(settings.envs_a_batch / envs, 1.0)
