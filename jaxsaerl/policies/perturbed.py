"""Actors whose member is the key of its noise. Their context includes the search's centre."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.policies import folded
from jaxsaerl.policies.network import NORM_EPSILON, SCREEN_SCALE
from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.policies.policy import Context, Policy, Turn

Around = tuple[Context, jax.Array]


@dataclass(frozen=True, eq=False)
class Perturbed:
    """A member's weights exist only while it plays."""

    policy: Policy
    noise: Any
    step_size: float

    @property
    def alone(self) -> bool:
        return self.policy.alone

    @property
    def memory(self) -> int:
        return self.policy.memory

    def share(self, context: Around) -> None:
        return None

    def prepare(self, member: jax.Array, context: Around) -> Any:
        shared, centre = context
        return self.policy.prepare(centre + self.step_size * self.noise.vector(member), shared)

    def act(self, weights: Any, observations: jax.Array, turn: Turn) -> jax.Array:
        return self.policy.act(weights, observations, turn)

    def recur(self, *arguments: Any) -> tuple[jax.Array, jax.Array]:
        return self.policy.recur(*arguments)


class _Layer(NamedTuple):
    """One member's: gain · (x W + x A Bᵀ) + bias."""

    left: jax.Array
    right: jax.Array
    gain: jax.Array
    bias: jax.Array


class _Shared(NamedTuple):
    kernels: list[jax.Array]
    moments: Moments | None


def _thin_convolution(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """For a kernel of very few outputs: apply each tap everywhere, then shift and add the results,
    which are far smaller than the patches would be."""
    x, kernel = folded.patches(x, stride, stride), folded.tiled(kernel, stride)
    side, taps = len(kernel), jnp.einsum("nhwc,ijcr->ijnhwr", x, kernel)
    rows, columns = (length - side + 1 for length in x.shape[1:3])
    shifted = [
        taps[i, j, :, i : i + rows, j : j + columns] for i in range(side) for j in range(side)
    ]
    return sum(shifted[1:], shifted[0])


@dataclass(frozen=True, eq=False)
class LowRank:
    """Members act with the centre's kernels, which `vmap` turns into one product for them all."""

    policy: Policy
    noise: Any
    step_size: float
    alone = False

    def share(self, context: Around) -> _Shared:
        params, network = self.policy.split(context[1]), self.policy.network
        count = len(network.convolutions) + len(network.hidden) + 1
        kernels = [self.policy.rounded(params[f"layer{i}/kernel"]) for i in range(count)]
        return _Shared(kernels, context[0].moments)

    def _inputs(self, shared: _Shared, observations: jax.Array) -> jax.Array:
        x = self.policy.view(observations).astype(jnp.float32)
        if self.policy.env.screen:
            return x.transpose(0, 2, 3, 1) * SCREEN_SCALE
        return x if shared.moments is None else shared.moments.standardise(x)

    def _product(self, index: int, kernel: jax.Array, layer: _Layer, x: jax.Array) -> jax.Array:
        network = self.policy.network
        x = network.activation(x) if index else x
        if index < len(network.convolutions):
            stride = network.convolutions[index].stride
            common = folded.convolve(x, kernel, stride)
            own = _thin_convolution(x, layer.left, stride)
        else:
            x = x.reshape(len(x), -1)
            common, own = folded.dense(x, kernel), x @ layer.left
        return common + own @ layer.right

    def prepare(self, member: jax.Array, context: Around) -> list[_Layer]:
        params, factors = self.policy.split(context[1]), self.noise.factors(member)
        shared, reference, layers = self.share(context), context[0].reference, []
        x = None if reference is None else self._inputs(shared, reference)

        def own(name: str) -> jax.Array:
            return params[name] + self.step_size * factors[name]

        for i, kernel in enumerate(shared.kernels):
            left, right = factors[f"layer{i}/kernel"]
            ones = jnp.ones(kernel.shape[-1])
            layer = _Layer(left, self.step_size * right, ones, ones)
            if x is None:
                layers.append(layer._replace(bias=own(f"layer{i}/bias")))
                continue
            z = self._product(i, kernel, layer, x)
            flat = z.reshape(-1, z.shape[-1])
            gain = own(f"norm{i}/scale") * jax.lax.rsqrt(flat.var(axis=0) + NORM_EPSILON)
            layers.append(
                layer._replace(gain=gain, bias=own(f"norm{i}/bias") - gain * flat.mean(0))
            )
            x = _finish(layers[-1], z)
        return layers

    def forward(self, weights: tuple[list[_Layer], _Shared], observations: jax.Array) -> jax.Array:
        layers, shared = weights
        x = self._inputs(shared, observations)
        for index, (kernel, layer) in enumerate(zip(shared.kernels, layers, strict=True)):
            x = _finish(layer, self._product(index, kernel, layer, x))
        return x

    def act(self, weights: Any, observations: jax.Array, turn: Turn) -> jax.Array:
        return self.policy.choose(self.forward(weights, observations), observations, turn)


def _finish(layer: _Layer, z: jax.Array) -> jax.Array:
    return z * jnp.broadcast_to(layer.gain, z.shape) + jnp.broadcast_to(layer.bias, z.shape)
