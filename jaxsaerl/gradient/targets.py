"""From a segment's rewards to what a policy gradient learns from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.gradient.agent import Decision
from jaxsaerl.learner.rewards import RewardStatistics
from jaxsaerl.policies.normaliser import Moments, pooled_with
from jaxsaerl.rollout.base import Steps

_MOST_SCALED_REWARD = 10.0


class Batch(NamedTuple):
    """Leads with [steps, envs]."""

    observations: jax.Array
    decisions: Decision
    advantages: jax.Array

    @property
    def targets(self) -> jax.Array:
        return self.decisions.value + self.advantages


def advantages(
    rewards: jax.Array,
    values: jax.Array,
    last: jax.Array,
    ended: jax.Array,
    discount: Any,
    trace: Any,
) -> jax.Array:
    """Generalised advantage estimates [steps, ...] (Schulman et al. 2016), cut where `ended`.

    `last` is the value after the last step. With a `trace` of 1 they are A3C's n-step advantages.
    """
    discounts = jnp.where(ended, 0.0, discount)
    errors = rewards + discounts * jnp.concatenate([values[1:], last[None]]) - values

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = step[0] + step[1] * trace * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(last), (errors, discounts), reverse=True)[1]


class RewardScale(NamedTuple):
    """Divides rewards by the deviation of their discounted sums, so one rate serves every task."""

    sums: jax.Array
    moments: Moments
    rewards: RewardStatistics

    @classmethod
    def empty(cls, envs: int) -> "RewardScale":
        return cls(jnp.zeros(envs), Moments.empty(()), RewardStatistics.empty())

    def after(self, played: Steps, discount: Any) -> tuple["RewardScale", jax.Array]:
        def add(sums: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            sums = discount * sums + step[0]
            return jnp.where(step[1], 0, sums), sums

        steps = played.transitions
        statistics = self.rewards.after(steps, played.ages, steps.live)
        unit = statistics.standard()
        rewards = jnp.where(steps.live, steps.rewards - unit.offset, 0)
        usual = jnp.where(unit.is_usual(steps.rewards), rewards, 0)
        sums, seen = jax.lax.scan(add, self.sums, (usual, steps.terminated | steps.truncated))
        moments = pooled_with(self.moments, seen)
        scale = jnp.where(moments.varies, moments.scale, unit.scale)
        scaled = jnp.clip(rewards / scale, -_MOST_SCALED_REWARD, _MOST_SCALED_REWARD)
        return RewardScale(sums, moments, statistics), scaled


def clipped(gradient: Any, most: Any) -> Any:
    """No longer than `most`. One that is not finite becomes 0, so it cannot ruin the weights."""
    norm = jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradient)))
    share = jnp.minimum(1, most / norm)
    return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(norm), share * leaf, 0), gradient)
