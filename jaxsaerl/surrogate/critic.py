"""A critic Q(s, a), fitted by temporal differences to the population's own steps.

It sees a reward at every step, where the other surrogates see one number an episode.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.policies.network import ARCHITECTURES
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.settings.evolution import CriticSettings
from jaxsaerl.surrogate.base import Played
from jaxsaerl.surrogate.replay import Batch, Replay, Store
from jaxsaerl.surrogate.values import Values

_WIDTH = 64
_OPTIMISER = optax.adam(1e-3)
_TARGET_RATE = 0.02
# Rewards are scaled to this root mean square, so that one learning rate serves every task.
_REWARD_SIZE = 0.1
# Updates for each real step have halved after this many steps, and end at this share.
_HALF_RATE_STEPS, _LEAST_RATE = 20_000, 0.02
# A saturated tanh has no slope, so a policy's outputs are drawn toward 0 with this weight.
_SATURATION_COST = 1e-3
# Of the softmax over discrete actions' values, in units of their usual spread.
_TEMPERATURE = 0.3


class State(NamedTuple):
    key: jax.Array
    store: Store
    steps: jax.Array
    """Real steps so far."""
    reward_power: jax.Array
    """Their mean squared reward."""
    context: Context
    probes: jax.Array
    params: Any
    """A list with one or two critics' weights."""
    targets: Any
    optimiser: Any


@dataclass(frozen=True, eq=False)
class Critic:
    """A `Surrogate` whose codes are whole policy vectors.

    A score is the mean of Q(s, the policy's action) over probe states from the replay store.
    """

    env: Environment
    policy: Policy
    settings: CriticSettings
    probes: int

    @property
    def _discrete(self) -> bool:
        return isinstance(self.env.actions, Discrete)

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.env, self.settings.replay_size)

    @cached_property
    def _network(self) -> Values:
        outputs = self.env.actions.size if self._discrete else 1
        if self.env.screen:
            return Values(ARCHITECTURES["patch-cnn"].convolutions, (256,), outputs, screen=True)
        if self.policy.convolutional:
            return Values(ARCHITECTURES["small-cnn"].convolutions, (_WIDTH,), outputs, screen=False)
        return Values((), (_WIDTH, _WIDTH), outputs, screen=False)

    @property
    def _batch(self) -> int:
        return 32 if self._network.convolutions else 64

    def init(self, key: jax.Array, code_size: int) -> State:
        store = self.replay.init()
        probes = self.replay.observations(key, store, self.probes)
        actions = None if self._discrete else jnp.zeros((self.probes, self.env.actions.size))
        keys = jax.random.split(key, 2 if self.settings.twin_critics else 1)
        context, zero = self.policy.blank_context(), jnp.zeros(())
        params = [self._network.init(own, self._inputs(context, probes), actions) for own in keys]
        optimiser = _OPTIMISER.init(params)
        key = jax.random.key_data(key)
        return State(key, store, zero, zero, context, probes, params, params, optimiser)

    def observe(self, state: State, played: Played) -> State:
        """Store the steps. `fit` learns from them."""
        transitions, sound = played.transitions, jnp.isfinite(played.returns)
        store = self.replay.add(state.store, transitions, sound)
        counted = transitions.live & sound[:, None, None]
        steps = state.steps + counted.sum()
        excess = jnp.sum(transitions.rewards**2 - state.reward_power, where=counted)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), played.generations[0])
        return state._replace(
            store=store,
            steps=steps,
            reward_power=state.reward_power + excess / jnp.maximum(steps, 1),
            context=played.context,
            probes=self.replay.observations(key, store, self.probes),
        )

    def updates_due(self, before: State, after: State) -> jax.Array:
        """Updates that the steps between two states have earned, at a rate that falls as 1 / steps
        once the first lessons are learnt."""
        assert self.settings.critic_updates
        share = jnp.maximum(1 / (1 + after.steps / _HALF_RATE_STEPS), _LEAST_RATE)
        return self.settings.critic_updates * share * (after.steps - before.steps)

    def _inputs(self, context: Context, observations: jax.Array) -> jax.Array:
        moments, seen = context.moments, self.policy.view(observations)
        if moments is None:
            return seen
        return jnp.clip(moments.standardise(seen), -10, 10)

    def _values(self, params: Any, inputs: jax.Array, actions: jax.Array) -> jax.Array:
        """Q(s, a) [n] of one critic. Continuous actions are scaled to [−1, 1]."""
        if self._discrete:
            values: Any = self._network.apply(params, inputs)
            return jnp.sum(values * jax.nn.one_hot(actions, values.shape[1]), axis=1)
        return jnp.reshape(self._network.apply(params, inputs, actions), -1)  # type: ignore[arg-type]

    def _next_values(self, key: jax.Array, state: State, batch: Batch, guide: Any) -> jax.Array:
        inputs = self._inputs(state.context, batch.next_observations)
        if self._discrete:
            each: Any = [self._network.apply(params, inputs) for params in state.targets]
            return jnp.stack(each).min(axis=0).max(axis=1)
        actions = jnp.tanh(self.policy.outputs(guide, state.context, batch.next_observations))
        bound = math.sqrt(3) * self.settings.target_noise
        noise = jax.random.uniform(key, actions.shape, minval=-bound, maxval=bound)
        actions = jnp.clip(actions + noise, -1, 1)
        return jnp.stack([self._values(p, inputs, actions) for p in state.targets]).min(axis=0)

    def fit(self, key: jax.Array, state: State, guide: jax.Array) -> State:
        """One update. Continuous actions are valued as if the policy `guide` took the next."""
        settings, (draw_key, noise_key) = self.settings, jax.random.split(key)
        batch = self.replay.sample(
            draw_key, state.store, self._batch, settings.lookahead, settings.discount
        )
        scale = _REWARD_SIZE * jax.lax.rsqrt(
            jnp.where(state.reward_power > 0, state.reward_power, 1)
        )
        ahead = self._next_values(noise_key, state, batch, guide)
        targets = scale * batch.rewards + batch.discounts * ahead
        inputs = self._inputs(state.context, batch.observations)
        space = self.env.actions
        actions = batch.actions if isinstance(space, Discrete) else space.to_unit(batch.actions)
        usable = batch.usable & jnp.isfinite(targets)
        targets = jnp.where(usable, targets, 0)

        def loss(critics: Any) -> jax.Array:
            errors = jnp.stack([self._values(p, inputs, actions) - targets for p in critics])
            return jnp.mean(optax.huber_loss(errors) * usable[None])

        changes, optimiser = _OPTIMISER.update(jax.grad(loss)(state.params), state.optimiser)
        params = optax.apply_updates(state.params, changes)
        slow = optax.incremental_update(params, state.targets, _TARGET_RATE)
        return state._replace(params=params, targets=slow, optimiser=optimiser)

    def score(self, state: State, codes: jax.Array) -> jax.Array:
        inputs, params = self._inputs(state.context, state.probes), state.targets[0]

        def score_one(vector: jax.Array) -> jax.Array:
            outputs = self.policy.outputs(vector, state.context, state.probes)
            actions = outputs.argmax(axis=1) if self._discrete else jnp.tanh(outputs)
            return self._values(params, inputs, actions).mean()

        return self.policy.each(score_one, codes)

    def slope(self, key: jax.Array, state: State, vector: jax.Array, sign: int = 1) -> jax.Array:
        """The direction in which `sign` times a policy's score rises, on fresh states.

        An argmax has no slope, so a discrete policy is drawn toward the critic's best actions.
        """
        observations = self.replay.observations(key, state.store, self._batch)
        inputs = self._inputs(state.context, observations)

        def merit(vector: jax.Array) -> jax.Array:
            outputs = self.policy.outputs(vector, state.context, observations)
            if not self._discrete:
                value = self._values(state.params[0], inputs, jnp.tanh(outputs)).mean()
                return sign * value - _SATURATION_COST * jnp.mean(outputs**2)
            values: Any = self._network.apply(state.targets[0], inputs)
            spread = _TEMPERATURE * values.std(axis=1).mean() + 1e-8
            wanted = jax.nn.softmax(sign * values / spread)
            return -optax.softmax_cross_entropy(outputs, wanted).mean()

        return jax.grad(merit)(vector)
