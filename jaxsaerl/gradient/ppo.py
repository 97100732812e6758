"""Proximal policy optimisation (Schulman et al. 2017)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsaerl.gradient.agent import Agent, Decision, Params
from jaxsaerl.gradient.targets import Batch, clipped
from jaxsaerl.policies.policy import Context

_ADAM = optax.scale_by_adam(eps=1e-5)


class State(NamedTuple):
    params: Params
    optimiser: Any


def clipped_objective(ratios: jax.Array, advantages: jax.Array, clip_range: float) -> jax.Array:
    """Equation 7: the mean of min(r A, clip(r, 1 − ε, 1 + ε) A)."""
    bounded = jnp.clip(ratios, 1 - clip_range, 1 + clip_range)
    return jnp.minimum(ratios * advantages, bounded * advantages).mean()


@dataclass(frozen=True, eq=False)
class Ppo:
    agent: Agent
    settings: Any
    """Resolved `PpoSettings`."""

    def init(self, params: Params) -> State:
        return State(params, _ADAM.init(params))

    def decide(
        self, state: State, context: Context, key: jax.Array, observations: jax.Array
    ) -> tuple[jax.Array, Decision]:
        return self.agent.decide(state.params, context, key, observations)

    def value(self, state: State, context: Context, observations: jax.Array) -> jax.Array:
        return self.agent.value(state.params, context, observations)

    def _loss(self, params: Params, context: Context, batch: Batch) -> tuple[jax.Array, Any]:
        old, settings = batch.decisions, self.settings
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
        self, key: jax.Array, state: State, context: Context, batch: Batch, rate: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        settings, flat = self.settings, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)

        def step(state: State, rows: jax.Array) -> tuple[State, Any]:
            minibatch = jax.tree.map(lambda x: x[rows], flat)
            slope, metrics = jax.grad(self._loss, has_aux=True)(state.params, context, minibatch)
            slope = clipped(slope, settings.max_gradient_norm)
            changes, optimiser = _ADAM.update(slope, state.optimiser)
            params = jax.tree.map(lambda x, change: x - rate * change, state.params, changes)
            return State(params, optimiser), metrics

        keys = jax.random.split(key, settings.epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, len(flat.advantages)))(keys)
        return jax.lax.scan(step, state, orders.reshape(settings.epochs * settings.minibatches, -1))
