"""The best policy by validation episodes, which are part of training and are counted.

Every rival plays the same starts, so that luck in the starts cancels. It plays them in rounds, and
one that falls clearly behind the elite plays no more.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.evolution.elite import Entrant

_MOST_ROUNDS = 4
# Training's frames between two validations, for each frame of the first. It is longer where the
# learner cannot learn from them.
_GAP, _GAP_UNSTORED, _GAP_AFTER_A_RISE = 4, 8, 12


class Best(NamedTuple):
    holder: Entrant
    returns: Any
    """[rounds, episodes]: its validation's, or NaN before the first."""

    @classmethod
    def none_yet(cls, entrant: Entrant, episodes: int) -> "Best":
        return cls(entrant, np.full(round_shape(episodes), np.nan, np.float32))

    @property
    def mean(self) -> float:
        return float(np.mean(np.asarray(self.returns)))

    @property
    def spread(self) -> float:
        """The standard deviation of one episode's return."""
        return float(np.std(np.asarray(self.returns)))

    @property
    def error(self) -> float:
        """The standard error of `mean`."""
        return self.spread / math.sqrt(self.returns.size)


def round_shape(episodes: int) -> tuple[int, int]:
    """Equal rounds, as many as divide `episodes`."""
    rounds = max(count for count in range(1, _MOST_ROUNDS + 1) if episodes % count == 0)
    return rounds, episodes // rounds


def challenge(
    best: Best, rival: Entrant, play_round: Callable[[int], np.ndarray]
) -> tuple[Best, float]:
    """The better of the two, and the rival's mean over the rounds that it played.

    A tie goes to the rival, which has trained for longer. One with a failed episode loses.
    """
    held, rounds = np.asarray(best.returns), []
    for index in range(len(held)):
        rounds.append(play_round(index))
        returns = np.array(rounds, np.float32)
        slack = 0 if len(rounds) == len(held) else best.spread / math.sqrt(returns.size)
        if np.isnan(returns).any() or returns.mean() < held[: index + 1].mean() - slack:
            return best, float(returns.mean())
    return Best(rival, returns), float(returns.mean())


def gap_alone(learner_frames: float, left: float, atari: bool) -> float:
    """With no population to compare it with, a validation only renews the policy to report, so few
    will do. But on Atari greedy scores swing widely, so an early policy could stay by luck."""
    return min(learner_frames / 2, left / 4 if atari else math.inf)


def gap_after_a_rise(learner_frames: float, spent: float) -> float:
    """Greedy episodes teach `sac` less than its own, which costs most while it rises. And a plateau
    is judged only once its frames have doubled."""
    return min(learner_frames, _GAP_AFTER_A_RISE * spent)


def frames_until_next(
    spent: float,
    rounds_played: int,
    rounds: int,
    left: float,
    stored: bool = True,
    least: float = 0,
) -> float:
    """After a validation that `spent` frames. None comes sooner than `least`, but for the last."""
    whole = spent * rounds / rounds_played
    gap = (_GAP if stored else _GAP_UNSTORED) * max(spent, whole / 2)
    return min(max(gap, least), frames_until_last(spent, rounds_played, rounds, left))


def frames_until_last(spent: float, rounds_played: int, rounds: int, left: float) -> float:
    """The last validation is placed so as to end with the schedule, of which `left` frames remain.
    With too few, the one just made was the last."""
    whole = spent * rounds / rounds_played
    return left - whole if left > 2 * whole else math.inf
