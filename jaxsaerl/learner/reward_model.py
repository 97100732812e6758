"""A reward for each step, learnt from whole returns, where an episode is paid only at its end.

It is a surrogate for the fitness: its sum over an episode predicts that episode's return (return
decomposition; Ren et al. 2022). It is fitted afresh from the replay buffer, so it has no state.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.base import Box
from jaxsaerl.learner.experience import Experience, RewardStatistics, RewardUnit
from jaxsaerl.learner.replay import Replay, Store
from jaxsaerl.policies.normaliser import Moments, pooled
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout.base import Transition
from jaxsaerl.runtime import loops

# Further episodes are added to these, which a model that is linear in its weights allows.
_EPISODES = 1024
_HIDDEN = 64
_ROWS_AT_ONCE = 2048
_PENALTIES = np.logspace(-4, 3, 15, dtype=np.float32)
# One account of the returns is clearly better if it has at most this share of the other's error.
_CLEARLY = 0.5
# Of the returns' own variance. Below this, both accounts are as good as exact.
_NEGLIGIBLE = 0.005
# Of their squares. Where all are equal, both errors are only rounding.
_ROUNDING = 1e-6


class Fitted(NamedTuple):
    used: Any
    weights: Any
    moments: Moments
    unit: RewardUnit


def ridge(inputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weights under the penalty that predicts left-out rows best, and that squared error.
    The first input's weight is drawn towards the mean target for each unit of it, and not to 0."""
    mean = targets @ inputs[:, 0] / jnp.sum(inputs[:, 0] ** 2)
    targets -= mean * inputs[:, 0]
    left, values, right = jnp.linalg.svd(inputs, full_matrices=False)
    projected = left.T @ targets
    kept = values**2 / (values**2 + _PENALTIES[:, None])
    errors = (targets - (kept * projected) @ left.T) / jnp.maximum(1 - kept @ left.T**2, 1e-6)
    errors = jnp.sum(errors**2, axis=1)
    best = errors.argmin()
    weights = (values / (values**2 + jnp.asarray(_PENALTIES)[best]) * projected) @ right
    return weights.at[0].add(mean), errors[best]


@dataclass(frozen=True, eq=False)
class RewardModel:
    replay: Replay
    policy: Policy

    def pays_late(self, store: Store) -> jax.Array:
        """Whether there are rewards, and each came at an episode's last step."""
        rows = store.rows
        paid, goes_on = rows.acted & (rows.rewards != 0), self.replay.following(rows.acted)
        return paid.any() & ~(paid & goes_on).any()

    def fit(self, experience: Experience) -> Fitted:
        """A reward that the last step explains as well, such as a goal's, is left as it is. But no
        observation foretells a time limit, so what is paid there has the benefit of the doubt."""
        store = experience.store
        rows, (whole, episode) = store.rows, self.replay.episodes(store)
        # Not the policy's moments, which lack last observations, such as a goal.
        after = self.policy.view(self.replay.following(rows.observations))
        moments = pooled(Moments(whole.astype(float), after, jnp.zeros_like(after)))
        last = whole & ~self.replay.following(rows.acted)
        slots = jnp.where(whole, episode % _EPISODES, _EPISODES)

        def add(sums: jax.Array, places: jax.Array) -> tuple[jax.Array, None]:
            each = self._features(moments, store, places)
            both = jnp.stack([each, each * last[places, None]], axis=1)
            return sums.at[slots.at[places].get(mode="fill", fill_value=_EPISODES)].add(both), None

        pieces = jnp.arange(-(-len(slots) // _ROWS_AT_ONCE) * _ROWS_AT_ONCE)
        blank = jnp.zeros((_EPISODES, 2, len(self.unused(experience).weights)))
        sums = jax.lax.scan(add, blank, pieces.reshape(-1, _ROWS_AT_ONCE))[0]
        returns = jax.ops.segment_sum(rows.rewards, slots, _EPISODES)
        size = jnp.abs(returns).max()
        # The errors of an episode's steps add up, so a long one says less about each.
        weight = jnp.where(sums[:, 0, 0] > 0, jax.lax.rsqrt(sums[:, 0, 0]), 0)
        with jax.default_matmul_precision("highest"):
            weights, errors = jax.lax.map(
                lambda inputs: ridge(inputs * weight[:, None], returns / size * weight),
                sums.swapaxes(0, 1),
            )
        at_a_limit = (last & ~rows.terminated & (rows.rewards != 0)).any()
        mean = returns.sum() / jnp.sum(weight > 0)
        negligible = _NEGLIGIBLE * jnp.sum(((returns - mean) / size * weight) ** 2)
        rounding = _ROUNDING * jnp.sum((returns / size * weight) ** 2)
        most = jnp.where(at_a_limit, errors[1] / _CLEARLY + rounding, errors[1] * _CLEARLY)
        used = errors[0] + negligible < most
        return Fitted(used, weights[0], moments, self._unit(experience, moments, weights[0]))

    def unused(self, experience: Experience) -> Fitted:
        store = experience.store
        moments = Moments.empty(jax.eval_shape(self.policy.view, store.rows.observations).shape[1:])
        size = jax.eval_shape(self._features, moments, store, np.int32(0)).size
        return Fitted(np.False_, np.zeros(size, np.float32), moments, RewardUnit(0.0, 1.0))

    def replaced(self, fitted: Fitted, store: Store, places: jax.Array, real: jax.Array) -> Any:
        """The standardised rewards of these steps, which are the `real` ones if it is not used."""

        def own() -> jax.Array:
            found = self._features(fitted.moments, store, places) @ fitted.weights
            return fitted.unit.standardise(found)

        return loops.when(fitted.used, own, real)

    def _unit(self, experience: Experience, moments: Moments, weights: jax.Array) -> RewardUnit:
        store = experience.store
        places = self.replay.draw(jax.random.key(0), store, _ROWS_AT_ONCE)
        rewards = self._features(moments, store, places) @ weights
        acted = store.rows.acted[places]
        steps = Transition(None, None, rewards, acted, acted, acted)
        found = RewardStatistics.empty().after(steps, 0, acted)
        real = experience.rewards
        return found._replace(first_end=real.first_end, last_step=real.last_step).standard(True)

    def _features(self, moments: Moments, store: Store, places: jax.Array) -> jax.Array:
        """Of the action and the next observation: a linear part, and a fixed random layer."""
        space, flat = self.replay.env.actions, jnp.ravel(places)
        seen = self.policy.view(store.rows.observations[self.replay.shifted(flat, 1)])
        seen = jnp.clip(moments.standardise(seen), -10, 10)
        taken = store.rows.actions[flat]
        taken = space.to_unit(taken) if isinstance(space, Box) else space.one_hot(taken)
        linear = jnp.hstack([jnp.ones((len(seen), 1)), seen, taken, taken**2])
        size = linear.shape[1]
        layer = np.random.default_rng(0).normal(0, size**-0.5, (size, _HIDDEN)).astype(np.float32)
        found = jnp.hstack([linear, jnp.abs(linear @ layer) * _HIDDEN**-0.5])
        return found.reshape(*jnp.shape(places), -1)
