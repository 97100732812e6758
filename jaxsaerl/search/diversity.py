"""How far NCS's search distributions lie from one another (Tang, Yang and Yao 2016)."""

import chex
import jax
import jax.numpy as jnp


def bhattacharyya(x: jax.Array, x_std: jax.Array, y: jax.Array, y_std: jax.Array) -> jax.Array:
    """The Bhattacharyya distance between N(x, x_std² I) and N(y, y_std² I), for x, y of [n].

    |x − y|² / (4 (s² + t²)) + (n / 2) ln((s² + t²) / (2 s t)). The logarithm is written with
    `log1p`, because n in the millions magnifies its rounding.
    """
    chex.assert_rank([x, y], 1)
    apart = jnp.sum((x - y) ** 2) / (4 * (x_std**2 + y_std**2))
    return apart + len(x) / 2 * jnp.log1p((x_std - y_std) ** 2 / (2 * x_std * y_std))


def diversity(points: jax.Array, parents: jax.Array, stds: jax.Array) -> jax.Array:
    """d(p_i): the least distance from N(points[i], stds[i]²) to any other process's parent.

    `points` and `parents` are [processes, n]; `stds` and the result are [processes].
    """
    chex.assert_equal_shape([points, parents])
    chex.assert_shape(stds, (len(parents),))

    def least(i: jax.Array) -> jax.Array:
        distances = jax.vmap(bhattacharyya, (None, None, 0, 0))(points[i], stds[i], parents, stds)
        return jnp.nanmin(distances.at[i].set(jnp.inf))

    # One process at a time, so that no [processes, processes, n] array is ever held.
    return jax.lax.map(least, jnp.arange(len(points)))
