"""A network's layers, laid out for one member on one CPU core. Results are the same without it.

Convolutions whose kernel is two strides high use Winograd's minimal filtering. Take an image's rows
in blocks of one stride. Each row of the output is then the upper half of the kernel on one block
plus the lower half on the next: a filter of two taps. F(m, 2) gives m such rows from m + 1 products
instead of 2 m. The Nature CNN's first two layers have this form.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from jaxsaerl.policies import folded
from jaxsaerl.policies.network import Network

_Matrix = Sequence[Sequence[float]]


class _Transform(NamedTuple):
    inputs: _Matrix
    kernels: _Matrix
    outputs: _Matrix


# By m. They evaluate at 0, 1, -1, (2) and infinity, and interpolate.
_TRANSFORMS = {
    4: _Transform(
        [
            [2, -1, -2, 1, 0],
            [0, 2, 1, -1, 0],
            [0, -2, 3, -1, 0],
            [0, -1, 0, 1, 0],
            [0, 2, -1, -2, 1],
        ],
        [[1 / 2, 0], [1 / 2, 1 / 2], [1 / 6, -1 / 6], [1 / 6, 1 / 3], [0, 1]],
        [[1, 1, 1, 1, 0], [0, 1, -1, 2, 0], [0, 1, 1, 4, 0], [0, 1, -1, 8, 1]],
    ),
    3: _Transform(
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]],
        [[1, 0], [1 / 2, 1 / 2], [1 / 2, -1 / 2], [0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, 0], [0, 1, 1, 1]],
    ),
}


def _mix(matrix: _Matrix, parts: Sequence[jax.Array]) -> list[jax.Array]:
    terms = ([c * part for c, part in zip(row, parts, strict=True) if c] for row in matrix)
    return [sum(rest, first) for first, *rest in terms]


def transform_kernel(kernel: jax.Array, stride: int, height: int) -> list[jax.Array] | None:
    """The m + 1 half-height kernels for images of this height, or None if no m fits."""
    if len(kernel) == 2 * stride and height % stride == 0:
        for m, transform in _TRANSFORMS.items():
            if (height // stride - 1) % m == 0:
                return _mix(transform.kernels, [kernel[:stride], kernel[stride:]])
    return None


def convolve(x: jax.Array, kernels: list[jax.Array], stride: int, plain: Callable) -> jax.Array:
    """`plain(x, kernel, stride)` for x [n, height, width, channels], from transformed kernels."""
    m, (n, height, *row) = len(kernels) - 1, x.shape
    blocks, rows = x.reshape(n, -1, stride, *row), height // stride - 1
    inputs = _mix(
        _TRANSFORMS[m].inputs, [blocks[:, i : i + rows - m + 1 : m] for i in range(m + 1)]
    )
    products = [
        plain(part.reshape(n, -1, *row), kernel, stride)
        for part, kernel in zip(inputs, kernels, strict=True)
    ]
    outputs = jnp.stack(_mix(_TRANSFORMS[m].outputs, products), axis=2)
    return outputs.reshape(n, rows, *outputs.shape[3:])


# XLA's CPU product reads a kernel 16 columns at a time, or 64 with AVX-512. A large one that is
# stored in such panels streams from memory, and takes a third of the time when it is not cached.
_SIMD = np.show_config(mode="dicts").get("SIMD Extensions", {})
_PANEL = 64 if {"AVX512F", "X86_V4"} & {*_SIMD.get("found", ())} else 16
_PANEL_ABOVE = 2**18


def arrange(network: Network, layers: list[folded.Layer], height: int) -> list[folded.Layer]:
    """The same layers with Winograd's kernels and panels. `height` is the image's."""
    arranged = []
    for index, layer in enumerate(layers):
        kernel = layer.kernel
        if index < len(network.convolutions):
            _, size, stride = network.convolutions[index]
            kernel = transform_kernel(kernel, stride, height) or kernel
            height = (height - size) // stride + 1
        elif kernel.size > _PANEL_ABOVE and len(layer.bias) % _PANEL == 0:
            kernel = kernel.reshape(len(kernel), -1, _PANEL).swapaxes(0, 1)
        arranged.append(layer._replace(kernel=kernel))
    return arranged


def _convolve(x: jax.Array, layer: folded.Layer, stride: int) -> jax.Array:
    if isinstance(layer.kernel, list):
        # Without the barrier XLA would compute the input again for each of its transforms.
        x = convolve(optimization_barrier(x), layer.kernel, stride, folded.convolve)
    else:
        x = folded.convolve(x, layer.kernel, stride)
    return x + jnp.broadcast_to(layer.bias, x.shape)


def _dense(x: jax.Array, kernel: jax.Array) -> jax.Array:
    if kernel.ndim == 2:
        return folded.dense(x, kernel)
    panels = jnp.broadcast_to(x, (len(kernel), *x.shape)) @ kernel
    return panels.swapaxes(0, 1).reshape(len(x), -1)


def forward(network: Network, layers: list[folded.Layer], observations: jax.Array) -> jax.Array:
    """`folded.forward`, for layers that `arrange` gave."""
    return folded.forward(network, layers, observations.astype(jnp.float32), _convolve, _dense)


@jax.custom_jvp
def _affine(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    return folded.affine(x, kernel, bias)


@_affine.defjvp
def _affine_jvp(point: tuple, changes: tuple) -> tuple[jax.Array, jax.Array]:
    """Written so that the kernel's gradient x'g is computed as (g'x)', from a copy of g'. XLA takes
    three times as long over a transposed left side, and over sums of columns."""
    (x, kernel, _), (by_x, by_kernel, by_bias) = point, changes
    by_weights = optimization_barrier(by_kernel.T) @ x.T + by_bias[:, None]
    change = optimization_barrier(by_weights).T + by_x @ kernel
    return _affine(*point), optimization_barrier(change)


def convolve_for_gradients(x: jax.Array, layer: folded.Layer, stride: int) -> jax.Array:
    """For a layer that was not arranged."""

    def affine(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        return _affine(x.reshape(-1, len(kernel)), kernel, bias).reshape(*x.shape[:-1], -1)

    return folded.by_patches(x, layer, stride, affine)
