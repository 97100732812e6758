"""The stochastic policy of meta-RL: a ReLU network's mean and a state-independent spread."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsaerl.maml import Gaussian, Params

_LEAST_LOG_STD = math.log(1e-6)

Policy = Callable[[Params, jax.Array], Gaussian]
"""Weights and observations [..., O] to the distribution of actions."""


class GaussianPolicy(nn.Module):
    """Observations [..., O] to a `Gaussian`, with Xavier weights."""

    action_size: int
    hidden: tuple[int, ...] = (100, 100)
    initial_std: float = 1.0
    squashed: bool = False
    """Whether the mean passes through a tanh."""

    @nn.compact
    def __call__(self, observations: jax.Array) -> Gaussian:
        xavier = nn.initializers.xavier_uniform()
        x = observations
        for i, width in enumerate(self.hidden):
            x = nn.relu(nn.Dense(width, kernel_init=xavier, name=f"hidden_{i}")(x))
        mean = nn.Dense(self.action_size, kernel_init=xavier, name="mean")(x)
        first = nn.initializers.constant(math.log(self.initial_std))
        log_std = self.param("log_std", first, (self.action_size,))
        return Gaussian(
            jnp.tanh(mean) if self.squashed else mean, jnp.maximum(log_std, _LEAST_LOG_STD)
        )

    @nn.nowrap
    def initial(self, key: jax.Array, observation_size: int) -> Params:
        """Fresh weights."""
        return self.init(key, jnp.zeros(observation_size))["params"]

    @nn.nowrap
    def distribution(self, params: Params, observations: jax.Array) -> Gaussian:
        """The distribution of actions under `params`."""
        return Gaussian(*self.apply({"params": params}, observations))
