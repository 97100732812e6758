"""Means and their intervals. A value of NaN, such as a failed seed's, is left out."""

from typing import Any

import numpy as np


def mean_of_known(values: Any, axis: int | None = None) -> Any:
    """The mean of the values that are not NaN, or NaN if there is none."""
    values = np.asarray(values, float)
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.sum(~np.isnan(values), axis)


def interval(values: Any) -> float:
    """Half the width of Student's 95% interval for the mean of `values` [T]."""
    from scipy.special import stdtrit

    known = np.asarray(values, float)
    known = known[~np.isnan(known)]
    if len(known) < 2:
        return float("nan")
    return float(stdtrit(len(known) - 1, 0.975) * known.std(ddof=1) / np.sqrt(len(known)))
