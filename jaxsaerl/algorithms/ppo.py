"""Proximal policy optimisation (Schulman et al. 2017)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsaerl.algorithms.on_policy import OnPolicy
from jaxsaerl.gradient.agent import Decision, Params
from jaxsaerl.gradient.targets import Batch, clipped
from jaxsaerl.policies.policy import Context
from jaxsaerl.settings.gradient import PpoSettings

_ADAM = optax.scale_by_adam(eps=1e-5)


class PpoWeights(NamedTuple):
    params: Params
    optimiser: optax.OptState


def clipped_objective(ratios: jax.Array, advantages: jax.Array, clip_range: float) -> jax.Array:
    """Equation 7: the mean of min(r A, clip(r, 1 − ε, 1 + ε) A)."""
    bounded = jnp.clip(ratios, 1 - clip_range, 1 + clip_range)
    return jnp.minimum(ratios * advantages, bounded * advantages).mean()


class Ppo(OnPolicy[PpoWeights]):
    name, group = "ppo", PpoSettings

    def fresh(self, params: Params) -> PpoWeights:
        return PpoWeights(params, _ADAM.init(params))

    def decide(
        self, weights: PpoWeights, context: Context, key: jax.Array, observations: jax.Array
    ) -> tuple[jax.Array, Decision]:
        return self.agent.decide(weights.params, context, key, observations)

    def value(self, weights: PpoWeights, context: Context, observations: jax.Array) -> jax.Array:
        return self.agent.value(weights.params, context, observations)

    def _loss(self, params: Params, context: Context, batch: Batch) -> tuple[jax.Array, Any]:
        old, settings = batch.decisions, self.own
        log_probs, entropy, values = self.agent.review(
            params, context, batch.observations, old.choice
        )
        ratios, gains = jnp.exp(log_probs - old.log_prob), batch.advantages
        gains = (gains - gains.mean()) / (gains.std() + 1e-8)
        value_loss = jnp.mean((values - batch.targets) ** 2) / 2
        loss = settings.value_weight * value_loss - settings.entropy_weight * entropy.mean()
        metrics = {
            "entropy": entropy.mean(),
            "value_loss": value_loss,
            "kl": jnp.mean(ratios - 1 - (log_probs - old.log_prob)),
        }
        return loss - clipped_objective(ratios, gains, settings.clip_range), metrics

    def update(
        self, key: jax.Array, weights: PpoWeights, context: Context, batch: Batch, rate: jax.Array
    ) -> tuple[PpoWeights, dict[str, jax.Array]]:
        settings, flat = self.own, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)

        def step(weights: PpoWeights, rows: jax.Array) -> tuple[PpoWeights, Any]:
            minibatch = jax.tree.map(lambda x: x[rows], flat)
            gradient, metrics = jax.grad(self._loss, has_aux=True)(
                weights.params, context, minibatch
            )
            gradient = clipped(gradient, settings.max_gradient_norm)
            changes, optimiser = _ADAM.update(gradient, weights.optimiser)
            params = jax.tree.map(lambda x, change: x - rate * change, weights.params, changes)
            return PpoWeights(params, optimiser), metrics

        keys = jax.random.split(key, settings.epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, len(flat.advantages)))(keys)
        return jax.lax.scan(
            step, weights, orders.reshape(settings.epochs * settings.minibatches, -1)
        )
