"""Gaussian-process regression from codes to returns, scored by an upper confidence bound."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxsaerl.surrogate.base import History, Played, remember

# Variances, in units of that of the returns.
NOISE = 0.05
LUCK = 0.5
"""Of an offset that a generation shares because of its starts, and that no policy has earned."""

_product = partial(jnp.matmul, precision="highest")


class Posterior(NamedTuple):
    history: History
    length: jax.Array
    """The root-mean-square distance between the remembered codes."""
    factor: jax.Array
    """The lower Cholesky factor of their covariance."""
    weights: jax.Array


def _distances(codes: jax.Array, history: History) -> jax.Array:
    """[n, remembered]. Centring on the newest code keeps the products from cancelling."""
    a, b = codes - history.codes[-1:], history.codes - history.codes[-1:]
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)[None] - 2 * _product(a, b.T)
    return jnp.sqrt(jnp.maximum(squares, 0))


def _kernel(distances: jax.Array, length: jax.Array, filled: jax.Array) -> jax.Array:
    return jnp.where(filled, jnp.exp(-distances / length), 0)


def _fit(history: History) -> Posterior:
    filled = ~jnp.isnan(history.returns)
    pairs, own = filled[:, None] & filled[None], jnp.eye(len(filled))
    distances = jnp.where(pairs & (own == 0), _distances(history.codes, history), 0)
    length = jnp.sqrt((distances**2).sum() / jnp.maximum(pairs.sum() - filled.sum(), 1))
    length = jnp.where(length > 0, length, 1)
    together = pairs & (history.generations[:, None] == history.generations[None])
    covariance = _kernel(distances, length, pairs) + LUCK * together + NOISE * own
    spread = jnp.nanstd(history.returns)
    targets = (history.returns - jnp.nanmean(history.returns)) / jnp.where(spread > 0, spread, 1)
    factor = jnp.linalg.cholesky(covariance)
    weights = cho_solve((factor, True), jnp.where(filled, targets, 0))
    return Posterior(history, length, factor, weights)


@dataclass(frozen=True)
class GaussianProcess:
    """The kernel is exp(−distance / length), on standardised returns."""

    archive_size: int = 192
    optimism: float = 1.0

    def init(self, key: jax.Array, code_size: int) -> Posterior:
        size = self.archive_size
        return Posterior(
            History.empty(size, code_size), jnp.ones(()), jnp.eye(size), jnp.zeros(size)
        )

    def observe(self, state: Posterior, played: Played) -> Posterior:
        return _fit(remember(state.history, played))

    def score(self, state: Posterior, codes: jax.Array) -> jax.Array:
        filled = ~jnp.isnan(state.history.returns)[None]
        kernel = _kernel(_distances(codes, state.history), state.length, filled)
        explained = (solve_triangular(state.factor, kernel.T, lower=True) ** 2).sum(axis=0)
        deviation = jnp.sqrt(jnp.maximum(1 - explained, 0))
        return _product(kernel, state.weights) + self.optimism * deviation
