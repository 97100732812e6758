"""An ensemble that learns the simulator from stored steps, and is itself a compiled environment.

A step is usual, or ends the episode, or pays an outlier. Each network predicts the change of
observation, the chance of each kind, and its mean reward. So a goal's or a crash's large reward
does not drown the small ones.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxsaerl.envs.base import Box, CompiledEnvironment
from jaxsaerl.learner.experience import Experience
from jaxsaerl.learner.replay import Replay, Rows
from jaxsaerl.policies.normaliser import Moments, pooled
from jaxsaerl.runtime import loops

NETWORKS, _WIDTH = 4, 64
_HORIZON = 200
_RATE, _BATCH = 5e-3, 128
_KINDS = 3
_USUAL, _END, _OUTLIER = range(_KINDS)
# The last two kinds are rare, so a batch has this many more of them.
_RARE_A_BATCH = 8
# Errors beyond these, in deviations, count by their size and not its square. So a few collisions
# do not cost the precision that long imagined episodes need.
_SMALL_CHANGE, _SMALL_REWARD = 0.03, 0.1
# Half of all draws favour well-paid states, by this power of e for each deviation of the reward.
_TILT = 1.5
# Predictions stay within what has been seen, and this share of its range beyond.
_MARGIN = 0.25
# An imagined episode ends once its chance of going on is below this.
_NEGLIGIBLE = 0.01


class Column(NamedTuple):
    """The unit and the bounds of something that the networks read or predict."""

    moments: Moments
    low: jax.Array
    high: jax.Array

    @classmethod
    def of(cls, values: jax.Array, counted: jax.Array) -> "Column":
        """Of the `counted` [n] among `values` [n, width]."""
        moments = pooled(Moments(counted.astype(float), values, jnp.zeros_like(values)))
        values = jnp.where(counted[:, None], values, moments.mean[None])
        low, high = values.min(axis=0), values.max(axis=0)
        return cls(moments, low - _MARGIN * (high - low), high + _MARGIN * (high - low))

    def restore(self, standardised: jax.Array) -> jax.Array:
        values = self.moments.mean + standardised * jnp.sqrt(self.moments.variance)
        return values.clip(self.low, self.high)


class Data(NamedTuple):
    """The stored steps, as the networks learn them."""

    rows: Rows
    changes: jax.Array
    rewards: jax.Array
    """[rows], each standardised within its kind."""
    kinds: jax.Array
    shares: jax.Array
    """Each row's chance to be drawn."""
    starts: jax.Array
    """The running sum of the rows' weights as the start of an imagined episode."""
    observation: Column
    change: Column
    reward: Column
    """With one place for each kind."""

    @property
    def has_kind(self) -> jax.Array:
        return self.reward.moments.count > 0

    @property
    def rewards_alike(self) -> jax.Array:
        return ~(self.reward.moments.varies[_USUAL] | self.has_kind[_END:].any())


class Prediction(NamedTuple):
    """Standardised. All but the change have one place for each kind."""

    change: jax.Array
    logits: jax.Array
    rewards: jax.Array
    errors: jax.Array
    """The expected size of the rewards' errors, before a softplus."""


def _shares(rows: Rows, rewards: jax.Array, kinds: jax.Array) -> jax.Array:
    """Most steps are poor, and a policy must master the best. A row is judged by the reward before
    it, since its own would favour its lucky outcomes."""
    acted, usual = rows.acted, (rows.ages > 0) & (jnp.roll(kinds, 1) == _USUAL)
    paid = jnp.where(usual, jnp.roll(rewards, 1), 0)
    return (acted / acted.sum() + nn.softmax(_TILT * paid.clip(-3, 3), where=acted)) / 2


def _draw(key: jax.Array, cumulative: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    """Rows, by the running sum of their weights."""
    return jnp.searchsorted(cumulative, cumulative[-1] * (1 - jax.random.uniform(key, shape)))


@dataclass(frozen=True, eq=False)
class Ensemble:
    replay: Replay

    @property
    def _network(self) -> nn.Module:
        outputs = self.replay.env.observation_shape[0] + 3 * _KINDS
        layers = (nn.Dense(_WIDTH), nn.silu, nn.Dense(_WIDTH), nn.silu, nn.Dense(outputs))
        return nn.Sequential(layers)

    def init(self, key: jax.Array) -> Any:
        env = self.replay.env
        inputs = jnp.zeros(env.observation_shape[0] + env.actions.size)
        return jax.vmap(self._network.init, (0, None))(jax.random.split(key, NETWORKS), inputs)

    def data(self, experience: Experience) -> Data:
        rows, unit = experience.store.rows, experience.rewards.standard(keep_constant=True)
        changes = self.replay.following(rows.observations) - rows.observations
        rewards = unit.standardise(rows.rewards)
        kinds = jnp.select([rows.terminated, unit.is_usual(rows.rewards)], [_END, _USUAL], _OUTLIER)
        by_kind = jax.vmap(lambda kind: Column.of(rewards[:, None], rows.acted & (kinds == kind)))
        reward = jax.tree.map(jnp.ravel, by_kind(jnp.arange(_KINDS)))
        rewards = (rewards - reward.moments.mean[kinds]) / reward.moments.scale[kinds]
        shares, early = _shares(rows, rewards, kinds), rows.acted / (1 + rows.ages)
        return Data(
            rows,
            changes,
            rewards,
            kinds,
            shares,
            jnp.cumsum(early / early.sum() + shares),
            Column.of(rows.observations, rows.acted | (rows.ages > 0)),
            Column.of(changes, rows.acted),
            reward,
        )

    def _predict(self, weights: Any, data: Data, seen: jax.Array, action: jax.Array) -> Prediction:
        space = self.replay.env.actions
        taken = space.to_unit if isinstance(space, Box) else space.one_hot
        inputs = [data.observation.moments.standardise(seen), taken(action[None])[0]]
        outputs: Any = self._network.apply(weights, jnp.concatenate(inputs))
        logits, *rewards = outputs[len(seen) :].reshape(-1, _KINDS)
        return Prediction(outputs[: len(seen)], jnp.where(data.has_kind, logits, -1e9), *rewards)

    def fit(self, key: jax.Array, weights: Any, data: Data, updates: Any) -> Any:
        """The weights after so many more updates, at a rate that falls to 0."""
        rows, adam = data.rows, optax.scale_by_adam()
        shares, is_rare = data.shares, rows.acted & (data.kinds != _USUAL)
        steps, rare_steps = jnp.cumsum(shares), jnp.cumsum(is_rare)
        # The added rows raise a batch's odds by this much, which the networks must not learn.
        surplus = jnp.log1p(_RARE_A_BATCH / _BATCH / jnp.where(is_rare.any(), shares @ is_rare, 1))
        surplus *= jnp.arange(_KINDS) != _USUAL

        def error(weights: Any, row: jax.Array) -> jax.Array:
            guess = self._predict(weights, data, rows.observations[row], rows.actions[row])
            kind = data.kinds[row]
            wrong_change = guess.change - data.change.moments.standardise(data.changes[row])
            # At its least, the reward's term is the size of the error. Unlike the change's it is a
            # square for each state and action, so it finds a noisy reward's mean, not its median.
            expected = _SMALL_REWARD + nn.softplus(guess.errors[kind])
            return (
                jnp.sqrt(wrong_change**2 + _SMALL_CHANGE**2).sum()
                + ((guess.rewards[kind] - data.rewards[row]) ** 2 / expected + expected) / 2
                - nn.log_softmax(guess.logits + surplus)[kind]
            )

        def loss(weights: Any, batch: jax.Array) -> jax.Array:
            return jax.vmap(error, (None, 0))(weights, batch).mean()

        def update(carry: tuple) -> tuple:
            count, weights, moments = carry
            keys = jax.random.split(jax.random.fold_in(key, count))
            usual = _draw(keys[0], steps, (NETWORKS, _BATCH))
            rare = _draw(keys[1], rare_steps, (NETWORKS, _RARE_A_BATCH))
            batches = jnp.hstack([usual, jnp.where(is_rare.any(), rare, usual[:, :_RARE_A_BATCH])])
            gradients = jax.vmap(jax.grad(loss))(weights, batches)
            direction, moments = adam.update(gradients, moments)
            rate = _RATE * (1 - count / updates)
            weights = jax.tree.map(lambda x, step: x - rate * step, weights, direction)
            return count + 1, weights, moments

        return loops.repeat(updates, update, (jnp.int32(0), weights, adam.init(weights)))[1]

    def environment(
        self, weights: Any, data: Data, number: Any, curiosity: Any
    ) -> CompiledEnvironment:
        """The task as one network has it. Its episodes begin at stored steps, half of them
        early ones. `curiosity` pays for its disagreement with the next network.

        An end is not drawn. Its chance weighs all later rewards, which keeps returns smooth.
        """
        rows, seen, env = data.rows, data.observation, self.replay.env
        own, other = (
            jax.tree.map(lambda x, i=i: x[i % NETWORKS], weights) for i in (number, number + 1)
        )
        # Where all rewards are alike, any unit will do for a bonus.
        spread = jnp.sqrt(data.reward.moments.variance[_USUAL] + 0.01)

        def reset(key: jax.Array) -> tuple[jax.Array, Any]:
            observation = rows.observations[_draw(key, data.starts)]
            return observation, (observation, 1.0)

        def step(key: jax.Array, state: Any, action: jax.Array) -> Any:
            before, chance = state
            change, logits, rewards, _ = self._predict(own, data, before, action)

            def bonus() -> jax.Array:
                gap = jnp.abs(change - self._predict(other, data, before, action).change).mean()
                return curiosity * jnp.tanh(gap) * spread

            chances = nn.softmax(logits)
            paid = (chances * data.reward.restore(rewards)).sum()
            paid += loops.if_any(curiosity > 0, bonus, jnp.zeros(()))
            after = (before + data.change.restore(change)).clip(seen.low, seen.high)
            left = chance * (1 - chances[_END])
            return after, (after, left), chance * paid, left < _NEGLIGIBLE, {}

        return CompiledEnvironment(
            observation_shape=env.observation_shape,
            actions=env.actions,
            max_steps=min(env.max_steps, _HORIZON),
            env_bytes=0,
            protocol={},
            reset=reset,
            step=step,
        )
