"""Q-functions that learn by temporal differences: the part that all the learners share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsaerl.envs.base import Discrete, Environment, masked
from jaxsaerl.learner import losses
from jaxsaerl.learner.networks import (
    Flat,
    Layers,
    Params,
    Statistics,
    by_layers,
    convolutions_for,
    flattened,
)
from jaxsaerl.learner.replay import Batch
from jaxsaerl.policies.policy import Policy
from jaxsaerl.runtime import hardware
from jaxsaerl.settings.learner import CriticNetworkSettings, CriticSettings

_STATISTICS_RATE = 0.01


class CriticState(NamedTuple):
    """Arrays are [critics, numbers], for one critic or two."""

    params: jax.Array
    targets: jax.Array | None
    """Their slow copies. With batch normalisation there are none."""
    optimiser: optax.OptState
    statistics: jax.Array
    """Running means of each layer's batch mean, and then of its variance."""


@dataclass(frozen=True, eq=False)
class Critic:
    """Its inputs are standardised observations, and its continuous actions lie in [−1, 1]."""

    env: Environment
    network: Any
    """`Layers`, or what `networks.around` gives."""
    count: int
    target_rate: float
    input_bound: float | None = None
    """Standardised observations are clipped to this."""
    huber_delta: float = 1.0
    optimizer: Any = None
    """An Optax transformation in place of Adam."""

    @classmethod
    def beside(
        cls, policy: Policy, settings: CriticSettings, shape: CriticNetworkSettings
    ) -> "Critic":
        """A critic with layers of its own, for resolved settings."""
        env, convolutions = policy.env, convolutions_for(policy)
        outputs = 1 + env.actions.size * isinstance(env.actions, Discrete)
        hidden = tuple(shape.critic_hidden or ())
        network = Layers(convolutions, hidden, outputs, env.screen, shape.critic_norm)
        bound = 10.0 if policy.settings.normalise_observations else None
        return cls(env, network, 1 + shape.twin_critics, settings.target_rate, bound)

    @property
    def discrete(self) -> bool:
        return isinstance(self.env.actions, Discrete)

    @cached_property
    def flat(self) -> Flat:
        actions = [] if self.discrete else [(self.env.actions.size,)]
        return Flat(self.network, self.env.observation_shape, *actions)

    @property
    def _normalised_widths(self) -> tuple[int, ...]:
        return self.network.hidden if self.network.norm == "batch" else ()

    @property
    def _optimiser(self) -> optax.GradientTransformation:
        if self.optimizer:
            return by_layers(self.optimizer, self.flat)
        return optax.adam(1.0, b1=0.5 if self.network.norm == "batch" else 0.9)

    def init(self, key: jax.Array) -> CriticState:
        params = jax.lax.map(self.flat.init, jax.random.split(key, self.count))
        first = flattened([(np.zeros(n), np.ones(n)) for n in self._normalised_widths])
        statistics = jnp.tile(first, (self.count, 1))
        targets = None if self.network.norm == "batch" else params
        return CriticState(params, targets, self._optimiser.init(params), statistics)

    def _each(self, function: Callable, params: jax.Array, *more: jax.Array) -> Any:
        """An accelerator runs twins as one batched product. A CPU would take half as long again."""
        if self.count > 1 and not hardware.on_cpu():
            return jax.vmap(function)(jax.vmap(self.flat.nested)(params), *more)
        results = map(function, self.flat.nested(params), *more)
        return jax.tree.map(lambda *each: jnp.stack(each), *results)

    def _outputs(
        self,
        inputs: jax.Array,
        actions: jax.Array | None,
        params: Params,
        statistics: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """One critic's Q(s, ·) [n, actions], or Q(s, a) [n] for continuous actions, and the
        statistics that it used: those given, or the batch's."""
        if self.input_bound:
            inputs = jnp.clip(inputs, -self.input_bound, self.input_bound)
        known = None
        if statistics is not None and self._normalised_widths:
            layers = jnp.split(statistics, 2 * np.cumsum(self._normalised_widths[:-1]))
            known = [Statistics(*jnp.split(layer, 2)) for layer in layers]
        outputs, used = self.network.apply(
            params, inputs, None if self.discrete else actions, known
        )
        if not isinstance(space := self.env.actions, Discrete):
            return outputs[:, 0], flattened(used)
        # Dueling: one value that all actions share is learnt from every step, whichever was taken.
        # An action with several branches is worth the sum of its choices.
        value = outputs[:, :1] / max(len(space.branches), 1)
        dueling = space.within_branches(
            lambda x: value + x - x.mean(axis=1, keepdims=True), outputs[:, 1:]
        )
        return dueling, flattened(used)

    def _taken(self, outputs: jax.Array, actions: jax.Array) -> jax.Array:
        if not isinstance(space := self.env.actions, Discrete):
            return outputs
        return jnp.sum(outputs * space.one_hot(actions)[None], axis=-1)

    def outputs(
        self, state: CriticState, inputs: jax.Array, actions: jax.Array | None, slow: bool = False
    ) -> jax.Array:
        """Each critic's, stacked. `slow` asks for those of the target networks, if there are
        any."""
        params = state.targets if slow and state.targets is not None else state.params
        return self._each(partial(self._outputs, inputs, actions), params, state.statistics)[0]

    def value(self, state: CriticState, inputs: jax.Array, outputs: jax.Array) -> jax.Array:
        """The first critic's mean Q(s, π(s)) for any policy π whose network gave `outputs`."""
        space = self.env.actions
        actions = space.argmax(outputs) if isinstance(space, Discrete) else jnp.tanh(outputs)
        return self._taken(self.outputs(state, inputs, actions, slow=True), actions)[0].mean()

    def _both_sides(
        self, params: jax.Array, state: CriticState, batch: Batch, next_actions: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The outputs at s and at s′, and the batch's statistics."""
        inputs, actions = batch.observations, batch.actions
        if state.targets is not None:
            now = self.outputs(state._replace(params=params), inputs, actions)
            after = self.outputs(state, batch.next_observations, next_actions, slow=True)
            return now, after, state.statistics
        # CrossQ: both pass through as one batch, so that they are normalised alike.
        inputs = jnp.concatenate([inputs, batch.next_observations])
        both = None if next_actions is None else jnp.concatenate([actions, next_actions])
        outputs, used = self._each(partial(self._outputs, inputs, both), params)
        now, after = jnp.split(outputs, 2, axis=1)
        return now, after, used

    def update(
        self,
        state: CriticState,
        batch: Batch,
        rate: jax.Array | float,
        next_actions: jax.Array | None = None,
        entropy_bonus: jax.Array | float = 0.0,
    ) -> tuple[CriticState, jax.Array]:
        """One step, and the loss before it. Continuous actions need the `next_actions`."""

        def loss(params: jax.Array) -> tuple[jax.Array, jax.Array]:
            now, after, used = self._both_sides(params, state, batch, next_actions)
            lowest = after.min(axis=0)
            if isinstance(space := self.env.actions, Discrete):
                choices = space.split(masked(lowest, batch.next_allowed))
                next_values = jnp.stack([part.max(axis=1) for part in choices]).sum(axis=0)
            else:
                next_values = lowest + entropy_bonus
            values = self._taken(now, batch.actions)
            return losses.critic_loss(values, next_values, batch, self.huber_delta), used

        (value, used), gradient = jax.value_and_grad(loss, has_aux=True)(state.params)
        changes, optimiser = self._optimiser.update(gradient, state.optimiser, state.params)
        params, targets = state.params + rate * changes, state.targets
        if targets is not None:
            targets = optax.incremental_update(params, targets, self.target_rate)
        statistics = optax.incremental_update(used, state.statistics, _STATISTICS_RATE)
        return CriticState(params, targets, optimiser, statistics), value

    def with_unit_weights(self, state: CriticState) -> CriticState:
        """Batch normalisation ignores the size of the weights before it, so as they grow the
        critic would learn ever more slowly. This scales each unit's back to a length of 1 (XQC)."""
        if not self._normalised_widths:
            return state
        first = len(self.network.convolutions)

        def scaled(params: Params) -> jax.Array:
            layers = dict(params["params"])
            for index in range(first, first + len(self._normalised_widths)):
                kernel = layers[f"Dense_{index}"]["kernel"]
                lengths = jnp.linalg.norm(kernel, axis=0, keepdims=True)
                layers[f"Dense_{index}"] = {"kernel": kernel / lengths}
            return flattened(layers)

        return state._replace(params=self._each(scaled, state.params))
