"""Noise in parameter space, for one task. Equation numbers are those of Xu et al. 2020.

The paper's equations are reconstructed from its prose. `noises` is a stack of J parameter sets.
"""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxsaerl.policies.gaussian import Params, Policy

FIRST_ALPHA = 0.01
ALPHA_FACTOR = 1.1
ALPHA_BOUNDS = (1e-4, 10.0)


def inject(base: Params, noise: Params, scale: jax.Array) -> Params:
    """Equation 6: θ̃ = θ0 + α·θj, leaving the log-std as it is."""
    noisy = jax.tree.map(lambda weight, shift: weight + scale * shift, base, noise)
    return {**noisy, "log_std": base["log_std"]}


def gaussian_noise(key: jax.Array, like: Params) -> Params:
    """PSNE's noise: standard normal values in the shape of `like`."""
    flat, unravel = ravel_pytree(like)
    return unravel(jax.random.normal(key, flat.shape, flat.dtype))


def action_distance(policy: Policy, base: Params, other: Params, states: jax.Array) -> jax.Array:
    """Equation 8: the root-mean-square difference of unclipped mean actions on `states` [N, O]."""
    return jnp.sqrt(jnp.mean((policy(base, states).mean - policy(other, states).mean) ** 2))


def find_alpha(
    policy: Policy, base: Params, noises: Params, states: jax.Array, threshold: float
) -> jax.Array:
    """Equation 9: scale α by 1.1 until the mean distance crosses δ = `threshold`, or α a bound.

    A specialist whose adaptation diverged is left out of the mean.
    """

    def too_far(alpha: jax.Array) -> jax.Array:
        distances = jax.vmap(
            lambda noise: action_distance(policy, base, inject(base, noise, alpha), states)
        )(noises)
        return jnp.mean(distances, where=jnp.isfinite(distances)) > threshold

    first = jnp.asarray(FIRST_ALPHA, states.dtype)
    shrink = too_far(first)
    factor = jnp.where(shrink, 1 / ALPHA_FACTOR, ALPHA_FACTOR)
    low, high = ALPHA_BOUNDS
    return jax.lax.while_loop(
        lambda alpha: (low < alpha) & (alpha < high) & (too_far(alpha) == shrink),
        lambda alpha: jnp.clip(alpha * factor, low, high),
        first,
    )
