"""Batch normalisation whose statistics are plain values, with its gradient in closed form.

Automatic differentiation of the mean and variance makes a CPU's update about a tenth slower.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_EPSILON = 1e-5


class Statistics(NamedTuple):
    mean: jax.Array
    variance: jax.Array


def _column_sums(x: jax.Array) -> jax.Array:
    """As a product, which XLA's CPU back end computes faster than a reduction over rows."""
    return jnp.matmul(jnp.ones(len(x)), x, precision="highest")


def _apply(x: jax.Array, scale: jax.Array, bias: jax.Array, statistics: Statistics) -> jax.Array:
    gain = scale * jax.lax.rsqrt(statistics.variance + _EPSILON)
    return (x - statistics.mean[None]) * gain[None] + bias[None]


def _forward(x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[tuple, tuple]:
    mean = _column_sums(x) / len(x)
    statistics = Statistics(mean, _column_sums((x - mean[None]) ** 2) / len(x))
    return (_apply(x, scale, bias, statistics), statistics), (x, scale, statistics)


def _backward(kept: tuple, cotangents: tuple) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Ioffe and Szegedy 2015, section 3. No gradient flows from the statistics that are
    returned."""
    (x, scale, statistics), upstream = kept, cotangents[0]
    inverse = jax.lax.rsqrt(statistics.variance + _EPSILON)
    normalised = (x - statistics.mean[None]) * inverse[None]
    by_bias, by_scale = _column_sums(upstream), _column_sums(upstream * normalised)
    shared = (by_bias[None] + normalised * by_scale[None]) / len(x)
    return (upstream - shared) * (scale * inverse)[None], by_scale, by_bias


@jax.custom_vjp
def _over_the_batch(x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple:
    return _forward(x, scale, bias)[0]


_over_the_batch.defvjp(_forward, _backward)


def batch_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, statistics: Statistics | None
) -> tuple[jax.Array, Statistics]:
    """x [n, width] normalised by `statistics`, or else by its own, and those that were used."""
    if statistics is None:
        return _over_the_batch(x, scale, bias)
    return _apply(x, scale, bias, statistics), statistics
