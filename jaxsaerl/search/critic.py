"""The learners' critic as a surrogate, fitted to the population's own steps.

It sees a reward at every step, where the other surrogates see one number an episode.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Discrete, masked
from jaxsaerl.learner.critic import Critic, CriticState
from jaxsaerl.learner.experience import Experience, batch_multiple, standardised, update_share
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies.policy import Policy
from jaxsaerl.search.surrogates import Played
from jaxsaerl.settings.learner import CriticSettings

_RATE = 1e-3
# Updates for each real step have halved after this many steps, and end at this share.
_HALF_RATE_STEPS, _LEAST_RATE = 20_000, 0.02
# A saturated tanh has no gradient, so a policy's outputs are drawn toward 0 with this weight.
_SATURATION_COST = 1e-3
# Of the softmax over discrete actions' values, in units of their usual spread.
_TEMPERATURE = 0.3


class CriticSurrogateState(NamedTuple):
    key: jax.Array
    experience: Experience
    probes: jax.Array
    critic: CriticState


@dataclass(frozen=True, eq=False)
class CriticSurrogate:
    """A `Surrogate` whose codes are whole policy vectors.

    A score is the mean of Q(s, the policy's action) over probe states from the replay buffer.
    """

    policy: Policy
    critic: Critic
    settings: CriticSettings
    probes: int
    target_noise: float
    envs: int = 1
    """Episodes in a generation."""

    @cached_property
    def replay(self) -> Replay:
        assert self.settings.replay_size
        return Replay(self.policy.env, self.settings.replay_size)

    @property
    def _batch_size(self) -> int:
        assert self.settings.batch_size
        return self.settings.batch_size * batch_multiple(self.envs, self.settings)

    def init(self, key: jax.Array, code_size: int) -> CriticSurrogateState:
        experience = Experience.none_yet(self.replay, self.policy)
        probes = self.replay.observations(key, experience.store, self.probes)
        critic = self.critic.init(key)
        return CriticSurrogateState(jax.random.key_data(key), experience, probes, critic)

    def observe(self, state: CriticSurrogateState, played: Played) -> CriticSurrogateState:
        """Store the steps. `fit` learns from them."""
        experience = state.experience._replace(context=played.context).with_episodes(
            self.replay, played.transitions, jnp.isfinite(played.returns)
        )
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), played.generations[0])
        probes = self.replay.observations(key, experience.store, self.probes)
        return state._replace(experience=experience, probes=probes)

    def updates_due(self, steps_before: jax.Array, steps: jax.Array) -> jax.Array:
        """Updates that a generation's steps have earned, at a rate that falls as 1 / steps."""
        assert self.settings.critic_updates
        share = jnp.maximum(1 / (1 + steps / _HALF_RATE_STEPS), _LEAST_RATE)
        return (
            self.settings.critic_updates
            * update_share(self.envs, self.settings)
            * share
            * (steps - steps_before)
        )

    def fit(self, key: jax.Array, state: CriticSurrogateState, target: jax.Array) -> CriticState:
        """One update. Continuous actions are valued as if the `target` policy took the next."""
        (draw_key, noise_key), context = jax.random.split(key), state.experience.context
        batch = state.experience.sample(draw_key, self.replay, self._batch_size, self.settings)
        actions = None
        if not self.critic.discrete:
            actions = jnp.tanh(self.policy.outputs(target, context, batch.next_observations))
            bound = math.sqrt(3) * self.target_noise
            noise = jax.random.uniform(noise_key, actions.shape, minval=-bound, maxval=bound)
            actions = jnp.clip(actions + noise, -1, 1)
        batch = batch.seen_as(lambda seen: standardised(self.policy, context, seen))
        return self.critic.update(state.critic, batch, _RATE, actions)[0]

    def score(self, state: CriticSurrogateState, codes: jax.Array) -> jax.Array:
        context = state.experience.context
        inputs = standardised(self.policy, context, state.probes)

        def score_one(vector: jax.Array) -> jax.Array:
            outputs = self.policy.preferences(vector, context, state.probes)
            return self.critic.value(state.critic, inputs, outputs)

        return self.policy.each(score_one, codes)

    def gradient(
        self, key: jax.Array, state: CriticSurrogateState, vector: jax.Array, sign: int = 1
    ) -> jax.Array:
        """The direction in which `sign` times a policy's score rises, on fresh states.

        An argmax has no gradient, so a discrete policy is drawn toward the critic's best actions.
        """
        store, context = state.experience.store, state.experience.context
        observations = self.replay.observations(key, store, self._batch_size)
        inputs = standardised(self.policy, context, observations)

        def objective(vector: jax.Array) -> jax.Array:
            outputs = self.policy.outputs(vector, context, observations)
            if not isinstance(space := self.policy.env.actions, Discrete):
                value = self.critic.outputs(state.critic, inputs, jnp.tanh(outputs))[0].mean()
                return sign * value - _SATURATION_COST * jnp.mean(outputs**2)
            values = self.critic.outputs(state.critic, inputs, None, slow=True)[0]
            spread = _TEMPERATURE * values.std(axis=1).mean() + 1e-8
            allowed = self.policy.env.allowed(observations)
            wanted = space.within_branches(jax.nn.softmax, masked(sign * values / spread, allowed))
            logs = space.within_branches(jax.nn.log_softmax, masked(outputs, allowed))
            return jnp.sum(wanted * logs, axis=1).mean()

        return jax.grad(objective)(vector)
