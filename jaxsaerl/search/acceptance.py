"""Whether a child replaces its parent, and how that moves the step size. Fitness is minimised."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Standing(NamedTuple):
    """Each field is [processes]."""

    fitness: jax.Array
    diversity: jax.Array


def share(child: jax.Array, parent: jax.Array) -> jax.Array:
    """child / (child + parent) for terms that are not negative; a half where both are 0."""
    total = child + parent
    return jnp.where(total > 0, child / jnp.where(total > 0, total, 1), 0.5)


def accepts_normalised(
    child: Standing, parent: Standing, best: jax.Array, weight: float, threshold: jax.Array | float
) -> jax.Array:
    """F < threshold · (1/2 + weight · (C − 1/2)).

    F is the child's share of the two gaps to the `best` fitness so far, and C its share of the
    two diversities. At weight 1 this is the NCS authors' F / C < threshold. At threshold 1 it is
    line 12 of Algorithm 1 on the normalised terms, (1 − F) + φ C > F + φ (1 − C).
    """
    gap = share(child.fitness - best, parent.fitness - best)
    spread = share(child.diversity, parent.diversity)
    return gap < threshold * (0.5 + weight * (spread - 0.5))


def accepts_raw(child: Standing, parent: Standing, weight: float) -> jax.Array:
    """Line 12 of Algorithm 1 as printed. In many dimensions diversity drowns the return."""
    return weight * (child.diversity - parent.diversity) > child.fitness - parent.fitness


def one_fifth_rule(stds: jax.Array, successes: jax.Array, epoch: int, rate: float) -> jax.Array:
    """Multiply by `rate` above one success in five over the `epoch`, and divide below it."""
    grown = jnp.where(5 * successes > epoch, stds * rate, stds)
    return jnp.where(5 * successes < epoch, stds / rate, grown)
