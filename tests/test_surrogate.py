"""Fuzzy kNN, pre-selection, and the measure of a surrogate's accuracy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial import KDTree

from jaxsaerl.surrogate.base import Candidates, preselect, rank_correlation
from jaxsaerl.surrogate.fuzzy import FuzzyNeighbours, membership, promising

pytestmark = pytest.mark.usefixtures("strict_ranks")
NAN = np.nan
observe = jax.jit(FuzzyNeighbours.observe, static_argnums=0)
score = jax.jit(FuzzyNeighbours.score, static_argnums=0)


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
    archive = fuzzy.init(4)
    for part in np.split(np.arange(18), 3):
        archive = observe(fuzzy, archive, codes[part], returns[part])
    distances, nearest = KDTree(codes[-10:]).query(queries, range(1, k + 1))
    labels = returns[-10:] > np.median(returns[-10:])
    expected = np.average(labels[nearest], weights=distances ** (-2 / (m - 1)), axis=1)
    np.testing.assert_allclose(score(fuzzy, archive, queries), expected, atol=1e-5)


def test_failed_members_take_no_place_in_the_archive():
    fuzzy = FuzzyNeighbours(archive_size=3)
    archive = fuzzy.observe(fuzzy.init(1), jnp.array([[1.0], [2.0]]), jnp.array([1.0, 2.0]))
    codes = jnp.array([[3.0], [NAN], [5.0], [6.0]])
    archive = fuzzy.observe(archive, codes, jnp.array([NAN, 4, np.inf, 6]))
    assert archive.codes.ravel().tolist() == archive.returns.tolist() == [1, 2, 6]


@pytest.mark.parametrize(("informed", "mean"), [(True, 3 / 4), (False, 1 / 2)])
def test_preselection_takes_the_best_of_three_and_breaks_ties_at_random(informed, mean):
    def sample(key):
        points = jax.random.uniform(key, (4000, 1))
        return Candidates(points, 2 * points, points[:, 0] * informed)

    chosen = preselect(jax.random.key(0), sample, 3)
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
