"""Rewards in a unit of their own, so that one learning rate serves every task."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.policies.normaliser import Moments, pooled
from jaxsaerl.rollout.base import Transition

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
    """The latest that one has reached."""

    @classmethod
    def empty(cls) -> "RewardStatistics":
        zero = jnp.zeros(())
        return cls(Moments(*jnp.zeros((3, _EXPONENTS))), zero, zero + jnp.inf, zero)

    def after(self, steps: Transition, ages: jax.Array, counted: jax.Array) -> "RewardStatistics":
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
            jnp.max(ages, where=counted, initial=self.last_step),
        )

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
        before others end, it is a reward for lasting or a cost of time."""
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
    offset: jax.Array
    scale: jax.Array
    """The root mean square of the usual rewards, without the offset."""

    def standardise(self, rewards: jax.Array) -> jax.Array:
        return jnp.clip((rewards - self.offset) / self.scale, -LARGEST, LARGEST)

    def is_usual(self, rewards: jax.Array) -> jax.Array:
        return jnp.abs(self.standardise(rewards)) < LARGEST
