"""Running moments of observations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# A feature that has hardly varied is left unscaled, so that its first change is no shock.
_LEAST_VARIANCE = 1e-10


class Moments(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.zeros(shape))

    @property
    def scale(self) -> jax.Array:
        """What a centred observation is divided by."""
        return jnp.sqrt(jnp.where(self.variance > _LEAST_VARIANCE, self.variance, 1.0))

    def standardise(self, observations: jax.Array) -> jax.Array:
        return (observations - self.mean[None]) / self.scale[None]


def merge(moments: Moments, groups: Moments, usable: jax.Array) -> Moments:
    """Pool `moments` with the `usable` [n] ones among `groups`, whose fields lead with [n].

    A group that is not finite is left out, and if the result overflows nothing changes.
    """
    finite = jnp.isfinite(groups.mean**2 + groups.variance).reshape(len(usable), -1).all(axis=1)

    def stack(own: jax.Array, others: jax.Array) -> jax.Array:
        keep = jnp.expand_dims(usable & finite, range(1, others.ndim))
        return jnp.concatenate([own[None], jnp.where(keep, others, 0)])

    counts, means, variances = jax.tree.map(stack, moments, groups)
    shares = jnp.expand_dims(counts / jnp.maximum(counts.sum(), 1), range(1, means.ndim))
    mean = (shares * means).sum(axis=0)
    variance = (shares * (variances + (means - mean[None]) ** 2)).sum(axis=0)
    merged, finite = Moments(counts.sum(), mean, variance), jnp.isfinite(variance).all()
    return jax.tree.map(lambda new, old: jnp.where(finite, new, old), merged, moments)


def pooled_with(moments: Moments, samples: jax.Array) -> Moments:
    """`moments` after `samples` [n, ...]."""
    seen = Moments(jnp.array(len(samples), float), samples.mean(axis=0), samples.var(axis=0))
    return merge(moments, jax.tree.map(lambda x: x[None], seen), jnp.ones(1, bool))
