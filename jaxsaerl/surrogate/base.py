"""What a surrogate offers, and how it is used and judged."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.scipy.stats import rankdata


class Surrogate(Protocol):
    """Pure functions over a state of its own. Codes are [n, code_size]."""

    def init(self, code_size: int) -> Any:
        """The state that knows nothing."""

    def observe(self, state: Any, codes: jax.Array, returns: jax.Array) -> Any:
        """Learn from real returns [n], leaving out those that are not finite."""

    def score(self, state: Any, codes: jax.Array) -> jax.Array:
        """How promising each code is, [n]; higher is better."""


class Candidates(NamedTuple):
    """One candidate a process."""

    points: jax.Array
    codes: jax.Array
    scores: jax.Array


def preselect(key: jax.Array, sample: Callable[[jax.Array], Candidates], count: int) -> Candidates:
    """For each process, the highest scored of `count` candidates from `sample(key)`.

    A tie keeps the earlier draw, which is a choice at random because draws are independent and
    alike. Only the best so far is held, so memory does not grow with `count`.
    """

    def keep_better(index: jax.Array, best: Candidates) -> Candidates:
        new = sample(jax.random.fold_in(key, index))
        better = (new.scores > best.scores) | jnp.isnan(best.scores)
        return Candidates(
            jnp.where(better[:, None], new.points, best.points),
            jnp.where(better[:, None], new.codes, best.codes),
            jnp.where(better, new.scores, best.scores),
        )

    first = sample(jax.random.fold_in(key, 0))
    return jax.lax.fori_loop(1, count, keep_better, first) if count > 1 else first


def rank_correlation(scores: jax.Array, returns: jax.Array) -> jax.Array:
    """Spearman's correlation over the finite pairs; NaN if either side is all ties."""
    usable = jnp.isfinite(scores) & jnp.isfinite(returns)

    def centred_ranks(values: jax.Array) -> jax.Array:
        ranks = rankdata(jnp.where(usable, values, jnp.inf))
        return jnp.where(usable, ranks - (usable.sum() + 1) / 2, 0)

    a, b = centred_ranks(scores), centred_ranks(returns)
    return jnp.clip(jnp.sum(a * b) / jnp.sqrt(jnp.sum(a * a) * jnp.sum(b * b)), -1, 1)
