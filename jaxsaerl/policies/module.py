"""Policies that are not folded: a gated recurrent unit (GRU), and the user's own Flax module."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxsaerl.base.errors import InputError, blaming
from jaxsaerl.envs.base import Environment
from jaxsaerl.policies.network import ACTIVATIONS, SCREEN_SCALE
from jaxsaerl.policies.policy import Context, Policy, Turn
from jaxsaerl.settings import own
from jaxsaerl.settings.environment import PolicySettings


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


class _FromNnx:
    """An NNX module with Linen's functions. One that is made already keeps its first weights."""

    def __init__(self, given: Any, name: str) -> None:
        from flax import nnx  # It takes a while, and most runs have no use for it.

        def made(key: Any) -> Any:
            return given(rngs=nnx.Rngs(key)) if own.takes_rngs(given) else given

        module = made(0)
        if not isinstance(module, nnx.Module):
            raise InputError(
                f"--network {name.removeprefix(own.CUSTOM)!r} gives a {type(module).__name__}, "
                "which is no Flax module of Linen or NNX."
            )
        parts: Any = nnx.split(module, nnx.Param, ...)
        graph, params, rest = parts
        self._structure = jax.tree.structure(params)
        self._leaves = lambda key: jax.tree.leaves(nnx.state(made(key), nnx.Param))
        paths = [path for path, _ in nnx.to_flat_state(params)]
        self._names = ["/".join(map(str, path)) for path in paths]
        self._merge = lambda params: nnx.merge(graph, params, rest, copy=True)
        self._others = ["other state"] * bool(jax.tree.leaves(rest))

    def init(self, key: jax.Array, inputs: jax.Array) -> dict[str, Any]:
        named = dict(zip(self._names, self._leaves(key), strict=True))
        params = traverse_util.unflatten_dict(named, sep="/")
        return {"params": params} | {name: {} for name in self._others}

    def init_with_output(self, key: jax.Array, inputs: jax.Array) -> tuple[Any, dict[str, Any]]:
        variables = self.init(key, inputs)
        return self.apply(variables, inputs), variables

    def apply(self, variables: Any, inputs: jax.Array) -> jax.Array:
        named = traverse_util.flatten_dict(variables["params"], sep="/")
        leaves = [named[name] for name in self._names]
        return self._merge(jax.tree.unflatten(self._structure, leaves))(inputs)


class ModulePolicy(Policy):
    """The module maps float32 observations [n, ...] to outputs [n, actions]. Vectors come
    normalised, and Atari's screens as [n, 84, 84, 4] between 0 and 1."""

    def _make_network(self) -> Any:
        name, wanted = self.settings.network, (2, self.env.actions.size)
        module = own.part("network", name)
        if not isinstance(module, nn.Module):
            module = _FromNnx(module, str(name))
        blank = self._blank(2)
        with blaming(f"--network {name} fails on observations of the shape {blank.shape}"):
            outputs, variables = jax.eval_shape(
                lambda: module.init_with_output(jax.random.key(0), blank)
            )
        if (shape := getattr(outputs, "shape", type(outputs).__name__)) != wanted:
            raise InputError(
                f"--network {name} gives {shape} for 2 observations, and the actions need "
                f"{wanted}: a score for each discrete action, or a value for each continuous one."
            )
        if set(variables) != {"params"}:
            raise InputError(
                f"--network {name} has the variables {sorted(variables)}. A policy needs params, "
                "and can keep no other state."
            )
        return module

    def inputs(self, observations: jax.Array) -> jax.Array:
        x = observations.astype(jnp.float32)
        return x.transpose(0, 2, 3, 1) * SCREEN_SCALE if self.env.screen else x

    def _blank(self, count: int) -> jax.Array:
        return self.inputs(jnp.zeros((count, *self.env.observation_shape)))

    def _flax_params(self, key: jax.Array) -> dict[str, jax.Array]:
        return traverse_util.flatten_dict(self.network.init(key, self._blank(1))["params"], sep="/")

    def prepare(self, member: jax.Array, context: Context) -> Any:
        return self.variables(member, context), context.moments

    def forward(self, weights: Any, observations: jax.Array) -> jax.Array:
        (variables, moments), x = weights, self.view(self.inputs(observations))
        return self.network.apply(variables, x if moments is None else moments.standardise(x))

    def outputs(self, vector: jax.Array, context: Context, observations: jax.Array) -> jax.Array:
        return self.forward(self.prepare(vector, context), observations)


def make_policy(settings: PolicySettings, env: Environment) -> Policy:
    if settings.network == "gru":
        return RecurrentPolicy(settings, env)
    return (ModulePolicy if own.is_own(settings.network) else Policy)(settings, env)
