"""The surrogates that read codes, pre-selection, and the measure of a surrogate's accuracy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy import stats
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist

from jaxsaerl import Played
from jaxsaerl.search.strategies import Draw, keep_better, preselect
from jaxsaerl.search.surrogates import FuzzyNeighbours, RandomScores, TrackRecord
from jaxsaerl.surrogate import (
    confidence_bound,
    fuzzy_scores,
    gaussian_process,
    membership,
    promising,
    rank_correlation,
)

pytestmark = pytest.mark.usefixtures("strict_ranks")
NAN, KEY = np.nan, jax.random.key(0)
observe = jax.jit(FuzzyNeighbours.observe, static_argnums=0)
score = jax.jit(FuzzyNeighbours.score, static_argnums=0)


def played(codes, returns, generation=0):
    return Played(jnp.array(codes), jnp.array(returns, float), jnp.full(len(codes), generation))


@pytest.mark.parametrize(
    ("returns", "labels"),
    [
        ([3, -1, 8, 0], [1, 0, 1, 0]),
        ([2, 2, 2, 2], [0.5, 0.5, 0.5, 0.5]),
        ([9, 2, 2, 2], [1, 1 / 3, 1 / 3, 1 / 3]),
        ([NAN, 1, 2, NAN], [0, 0, 1, 0]),
        ([NAN, 1, 2, 3], [0, 0, 0.5, 1]),
    ],
)
def test_the_better_half_is_promising(returns, labels):
    np.testing.assert_allclose(promising(jnp.array(returns, float)), labels, rtol=1e-6)


@pytest.mark.parametrize(
    ("distances", "expected"),
    [
        ([1, 2, 4, 8], (1 + 1 / 16) / (1 + 1 / 4 + 1 / 16)),
        ([1e-30, 2e-30, 4e-30, 1], (1 + 1 / 16) / (1 + 1 / 4 + 1 / 16)),
        ([5, 0, 1, 1], 0),
        ([0, 0, 1, 1], 0.5),
        ([np.inf, 2, np.inf, 2], 0.5),
        ([np.inf] * 4, 0.5),
    ],
)
def test_membership_by_hand(distances, expected):
    found = membership(jnp.array(distances, float), jnp.array([1.0, 0, 1, 1]), 3, 2.0)
    assert found == pytest.approx(expected, rel=1e-5)


@given(st.integers(0, 2**32 - 1), st.sampled_from([(1, 2.0), (3, 2.0), (5, 1.5)]))
def test_scores_are_kellers_rule_over_the_latest_evaluations(seed, settings):
    random, (k, m) = np.random.default_rng(seed), settings
    codes, returns, queries = (random.normal(size=s) for s in ((18, 4), 18, (5, 4)))
    fuzzy = FuzzyNeighbours(archive_size=10, neighbours=k, fuzziness=m)
    archive = fuzzy.init(KEY, 4)
    for part in np.split(np.arange(18), 3):
        archive = observe(fuzzy, archive, played(codes[part], returns[part]))
    distances, nearest = KDTree(codes[-10:]).query(queries, range(1, k + 1))
    labels = returns[-10:] > np.median(returns[-10:])
    expected = np.average(labels[nearest], weights=distances ** (-2 / (m - 1)), axis=1)
    np.testing.assert_allclose(score(fuzzy, archive, queries), expected, atol=1e-5)


def test_scores_keep_leading_axes_and_have_the_gradient_of_finite_differences():
    known, returns = jnp.array([[0.0, 0], [1, 0], [NAN, 2], [0, 3]]), jnp.array([1, 5, NAN, 3])
    codes = jnp.array([[[0.4, 0.3]], [[0.7, 1.5]]])
    for score in (
        lambda codes: fuzzy_scores(codes, known, returns),
        lambda codes: confidence_bound(gaussian_process(known, returns), codes),
    ):
        score = jax.jit(score)
        np.testing.assert_allclose(score(codes), jax.vmap(score)(codes[:, 0])[:, None], 1e-5)
        check_grads(score, (codes,), order=1, eps=1e-2)
    with pytest.raises(AssertionError, match="shape"):
        fuzzy_scores(jnp.zeros((2, 3)), known, returns)


def test_failed_members_take_no_place_in_the_archive():
    fuzzy = FuzzyNeighbours(archive_size=3)
    archive = fuzzy.observe(fuzzy.init(KEY, 1), played([[1.0], [2.0]], [1, 2]))
    codes = jnp.array([[3.0], [NAN], [5.0], [6.0]])
    archive = fuzzy.observe(archive, played(codes, [NAN, 4, np.inf, 6]))
    assert archive.codes.ravel().tolist() == archive.returns.tolist() == [1, 2, 6]


@pytest.mark.parametrize(("informed", "mean"), [(True, 3 / 4), (False, 1 / 2)])
def test_preselection_takes_the_best_of_three_and_breaks_ties_at_random(informed, mean):
    def draw(index):
        points = jax.random.uniform(jax.random.fold_in(KEY, index), (4000, 1))
        return Draw(points, 2 * points, points[:, 0] * informed, None)

    chosen = preselect(draw, keep_better, 3)
    assert chosen.points.mean() == pytest.approx(mean, abs=0.015)
    np.testing.assert_array_equal(chosen.codes, 2 * chosen.points)


VALUES = st.lists(st.sampled_from([-2, 0, 1, 1, 5, 7.5, NAN, -np.inf]), min_size=6, max_size=6)


@given(VALUES, VALUES)
def test_rank_correlation_is_spearmans(scores, returns):
    a, b = np.array([scores, returns])
    a, b = (side[np.isfinite(a) & np.isfinite(b)] for side in (a, b))
    expected = stats.spearmanr(a, b).statistic if min(len(set(a)), len(set(b))) > 1 else NAN
    found = jax.jit(rank_correlation)(*np.array([scores, returns], float))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@jax.jit
def process_scores(codes, returns, queries):
    """Three generations of four."""
    return confidence_bound(gaussian_process(codes, returns, jnp.arange(12) // 4), queries, 0.7)


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 100]))
def test_the_gaussian_process_is_the_textbook_posterior_without_the_failures(seed, offset):
    random = np.random.default_rng(seed)
    codes, returns, queries = (random.normal(size=s) + offset for s in ((12, 3), 12, (5, 3)))
    codes[11], returns[11] = NAN, -np.inf
    found = process_scores(codes, returns, queries)
    codes, returns, groups = (x[:11] for x in (codes, returns, np.arange(12) // 4))
    length = np.sqrt(np.mean(pdist(codes) ** 2))
    own, across = (np.exp(-cdist(x, codes) / length) for x in (codes, queries))
    own += 0.5 * np.equal.outer(groups, groups)
    weights = across @ np.linalg.inv(own + 0.05 * np.eye(11))
    deviation = np.sqrt(1 - (weights * across).sum(axis=1))
    np.testing.assert_allclose(found, weights @ stats.zscore(returns) + 0.7 * deviation, atol=2e-3)


@pytest.mark.parametrize("value", [7.0, NAN])
def test_the_gaussian_process_bears_equal_codes_with_tied_or_failed_returns(value):
    assert np.isfinite(process_scores(np.ones((12, 3)), np.full(12, value), np.eye(5, 3))).all()


def test_random_scores_are_normal_and_new_in_each_generation():
    control, codes = RandomScores(), jnp.arange(4000.0).reshape(-1, 2)
    state = control.init(KEY, 2)
    now, later = (control.score(x, codes) for x in (state, control.observe(state, None)))
    assert stats.kstest(now, "norm").pvalue > 0.01
    assert abs(stats.pearsonr(now, later).statistic) < 0.07


@pytest.mark.parametrize(
    ("correlations", "agreement", "trust", "refuted"),
    [
        ([], 0.5, 1, False),
        ([NAN] * 40, 0.1, 1 / 3, False),
        ([0] * 30, 5 / 40, 0.5, False),
        ([0] * 100, 0.05 * 0.99**10, 0, False),
        ([-1] * 6, -1 / 16, 0, False),
        ([-1] * 7, -2 / 17, 0, True),
        ([-1] * 7 + [1] * 8, 6 / 25, 1, False),
    ],
)
def test_trust_by_hand(correlations, agreement, trust, refuted):
    record, after = TrackRecord.new(), jax.jit(TrackRecord.after)
    for correlation in correlations:
        record = after(record, float(correlation))
    assert (record.agreement, record.trust) == pytest.approx((agreement, trust), abs=1e-5)
    assert record.refuted == refuted
