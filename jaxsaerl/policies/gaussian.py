"""The stochastic policy of meta-RL: a ReLU network's mean and a state-independent spread."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

Params = Any
"""A policy's weights, as Flax nests them. Leading axes, if any, are models or tasks."""

_LEAST_LOG_STD = math.log(1e-6)


class Gaussian(NamedTuple):
    """Independent normal distributions over the A values of an action."""

    mean: jax.Array  # [..., A]
    log_std: jax.Array  # [A]

    def log_prob(self, actions: jax.Array) -> jax.Array:
        """The log density of `actions` [..., A], as [...]."""
        log_std = jnp.broadcast_to(self.log_std, self.mean.shape)
        z = (actions - self.mean) * jnp.exp(-log_std)
        return -jnp.sum(0.5 * z**2 + log_std + 0.5 * math.log(2 * math.pi), axis=-1)

    def kl(self, other: "Gaussian") -> jax.Array:
        """KL(self || other), as [...]."""
        gap = self.log_std - other.log_std
        z = (self.mean - other.mean) * jnp.broadcast_to(jnp.exp(-other.log_std), self.mean.shape)
        return 0.5 * jnp.sum(z**2, axis=-1) + jnp.sum(0.5 * jnp.expm1(2 * gap) - gap)

    def shift(self, noise: jax.Array) -> jax.Array:
        """Turn standard normal `noise` [..., A] into a sample."""
        return self.mean + noise * jnp.broadcast_to(jnp.exp(self.log_std), noise.shape)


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
