"""The hierarchical partition of ESNPS: a binary tree of goal regions, numbered level by level."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike


def partition(
    goals: ArrayLike, split: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], depth: int
) -> np.ndarray:
    """The regions S0 … SJ, stacked. S0 is `goals`, and Sj splits into S(2j+1) and S(2j+2)."""
    regions = [np.asarray(goals, float)]
    for j in range(2**depth - 1):
        regions.extend(split(regions[j]))
    return np.stack(regions)


def level(depth: int) -> range:
    """The regions that are `depth` splits from the whole."""
    return range(2**depth - 1, 2 ** (depth + 1) - 1)


def parent(region: int) -> int:
    """The region that was split to give this one."""
    return (region - 1) // 2
