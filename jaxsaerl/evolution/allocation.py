"""Who gets `saerl`'s next frames: the learner or the population.

Levels alone would mislead. A learner starts slowly, and evolution soon finds what pays without
skill, such as standing still. So the population is compared with where the learner is heading.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.evolution.validation import Best

# Of the frames, for the population.
LEAST_SHARE, MOST_SHARE = 0.05, 0.75
# The learner's rate of gain is that of about its last fifth, and is followed for three times its
# frames so far.
_WINDOW, _HORIZON = 1 / 5, 3
# Shares of the distance from random play to the elite.
_CLEAR_LEAD, _NO_GAIN, _GOOD_GAIN = 0.2, 0.15, 0.6
_EPISODES_A_LEVEL = 8


class Ledger(NamedTuple):
    """Float32 numbers. Returns are NaN until they are known."""

    learner_frames: Any = 0
    population_frames: Any = 0
    first: Any = math.nan
    """The mean return of the learner's first episodes, which are random play."""
    level: Any = math.nan
    """A running mean of its training returns."""
    peak: Any = math.nan
    rate: Any = 0
    """What `peak` has lately gained for each frame."""
    actor: Any = math.nan
    """The best validation of its actor."""
    last_turn: Any = 0
    """The frames of the population's last generation."""
    waited: Any = 0
    """The learner's frames since then."""

    def changed(self, **values: float) -> "Ledger":
        """Always rounded as a checkpoint rounds, so that resuming is exact."""
        return Ledger(*map(np.float32, self._replace(**values)))

    def plain(self) -> "Ledger":
        return Ledger(*map(float, self))


def after_learning(ledger: Ledger, frames: int, episodes: int, mean_return: float) -> Ledger:
    """After the learner played `frames`, in which `episodes` ended."""
    old = ledger.plain()
    total, first, level = old.learner_frames + frames, old.first, old.level
    if episodes and math.isnan(first):
        first = level = mean_return
    elif episodes:
        level += (mean_return - level) * episodes / (episodes + _EPISODES_A_LEVEL / 2)
    gain = level - old.peak if level > old.peak else 0
    rate = old.rate + (gain / frames - old.rate) * min(frames / (_WINDOW * total), 1)
    peak = np.fmax(old.peak, level)
    return old.changed(
        learner_frames=total, first=first, level=level, peak=peak, rate=rate,
        waited=old.waited + frames,
    )  # fmt: skip


def after_validation(ledger: Ledger, frames: int, mean_return: float) -> Ledger:
    """Of the learner's actor."""
    old = ledger.plain()
    return old.changed(
        learner_frames=old.learner_frames + frames,
        waited=old.waited + frames,
        actor=np.fmax(old.actor, mean_return),
    )


def after_generation(ledger: Ledger, frames: int) -> Ledger:
    old = ledger.plain()
    return old.changed(population_frames=old.population_frames + frames, last_turn=frames, waited=0)


def population_share(ledger: Ledger, elite: Best) -> float:
    """The most if the learner is not on its way to the elite's return, and otherwise the less, the
    more the learner gains."""
    now = ledger.plain()
    if math.isnan(now.actor) or math.isnan(now.first):
        return LEAST_SHARE
    distance = max(elite.mean, now.peak) - now.first
    expected_gain = now.rate * _HORIZON * now.learner_frames
    lead = elite.mean - 2 * elite.error - max(now.actor, now.peak + expected_gain)
    if lead > _CLEAR_LEAD * distance or not distance > 0:
        return MOST_SHARE
    gain = expected_gain / distance
    return float(np.interp(gain, (_NO_GAIN, _GOOD_GAIN), (MOST_SHARE, LEAST_SHARE)))


def is_populations_turn(ledger: Ledger, share: float) -> bool:
    """Whether the learner has had its part since the last generation."""
    now = ledger.plain()
    return share > 0 and now.waited * share >= now.last_turn * (1 - share)
