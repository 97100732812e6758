"""The critic's network."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsaerl.policies.folded import patches
from jaxsaerl.policies.network import SCREEN_SCALE, Convolution


class Values(nn.Module):
    """Q(s, ·) [n, actions] for discrete actions, or Q(s, a) [n, 1] for given continuous ones."""

    convolutions: tuple[Convolution, ...]
    hidden: tuple[int, ...]
    outputs: int
    screen: bool

    @nn.compact
    def __call__(self, observations: jax.Array, actions: jax.Array | None = None) -> jax.Array:
        x = observations.transpose(0, 2, 3, 1) if self.screen else observations
        for index, (features, size, stride) in enumerate(self.convolutions):
            x = patches(x, size, stride).astype(jnp.float32)
            x = nn.relu(nn.Dense(features)(x * SCREEN_SCALE if self.screen and not index else x))
        x = x.reshape(len(x), -1).astype(jnp.float32)
        if actions is not None:
            x = jnp.concatenate([x, actions], axis=1)
        for width in self.hidden:
            x = nn.Dense(width)(x)
            # Normalising bounds the values of actions that no policy has tried.
            x = nn.relu(nn.LayerNorm()(x))
        zeros = nn.initializers.zeros
        if actions is not None:
            return nn.Dense(self.outputs, kernel_init=zeros)(x)
        # One value that all actions share is learnt from every step, whichever was taken.
        both = nn.Dense(self.outputs + 1, kernel_init=zeros)(x)
        return both[:, :1] + both[:, 1:] - both[:, 1:].mean(axis=1, keepdims=True)
