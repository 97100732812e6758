"""Estimates from few seeds, with 95% intervals, after Agarwal et al. 2021."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from jaxsaerl.base.estimates import mean_of_known

RESAMPLES = 2000
# The mean of equal scores can exceed them by rounding, and they must still reach it.
_ROUNDING = 1e-9


class Estimate(NamedTuple):
    """A value and its 95% interval. NaN is unknown, as is any interval from one seed."""

    value: float
    low: float = math.nan
    high: float = math.nan


def mean(values: ArrayLike) -> Estimate:
    """The mean of the values [N] that are not NaN, with Student's interval."""
    return Estimate(*band(np.asarray(values, float)[:, None])[:, 0].tolist())


def band(values: np.ndarray) -> np.ndarray:
    """`mean` of each column of `values` [N, X], as rows of values, lows and highs [3, X]."""
    centre, count = mean_of_known(values, axis=0), np.sum(~np.isnan(values), axis=0)
    freedom = np.where(count > 1, count - 1, np.nan)
    variance = np.nansum((values - centre) ** 2, axis=0) / freedom
    half_width = stdtrit(freedom, 0.975) * np.sqrt(variance / count)
    return np.stack([centre, centre - half_width, centre + half_width])


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis, without its lowest and highest floor(N / 4) values."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1)


def median(values: np.ndarray) -> np.ndarray:
    return np.median(values, axis=-1)


def bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray], strata: Sequence[ArrayLike]
) -> Estimate:
    """`statistic` of all values, with a percentile interval from resampling within each stratum.

    SciPy's refuses a stratum of one seed, and the infinite time of a seed that never arrives.
    """
    samples = [np.sort(np.asarray(stratum, float)) for stratum in strata]
    value = float(statistic(np.concatenate(samples)))
    if all(len(sample) == 1 for sample in samples):
        return Estimate(value)
    random = np.random.default_rng(0)
    draws = [random.choice(sample, (RESAMPLES, len(sample))) for sample in samples]
    return _with_percentiles(value, statistic(np.concatenate(draws, axis=1)))


def improvement(pairs: Sequence[tuple[ArrayLike, ArrayLike]]) -> Estimate:
    """The chance that a run of X beats one of Y, from each environment's scores (X [N], Y [M]).

    It is Mann and Whitney's U / NM, in which a tie counts half, averaged over the environments.
    """
    random = np.random.default_rng(0)
    wins = [(1 + np.sign(np.subtract.outer(np.sort(x), np.sort(y)))) / 2 for x, y in pairs]
    value = float(np.mean([table.mean() for table in wins]))
    if all(table.size == 1 for table in wins):
        return Estimate(value)
    draws = []
    for table in wins:
        # A resample is how often each seed was drawn, which spares an array [RESAMPLES, N, M].
        x, y = (random.multinomial(n, np.full(n, 1 / n), RESAMPLES) for n in table.shape)
        draws.append(np.sum(x @ table * y, axis=1) / table.size)
    return _with_percentiles(value, np.mean(draws, axis=0))


def _with_percentiles(value: float, draws: np.ndarray) -> Estimate:
    low, high = np.quantile(draws, [0.025, 0.975], method="inverted_cdf")
    return Estimate(value, float(low), float(high))


def arrival(returns: np.ndarray, target: float) -> int | None:
    """The first of the tests [T] from which all are at or above `target`, if there is one."""
    (below,) = np.nonzero(~(returns >= target - _ROUNDING * abs(target)))
    first = int(below[-1]) + 1 if len(below) else 0
    return first if first < len(returns) else None
