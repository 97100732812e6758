"""From a segment's rewards to what a policy gradient learns from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.gradient.agent import Decision
from jaxsaerl.policies.normaliser import Moments, pooled_with

_MOST_SCALED_REWARD, _LEAST_SPREAD = 10.0, 1e-10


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

    def after(
        self, rewards: jax.Array, ended: jax.Array, discount: Any
    ) -> tuple["RewardScale", jax.Array]:
        def add(sums: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            sums = discount * sums + step[0]
            return jnp.where(step[1], 0, sums), sums

        sums, seen = jax.lax.scan(add, self.sums, (rewards, ended))
        moments = pooled_with(self.moments, seen.ravel())
        # Any unit of reward will do, so only a variance of nothing is left unscaled.
        varies = moments.variance > _LEAST_SPREAD * moments.mean**2
        scale = jnp.sqrt(jnp.where(varies, moments.variance, 1))
        scaled = jnp.clip(rewards / scale, -_MOST_SCALED_REWARD, _MOST_SCALED_REWARD)
        return RewardScale(sums, moments), scaled


def clipped(gradient: Any, most: Any) -> Any:
    """No longer than `most`. One that is not finite becomes 0, so it cannot ruin the weights."""
    norm = jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradient)))
    share = jnp.minimum(1, most / norm)
    return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(norm), share * leaf, 0), gradient)
