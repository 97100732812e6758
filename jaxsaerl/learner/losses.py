"""What the learners minimise. Arrays lead with the batch [n], or with [critics, n].

`pe-saerl`'s critic has the same loss. Its RL actor climbs `CriticSurrogate.gradient`.
"""

import jax
import jax.numpy as jnp
import optax

from jaxsaerl.learner.replay import Batch


def critic_loss(
    values: jax.Array, next_values: jax.Array, batch: Batch, huber_delta: float
) -> jax.Array:
    """The Huber loss of each critic's Q(s, a) against the n-step target r + γⁿ V(s′).

    V(s′) is max Q(s′, ·) for discrete actions, and Q(s′, a′) − α log π(a′ | s′) for continuous
    ones, from the lowest of the critics. `Critic.update` computes it, and it is held fixed.
    """
    targets = jax.lax.stop_gradient(batch.rewards + batch.discounts * next_values)
    usable = batch.usable & jnp.isfinite(targets)
    errors = values - jnp.where(usable, targets, 0)[None]
    delta: jax.Array | float = huber_delta
    if batch.outlying is not None:  # Squared, one such error would undo all else that is learnt.
        delta = jnp.where(batch.outlying, min(huber_delta, 1), huber_delta)[None]
    return jnp.mean(optax.huber_loss(errors, delta=delta) * usable[None])


def actor_loss(values: jax.Array, log_probs: jax.Array, temperature: jax.Array) -> jax.Array:
    """α log π(a | s) − min Q(s, a), for actions drawn from the actor (Haarnoja et al. 2018)."""
    return jnp.mean(temperature * log_probs - values.min(axis=0))


def temperature_loss(log_temperature: jax.Array, entropy: jax.Array, target: float) -> jax.Array:
    """Its gradient lowers α while the actor's entropy is above the `target`, and else raises it."""
    return log_temperature * (entropy - target)
