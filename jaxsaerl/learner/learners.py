"""The off-policy learners: a soft actor-critic with CrossQ's critics for continuous actions, and a
dueling Q-network that explores ε-greedily for discrete ones."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxsaerl.envs.base import Box, Environment, masked
from jaxsaerl.learner import losses
from jaxsaerl.learner.critic import Critic, CriticState
from jaxsaerl.learner.networks import Flat, Params, by_layers, flattened
from jaxsaerl.learner.replay import Batch
from jaxsaerl.runtime import hardware
from jaxsaerl.settings.learner import ActorCriticSettings, QLearnerSettings

State = TypeVar("State")


class Learner(Protocol[State]):
    """Pure functions of standardised observations. `progress` is the share of the schedule gone."""

    @property
    def critic_steps(self) -> int:
        """The count of batches for `update` is a multiple of this."""

    def init(self, key: jax.Array) -> State: ...

    def actor(self, state: State) -> jax.Array:
        """The weights that act in training."""

    def policy(self, state: State) -> Params:
        """Those that are tested and saved. `networks.to_vector` makes a policy of them."""

    def with_policy(self, state: State, params: Params) -> State: ...

    def act(
        self,
        key: jax.Array,
        actor: jax.Array,
        inputs: jax.Array,
        progress: Any,
        allowed: Any = None,
    ) -> jax.Array:
        """Actions that explore, among those that any masks have `allowed`."""

    def value(self, state: State, inputs: jax.Array, outputs: jax.Array) -> jax.Array:
        """The mean Q(s, π(s)) of any policy π that gave `outputs`, which makes it a surrogate."""

    def update(
        self, key: jax.Array, state: State, batches: Batch, rate: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        """Learn from each of `batches` [updates, n, ...] in turn. Returns metrics too."""


# Of the updates so far, the share that a policy's running mean spans.
_AVERAGED_SHARE = 0.02


def averaged(average: jax.Array, actor: jax.Array, new: int, updates: jax.Array) -> jax.Array:
    """After `new` ones of its `updates`. The last weights alone can be much worse than the mean."""
    share = jnp.minimum(new / (_AVERAGED_SHARE * updates), 1)
    return jnp.asarray(optax.incremental_update(actor, average, share))


_OCTAVES = 7


def random_actions(
    key: jax.Array, env: Environment, seen: jax.Array, step: Any, fruitless: Any
) -> jax.Array:
    """Uniform at each `step`. Independent actions cancel and go nowhere, so their noise is pink
    over time (Eberhard et al. 2023): a sum of draws that are held for 1, 2, 4, … steps.

    That can throw a body with several joints into a pose from which it learns a poor gait. So it
    gets such noise only once independent actions have been `fruitless`.
    """
    space, octaves = env.actions, jnp.arange(_OCTAVES)
    keys = jax.vmap(partial(jax.random.fold_in, key))((step >> octaves) * _OCTAVES + octaves)
    draws = jax.vmap(partial(jax.random.normal, shape=(len(seen), space.size)))(keys)
    pink = draws.sum(axis=0) / math.sqrt(_OCTAVES)
    if not isinstance(space, Box):
        return space.argmax(masked(pink, env.allowed(seen)))
    noise = jnp.where(fruitless | (space.size == 1), pink, draws[0])
    return space.from_unit(jax.lax.erf(noise / math.sqrt(2)))


_LEAST_LOG_STD, _MOST_LOG_STD = -5.0, 2.0
_FIRST_TEMPERATURE, _TEMPERATURE_RATE = 0.01, 1e-3
# In updates of the critics: a trained actor stands still for the first number, and is held near its
# stored actions (Fujimoto and Gu 2021) by a weight that falls to 0 over the second.
_WARM_UP, _IMITATION = 2000, 20_000
_MOST_UNROLLED = 4


class ActorCriticState(NamedTuple):
    critic: CriticState
    actor: jax.Array
    log_temperature: jax.Array
    optimiser: optax.OptState
    """Of the actor and the temperature."""
    average: jax.Array
    """A running mean of the actor."""
    updates: jax.Array
    """Of the actor."""


def squashed_gaussian(outputs: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Actions tanh(μ + σ · noise) [n, actions], and their log densities [n].

    The first half of `outputs` sets σ within its bounds, and the second half is μ.
    """
    spread, mean = jnp.split(outputs, 2, axis=1)
    log_std = _LEAST_LOG_STD + (_MOST_LOG_STD - _LEAST_LOG_STD) * (jnp.tanh(spread + 0.3) + 1) / 2
    drawn = mean + jnp.exp(log_std) * noise
    gaussian = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std
    squashing = 2 * (math.log(2) - drawn - jax.nn.softplus(-2 * drawn))  # log(1 − tanh²), stably.
    return jnp.tanh(drawn), jnp.sum(gaussian - squashing, axis=1)


@dataclass(frozen=True, eq=False)
class ActorCritic:
    """A `Learner`."""

    network: Flat
    critic: Critic
    space: Box
    settings: ActorCriticSettings
    trained: bool = False
    """Whether the actor starts trained. A new critic's errors would then ruin it."""

    @property
    def critic_steps(self) -> int:
        return self.settings.actor_delay

    @property
    def _optimiser(self) -> optax.GradientTransformation:
        if self.critic.optimizer is None:
            return optax.adam(1.0)
        own = by_layers(self.critic.optimizer, self.network)
        parts = {"actor": own, "temperature": optax.adam(1.0)}
        return optax.partition(parts, tuple(parts))

    def init(self, key: jax.Array) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        actor = self.network.init(actor_key)
        own = actor, jnp.array(math.log(_FIRST_TEMPERATURE), float)
        critic, optimiser = self.critic.init(critic_key), self._optimiser.init(own)
        return ActorCriticState(critic, *own, optimiser, actor, jnp.int32(0))

    def actor(self, state: ActorCriticState) -> jax.Array:
        return state.actor

    def policy(self, state: ActorCriticState) -> Params:
        return self.network.nested(state.average)

    def with_policy(self, state: ActorCriticState, params: Params) -> ActorCriticState:
        return state._replace(actor=flattened(params), average=flattened(params))

    def _draw(
        self, noise: jax.Array, actor: jax.Array, inputs: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return squashed_gaussian(self.network.apply(actor, inputs)[0], noise)

    def act(
        self,
        key: jax.Array,
        actor: jax.Array,
        inputs: jax.Array,
        progress: Any,
        allowed: Any = None,
    ) -> jax.Array:
        noise = jax.random.normal(key, (len(inputs), self.space.size))
        return self.space.from_unit(self._draw(noise, actor, inputs)[0])

    def value(self, state: ActorCriticState, inputs: jax.Array, outputs: jax.Array) -> jax.Array:
        return self.critic.value(state.critic, inputs, outputs)

    def update(
        self, key: jax.Array, state: ActorCriticState, batches: Batch, rate: jax.Array
    ) -> tuple[ActorCriticState, dict[str, jax.Array]]:
        """One update of the actor follows each `actor_delay` of the critics."""
        groups = jax.tree.map(lambda x: x.reshape(-1, self.critic_steps, *x.shape[1:]), batches)
        count, _, *shape = groups.actions.shape
        noise = jax.random.normal(key, (count, self.critic_steps + 1, *shape))

        def update_both(state: ActorCriticState, group: tuple[Batch, jax.Array]) -> tuple:
            batches, noise = group
            critic, loss = self._update_critic(rate, state, batches, noise[1:])
            last = jax.tree.map(lambda x: x[-1], batches)
            state, metrics = self._update_actor(rate, state._replace(critic=critic), last, noise[0])
            return state, metrics | {"critic_loss": loss.mean()}

        metrics: dict[str, jax.Array]
        state, metrics = jax.lax.scan(update_both, state, (groups, noise))
        average = averaged(state.average, state.actor, count, state.updates)
        critic = self.critic.with_unit_weights(state.critic)
        return state._replace(critic=critic, average=average), metrics

    def _update_critic(
        self, rate: jax.Array, state: ActorCriticState, batches: Batch, noise: jax.Array
    ) -> tuple[CriticState, jax.Array]:
        """The actor stands still meanwhile, so it acts for all the `batches` at once."""
        draw = jax.vmap(self._draw, (0, None, 0))
        actions, log_probs = draw(noise, state.actor, batches.next_observations)
        bonuses = -jnp.exp(state.log_temperature) * log_probs

        def update(critic: CriticState, drawn: tuple) -> tuple[CriticState, jax.Array]:
            return self.critic.update(critic, drawn[0], rate, *drawn[1:])

        # On an accelerator, counting and slicing for a loop take kernels of their own.
        unroll = 1 if hardware.on_cpu() else _MOST_UNROLLED
        return jax.lax.scan(update, state.critic, (batches, actions, bonuses), unroll=unroll)

    def _update_actor(
        self, rate: jax.Array, state: ActorCriticState, batch: Batch, noise: jax.Array
    ) -> tuple[ActorCriticState, dict[str, jax.Array]]:
        """And the temperature."""
        temperature, inputs = jnp.exp(state.log_temperature), batch.observations
        updates = (state.updates + 1) * self.critic_steps

        def loss(own: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            actions, log_probs = self._draw(noise, own[0], inputs)
            values = self.critic.outputs(state.critic, inputs, actions)
            entropy = -jax.lax.stop_gradient(log_probs.mean())
            target = self.settings.target_entropy * self.space.size
            tuning = losses.temperature_loss(own[1], entropy, target)
            total = losses.actor_loss(values, log_probs, temperature) + tuning
            if self.trained:
                strays = jnp.where(batch.usable[:, None], actions - batch.actions, 0)
                total += jnp.maximum(1 - updates / _IMITATION, 0) * jnp.mean(strays**2)
            return total, entropy

        own = state.actor, state.log_temperature
        gradient, entropy = jax.grad(loss, has_aux=True)(own)
        (changes, change), optimiser = self._optimiser.update(gradient, state.optimiser, own)
        rate *= (updates > _WARM_UP) | (not self.trained)
        actor = state.actor + rate * changes
        log_temperature = state.log_temperature + _TEMPERATURE_RATE * change
        after = state._replace(actor=actor, log_temperature=log_temperature, optimiser=optimiser)
        after = after._replace(updates=state.updates + 1)
        return after, {"entropy": entropy, "temperature": temperature}


class QLearnerState(NamedTuple):
    critic: CriticState
    average: jax.Array
    """A running mean of its weights."""
    updates: jax.Array


@dataclass(frozen=True, eq=False)
class QLearner:
    """A `Learner` whose critic is its policy: the best action has the highest advantage."""

    critic: Critic
    settings: QLearnerSettings
    critic_steps = 1

    def init(self, key: jax.Array) -> QLearnerState:
        critic = self.critic.init(key)
        return QLearnerState(critic, critic.params[0], jnp.int32(0))

    def actor(self, state: QLearnerState) -> jax.Array:
        return state.critic.params[0]

    def policy(self, state: QLearnerState) -> Params:
        return self.critic.flat.nested(state.average)

    def with_policy(self, state: QLearnerState, params: Params) -> QLearnerState:
        weights = flattened(params)
        critic = state.critic._replace(params=weights[None], targets=weights[None])
        return state._replace(critic=critic, average=weights)

    def epsilon(self, progress: Any) -> jax.Array:
        """From 1 down to its final value, linearly."""
        left = jnp.maximum(1 - progress / self.settings.exploration_fraction, 0)
        return self.settings.final_epsilon + (1 - self.settings.final_epsilon) * left

    def act(
        self,
        key: jax.Array,
        actor: jax.Array,
        inputs: jax.Array,
        progress: Any,
        allowed: Any = None,
    ) -> jax.Array:
        """Each branch explores by itself."""
        space: Any = self.critic.env.actions
        advantages = self.critic.flat.apply(actor, inputs)[0][:, 1:]
        best = space.argmax(masked(advantages, allowed))
        luck = jax.random.uniform(key, (len(inputs), space.size + best[0].size))
        drawn = space.argmax(masked(luck[:, : space.size], allowed))
        explores = luck[:, space.size :].reshape(best.shape) < self.epsilon(progress)
        return jnp.where(explores, drawn, best)

    def value(self, state: QLearnerState, inputs: jax.Array, outputs: jax.Array) -> jax.Array:
        return self.critic.value(state.critic, inputs, outputs)

    def update(
        self, key: jax.Array, state: QLearnerState, batches: Batch, rate: jax.Array
    ) -> tuple[QLearnerState, dict[str, jax.Array]]:
        critic, loss = jax.lax.scan(partial(self.critic.update, rate=rate), state.critic, batches)
        updates = state.updates + len(loss)
        average = averaged(state.average, critic.params[0], len(loss), updates)
        return QLearnerState(critic, average, updates), {"critic_loss": loss}
