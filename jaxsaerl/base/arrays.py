"""Flat vectors as named arrays, and a choice between rows."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def split(vector: Any, shapes: Mapping[Any, tuple[int, ...]]) -> dict[Any, Any]:
    """A vector as arrays of these shapes, by name. NumPy or JAX."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    # The gradient of a split is one concatenation, where that of slices is a sum of paddings.
    parts = (np if isinstance(vector, np.ndarray) else jnp).split(vector, ends[:-1])
    return {n: part.reshape(s) for (n, s), part in zip(shapes.items(), parts, strict=True)}


def where(mask: jax.Array, chosen: Any, other: Any) -> jax.Array:
    """By leading axis. It selects rather than multiplies, because an ended episode may hold NaN."""
    return jnp.where(jnp.expand_dims(mask, range(1, jnp.ndim(chosen))), chosen, other)
