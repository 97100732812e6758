"""A policy with memory: a gated recurrent unit (GRU), then dense layers."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxsaerl.policies.network import ACTIVATIONS
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.policies.turn import Turn


class Recurrent(nn.Module):
    """The first of `hidden` is the memory's width. The outputs also read the observation itself,
    so that a task which needs no memory need not pass through it."""

    hidden: tuple[int, ...]
    outputs: int
    activation: Callable[[jax.Array], jax.Array]

    @nn.compact
    def __call__(self, memory: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = inputs.reshape(len(inputs), -1)
        memory, _ = nn.GRUCell(self.hidden[0], name="gru")(memory, inputs)
        x = jnp.concatenate([memory, inputs], axis=1)
        for index, width in enumerate((*self.hidden[1:], self.outputs)):
            x = nn.Dense(width, name=f"layer{index}")(self.activation(x) if index else x)
        return memory, x


class RecurrentPolicy(Policy):
    """Only evolution trains it, which needs no backpropagation through time."""

    def _make_network(self) -> Any:
        hidden, activation = self.settings.hidden or (), ACTIVATIONS[str(self.settings.activation)]
        self.memory = hidden[0]
        return Recurrent(hidden, self.env.actions.size, activation)

    def _flax_params(self, key: jax.Array) -> dict[str, jax.Array]:
        blank = jnp.zeros((1, self.memory)), jnp.zeros((1, *self.env.observation_shape))
        return traverse_util.flatten_dict(self.network.init(key, *blank)["params"], sep="/")

    def prepare(self, member: jax.Array, context: Context) -> Any:
        return self.variables(member, context), context.moments

    def recur(
        self, weights: Any, observations: jax.Array, turn: Turn, memory: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        (variables, moments), x = weights, self.view(observations)
        inputs = x if moments is None else moments.standardise(x)
        memory, outputs = self.network.apply(variables, memory, inputs)
        return self.choose(outputs, observations, turn), memory
