"""The network of a critic, an actor or a Q-function, and its weights as a policy's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from jaxsaerl.base.arrays import split
from jaxsaerl.policies.folded import patches
from jaxsaerl.policies.network import ARCHITECTURES, SCREEN_SCALE, Convolution
from jaxsaerl.policies.policy import Policy
from jaxsaerl.settings.own import is_own

_EPSILON = 1e-5


class Statistics(NamedTuple):
    mean: jax.Array
    variance: jax.Array


def _column_sums(x: jax.Array) -> jax.Array:
    """As a product, which XLA's CPU back end computes faster than a reduction over rows."""
    return jnp.matmul(jnp.ones(len(x)), x, precision="highest")


def _apply(x: jax.Array, scale: jax.Array, bias: jax.Array, statistics: Statistics) -> jax.Array:
    gain = scale * jax.lax.rsqrt(statistics.variance + _EPSILON)
    return (x - statistics.mean[None]) * gain[None] + bias[None]


def _forward(x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[tuple, tuple]:
    mean = _column_sums(x) / len(x)
    statistics = Statistics(mean, _column_sums((x - mean[None]) ** 2) / len(x))
    return (_apply(x, scale, bias, statistics), statistics), (x, scale, statistics)


def _backward(kept: tuple, cotangents: tuple) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Ioffe and Szegedy 2015, section 3. Automatic differentiation makes a CPU's update about a
    tenth slower. No gradient flows from the statistics that are returned."""
    (x, scale, statistics), upstream = kept, cotangents[0]
    inverse = jax.lax.rsqrt(statistics.variance + _EPSILON)
    normalised = (x - statistics.mean[None]) * inverse[None]
    by_bias, by_scale = _column_sums(upstream), _column_sums(upstream * normalised)
    shared = (by_bias[None] + normalised * by_scale[None]) / len(x)
    return (upstream - shared) * (scale * inverse)[None], by_scale, by_bias


@jax.custom_vjp
def _over_the_batch(x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple:
    return _forward(x, scale, bias)[0]


_over_the_batch.defvjp(_forward, _backward)


def batch_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, statistics: Statistics | None
) -> tuple[jax.Array, Statistics]:
    """x [n, width] normalised by `statistics`, or else by its own, and those that were used."""
    if statistics is None:
        return _over_the_batch(x, scale, bias)
    return _apply(x, scale, bias, statistics), statistics


Params = Mapping[str, Any]
"""As Flax nests them."""

_EXTRA_HIDDEN = (64,)


class Layers(nn.Module):
    """Convolutions, then dense layers that also read any `actions`, then outputs that start near
    0."""

    convolutions: tuple[Convolution, ...]
    hidden: tuple[int, ...]
    outputs: int
    screen: bool
    norm: Literal["layer", "batch"] | None
    """It bounds a critic's values of actions that no policy has tried."""
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    output_scale: float = 0.0
    """Of the last layer's first weights, against the usual ones."""

    @classmethod
    def like(cls, policy: Policy, outputs: int) -> "Layers":
        """The policy's own layers, with other outputs."""
        own = policy.network
        norm: Any = "layer" if own.layer_norm else None
        return cls(own.convolutions, own.hidden, outputs, own.screen, norm, own.activation)

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        actions: jax.Array | None = None,
        statistics: list[Statistics] | None = None,
    ) -> tuple[jax.Array, list[Statistics]]:
        """Outputs [n, outputs], and what batch normalisation used: `statistics`, or the batch's."""
        x, used = inputs.transpose(0, 2, 3, 1) if self.screen else inputs, []
        for index, (features, size, stride) in enumerate(self.convolutions):
            x = patches(x, size, stride).astype(jnp.float32)
            x = x * SCREEN_SCALE if self.screen and not index else x
            rows = nn.Dense(features)(x.reshape(-1, x.shape[-1]))  # A matrix is a tenth faster.
            x = self.activation(rows).reshape(*x.shape[:-1], features)
        x = x.reshape(len(x), -1).astype(jnp.float32)
        if actions is not None:
            x = jnp.concatenate([x, actions], axis=1)
        for index, width in enumerate(self.hidden):
            x = nn.Dense(width, use_bias=self.norm != "batch")(x)
            if self.norm == "batch":
                scale = self.param(f"scale_{index}", nn.initializers.ones, width)
                bias = self.param(f"bias_{index}", nn.initializers.zeros, width)
                x, own = batch_norm(x, scale, bias, statistics[index] if statistics else None)
                used.append(own)
            x = self.activation(nn.LayerNorm()(x) if self.norm == "layer" else x)
        first = nn.initializers.normal(self.output_scale / x.shape[1] ** 0.5)
        return nn.Dense(self.outputs, kernel_init=first)(x), used


@dataclass(frozen=True, eq=False)
class _Custom:
    """The user's module, beside built-in layers for the outputs that only a learner needs."""

    policy: Policy
    extra: Layers
    norm, hidden = None, ()

    def init(self, key: jax.Array, inputs: jax.Array, actions: None = None) -> Params:
        keys = jax.random.split(key)
        custom = self.policy.network.init(keys[0], self.policy.inputs(inputs))
        return {"custom": custom, "extra": self.extra.init(keys[1], inputs)}

    def apply(self, params: Params, inputs: jax.Array, *_: Any) -> tuple[jax.Array, list]:
        outputs = self.policy.network.apply(params["custom"], self.policy.inputs(inputs))
        return jnp.hstack([self.extra.apply(params["extra"], inputs)[0], outputs]), []


class Flat:
    """A network whose weights are one vector, so that an optimiser's step is one kernel."""

    def __init__(self, network: Any, *inputs: tuple[int, ...]) -> None:
        """The `inputs` are the shapes of one observation, and of any action."""
        self.network, self._inputs = network, inputs
        self._params = jax.eval_shape(self._nested_init, jax.random.key(0))

    def _nested_init(self, key: jax.Array) -> Params:
        return self.network.init(key, *(jnp.zeros((1, *shape)) for shape in self._inputs))

    def init(self, key: jax.Array) -> jax.Array:
        return flattened(self._nested_init(key))

    def nested(self, weights: Any) -> Any:
        """Flax's `Params`, or a list of them for rows of weights. NumPy or JAX."""
        params = self._params if weights.ndim == 1 else [self._params] * len(weights)
        leaves, structure = jax.tree.flatten(params)
        shapes = {index: leaf.shape for index, leaf in enumerate(leaves)}
        return jax.tree.unflatten(structure, split(weights.ravel(), shapes).values())

    def apply(self, weights: jax.Array, *inputs: Any) -> tuple[jax.Array, list[Statistics]]:
        return self.network.apply(self.nested(weights), *inputs)


def flattened(tree: Any) -> jax.Array:
    return jnp.concatenate([jnp.zeros(0), *(leaf.ravel() for leaf in jax.tree.leaves(tree))])


def by_layers(optimizer: Any, network: Flat) -> optax.GradientTransformation:
    """The user's `optimizer` on flat weights. It sees them nested, as its masks need."""
    nested = partial(jax.tree.map, network.nested)

    def update(gradient: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        changes, state = optimizer.update(nested(gradient), state, nested(weights))
        return jax.tree.map(lambda x, own: flattened(own).reshape(x.shape), weights, changes), state

    return optax.GradientTransformation(lambda weights: optimizer.init(nested(weights)), update)


def around(policy: Policy, extra: int, output_scale: float = 0.0) -> Layers | _Custom:
    """A network with so many `extra` outputs before the policy's own."""
    if not is_own(policy.settings.network):
        network = Layers.like(policy, extra + policy.env.actions.size)
        return network.clone(output_scale=output_scale)
    layers = Layers(convolutions_for(policy), _EXTRA_HIDDEN, extra, policy.env.screen, "layer")
    return _Custom(policy, layers.clone(output_scale=output_scale))


def convolutions_for(policy: Policy) -> tuple[Convolution, ...]:
    """Those of a network that sees what `policy` sees, but shares no layers with it."""
    kind = "patch-cnn" if policy.env.screen else "small-cnn"
    return ARCHITECTURES[kind].convolutions if policy.convolutional else ()


def _counterpart(policy: Policy, name: str) -> tuple[str, str]:
    """The module and array of `Layers.like` for a policy's array."""
    layer, array = name.split("/")
    first_dense = len(policy.network.convolutions)
    if layer.startswith("layer_norm"):
        return f"LayerNorm_{int(layer.removeprefix('layer_norm')) - first_dense}", array
    return f"Dense_{layer.removeprefix('layer')}", array


def to_vector(policy: Policy, params: Params) -> Any:
    """The policy within a network `around` it. NumPy or JAX."""
    if "custom" in params:
        return policy.join(traverse_util.flatten_dict(params["custom"]["params"], sep="/"))
    named = {}
    for name, shape in policy.shapes.items():
        module, array = _counterpart(policy, name)
        named[name] = params["params"][module][array][..., -shape[-1] :]
    return policy.join(named)


def with_vector(policy: Policy, params: Params, vector: jax.Array) -> Params:
    """The inverse of `to_vector`, which leaves the other outputs' weights as they are."""
    if "custom" in params:
        custom = traverse_util.unflatten_dict(policy.split(vector), sep="/")
        return {**params, "custom": {"params": custom}}
    modules = {module: dict(arrays) for module, arrays in params["params"].items()}
    for name, given in policy.split(vector).items():
        module, array = _counterpart(policy, name)
        held, width = modules[module][array], given.shape[-1]
        modules[module][array] = held.at[..., -width:].set(given.reshape(*held.shape[:-1], width))
    return {"params": modules}
