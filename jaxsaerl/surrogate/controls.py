"""Surrogates that are useless on purpose, to show what a useful one adds."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.surrogate.base import Played


def noise_for(key: jax.Array, codes: jax.Array) -> jax.Array:
    """N(0, 1) for each code, independent between codes that differ at all."""
    bits = jax.lax.bitcast_convert_type(codes.astype(jnp.float32), jnp.uint32)
    odd = 2 * jnp.arange(codes.shape[1], dtype=jnp.uint32) + 1
    digests = (bits * odd[None]).sum(axis=1, dtype=jnp.uint32)
    return jax.vmap(lambda digest: jax.random.normal(jax.random.fold_in(key, digest)))(digests)


class RandomScores:
    """Its state is the data of a key, which changes with each generation."""

    def init(self, key: jax.Array, code_size: int) -> jax.Array:
        return jax.random.key_data(key)

    def observe(self, state: jax.Array, played: Played) -> jax.Array:
        return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(state), 0))

    def score(self, state: jax.Array, codes: jax.Array) -> jax.Array:
        return noise_for(jax.random.wrap_key_data(state), codes)


@dataclass(frozen=True)
class Spoiled:
    """A surrogate that learns as usual, but whose advice is flipped or replaced by noise."""

    surrogate: Any
    flip: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(self.surrogate, name)

    def score(self, state: Any, codes: jax.Array) -> jax.Array:
        if self.flip:
            return -self.surrogate.score(state, codes)
        return noise_for(jax.random.key(0), codes)

    def gradient(self, key: jax.Array, state: Any, vector: jax.Array) -> jax.Array:
        if self.flip:
            return self.surrogate.gradient(key, state, vector, sign=-1)
        return jax.random.normal(key, vector.shape)
