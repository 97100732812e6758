"""The network of a critic, an actor or a Q-function, and its weights as a policy's."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import bitcast_convert_type, optimization_barrier

from jaxsaerl.learner.batch_norm import Statistics, batch_norm
from jaxsaerl.policies.folded import patches
from jaxsaerl.policies.network import SCREEN_SCALE, Convolution
from jaxsaerl.policies.policy import Policy

Params = Mapping[str, Any]
"""As Flax nests them."""


def _patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    """`patches`, which moves a screen's four bytes a pixel as one word. On a CPU the barriers
    halve the first layer's time, since XLA would fuse these steps into one slow loop."""
    if x.dtype != jnp.uint8 or x.shape[-1] != 4:
        return patches(x, size, stride)
    words = optimization_barrier(bitcast_convert_type(x, jnp.uint32))
    tiles = optimization_barrier(patches(words[..., None], size, stride))
    return bitcast_convert_type(tiles, jnp.uint8).reshape(*tiles.shape[:-1], -1)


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
            x = _patches(x, size, stride).astype(jnp.float32)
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


def _counterpart(policy: Policy, name: str) -> tuple[str, str]:
    """The module and array of `Layers.like` for a policy's array."""
    layer, array = name.split("/")
    first_dense = len(policy.network.convolutions)
    if layer.startswith("layer_norm"):
        return f"LayerNorm_{int(layer.removeprefix('layer_norm')) - first_dense}", array
    return f"Dense_{layer.removeprefix('layer')}", array


def to_vector(policy: Policy, params: Params) -> Any:
    """The policy whose outputs are the last ones of `Layers.like(policy)`. NumPy or JAX."""
    named = {}
    for name, shape in policy.shapes.items():
        module, array = _counterpart(policy, name)
        named[name] = params["params"][module][array][..., -shape[-1] :]
    return policy.join(named)


def with_vector(policy: Policy, params: Params, vector: jax.Array) -> Params:
    """The inverse of `to_vector`, which leaves the other outputs' weights as they are."""
    modules = {module: dict(arrays) for module, arrays in params["params"].items()}
    for name, given in policy.split(vector).items():
        module, array = _counterpart(policy, name)
        held, width = modules[module][array], given.shape[-1]
        modules[module][array] = held.at[..., -width:].set(given.reshape(*held.shape[:-1], width))
    return {"params": modules}
