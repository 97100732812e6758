"""`saerl`'s search: a small genetic algorithm that needs few episodes, and no tuned step size.

The best parent plays again beside the children, from the same start, so no lucky return is kept.
"""

import math

import jax
import jax.numpy as jnp

# Against a parent's own size. The largest steps are new random policies in all but name.
LEAST_STEP, MOST_STEP = 0.1, 3.0
_MEMBERS_A_PARENT = 3


def parent_count(population: int) -> int:
    return max(population // _MEMBERS_A_PARENT, 1)


def step_sizes(key: jax.Array, children: int, first: jax.Array) -> jax.Array:
    """Spread evenly in the logarithm. The `first` generation has nothing to keep, so it takes the
    largest."""
    places = (jnp.arange(children) + jax.random.uniform(key, (children,))) / children
    return LEAST_STEP * jnp.exp(math.log(MOST_STEP / LEAST_STEP) * jnp.where(first, 1, places))


def mutate(key: jax.Array, parents: jax.Array, steps: jax.Array) -> jax.Array:
    """A child [rows, columns] for each of `steps`, of a parent that is drawn at random."""
    choice_key, noise_key = jax.random.split(key)
    chosen = jax.random.choice(choice_key, parents, steps.shape)
    size = jnp.maximum(jnp.sqrt(jnp.mean(chosen**2, axis=(1, 2))), 1)
    noise = jax.random.normal(noise_key, chosen.shape)
    # Large steps would otherwise triple a code's size in each generation.
    shrink = jnp.minimum(2 * MOST_STEP / (size * jnp.sqrt(1 + steps**2)), 1)
    return shrink[:, None, None] * (chosen + (steps * size)[:, None, None] * noise)


def survivors(codes: jax.Array, fitness: jax.Array) -> jax.Array:
    """The next parents, best first. A tie goes to the later member, to cross plateaus."""
    order = jnp.argsort(jnp.where(jnp.isfinite(fitness), fitness, -jnp.inf))[::-1]
    return codes[order[: parent_count(len(codes))]]
