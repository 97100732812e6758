"""One trust-region step (Schulman et al. 2015) on any objective, over a flat vector of D values."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

Product = Callable[[jax.Array], jax.Array]
"""v [D] to F·v [D], where F is the Fisher matrix."""

Assess = Callable[[jax.Array], tuple[jax.Array, jax.Array]]
"""A point [D] to the objective there and its KL divergence from the start."""

BACKTRACKS = 15
BACKTRACK_RATIO = 0.8


class Step(NamedTuple):
    """What a line search did. After a failure `improvement` and `kl` are 0: nothing moved."""

    accepted: jax.Array
    backtracks: jax.Array
    improvement: jax.Array
    kl: jax.Array


def natural_step(
    gradient: jax.Array, fisher: Product, max_kl: float, iterations: int, damping: float
) -> jax.Array:
    """The step s ∝ (F + damping·I)⁻¹·gradient whose predicted KL, ½·sᵀFs, is `max_kl`."""

    def damped(vector: jax.Array) -> jax.Array:
        return fisher(vector) + damping * vector

    direction, _ = cg(damped, gradient, maxiter=iterations)
    # Conjugate gradients leave a residual orthogonal to the solution, so sᵀFs = sᵀg.
    return direction * jnp.sqrt(2 * max_kl / (direction @ gradient))


def line_search(
    assess: Assess, start: jax.Array, value: jax.Array, step: jax.Array, max_kl: float
) -> tuple[jax.Array, Step]:
    """Shrink `step` until it improves on `value` within `max_kl`, or else stay at `start`."""

    def point(backtracks: jax.Array) -> jax.Array:
        return start + BACKTRACK_RATIO**backtracks * step

    def unfinished(last: Step) -> jax.Array:
        return ~last.accepted & (last.backtracks < BACKTRACKS)

    def attempt(last: Step) -> Step:
        new_value, kl = assess(point(last.backtracks + 1))
        accepted = jnp.isfinite(new_value) & (new_value > value) & (kl <= max_kl)
        improvement, kl = (jnp.where(accepted, x, 0) for x in (new_value - value, kl))
        return Step(accepted, last.backtracks + 1, improvement, kl)

    zero = jnp.zeros_like(value)
    last = jax.lax.while_loop(
        unfinished, attempt, Step(jnp.array(False), jnp.int32(-1), zero, zero)
    )
    return jnp.where(last.accepted, point(last.backtracks), start), last
