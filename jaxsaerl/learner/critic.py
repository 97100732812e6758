"""Q-functions that learn by temporal differences: the part that all the learners share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsaerl.envs.base import Discrete, Environment, masked
from jaxsaerl.learner import losses
from jaxsaerl.learner.networks import Layers, Params, Statistics, convolutions_for
from jaxsaerl.learner.replay import Batch
from jaxsaerl.policies.policy import Policy
from jaxsaerl.settings.learner import CriticNetworkSettings, CriticSettings

_STATISTICS_RATE = 0.01


class CriticState(NamedTuple):
    params: list[Params]
    """Of one critic, or of two."""
    targets: list[Params] | None
    """Their slow copies. With batch normalisation there are none."""
    optimiser: optax.OptState
    statistics: list[list[Statistics]]
    """Running means of each one's batch statistics."""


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

    @property
    def _optimiser(self) -> optax.GradientTransformation:
        return self.optimizer or optax.adam(1.0, b1=0.5 if self.network.norm == "batch" else 0.9)

    def init(self, key: jax.Array) -> CriticState:
        inputs = jnp.zeros((1, *self.env.observation_shape))
        actions = None if self.discrete else jnp.zeros((1, self.env.actions.size))
        keys = jax.random.split(key, self.count)
        params: list[Params] = [self.network.init(own, inputs, actions) for own in keys]
        widths = self.network.hidden if self.network.norm == "batch" else ()
        statistics = [[Statistics(jnp.zeros(n), jnp.ones(n)) for n in widths] for _ in keys]
        targets = None if self.network.norm == "batch" else params
        return CriticState(params, targets, self._optimiser.init(params), statistics)

    def _outputs(
        self,
        params: Params,
        inputs: jax.Array,
        actions: jax.Array | None,
        statistics: list[Statistics] | None = None,
    ) -> tuple[jax.Array, list[Statistics]]:
        """One critic's Q(s, ·) [n, actions], or Q(s, a) [n] for continuous actions."""
        if self.input_bound:
            inputs = jnp.clip(inputs, -self.input_bound, self.input_bound)
        found: Any = self.network.apply(
            params, inputs, None if self.discrete else actions, statistics
        )
        outputs, used = found
        if not isinstance(space := self.env.actions, Discrete):
            return outputs[:, 0], used
        # Dueling: one value that all actions share is learnt from every step, whichever was taken.
        # An action with several branches is worth the sum of its choices.
        value = outputs[:, :1] / max(len(space.branches), 1)
        dueling = space.within_branches(
            lambda x: value + x - x.mean(axis=1, keepdims=True), outputs[:, 1:]
        )
        return dueling, used

    def _taken(self, outputs: jax.Array, actions: jax.Array) -> jax.Array:
        if not isinstance(space := self.env.actions, Discrete):
            return outputs
        return jnp.sum(outputs * space.one_hot(actions)[None], axis=-1)

    def outputs(
        self, state: CriticState, inputs: jax.Array, actions: jax.Array | None, slow: bool = False
    ) -> jax.Array:
        """Each critic's, stacked. `slow` asks for those of the target networks, if there are
        any."""
        pairs = zip((slow and state.targets) or state.params, state.statistics, strict=True)
        return jnp.stack([self._outputs(p, inputs, actions, s)[0] for p, s in pairs])

    def value(self, state: CriticState, inputs: jax.Array, outputs: jax.Array) -> jax.Array:
        """The first critic's mean Q(s, π(s)) for any policy π whose network gave `outputs`."""
        space = self.env.actions
        actions = space.argmax(outputs) if isinstance(space, Discrete) else jnp.tanh(outputs)
        return self._taken(self.outputs(state, inputs, actions, slow=True), actions)[0].mean()

    def _both_sides(
        self, params: list[Params], state: CriticState, batch: Batch, next_actions: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, list[list[Statistics]]]:
        """The outputs at s and at s′, and the batch's statistics."""
        inputs, actions = batch.observations, batch.actions
        if state.targets is not None:
            now = self.outputs(state._replace(params=params), inputs, actions)
            after = self.outputs(state, batch.next_observations, next_actions, slow=True)
            return now, after, state.statistics
        # CrossQ: both pass through as one batch, so that they are normalised alike.
        inputs = jnp.concatenate([inputs, batch.next_observations])
        both = None if next_actions is None else jnp.concatenate([actions, next_actions])
        outputs, used = zip(*(self._outputs(p, inputs, both) for p in params), strict=True)
        now, after = jnp.split(jnp.stack(outputs), 2, axis=1)
        return now, after, list(used)

    def update(
        self,
        state: CriticState,
        batch: Batch,
        rate: jax.Array | float,
        next_actions: jax.Array | None = None,
        entropy_bonus: jax.Array | float = 0.0,
    ) -> tuple[CriticState, jax.Array]:
        """One step, and the loss before it. Continuous actions need the `next_actions`."""

        def loss(params: list[Params]) -> tuple[jax.Array, list[list[Statistics]]]:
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
        params = jax.tree.map(lambda x, change: x + rate * change, state.params, changes)
        targets = state.targets and optax.incremental_update(
            params, state.targets, self.target_rate
        )
        statistics = optax.incremental_update(used, state.statistics, _STATISTICS_RATE)
        return CriticState(params, targets, optimiser, statistics), value

    def with_unit_weights(self, state: CriticState) -> CriticState:
        """Batch normalisation ignores the size of the weights before it, so as they grow the
        critic would learn ever more slowly. This scales each unit's back to a length of 1 (XQC)."""
        first, hidden = len(self.network.convolutions), len(self.network.hidden)

        def scaled(layers: Params) -> Params:
            names = [f"Dense_{first + i}" for i in range(hidden * (self.network.norm == "batch"))]
            kernels = {name: layers[name]["kernel"] for name in names}
            lengths = {n: jnp.linalg.norm(k, axis=0, keepdims=True) for n, k in kernels.items()}
            return dict(layers) | {
                name: {"kernel": kernels[name] / lengths[name]} for name in names
            }

        return state._replace(params=[{"params": scaled(p["params"])} for p in state.params])
