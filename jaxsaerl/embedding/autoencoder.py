"""A learned embedding: an autoencoder of the weights of recently evaluated policies."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxsaerl.surrogate.base import History, Played

WIDTH = 64
_UPDATES, _BATCH = 32, 16
_OPTIMISER = optax.adam(1e-3)


class Network(nn.Module):
    size: int
    code_size: int

    def setup(self) -> None:
        self.encoder = nn.Sequential([nn.Dense(WIDTH), jnp.tanh, nn.Dense(self.code_size)])
        self.decoder = nn.Sequential([nn.Dense(WIDTH), jnp.tanh, nn.Dense(self.size)])

    def encode(self, vectors: jax.Array) -> jax.Array:
        return self.encoder(vectors)

    def __call__(self, vectors: jax.Array) -> jax.Array:
        return self.decoder(self.encoder(vectors))


class AutoencoderState(NamedTuple):
    params: optax.Params
    optimiser: optax.OptState
    centre: jax.Array
    scale: jax.Array
    """A search's policies differ little beside their size, so only the differences are encoded."""


@dataclass(frozen=True)
class Autoencoder:
    size: int
    code_size: int

    @property
    def _network(self) -> Network:
        return Network(self.size, self.code_size)

    def init(self, key: jax.Array, size: int) -> AutoencoderState:
        params = self._network.init(key, jnp.zeros((1, self.size)))
        return AutoencoderState(params, _OPTIMISER.init(params), jnp.zeros(self.size), jnp.ones(()))

    def error(self, state: AutoencoderState, vectors: jax.Array) -> jax.Array:
        """The mean squared error of reconstruction, where giving back the centre scores about 1."""
        inputs = (vectors - state.centre[None]) / state.scale
        rebuilt: Any = self._network.apply(state.params, inputs)
        return jnp.mean((rebuilt - inputs) ** 2)

    def refresh(
        self, key: jax.Array, state: AutoencoderState, remembered: History, latest: Played
    ) -> AutoencoderState:
        """Train on, with the remembered policies."""
        filled = ~jnp.isnan(remembered.returns)
        vectors = jnp.where(filled[:, None], remembered.codes, 0)
        shares = filled / jnp.maximum(filled.sum(), 1)
        centre = shares @ vectors
        scale = jnp.sqrt(shares @ jnp.mean((vectors - centre[None]) ** 2, axis=1))

        def update(state: AutoencoderState, key: jax.Array) -> tuple[AutoencoderState, None]:
            batch = vectors[jax.random.choice(key, len(shares), (_BATCH,), p=shares)]
            gradient = jax.grad(lambda p: self.error(state._replace(params=p), batch))(state.params)
            changes, optimiser = _OPTIMISER.update(gradient, state.optimiser)
            params = optax.apply_updates(state.params, changes)
            return state._replace(params=params, optimiser=optimiser), None

        state = state._replace(centre=centre, scale=jnp.where(scale > 0, scale, 1))
        return jax.lax.scan(update, state, jax.random.split(key, _UPDATES))[0]

    def encode(self, state: AutoencoderState, vectors: jax.Array) -> jax.Array:
        inputs = (vectors - state.centre[None]) / state.scale
        return jnp.asarray(self._network.apply(state.params, inputs, method="encode"))
