"""What a surrogate offers, and how it is used and judged."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.scipy.stats import rankdata


class Played(NamedTuple):
    """Policies that have played. The first three fields lead with [n]."""

    codes: jax.Array
    returns: jax.Array
    """Not finite for one that failed, which must be left out."""
    generations: jax.Array
    """When each played. Those of one generation had the same starts."""
    transitions: Any = None
    context: Any = None
    """The normaliser and reference batch with which the next generation will play."""


class Surrogate(Protocol):
    """Pure functions over a state of its own. Codes are [n, code_size]."""

    def init(self, key: jax.Array, code_size: int) -> Any:
        """The state that knows nothing."""

    def observe(self, state: Any, played: Played) -> Any:
        """Learn from real episodes."""

    def score(self, state: Any, codes: jax.Array) -> jax.Array:
        """How promising each code is, [n]; higher is better."""


def remember(archive: Any, played: Played) -> Any:
    """An archive, whose fields are named as `Played`'s, with the finite ones of `played` as its
    newest entries. A return of NaN marks an empty place."""
    usable = jnp.isfinite(played.returns) & jnp.isfinite(played.codes).all(axis=1)
    played = played._replace(returns=jnp.where(usable, played.returns, jnp.nan))
    joined = [jnp.concatenate([getattr(archive, n), getattr(played, n)]) for n in archive._fields]
    joined = type(archive)(*joined)
    # Empty places go to the front, and are the first to be dropped.
    kept = jnp.argsort(~jnp.isnan(joined.returns), stable=True)[-len(archive.returns) :]
    return jax.tree.map(lambda field: field[kept], joined)


class History(NamedTuple):
    """An archive for `remember` that knows its entries' generations."""

    codes: jax.Array
    returns: jax.Array
    generations: jax.Array

    @classmethod
    def empty(cls, size: int, code_size: int) -> "History":
        returns = jnp.full(size, jnp.nan, float)
        return cls(jnp.zeros((size, code_size)), returns, jnp.zeros(size, jnp.int32))


def rank_correlation(scores: jax.Array, returns: jax.Array) -> jax.Array:
    """Spearman's correlation over the finite pairs; NaN if either side is all ties."""
    usable = jnp.isfinite(scores) & jnp.isfinite(returns)

    def centred_ranks(values: jax.Array) -> jax.Array:
        ranks = rankdata(jnp.where(usable, values, jnp.inf))
        return jnp.where(usable, ranks - (usable.sum() + 1) / 2, 0)

    a, b = centred_ranks(scores), centred_ranks(returns)
    return jnp.clip(jnp.sum(a * b) / jnp.sqrt(jnp.sum(a * a) * jnp.sum(b * b)), -1, 1)
