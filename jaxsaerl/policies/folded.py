"""A network in the form in which it acts: one kernel and one bias a layer.

Input scaling and the normalisation of inputs and batches are affine, so they are folded into the
weights once an episode and cost nothing a step.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import bitcast_convert_type, optimization_barrier

from jaxsaerl.policies.network import NORM_EPSILON, SCREEN_SCALE, Network
from jaxsaerl.policies.normaliser import Moments


class Layer(NamedTuple):
    kernel: Any
    """[height, width, in, out] or [in, out], unless `cpu.arrange` has rearranged it."""
    bias: jax.Array
    layer_norm: dict[str, jax.Array] | None = None
    """It depends on the input, so it cannot be folded."""


def fold(network: Network, variables: Mapping[str, Any], moments: Moments | None) -> list[Layer]:
    """The layers that compute `network` on observations standardised by `moments`."""
    layers = []
    for index in range(len(network.convolutions) + len(network.hidden) + 1):
        params = variables["params"][f"layer{index}"]
        kernel, bias = params["kernel"], params.get("bias")
        if network.virtual_batch_norm:
            norm, stats = (variables[c][f"norm{index}"] for c in ("params", "batch_stats"))
            gain = norm["scale"] * jax.lax.rsqrt(stats["var"] + NORM_EPSILON)
            kernel = kernel * jnp.broadcast_to(gain, kernel.shape)
            bias = norm["bias"] - gain * stats["mean"]
        if index == 0 and network.screen:
            kernel = kernel * SCREEN_SCALE
        if index == 0 and moments is not None:
            kernel = kernel / jnp.broadcast_to(moments.scale.reshape(-1, 1), kernel.shape)
            by_input = kernel.sum(axis=range(kernel.ndim - 2))  # Over a convolution's places.
            bias -= jnp.dot(moments.mean.ravel(), by_input, precision="highest")
        layers.append(Layer(kernel, bias, variables["params"].get(f"layer_norm{index}")))
    return layers


def patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    """Images [n, height, width, c] as what each place of a kernel sees, [n, rows, columns, -1]."""
    if x.dtype == jnp.uint8 and x.shape[-1] == 4:
        # A screen's four bytes a pixel move as one word. On a CPU the barriers halve the first
        # layer's time, since XLA would fuse these steps into one slow loop.
        words = optimization_barrier(bitcast_convert_type(x, jnp.uint32))
        tiles = optimization_barrier(patches(words[..., None], size, stride))
        return bitcast_convert_type(tiles, jnp.uint8).reshape(*tiles.shape[:-1], -1)
    rows, columns = ((side - size) // stride + 1 for side in x.shape[1:3])
    if size == stride:
        tiles = x[:, : rows * size, : columns * size].reshape(len(x), rows, size, columns, -1)
        return tiles.swapaxes(2, 3).reshape(len(x), rows, columns, -1)
    height, width = (rows - 1) * stride + 1, (columns - 1) * stride + 1
    parts = [
        x[:, i : i + height : stride, j : j + width : stride]
        for i in range(size)
        for j in range(size)
    ]
    return jnp.concatenate(parts, axis=-1)


def tiled(kernel: jax.Array, stride: int) -> jax.Array:
    """The kernel that does, at a stride of 1 on `patches(x, stride, stride)`, what `kernel` does
    at `stride` on x. Its size must be a multiple of that."""
    side = len(kernel) // stride
    blocks = kernel.reshape(side, stride, side, -1, kernel.shape[-1])
    return blocks.swapaxes(1, 2).reshape(side, side, -1, kernel.shape[-1])


def affine(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    x = dense(x, kernel)
    return x + jnp.broadcast_to(bias, x.shape)


def by_patches(x: jax.Array, layer: Layer, stride: int, affine: Callable = affine) -> jax.Array:
    """Under `vmap` this is a batched product, where a convolution becomes a slow grouped one."""
    kernel = layer.kernel
    if len(kernel) > stride > 1:  # Tiles first, which leaves far fewer slices to gather.
        x, kernel, stride = patches(x, stride, stride), tiled(kernel, stride), 1
    x = patches(x, len(kernel), stride).astype(kernel.dtype)
    return affine(x, kernel.reshape(x.shape[-1], -1), layer.bias)


def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x.astype(kernel.dtype),
        kernel,
        (stride, stride),
        "VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        preferred_element_type=jnp.float32,
    )


def dense(x: jax.Array, kernel: jax.Array) -> jax.Array:
    x = x.astype(kernel.dtype)
    return jnp.matmul(x, kernel, preferred_element_type=jnp.float32)


def forward(
    network: Network,
    layers: list[Layer],
    observations: jax.Array,
    convolve: Callable = by_patches,
    dense: Callable = dense,
) -> jax.Array:
    """Raw observations [n, ...] to outputs [n, outputs]."""
    x = observations.transpose(0, 2, 3, 1) if network.screen else observations.astype(jnp.float32)
    for index, layer in enumerate(layers):
        x = network.activation(x) if index else x
        # A folded mean cancels against the first product, so an accelerator must not round it.
        exact = not index and not network.screen
        with jax.default_matmul_precision("highest") if exact else nullcontext():
            if index < len(network.convolutions):
                x = convolve(x, layer, network.convolutions[index].stride)
            else:
                x = dense(x.reshape(len(x), -1), layer.kernel) + layer.bias[None]
        if layer.layer_norm:
            x = jnp.asarray(nn.LayerNorm().apply({"params": layer.layer_norm}, x))
    return x
