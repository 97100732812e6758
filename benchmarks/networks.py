"""The default networks of evolution in plain Flax, for the peers that use nothing of jaxsaerl's.

Their layers have the names of those in a run's policy.npz.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp


class Network(nn.Module):
    """Observations [n, ...] to outputs [n, widths[-1]]."""

    widths: tuple[int, ...]
    convolutions: tuple[tuple[int, int, int], ...] = ()
    """The features, size and stride of each."""
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    atari: bool = False
    """Takes stacks of screens, and has virtual batch normalisation. `calibrate` sets its
    statistics from the batch that is given."""

    @nn.compact
    def __call__(self, x: jax.Array, calibrate: bool = False) -> jax.Array:
        x = x.transpose(0, 2, 3, 1) / 255 if self.atari else x
        for index, layer in enumerate((*self.convolutions, *self.widths)):
            x = self.activation(x) if index else x
            options = {"use_bias": not self.atari, "name": f"layer{index}"}
            if isinstance(layer, int):
                x = nn.Dense(layer, **options)(x.reshape(len(x), -1))
            else:
                features, size, stride = layer
                x = nn.Conv(features, (size, size), stride, "VALID", **options)(x)
            if self.atari:
                x = nn.BatchNorm(not calibrate, momentum=0.0, name=f"norm{index}")(x)
        return x


def mlp(outputs: int) -> Network:
    return Network((32, 32, outputs), activation=jnp.tanh)


def small_cnn(outputs: int) -> Network:
    return Network((32, outputs), ((16, 3, 1),))


def nature_cnn(outputs: int) -> Network:
    return Network((512, outputs), ((32, 8, 4), (64, 4, 2), (64, 3, 1)), atari=True)
