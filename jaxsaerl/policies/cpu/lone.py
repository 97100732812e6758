"""A network's layers, laid out for one member on one CPU core."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.policies import folded
from jaxsaerl.policies.cpu import winograd
from jaxsaerl.policies.network import Network

# XLA's CPU product reads a kernel 16 columns at a time. A large one that is stored in such
# panels streams from memory, and takes a third of the time when it is not in the cache.
_PANEL = 16
_PANEL_ABOVE = 2**18


def arrange(network: Network, layers: list[folded.Layer], height: int) -> list[folded.Layer]:
    """The same layers with Winograd's kernels and panels. `height` is the image's."""
    arranged = []
    for index, layer in enumerate(layers):
        kernel = layer.kernel
        if index < len(network.convolutions):
            _, size, stride = network.convolutions[index]
            kernel = winograd.transform_kernel(kernel, stride, height) or kernel
            height = (height - size) // stride + 1
        elif kernel.size > _PANEL_ABOVE and len(layer.bias) % _PANEL == 0:
            kernel = kernel.reshape(len(kernel), -1, _PANEL).swapaxes(0, 1)
        arranged.append(layer._replace(kernel=kernel))
    return arranged


def _convolve(x: jax.Array, kernel: Any, stride: int) -> jax.Array:
    if not isinstance(kernel, list):
        return folded.convolve(x, kernel, stride)
    # Without the barrier XLA would compute the input again for each of its transforms.
    return winograd.convolve(jax.lax.optimization_barrier(x), kernel, stride, folded.convolve)


def _dense(x: jax.Array, kernel: jax.Array) -> jax.Array:
    if kernel.ndim == 2:
        return folded.dense(x, kernel)
    panels = jnp.broadcast_to(x, (len(kernel), *x.shape)) @ kernel
    return panels.swapaxes(0, 1).reshape(len(x), -1)


def forward(network: Network, layers: list[folded.Layer], observations: jax.Array) -> jax.Array:
    """`folded.forward`, for layers that `arrange` gave."""
    return folded.forward(network, layers, observations, _convolve, _dense)
