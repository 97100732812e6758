"""The best policy by validation episodes, which are part of training and are counted.

Every rival plays the same starts, so that luck in the starts cancels. It plays them in rounds, and
one that falls clearly behind the elite plays no more.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.evolution.elite import Entrant

_MOST_ROUNDS, _EPISODES_A_LEVEL = 4, 8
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
    def _known(self) -> np.ndarray:
        returns = np.asarray(self.returns)
        return returns[~np.isnan(returns)]

    @property
    def mean(self) -> float:
        return float(np.mean(self._known)) if self._known.size else math.nan

    @property
    def spread(self) -> float:
        """The standard deviation of one episode's return."""
        return float(np.std(self._known)) if self._known.size else math.nan

    @property
    def error(self) -> float:
        """The standard error of `mean`."""
        return self.spread / math.sqrt(max(self._known.size, 1))


class Trend(NamedTuple):
    """What the policy in training would score in validation now. A run can end at any time, and
    that policy is the one to save unless the elite is known to be better."""

    level: Any
    """A running mean of its training returns."""
    estimate: Any
    """Its last validation, and what `level` has gained since."""

    @classmethod
    def unknown(cls) -> "Trend":
        return cls(np.float32(np.nan), np.float32(np.nan))

    def after(self, episodes: Any, mean_return: Any) -> "Trend":
        """After more training, in which so many `episodes` ended."""
        weight = episodes / (episodes + _EPISODES_A_LEVEL / 2)
        gain = jnp.nan_to_num(weight * (mean_return - self.level))
        level = jnp.where(jnp.isnan(self.level), mean_return, self.level + gain)
        return Trend(level, self.estimate + gain)

    def is_behind(self, best: Best, stop_at: float | None) -> bool:
        """An elite that has ended the run by reaching `stop_at` is always the one to save."""
        return bool(self.estimate < best.mean) or (stop_at is not None and best.mean >= stop_at)


def round_shape(episodes: int) -> tuple[int, int]:
    """Equal rounds, as many as divide `episodes`."""
    rounds = max(count for count in range(1, _MOST_ROUNDS + 1) if episodes % count == 0)
    return rounds, episodes // rounds


def challenge(
    best: Best, rival: Entrant, play_round: Callable[[int], np.ndarray]
) -> tuple[Best, float]:
    """The better of the two, and the rival's score: the holder's mean, and the rival's lead over
    it on the starts that both have played.

    A tie goes to the rival, which has trained for longer. A rival loses if it fails, with NaN, on a
    start where the holder did not. A start on which both fail is the environment's fault.
    """
    held, rounds = np.asarray(best.returns), []
    for index in range(len(held)):
        rounds.append(play_round(index))
        returns, rivalled = np.array(rounds, np.float32), held[: index + 1]
        if (np.isnan(returns) & ~np.isnan(rivalled)).any():
            return best, -math.inf
        slack = 0 if len(rounds) == len(held) else best.spread / math.sqrt(returns.size)
        if (lead := mean_of_known(returns - rivalled)) < -slack:
            return best, best.mean + float(lead)
    after = Best(rival, returns)
    return (best, math.nan) if math.isnan(after.mean) else (after, after.mean)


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
