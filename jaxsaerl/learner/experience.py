"""What a learner has seen: its replay buffer, and the scales of its rewards and observations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Box
from jaxsaerl.learner.replay import Batch, Replay, Store
from jaxsaerl.learner.rewards import LARGEST, RewardStatistics
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import Transition
from jaxsaerl.settings.learner import N_STEP_WITH_TERMINATIONS, CriticSettings

# The root mean square of the rewards that a critic learns from.
_REWARD_SIZE = 0.1
_MOST_BATCHES = 128


class Experience(NamedTuple):
    store: Store
    steps: jax.Array
    """Real steps so far."""
    rewards: RewardStatistics
    context: Context

    @classmethod
    def none_yet(cls, replay: Replay, policy: Policy) -> "Experience":
        return cls(replay.init(), jnp.zeros(()), RewardStatistics.empty(), policy.blank_context())

    def counting(self, steps: Transition, ages: jax.Array, counted: jax.Array) -> "Experience":
        """With the `counted` ones among `steps` in its totals."""
        rewards = self.rewards.after(steps, ages, counted)
        return self._replace(steps=self.steps + counted.sum(), rewards=rewards)

    def with_episodes(self, replay: Replay, episodes: Transition, kept: jax.Array) -> "Experience":
        """With the whole episodes of the members that are `kept` [members]."""
        store, ages = replay.add_episodes(self.store, episodes, kept), episodes.live.shape[2]
        counted = episodes.live & kept[:, None, None]
        return self._replace(store=store).counting(episodes, jnp.arange(ages), counted)

    def sample(self, key: jax.Array, replay: Replay, size: int, settings: CriticSettings) -> Batch:
        """A batch with scaled rewards, and with continuous actions in [−1, 1]."""
        n_step = settings.n_step or N_STEP_WITH_TERMINATIONS
        reach = settings.n_step or jnp.where(self.store.rows.terminated.any(), n_step, 1)
        # A constant cost keeps untried actions the most valued, which is how some goals are found.
        unit = self.rewards.standard(keep_constant=True)
        batch = replay.sample(
            key, self.store, size, n_step, settings.discount, reach, unit.standardise
        )
        space = replay.env.actions
        actions = space.to_unit(batch.actions) if isinstance(space, Box) else batch.actions
        outlying = jnp.abs(batch.rewards) > LARGEST / 2
        return batch._replace(
            rewards=_REWARD_SIZE * batch.rewards, actions=actions, outlying=outlying
        )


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
