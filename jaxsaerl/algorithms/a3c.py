"""Asynchronous advantage actor-critic (Mnih et al. 2016), in an order that repeats.

Each actor-learner plays and differentiates with its own copy of the weights. Their gradients then
reach the shared RMSProp in turn, and each takes a new copy as soon as its own is applied. So every
gradient is as stale as with real threads of equal speed: by one update of each of the others.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.algorithms.on_policy import OnPolicy
from jaxsaerl.gradient.agent import Decision, Params
from jaxsaerl.gradient.targets import Batch, clipped
from jaxsaerl.policies.policy import Context
from jaxsaerl.settings.gradient import GradientSettings

_DECAY, _EPSILON = 0.99, 0.1


class A3cWeights(NamedTuple):
    params: Params
    squares: Params
    """RMSProp's running mean of squared gradients."""
    copies: Params
    """One for each environment."""


def rmsprop(params: Any, squares: Any, gradient: Any, rate: Any) -> tuple[Any, Any]:
    """The paper's equations S2 and S3, with ε under the root."""
    squares = jax.tree.map(lambda s, g: _DECAY * s + (1 - _DECAY) * g**2, squares, gradient)
    params = jax.tree.map(
        lambda x, s, g: x - rate * g * jax.lax.rsqrt(s + _EPSILON), params, squares, gradient
    )
    return params, squares


class A3c(OnPolicy[A3cWeights]):
    name, group, copies_an_env = "a3c", GradientSettings, 1

    def fresh(self, params: Params) -> A3cWeights:
        copies = jax.tree.map(lambda x: jnp.tile(x, (self.own.num_envs, 1)), params)
        return A3cWeights(params, jax.tree.map(jnp.zeros_like, params), copies)

    def decide(
        self, weights: A3cWeights, context: Context, key: jax.Array, observations: jax.Array
    ) -> tuple[jax.Array, Decision]:
        keys, decide = jax.random.split(key, len(observations)), self.agent.decide
        each = jax.vmap(decide, (0, None, 0, 0))(
            weights.copies, context, keys, observations[:, None]
        )
        return jax.tree.map(lambda x: x[:, 0], each)

    def value(self, weights: A3cWeights, context: Context, observations: jax.Array) -> jax.Array:
        value = jax.vmap(self.agent.value, (0, None, 0))
        return value(weights.copies, context, observations[:, None])[:, 0]

    def loss(self, params: Params, context: Context, batch: Batch) -> tuple[jax.Array, Any]:
        """Of one environment's steps, summed as in the paper."""
        choices, settings = batch.decisions.choice, self.own
        log_probs, entropy, values = self.agent.review(params, context, batch.observations, choices)
        value_losses = (values - batch.targets) ** 2 / 2
        losses = settings.value_weight * value_losses - settings.entropy_weight * entropy
        metrics = {"entropy": entropy.mean(), "value_loss": value_losses.mean()}
        return jnp.sum(losses - log_probs * batch.advantages), metrics

    def update(
        self, key: jax.Array, weights: A3cWeights, context: Context, batch: Batch, rate: jax.Array
    ) -> tuple[A3cWeights, dict[str, jax.Array]]:
        def turn(shared: tuple[Params, Params], own: tuple[Params, Batch]) -> tuple[Any, Any]:
            gradient, metrics = jax.grad(self.loss, has_aux=True)(own[0], context, own[1])
            shared = rmsprop(*shared, clipped(gradient, self.own.max_gradient_norm), rate)
            return shared, (shared[0], metrics)

        by_env = jax.tree.map(lambda x: x.swapaxes(0, 1), batch)
        (params, squares), (copies, metrics) = jax.lax.scan(
            turn, weights[:2], (weights.copies, by_env)
        )
        return A3cWeights(params, squares, copies), metrics
