"""What a learner has seen: its replay buffer, and the scales of its rewards and observations.

Rewards get a unit of their own, so that one learning rate serves every task.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Box
from jaxsaerl.learner.replay import Batch, Replay, Store
from jaxsaerl.policies.normaliser import Moments, pooled
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import Transition
from jaxsaerl.settings.learner import N_STEP_WITH_TERMINATIONS, CriticSettings

_EXPONENTS = 256
# An outlier lies so many doublings beyond all other rewards. The gap is narrower for a penalty,
# because the task remains once that is avoided, whereas a large gain is usually the task.
_PENALTY_GAP, _GAIN_GAP = 8, 16
# In units of the other rewards: more than they can add up to within any usual horizon.
LARGEST = 1024.0
# A mean is an offset from so many deviations on, and wholly at twice as many.
_OFFSET_DEVIATIONS = 3


def exponent(rewards: jax.Array) -> jax.Array:
    """That of their float32 form. It is 0 for a reward of 0."""
    return jax.lax.bitcast_convert_type(jnp.abs(rewards), jnp.int32) >> 23


class RewardStatistics(NamedTuple):
    by_exponent: Moments
    """Each field is [256], so that outliers can be left out whenever they came."""
    highest: jax.Array
    first_end: jax.Array
    """The earliest step of an episode at which one has terminated."""
    last_step: jax.Array
    """The latest that one has reached. One that is truncated would have reached the next."""

    @classmethod
    def empty(cls) -> "RewardStatistics":
        zero = jnp.zeros(())
        return cls(Moments(*jnp.zeros((3, _EXPONENTS))), zero, zero + jnp.inf, zero)

    def after(self, steps: Transition, ages: Any, counted: jax.Array) -> "RewardStatistics":
        """With the `counted` ones among `steps`, which came `ages` steps into their episodes."""
        rewards = jnp.where(counted, steps.rewards, 0).astype(jnp.float32).ravel()
        bins, old = exponent(rewards), self.by_exponent

        def total(values: jax.Array) -> jax.Array:
            return jnp.zeros(_EXPONENTS).at[bins].add(counted.ravel() * values)

        # Welford's update, from a reward of the same bin, so that equal ones have no variance.
        first = jnp.full(_EXPONENTS, -jnp.inf).at[bins].max(rewards)
        origin = jnp.where((old.count > 0) | jnp.isinf(first), old.mean, first)
        count, changes = old.count + total(jnp.ones(len(bins))), rewards - origin[bins]
        shift = total(changes) / jnp.maximum(count, 1)
        power = (old.count * old.variance + total(changes**2)) / jnp.maximum(count, 1)
        ages = jnp.broadcast_to(ages, counted.shape).astype(float)
        return RewardStatistics(
            Moments(count, origin + shift, jnp.maximum(power - shift**2, 0)),
            jnp.maximum(self.highest, rewards.max()),
            jnp.min(ages, where=counted & steps.terminated, initial=self.first_end),
            jnp.max(ages + steps.truncated, where=counted, initial=self.last_step),
        )

    @property
    def all_zero(self) -> jax.Array:
        return ~self.by_exponent.count[1:].any()

    @property
    def usual(self) -> Moments:
        """Of all but the outliers, which lie beyond a gap above the median reward that is not 0."""
        bins = jnp.arange(_EXPONENTS)
        counts = jnp.where(bins > 0, self.by_exponent.count, 0)
        above_median = jnp.cumsum(counts) - counts >= jnp.maximum(counts.sum() / 2, 1)
        previous = jnp.roll(jax.lax.cummax(jnp.where(counts > 0, bins, 0)), 1)
        gap = jnp.where(bins > exponent(self.highest), _PENALTY_GAP, _GAIN_GAP)
        outlying = jnp.cumsum((counts > 0) & above_median & (bins - previous > gap)) > 0
        return pooled(jax.tree.map(lambda x: jnp.where(outlying, 0, x), self.by_exponent))

    def standard(self, keep_constant: bool = False) -> "RewardUnit":
        """An offset is taken out only while it adds the same to every episode: where some terminate
        and others go on, it is a reward for lasting or a cost of time."""
        usual = self.usual
        deviations = jnp.where(
            usual.varies,
            jnp.abs(usual.mean) * jax.lax.rsqrt(usual.variance),
            0 if keep_constant else jnp.inf,
        )
        share = jnp.clip(deviations / _OFFSET_DEVIATIONS - 1, 0, 1)
        offset = jnp.where(self.first_end >= self.last_step, share * usual.mean, 0)
        power = usual.variance + (usual.mean - offset) ** 2
        return RewardUnit(offset, jnp.sqrt(jnp.where(power > 0, power, 1)))


class RewardUnit(NamedTuple):
    offset: Any
    scale: Any
    """The root mean square of the usual rewards, without the offset."""

    def standardise(self, rewards: jax.Array) -> jax.Array:
        return jnp.clip((rewards - self.offset) / self.scale, -LARGEST, LARGEST)

    def is_usual(self, rewards: jax.Array) -> jax.Array:
        return jnp.abs(self.standardise(rewards)) < LARGEST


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

    def sample(
        self,
        key: jax.Array,
        replay: Replay,
        size: int,
        settings: CriticSettings,
        replaced: Callable[[jax.Array, jax.Array], jax.Array] = lambda places, rewards: rewards,
    ) -> Batch:
        """A batch with scaled rewards, and with continuous actions in [−1, 1]. A model may give
        other standardised rewards for the steps at some places."""
        n_step = settings.n_step or N_STEP_WITH_TERMINATIONS
        reach = settings.n_step or jnp.where(self.store.rows.terminated.any(), n_step, 1)
        # A constant cost keeps untried actions the most valued, which is how some goals are found.
        unit = self.rewards.standard(keep_constant=True)

        def standardise(places: jax.Array, rewards: jax.Array) -> jax.Array:
            return replaced(places, unit.standardise(rewards))

        batch = replay.sample(key, self.store, size, n_step, settings.discount, reach, standardise)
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
