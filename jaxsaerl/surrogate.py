"""Cheap scores for codes, from the returns of others: the paper's fuzzy ones, and a regression.

A known return that is not finite marks a failure or an empty place, and is left out. No score
depends on the returns' unit or offset.
"""

from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.stats import rankdata
from jax.typing import ArrayLike

from jaxsaerl.runtime.loops import map_rows

__all__ = [
    "Posterior",
    "confidence_bound",
    "fuzzy_scores",
    "gaussian_process",
    "membership",
    "promising",
    "rank_correlation",
]

# Variances, in units of that of the returns: of one return's noise, and of a generation's luck.
_NOISE, _LUCK = 0.05, 0.5
_product = partial(jnp.matmul, precision="highest")


def promising(returns: jax.Array) -> jax.Array:
    """The labels u [n] of fuzzy pre-selection: 1 for the better half of `returns` [n], else 0.

    Returns that tie across the middle share the places that are left, so if all tie, all get 1/2.

    >>> js.surrogate.promising(jnp.array([9.0, 2.0, 2.0, 0.0])).tolist()
    [1.0, 0.5, 0.5, 0.0]
    """
    chex.assert_rank(returns, 1)
    known = jnp.isfinite(returns)
    ordered = jnp.sort(jnp.where(known, -returns, jnp.inf))
    above = jnp.searchsorted(ordered, -returns, side="left")
    tied = jnp.searchsorted(ordered, -returns, side="right") - above
    return jnp.where(known, jnp.clip((known.sum() / 2 - above) / jnp.maximum(tied, 1), 0, 1), 0)


def membership(
    distances: jax.Array, labels: jax.Array, k: int = 3, fuzziness: ArrayLike = 2.0
) -> jax.Array:
    """Keller's rule Σ u w / Σ w over the `k` nearest, with w = distance^(−2 / (m − 1)).

    Both arrays are [n], and m is `fuzziness`. An infinite distance has no vote, and with no vote
    the result is 1/2. Neighbours at distance 0 share the whole vote.

    >>> vote = js.surrogate.membership(jnp.array([1.0, 2.0, 9.0]), jnp.array([1.0, 0, 1]), k=2)
    >>> round(float(vote), 2)  # 1 / (1 + 1/4)
    0.8
    """
    chex.assert_rank(distances, 1)
    chex.assert_equal_shape([distances, labels])
    negated, nearest = jax.lax.top_k(-distances, min(k, len(labels)))
    # Weights are relative to the nearest, so that they cannot overflow.
    closeness = jnp.where(negated == negated[0], 1, negated[0] / negated)
    weights = closeness ** (2 / (fuzziness - 1))
    vote = jnp.sum(weights * labels[nearest]) / jnp.sum(weights)
    return jnp.where(jnp.isfinite(negated[0]), vote, 0.5)


def fuzzy_scores(
    codes: jax.Array,
    known_codes: jax.Array,
    known_returns: jax.Array,
    k: int = 3,
    fuzziness: ArrayLike = 2.0,
) -> jax.Array:
    """Line 8 of Algorithm 1: each code's `membership` of the `promising` class, from 0 to 1.

    `codes` are [..., d] and their scores [...], given `known_codes` [n, d] and `known_returns` [n].
    The paper cites Zhou et al. 2019 for its classifier; k = 3 and m = 2 are customary values.

    >>> known_codes, known_returns = jnp.array([[0.0], [4.0]]), jnp.array([-7.0, 5.0])
    >>> js.surrogate.fuzzy_scores(jnp.array([[0.0], [2], [4]]), known_codes, known_returns).tolist()
    [0.0, 0.5, 1.0]
    """
    chex.assert_shape(known_codes, (len(known_returns), None))
    chex.assert_shape(codes, (..., known_codes.shape[1]))
    labels, known = promising(known_returns), jnp.isfinite(known_returns)

    def score(code: jax.Array) -> jax.Array:
        distances = jnp.linalg.norm(jnp.where(known[:, None], known_codes - code[None], 1), axis=1)
        return membership(jnp.where(known, distances, jnp.inf), labels, k, fuzziness)

    # Not all at once, because a code may be a whole policy.
    scores = map_rows(score, codes.reshape(-1, codes.shape[-1]), known_codes.size)
    return scores.reshape(codes.shape[:-1])


class History(NamedTuple):
    """Policies that have played, oldest first. A return of NaN marks an empty place."""

    codes: jax.Array
    returns: jax.Array
    generations: jax.Array

    @classmethod
    def empty(cls, size: int, code_size: int) -> "History":
        returns = jnp.full(size, jnp.nan, float)
        return cls(jnp.zeros((size, code_size)), returns, jnp.zeros(size, jnp.int32))


class Posterior(NamedTuple):
    """A fitted Gaussian process: its data, its kernel's `length`, the lower Cholesky `factor` of
    the data's covariance, and the `weights` of its mean."""

    history: History
    length: jax.Array
    factor: jax.Array
    weights: jax.Array


def _distances(codes: jax.Array, history: History) -> jax.Array:
    """[n, known]. Centring on the newest known code keeps the products from cancelling."""
    known = ~jnp.isnan(history.returns)
    centre = history.codes[-1 - known[::-1].argmax(), None]
    a, b = codes - centre, jnp.where(known[:, None], history.codes - centre, 0)
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)[None] - 2 * _product(a, b.T)
    return jnp.sqrt(jnp.maximum(squares, 0))


def gaussian_process(
    known_codes: jax.Array, known_returns: jax.Array, generations: jax.Array | None = None
) -> Posterior:
    """Regress standardised `known_returns` [n] on `known_codes` [n, d]. This is not in the paper.

    The covariance is exp(−distance / length) + 0.05·I, where the length is the root-mean-square
    distance between the codes. Pairs with the same of `generations` [n] get 0.5 more, for the luck
    of the starts that they shared. By default all are of one.

    >>> posterior = js.surrogate.gaussian_process(jnp.array([[0.0], [4.0]]), jnp.array([1.0, 2.0]))
    >>> float(posterior.length)
    4.0
    """
    generations = jnp.zeros(len(known_returns), int) if generations is None else generations
    chex.assert_rank(known_codes, 2)
    chex.assert_shape([known_returns, generations], (len(known_codes),))
    known = jnp.isfinite(known_returns)
    history = History(known_codes, jnp.where(known, known_returns, jnp.nan), generations)
    pairs, own = known[:, None] & known[None], jnp.eye(len(known))
    distances = jnp.where(pairs & (own == 0), _distances(known_codes, history), 0)
    length = jnp.sqrt((distances**2).sum() / jnp.maximum(pairs.sum() - known.sum(), 1))
    length = jnp.where(length > 0, length, 1)
    luck = _LUCK * (generations[:, None] == generations[None])
    covariance = jnp.where(pairs, jnp.exp(-distances / length) + luck, 0) + _NOISE * own
    spread = jnp.nanstd(history.returns)
    targets = (history.returns - jnp.nanmean(history.returns)) / jnp.where(spread > 0, spread, 1)
    factor = jnp.linalg.cholesky(covariance)
    weights = cho_solve((factor, True), jnp.where(known, targets, 0))
    return Posterior(history, length, factor, weights)


def confidence_bound(
    posterior: Posterior, codes: jax.Array, optimism: ArrayLike = 1.0
) -> jax.Array:
    """μ(y) + optimism · σ(y) for `codes` [..., d], in standard deviations of the known returns.

    >>> posterior = js.surrogate.gaussian_process(jnp.array([[0.0], [4.0]]), jnp.array([1.0, 2.0]))
    >>> int(js.surrogate.confidence_bound(posterior, jnp.array([[1.0], [3.0]])).argmax())
    1
    """
    history, length, factor, weights = posterior
    chex.assert_shape(codes, (..., history.codes.shape[1]))
    distances = _distances(codes.reshape(-1, codes.shape[-1]), history)
    kernel = jnp.where(jnp.isnan(history.returns)[None], 0, jnp.exp(-distances / length))
    explained = (solve_triangular(factor, kernel.T, lower=True) ** 2).sum(axis=0)
    deviation = jnp.sqrt(jnp.maximum(1 - explained, 0))
    return (_product(kernel, weights) + optimism * deviation).reshape(codes.shape[:-1])


def rank_correlation(scores: jax.Array, returns: jax.Array) -> jax.Array:
    """Spearman's correlation of `scores` [n] with the `returns` [n] that followed.

    It is taken over the finite pairs, and is NaN if either side is all ties.

    >>> float(js.surrogate.rank_correlation(jnp.array([1.0, 2, 3]), jnp.array([10.0, 90, 20])))
    0.5
    """
    chex.assert_rank(scores, 1)
    chex.assert_equal_shape([scores, returns])
    usable = jnp.isfinite(scores) & jnp.isfinite(returns)

    def centred_ranks(values: jax.Array) -> jax.Array:
        ranks = rankdata(jnp.where(usable, values, jnp.inf))
        return jnp.where(usable, ranks - (usable.sum() + 1) / 2, 0)

    a, b = centred_ranks(scores), centred_ranks(returns)
    return jnp.clip(jnp.sum(a * b) / jnp.sqrt(jnp.sum(a * a) * jnp.sum(b * b)), -1, 1)
