"""The best policy by validation episodes, which are part of training and are counted.

Every challenger plays the same starts, so that luck in the starts cancels. It plays them in rounds,
and one that falls clearly behind the elite plays no more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.runtime import loops
from jaxsaerl.search.elite import Candidate

_MOST_ROUNDS, _EPISODES_A_LEVEL = 4, 8
# Training's frames between two validations, for each frame of the first. With the last one,
# which comes early, they then take at most a tenth of a long run.
_GAP = 10
_UNKNOWN = np.float32(np.nan)


def round_shape(episodes: int) -> tuple[int, int]:
    """Equal rounds, as many as divide `episodes`."""
    rounds = max(count for count in range(1, _MOST_ROUNDS + 1) if episodes % count == 0)
    return rounds, episodes // rounds


class Validated(NamedTuple):
    """The elite, with its validation."""

    policy: Candidate
    returns: Any
    """[rounds, episodes], or NaN before the first."""
    mean: Any

    @classmethod
    def none_yet(cls, policy: Candidate, episodes: int) -> "Validated":
        return cls(policy, np.full(round_shape(episodes), _UNKNOWN), _UNKNOWN)

    @property
    def spread(self) -> jax.Array:
        """The standard deviation of one episode's return."""
        return jnp.nanstd(self.returns)


class Trend(NamedTuple):
    """What the policy in training would score in validation now. A run can end at any time, and
    that policy is the one to save unless the elite is known to be better."""

    level: Any = _UNKNOWN
    """A running mean of its training returns."""
    estimate: Any = _UNKNOWN
    """Its last validation, and what `level` has gained since. Before the first, `level`."""

    @jax.jit
    def after(self, episodes: Any, mean_return: Any) -> "Trend":
        share = episodes / (episodes + _EPISODES_A_LEVEL / 2)
        gain = jnp.nan_to_num(share * (mean_return - self.level))
        level = jnp.where(jnp.isnan(self.level), mean_return, self.level + gain)
        estimate = self.estimate + jnp.nan_to_num(level - self.level)
        return Trend(level, jnp.where(jnp.isnan(estimate), level, estimate))

    def choose(self, latest: Candidate, elite: Validated, stop_at: float | None) -> Candidate:
        """An elite that has ended the run by reaching `stop_at` is always the one to save."""
        behind = (self.estimate < elite.mean) | (stop_at is not None and elite.mean >= stop_at)
        return loops.choose(behind, elite.policy, latest)


class Challenge(NamedTuple):
    elite: Validated
    """The better of the two."""
    won: Any
    score: Any
    """The challenger's: the elite's mean, and its lead over that on the starts that it played."""
    rounds: Any
    frames: Any


@jax.jit
def _compared(elite: Validated, returns: jax.Array, rounds: Any) -> tuple[jax.Array, jax.Array]:
    """Whether a challenger has lost after so many `rounds`, and its score."""
    played = jnp.arange(len(returns))[:, None] < rounds
    failed = jnp.any(played & jnp.isnan(returns) & ~jnp.isnan(elite.returns))
    lead = jnp.where(failed, -jnp.inf, jnp.nanmean(returns - elite.returns))
    slack = elite.spread * (rounds < len(returns)) * (rounds * returns.shape[1]) ** -0.5
    lost = lead < -slack
    return lost, jnp.where(lost, elite.mean + lead, jnp.nanmean(returns))


def challenge(
    elite: Validated,
    challenger: Candidate,
    play: Callable[[Candidate, Any], tuple[Any, Any]],
    started: bool = False,
) -> Challenge:
    """`play(policy, round)` gives a round's returns and its frames.

    A tie goes to the challenger, which has trained for longer. It loses if it fails, with NaN, on a
    start where the elite did not. A start on which both fail is the environment's fault. The policy
    that a run `started` from is validated before its first challenger.
    """
    zero = np.int32(0)
    result = Challenge(elite, np.False_, _UNKNOWN, zero, np.uint32(0))
    if started:
        result = loops.when(
            jnp.isnan(elite.mean), lambda: challenge(elite, elite.policy, play), result
        )
    elite, size = result.elite, len(elite.returns)

    def play_round(state: tuple) -> tuple:
        rounds, returns, frames, *_ = state
        new, spent = play(challenger, rounds)
        returns = returns.at[rounds].set(new)
        return rounds + 1, returns, frames + spent, *_compared(elite, returns, rounds + 1)

    first = zero, jnp.full(elite.returns.shape, _UNKNOWN), result.frames
    rounds, returns, frames, lost, score = loops.repeat_while(
        lambda state: (state[0] < size) & ~state[3], play_round, (*first, np.False_, _UNKNOWN)
    )
    won = ~lost & ~jnp.isnan(score)
    elite = loops.choose(won, Validated(challenger, returns, score), elite)
    return Challenge(elite, won, score, rounds, frames)


def frames_until_next(result: Challenge, left: Any) -> jax.Array:
    """The last validation is placed so as to end with the schedule, of which `left` frames
    remain."""
    whole = jnp.float32(result.frames) * len(result.elite.returns) / result.rounds
    gap = _GAP * jnp.maximum(result.frames, whole / 2)
    return jnp.where(left > 2 * whole, jnp.minimum(gap, left - whole), gap)


class Validation(NamedTuple):
    """What an algorithm that trains one policy keeps, in case the latest is worse."""

    elite: Validated
    trend: Trend
    wait: Any
    """Frames until the next validation."""
    left: Any
    """Frames of the schedule."""

    @classmethod
    def before(cls, first: Candidate, config: Any) -> "Validation":
        elite = Validated.none_yet(first, config.validation_episodes)
        return cls(elite, Trend(), np.float32(0), np.float32(config.schedule_frames))

    def after(self, frames: Any, episodes: Any, mean_return: Any) -> "Validation":
        """After a step of training, in which the latest policy had this return."""
        trend = self.trend.after(episodes, mean_return)
        return Validation(self.elite, trend, self.wait - frames, self.left - frames)

    def is_due(self, first_cost: Any) -> Any:
        """A first validation that would take over half of the frames left waits for the end."""
        too_dear = jnp.isnan(self.elite.mean) & (self.left > 0) & (2 * first_cost > self.left)
        return (self.wait <= 0) & ~too_dear

    def validated(self, result: Challenge) -> "Validation":
        left, trend = self.left - jnp.float32(result.frames), self.trend
        wait = frames_until_next(result, left)
        return Validation(result.elite, trend._replace(estimate=result.score), wait, left)
