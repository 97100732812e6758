"""Who gets `saerl`'s next frames: the learner or the population.

Levels alone would mislead. A learner starts slowly, and evolution soon finds what pays without
skill, such as standing still. So the population is compared with where the learner is heading.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.evolution.validation import Best

# Of the frames, for the population.
LEAST_SHARE, STALLED_SHARE, MOST_SHARE = 0.05, 0.4, 0.75
# The learner's rate of gain is that of about its last fifth, and is followed for three times its
# frames so far.
_WINDOW, _HORIZON = 1 / 5, 3
# Shares of the distance from random play to the elite.
_CLEAR_LEAD, _NO_GAIN, _GOOD_GAIN = 0.2, 0.15, 0.6
# An Atari run has too few episodes to tell a small gain from noise. So there the learner's gains
# count only beyond this share of random play's score, and `compared` overrules them.
ATARI_MARGIN = 0.5
# A clear rise adds this to the gain over random play, and as much for each further doubling of the
# frames that it took. With none in two to three times the frames, the learner is on a plateau.
_CLEAR_RISE, _PLATEAU = 1 / 3, (2, 3)
_EPISODES_A_LEVEL = 8
_ROUNDING = 1e-6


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
    """Its actor's validations: the best, or their running mean while the population leads."""
    credit: Any = 0
    """Frames that the population is due. Its turn comes when this is not negative."""
    far_behind: Any = 0
    """1 if the actor's last validation had less than half of the elite's gain over random play."""
    risen_to: Any = math.nan
    """The last validation that was a clear rise."""
    risen_at: Any = math.inf
    """The learner's frames by then."""

    def changed(self, **values: float) -> "Ledger":
        """Always rounded as a checkpoint rounds, so that resuming is exact."""
        return Ledger(*map(np.float32, self._replace(**values)))

    def plain(self) -> "Ledger":
        return Ledger(*map(float, self))


def after_learning(
    ledger: Ledger, frames: int, episodes: int, mean_return: float, margin: float = 0
) -> Ledger:
    """After the learner played `frames`, in which `episodes` ended."""
    old = ledger.plain()
    total, first, level = old.learner_frames + frames, old.first, old.level
    if episodes and math.isnan(first):
        first = level = mean_return
        old = old._replace(peak=first + margin * max(first, 0))
    elif episodes:
        level += (mean_return - level) * episodes / (episodes + _EPISODES_A_LEVEL / 2)
    gain = level - old.peak if level > old.peak else 0
    rate = old.rate + (gain / frames - old.rate) * min(frames / (_WINDOW * total), 1)
    peak = np.fmax(old.peak, level)
    return old.changed(learner_frames=total, first=first, level=level, peak=peak, rate=rate)


def after_validation(ledger: Ledger, frames: int, mean_return: float, behind: bool) -> Ledger:
    """Of the learner's actor. While that is `behind` the population, it can copy the elite for a
    moment from the replay buffer, and one such validation must not count for the whole run."""
    old = ledger.plain()
    actor = np.fmax(old.actor, mean_return)
    if behind and mean_return < old.actor:
        actor = (old.actor + mean_return) / 2
    total = old.learner_frames + frames
    doublings = math.log2(max(total / old.risen_at, 2))
    clear = old.risen_to + _CLEAR_RISE * doublings * abs(old.risen_to - old.first)
    # The first validation is left out: an actor that hardly moves yet can be paid for standing.
    if not (math.isnan(old.actor + mean_return) or mean_return <= clear):
        old = old._replace(risen_to=mean_return, risen_at=total)
    return old.changed(learner_frames=total, actor=actor)


def compared(ledger: Ledger, mean_return: float, elite_return: float, behind: bool) -> Ledger:
    """After a validation of the actor, which may be `behind` an elite from the population."""
    return ledger.changed(far_behind=behind and mean_return < (ledger.first + elite_return) / 2)


def after_generation(ledger: Ledger, frames: int) -> Ledger:
    return ledger.changed(population_frames=float(ledger.population_frames) + frames)


def settled(ledger: Ledger, share: float, frames: int, evolved: bool) -> Ledger:
    """After a turn of `frames`, of which the population was due its `share`."""
    return ledger.changed(credit=float(ledger.credit) + (share - evolved) * frames)


def population_share(
    ledger: Ledger, elite: Best, patience: float = 0, least: float = LEAST_SHARE
) -> float:
    """The most if the learner is not on its way to the elite's return, and otherwise the less, the
    more the learner gains. Its first `patience` frames are mostly exploration, and no stall."""
    now = ledger.plain()
    if math.isnan(now.actor) or math.isnan(now.first):
        return least
    if now.far_behind:
        return MOST_SHARE
    distance = max(elite.mean, now.peak) - now.first
    expected_gain = now.rate * _HORIZON * now.learner_frames
    lead = elite.mean - 2 * elite.error - max(now.actor, now.peak + expected_gain)
    if lead > _CLEAR_LEAD * distance or not distance > _ROUNDING * abs(now.first):
        return MOST_SHARE
    gain = expected_gain / distance if now.learner_frames >= patience else math.inf
    return float(np.interp(gain, (_NO_GAIN, _GOOD_GAIN), (STALLED_SHARE, least)))


def plateau_share(ledger: Ledger) -> float:
    """The least for a population beside `sac`, whose training returns also rise as its noise
    fades, or by one lucky episode. So this goes by its validations.

    A slow rise looks like a plateau too, so this never gives the population most of a run's frames.
    """
    now = ledger.plain()
    if now.population_frames >= now.learner_frames:
        return 0
    return float(np.interp(now.learner_frames / now.risen_at, _PLATEAU, (0, MOST_SHARE)))
