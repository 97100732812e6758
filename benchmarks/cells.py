"""How the tables of the results page write their numbers, and name the trivial baselines."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

RANDOM, CONSTANT = "Random play", "Best constant action"


def number(value: float) -> str:
    """At least three significant digits, and all those before the point."""
    if not 1e-3 <= abs(value) < 1e9:
        return f"{value + 0.0:.3g}"
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(decimals, 0 if abs(value) >= 1000 else 1)}f}"


def spread(returns: Sequence[float] | np.ndarray) -> str:
    """The mean, and the lowest and the highest if there are several."""
    if len(returns) < 2:
        return "".join(map(number, returns))
    return f"{number(np.mean(returns))} ({number(min(returns))} to {number(max(returns))})"


def short_count(value: float) -> str:
    """Such as 950, 62.2k or 4M."""
    value = float(f"{value:.3g}")
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def interval(values: np.ndarray) -> float:
    """Half the width of Student's 95% interval for the mean."""
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
