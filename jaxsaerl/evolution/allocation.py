"""Who gets `saerl`'s next frames: the learner, the population, or a validation.

Levels alone would mislead. A learner starts slowly, and evolution soon finds what pays without
skill, such as standing still. So the population is compared with where the learner is heading.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.evolution.validation import Validated, moving_level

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
_GAP_AFTER_A_RISE = 12
_ROUNDING = 1e-6
_ZERO, _UNKNOWN = np.float32(0), np.float32(np.nan)


class Standing(NamedTuple):
    """How the learner and the population have done. Returns are NaN until they are known."""

    learner_frames: Any = _ZERO
    population_frames: Any = _ZERO
    first: Any = _UNKNOWN
    """The mean return of the learner's first episodes, which are random play."""
    level: Any = _UNKNOWN
    """A running mean of its training returns."""
    peak: Any = _UNKNOWN
    rate: Any = _ZERO
    """What `peak` has lately gained for each frame."""
    actor: Any = _UNKNOWN
    """Its actor's validations: the best, or their running mean while the population leads."""
    credit: Any = _ZERO
    """Frames that the population is owed. Its turn comes when this is not negative."""
    far_behind: Any = _ZERO
    """1 if the actor's last validation had less than half of the elite's gain over random play."""
    risen_to: Any = _UNKNOWN
    """The last validation that was a clear rise."""
    risen_at: Any = np.float32(np.inf)
    """The learner's frames by then."""


@jax.jit
def after_learning(
    old: Standing, frames: Any, episodes: Any, mean_return: Any, margin: float = 0
) -> Standing:
    """After the learner played `frames`, in which `episodes` ended."""
    total, level = old.learner_frames + frames, moving_level(old.level, episodes, mean_return)
    first = jnp.where(jnp.isnan(old.first), level, old.first)
    peak = jnp.where(jnp.isnan(old.first), first + margin * jnp.maximum(first, 0), old.peak)
    gain = jnp.where(level > peak, level - peak, 0)
    rate = old.rate + (gain / frames - old.rate) * jnp.minimum(frames / (_WINDOW * total), 1)
    peak = jnp.fmax(peak, level)
    return old._replace(learner_frames=total, first=first, level=level, peak=peak, rate=rate)


@jax.jit
def after_validation(old: Standing, frames: Any, score: Any, behind: Any) -> Standing:
    """Of the learner's actor. While that is `behind` the population, it can copy the elite for a
    moment from the replay buffer, and one such validation must not count for the whole run."""
    score, total = jnp.where(jnp.isfinite(score), score, jnp.nan), old.learner_frames + frames
    fallen = behind & (score < old.actor)
    doublings = jnp.log2(jnp.maximum(total / old.risen_at, 2))
    clear = old.risen_to + _CLEAR_RISE * doublings * jnp.abs(old.risen_to - old.first)
    # The first validation is left out: an actor that hardly moves yet can be paid for standing.
    rises = ~(jnp.isnan(old.actor + score) | (score <= clear))
    return old._replace(
        learner_frames=total,
        actor=jnp.where(fallen, (old.actor + score) / 2, jnp.fmax(old.actor, score)),
        risen_to=jnp.where(rises, score, old.risen_to),
        risen_at=jnp.where(rises, total, old.risen_at),
    )


def compared(old: Standing, score: Any, elite_return: Any, behind: Any) -> Standing:
    """After a validation of the actor, which may be `behind` an elite from the population."""
    return old._replace(far_behind=jnp.float32(behind & (score < (old.first + elite_return) / 2)))


@jax.jit
def population_share(
    now: Standing, elite: Validated, patience: float = 0, least: float = LEAST_SHARE
) -> jax.Array:
    """The most if the learner is not on its way to the elite's return, and otherwise the less, the
    more the learner gains. Its first `patience` frames are mostly exploration, and no stall."""
    distance = jnp.maximum(elite.mean, now.peak) - now.first
    expected_gain = now.rate * _HORIZON * now.learner_frames
    lead = elite.mean - 2 * elite.error - jnp.maximum(now.actor, now.peak + expected_gain)
    leads = (lead > _CLEAR_LEAD * distance) | ~(distance > _ROUNDING * jnp.abs(now.first))
    gain = jnp.where(now.learner_frames >= patience, expected_gain / distance, jnp.inf)
    share = jnp.interp(gain, np.array([_NO_GAIN, _GOOD_GAIN]), jnp.array([STALLED_SHARE, least]))
    share = jnp.where(leads | (now.far_behind > 0), MOST_SHARE, share)
    return jnp.where(jnp.isnan(now.actor + now.first), least, share)


@jax.jit
def plateau_share(now: Standing) -> jax.Array:
    """The least for a population beside `sac`, whose training returns also rise as its noise
    fades, or by one lucky episode. So this goes by its validations.

    A slow rise looks like a plateau too, so this never gives the population most of a run's frames.
    """
    since = now.learner_frames / now.risen_at
    share = jnp.interp(since, np.array(_PLATEAU), np.array([0, MOST_SHARE]))
    return jnp.where(now.population_frames < now.learner_frames, share, 0)


def gap_alone(now: Standing, left: Any, atari: bool) -> jax.Array:
    """With no population to compare it with, a validation only renews the elite, so few will do.
    But on Atari greedy scores swing widely, so an early policy could stay by luck."""
    return jnp.minimum(now.learner_frames / 2, left / 4 if atari else np.inf)


def gap_after_a_rise(now: Standing, left: Any, spent: Any) -> jax.Array:
    """Greedy episodes teach `sac` less than its own, which costs most while it rises. And a plateau
    is judged only once its frames have doubled. Beyond the schedule nothing would end the wait."""
    waits = (now.risen_at == now.learner_frames) & (left > 0)
    return waits * jnp.minimum(now.learner_frames, _GAP_AFTER_A_RISE * jnp.float32(spent))


class NextValidation(NamedTuple):
    """When the learner's actor challenges the elite, in float32 frames."""

    previous: Any
    """The learner's frames at its latest validation."""
    following: Any
    """And at its next."""
    last: Any
    """The frames of both sides at the run's last, which the population's turns must not put off."""

    def reached(self, now: Standing) -> Any:
        ending = now.learner_frames + now.population_frames >= self.last
        own = now.learner_frames
        return (own >= self.following) | (ending & (own > self.previous))
