"""ESNPS (Xu et al. 2020): specialists' weights as structured noise, for one task.

The paper has no public code, so its equations are reconstructed from its prose. A `policy` is as in
`jaxsaerl.maml`, whose `inner_step` adapts the models before and after the noise.
"""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxsaerl.maml import Params, PolicyFn

__all__ = ["action_distance", "find_scale", "gaussian_noise", "inject", "partition"]

_FIRST_SCALE, _SCALE_FACTOR, _SCALE_BOUNDS = 0.01, 1.1, (1e-4, 10.0)


def partition(goals: Any, split: Callable[[np.ndarray], Any], depth: int = 3) -> np.ndarray:
    """Section 5.1: the regions S0 … SJ of the models, stacked, with J = 2^(depth + 1) − 2.

    S0 is `goals`, and `split` cuts Sj into S(2j + 1) and S(2j + 2). This is NumPy, for the host.

    >>> halve = lambda box: ([box[0], box.mean()], [box.mean(), box[1]])
    >>> js.esnps.partition([0, 2], halve, depth=1).tolist()
    [[0.0, 2.0], [0.0, 1.0], [1.0, 2.0]]
    """
    chex.assert_scalar_non_negative(depth)
    regions = [np.asarray(goals, float)]
    for j in range(2**depth - 1):
        regions.extend(np.asarray(part, float) for part in split(regions[j]))
    return np.stack(regions)


def inject(base: Params, specialist: Params, scale: ArrayLike) -> Params:
    """Equation 6: θ̃ = θ0 + α θj, for two pytrees of one shape and a `scale` α.

    Weights named "log_std" stay as the base has them.

    >>> noisy = js.esnps.inject({"gain": 2.0, "log_std": 0.0}, {"gain": 8.0, "log_std": 1.0}, 0.25)
    >>> noisy["gain"], noisy["log_std"]
    (4.0, 0.0)
    """
    chex.assert_rank(scale, 0)
    chex.assert_trees_all_equal_shapes(*jax.tree.map(jnp.asarray, (base, specialist)))

    def shifted(path: Any, weight: jax.Array, noise: jax.Array) -> jax.Array:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        return weight if "log_std" in names else weight + scale * noise

    return jax.tree.map_with_path(shifted, base, specialist)


def gaussian_noise(key: jax.Array, like: Params) -> Params:
    """Section 5.2: what PSNE injects in place of a specialist, ε ~ N(0, I) in the shape of `like`.

    >>> js.esnps.gaussian_noise(jax.random.key(0), {"kernel": jnp.ones((3, 2))})["kernel"].shape
    (3, 2)
    """
    flat, unravel = ravel_pytree(like)
    chex.assert_type(flat, float)
    return unravel(jax.random.normal(key, flat.shape, flat.dtype))


def action_distance(policy: PolicyFn, base: Params, other: Params, states: jax.Array) -> jax.Array:
    """Equation 8: d = √mean((π(s) − π̃(s))²), between unclipped mean actions on `states` [N, O].

    >>> policy = lambda gain, observations: (gain * observations, jnp.zeros(1))
    >>> float(js.esnps.action_distance(policy, 1.0, 3.0, jnp.array([[1.0], [7.0]])))
    10.0
    """
    chex.assert_shape(states, (None, None, ...))
    return jnp.sqrt(jnp.mean((policy(base, states)[0] - policy(other, states)[0]) ** 2))


def find_scale(
    policy: PolicyFn,
    base: Params,
    specialists: Params,
    states: jax.Array,
    threshold: ArrayLike = 1.0,
) -> jax.Array:
    """Equation 9: from α = 0.01, α ← 1.1 α while d ≤ δ, or α ← α / 1.1 while d > δ.

    d is the mean `action_distance` that injecting each of `specialists` [J, ...] makes, without any
    that is not finite. The search stops where d first crosses the `threshold` δ, or at 1e-4 or 10.

    >>> policy = lambda gain, observations: (gain * observations, jnp.zeros(1))
    >>> scale = js.esnps.find_scale(policy, 1.0, jnp.array([1.0, 3.0]), jnp.ones((4, 1)))
    >>> round(float(scale), 2)  # d is 2α
    0.55
    """
    chex.assert_rank(threshold, 0)
    chex.assert_trees_all_equal_structs(base, specialists)

    def too_far(scale: jax.Array) -> jax.Array:
        distances = jax.vmap(
            lambda noise: action_distance(policy, base, inject(base, noise, scale), states)
        )(specialists)
        return jnp.mean(distances, where=jnp.isfinite(distances)) > threshold

    first, (low, high) = jnp.array(_FIRST_SCALE, float), _SCALE_BOUNDS
    shrink = too_far(first)
    factor = jnp.where(shrink, 1 / _SCALE_FACTOR, _SCALE_FACTOR)
    return jax.lax.while_loop(
        lambda scale: (low < scale) & (scale < high) & (too_far(scale) == shrink),
        lambda scale: jnp.clip(scale * factor, low, high),
        first,
    )
