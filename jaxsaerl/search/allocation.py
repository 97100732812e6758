"""Who owns `saerl`'s next episodes: the learner, or a member of the population."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.policies.normaliser import Moments, pooled
from jaxsaerl.rollout.base import Steps

LEARNER, NOBODY = -1, -2
"""Owners, beside the members' places. The learner ends an episode whose member is gone, and its
return counts for nobody."""
LEAST_SHARE = 0.05
PACE = 1 / 3
"""For a record, the learner's gain must grow as this power of the frames."""
RECENT_EPISODES = 4
"""The weight of the learner's earlier returns, beside those of a step. With more environments it is
their number, or the episodes that end first would stand for all."""
STANDARD_ERRORS = 2
_ZERO, _UNKNOWN = np.float32(0), np.float32(np.nan)


def with_returns(known: Moments, returns: jax.Array) -> Moments:
    """The moments of one player's returns, after those of `returns` that are not NaN."""
    ended = ~jnp.isnan(returns.ravel())
    new = Moments(ended, jnp.where(ended, returns.ravel(), 0), jnp.zeros(len(ended)))
    return pooled(jax.tree.map(jnp.append, known, new))


def margin(returns: Moments) -> jax.Array:
    """Within which their true mean surely lies. One episode says nothing of that."""
    error = jnp.sqrt(returns.variance / returns.count)
    return jnp.where(returns.count > 1, STANDARD_ERRORS * error, jnp.inf)


class Standing(NamedTuple):
    """How the learner has done in training. Returns are NaN until they are known."""

    learner_frames: Any = _ZERO
    population_frames: Any = _ZERO
    recent: Moments = Moments(_ZERO, _ZERO, _ZERO)  # type: ignore[arg-type]
    first: Any = _UNKNOWN
    """The mean of its first episodes, from which gains are measured."""
    record: Any = _UNKNOWN
    record_at: Any = _ZERO
    """The frames of both sides by then."""

    def after(self, owner: Any, returns: Any, frames_per_step: int) -> "Standing":
        """After steps of these `owner`s, at some of which episodes ended with `returns`."""
        own, window = owner < 0, max(RECENT_EPISODES, owner.shape[-1])
        played = self.learner_frames + own.sum(dtype=float) * frames_per_step
        others = self.population_frames + (~own).sum(dtype=float) * frames_per_step
        earlier = self.recent._replace(count=jnp.minimum(self.recent.count, window))
        recent = with_returns(earlier, jnp.where(owner == LEARNER, returns, jnp.nan))
        level = jnp.where(recent.count > 0, recent.mean, jnp.nan)
        first = jnp.where(jnp.isnan(self.first), level, self.first)
        growth = ((played + others) / self.record_at) ** PACE
        rises = ~(level - first <= (self.record - first) * growth)
        record = jnp.where(rises, level, self.record)
        record_at = jnp.where(rises, played + others, self.record_at)
        return Standing(played, others, recent, first, record, record_at)


def population_share(now: Standing, proven: Any) -> jax.Array:
    """max(g · s², `LEAST_SHARE`), where some member's mean return surely exceeds `proven`.

    s is the part of the run since the learner's last record. g is the part of the learner's gain
    that the member has too, so a population that stays far behind takes little from a slow learner.
    But it is judged only as far as it has had the frames that the record took.
    """
    since = 1 - now.record_at / jnp.maximum(now.learner_frames + now.population_frames, 1)
    best = jnp.maximum(now.record, now.recent.mean)
    part = jnp.nan_to_num(jnp.maximum(proven - now.first, 0) / (best - now.first))
    untried = now.record_at / jnp.maximum(now.record_at + now.population_frames, 1)
    gain = jnp.where(proven < best, jnp.maximum(part, untried), 1)
    return jnp.maximum(gain * since**2, LEAST_SHARE)


class Owners(NamedTuple):
    """Arrays are [envs]."""

    current: Any
    """Of the episodes under way."""
    following: Any
    """Of those that begin in the next round."""
    turns: Any
    """The members' episodes that each environment has begun."""
    unrewarded: Any
    """Steps of the episode since its last reward."""
    stalled: Any
    """Whether that is too long for a member."""
    owed: Any
    """The population's due less its play, in steps of all the environments together."""

    @classmethod
    def none(cls, envs: int) -> "Owners":
        learner, zeros = np.full(envs, LEARNER, np.int32), np.zeros(envs, np.int32)
        return cls(learner, learner, zeros, zeros, np.zeros(envs, bool), _ZERO)

    def at(self, t: Any, ages: jax.Array) -> jax.Array:
        """At step `t` of a round, of episodes that have lasted for `ages` steps."""
        return jnp.where(ages <= t, self.following, self.current)

    def after(self, played: Steps, stall_steps: int, share: Any) -> "Owners":
        """After a round, whose extras are its steps' owners."""
        steps, members = played.transitions, played.extras >= 0
        news = (steps.rewards != 0) | steps.terminated | steps.truncated
        ago = jnp.arange(len(news))[::-1, None]
        unrewarded = jnp.where(news, ago, self.unrewarded[None] + len(news)).min(axis=0)
        return self._replace(
            current=played.extras[-1],
            turns=self.turns + (members & (played.ages == 0)).any(axis=0),
            unrewarded=unrewarded,
            stalled=members[-1] & (unrewarded >= stall_steps) & (stall_steps > 0),
            owed=self.owed + jnp.sum(share - members),
        )

    def without_members(self) -> "Owners":
        return self._replace(current=jnp.where(self.current >= 0, NOBODY, self.current))

    def redrawn(self, queue: jax.Array, share: Any) -> "Owners":
        """That `share` of the environments go through the `queue` of members, except while the
        population has had more than its due. So long episodes earn it no more frames."""
        envs = jnp.arange(len(self.turns))
        count = jnp.ceil(share * len(envs)).astype(int)
        members = queue[(envs + self.turns * count) % len(queue)]
        return self._replace(
            following=jnp.where((envs < count) & (self.owed >= 0), members, LEARNER)
        )
