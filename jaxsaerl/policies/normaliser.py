"""Running moments, which standardise observations whatever their unit and their origin."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# A deviation below this share of the mean is float32's rounding.
_ROUNDING = 2.0**-22


class Moments(NamedTuple):
    """Of each number of a vector, or of each channel of a picture."""

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.zeros(shape))

    @property
    def varies(self) -> jax.Array:
        return self.variance > (_ROUNDING * self.mean) ** 2

    @property
    def scale(self) -> jax.Array:
        """What a centred value is divided by. One that has never varied has no unit yet, and
        counts as 0. Before any has been seen, all are left as they are."""
        return jnp.sqrt(
            jnp.where(self.varies, self.variance, jnp.where(self.count > 0, jnp.inf, 1))
        )

    def standardise(self, values: jax.Array) -> jax.Array:
        mean, scale = (jnp.broadcast_to(x, values.shape) for x in (self.mean, self.scale))
        return (values - mean) / scale


def pooled(groups: Moments) -> Moments:
    """The moments of all the `groups`, whose fields lead with [n]."""
    counts, means, variances = groups
    shares = jnp.expand_dims(counts / jnp.maximum(counts.sum(), 1), range(1, means.ndim))
    # Sums of differences keep their digits where the values lie far from 0.
    origin = means[counts.argmax()]
    mean = origin + (shares * (means - origin[None])).sum(axis=0)
    variance = (shares * (variances + (means - mean[None]) ** 2)).sum(axis=0)
    return Moments(counts.sum(), mean, variance)


def merge(moments: Moments, groups: Moments, usable: jax.Array) -> Moments:
    """Pool `moments` with the `usable` [n] ones among `groups`, whose fields lead with [n].

    A group that is not finite is left out, and a number whose result overflows stays as it was.
    """
    finite = jnp.isfinite(groups.mean**2 + groups.variance).reshape(len(usable), -1).all(axis=1)
    counts, shape = jnp.where(usable & finite, groups.count, 0), moments.mean.shape
    # Where a picture's places share their moments, each place is a group.
    means, variances = (x.reshape(-1, *shape) for x in groups[1:])
    counts = counts.repeat(len(means) // len(counts))

    def stack(own: jax.Array, others: jax.Array) -> jax.Array:
        keep = jnp.expand_dims(counts > 0, range(1, others.ndim))
        return jnp.concatenate([own[None], jnp.where(keep, others, 0)])

    count, mean, variance = pooled(jax.tree.map(stack, moments, Moments(counts, means, variances)))
    fits = jnp.isfinite(variance)
    return Moments(
        count, jnp.where(fits, mean, moments.mean), jnp.where(fits, variance, moments.variance)
    )


def pooled_with(moments: Moments, samples: jax.Array) -> Moments:
    """`moments` after `samples`, whose last axes are theirs."""
    samples = samples.reshape(-1, *moments.mean.shape)
    changes = samples - samples[:1]
    seen = Moments(
        jnp.array(len(samples), float), samples[0] + changes.mean(axis=0), changes.var(axis=0)
    )
    return merge(moments, jax.tree.map(lambda x: x[None], seen), jnp.ones(1, bool))
