"""The statistics against SciPy and against cases derived by hand."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxsaerl.reports import statistics
from jaxsaerl.reports.curves import pooled
from jaxsaerl.reports.document import number
from jaxsaerl.reports.runs import Trace, parse_log
from jaxsaerl.reports.statistics import bootstrap, improvement, interquartile_mean, median
from jaxsaerl.settings.fields import short_count

# Quarters make ties common.
scores = st.lists(st.integers(-40, 40).map(lambda n: n / 4), min_size=1, max_size=12)
INF, NAN = np.inf, np.nan


def test_the_mean_has_students_interval():
    half = 4.302652729911275 / np.sqrt(3)  # t(2), and a standard deviation of 1
    np.testing.assert_allclose(statistics.mean([1, 2, NAN, 3]), [2, 2 - half, 2 + half])
    np.testing.assert_equal(tuple(statistics.mean([5])), (5, NAN, NAN))


def test_a_band_is_scipys_interval_of_the_seeds_that_are_there():
    values = np.array([[1, 4, 7, NAN], [2, 9, NAN, NAN], [6, NAN, NAN, NAN]])
    band = statistics.band(values)
    for place, known in enumerate(([1, 2, 6], [4, 9])):
        expected = stats.t.interval(0.95, len(known) - 1, np.mean(known), stats.sem(known))
        np.testing.assert_allclose(band[:, place], [np.mean(known), *expected])
    np.testing.assert_equal(band[:, 2:].T, [[7, NAN, NAN], [NAN] * 3])


def test_the_interquartile_mean_ignores_the_outer_quarters():
    assert interquartile_mean(np.array([1000, 2, 3, -50, 4, 1, 7, 9])) == (2 + 3 + 4 + 7) / 4


@given(scores)
def test_the_interquartile_mean_is_scipys_trimmed_mean(values):
    assert interquartile_mean(np.array(values)) == pytest.approx(stats.trim_mean(values, 0.25))


def test_the_stratified_bootstrap_agrees_with_scipys():
    random = np.random.default_rng(1)
    strata = [random.normal(0, 1, 10), random.normal(1, 2, 7), random.normal(0.5, 1, 12)]
    expected = stats.bootstrap(
        strata,
        lambda *parts, axis: stats.trim_mean(np.concatenate(parts, axis), 0.25, axis),
        method="percentile",
        random_state=random,
    ).confidence_interval
    np.testing.assert_allclose(bootstrap(interquartile_mean, strata)[1:], expected, atol=0.05)


def test_resampling_never_moves_a_seed_between_environments():
    assert bootstrap(interquartile_mean, [[0, 0], [10, 10]]) == (5, 5, 5)
    # A quarter of the resamples of two seeds are each extreme.
    assert bootstrap(interquartile_mean, [[0, 6], [3]]) == (3, 1, 5)
    np.testing.assert_equal(tuple(bootstrap(interquartile_mean, [[1], [3]])), (2, NAN, NAN))


@given(scores)
def test_an_interval_lies_among_the_scores_whatever_their_order(values):
    estimate = bootstrap(interquartile_mean, [values])
    np.testing.assert_equal(tuple(estimate), tuple(bootstrap(interquartile_mean, [values[::-1]])))
    assert len(values) == 1 or min(values) <= estimate.low <= estimate.high <= max(values)


def test_a_median_counts_seeds_that_never_arrive():
    assert bootstrap(median, [[1, 3, INF]]) == (3, 1, INF)
    assert bootstrap(median, [[1, INF]]).value == INF


def test_improvement_weighs_environments_equally_and_ties_by_half():
    # 3 beats both, and 1 ties with one and loses to the other: 2.5 / 4. Then a sure loss.
    assert improvement([([1, 3], [1, 2]), ([0], [5, 6, 7])]).value == (2.5 / 4 + 0) / 2


@given(scores, scores)
def test_improvement_is_mann_and_whitneys_statistic(x, y):
    u = stats.mannwhitneyu(x, y, method="exact").statistic
    assert improvement([(x, y)]).value == pytest.approx(u / (len(x) * len(y)))
    assert improvement([(x, y)]).value + improvement([(y, x)]).value == pytest.approx(1)


def test_the_interval_of_improvement_agrees_with_scipys():
    random = np.random.default_rng(2)
    x, y = random.normal(0.5, 1, 12), random.normal(0, 1, 9)
    expected = stats.bootstrap(
        (x, y),
        lambda a, b, axis: np.mean(a[..., None] > b[..., None, :], axis=(-1, -2)),
        method="percentile",
        random_state=random,
    ).confidence_interval
    np.testing.assert_allclose(improvement([(x, y)])[1:], expected, atol=0.03)


@pytest.mark.parametrize(
    ("returns", "first"),
    [([5, 6], 0), ([1, 9, 4, 5, 7], 3), ([9, 9, 1], None), ([9, NAN, 9], 2), ([], None)],
)
def test_a_run_arrives_when_it_stays_at_the_target(returns, first):
    assert statistics.arrival(np.array(returns, float), 5) == first


def test_equal_scores_reach_their_own_mean():
    assert np.mean([0.1] * 3) > 0.1
    assert statistics.arrival(np.array([0.1]), np.mean([0.1] * 3)) == 0


@pytest.mark.parametrize(("finished", "last"), [(True, (4 + 30) / 2), (False, 30)])
def test_only_a_finished_seed_keeps_its_last_value_in_a_curve(finished, last):
    short = Trace(np.array([1.0, 2]), np.empty(0), np.array([2.0, 4]))
    long = Trace(np.array([0.0, 3]), np.empty(0), np.array([0.0, 30]))
    places, band = pooled([(short, finished), (long, True)], "frames")
    np.testing.assert_allclose([places, band[0]], [[1, 2, 3], [6, 12, last]])


@given(
    st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), max_size=6), st.data()
)
def test_a_log_cut_anywhere_reads_as_json_reads_its_whole_lines(tests, data):
    lines = [
        json.dumps({"frames": n, "oracle_frames": 99, "seconds": n / 3, "test_return": test})
        for n, test in enumerate(tests)
    ]
    text = "".join(line + "\n" for line in lines)
    text = text[: data.draw(st.integers(0, len(text)))]
    whole = [json.loads(line) for line in text.splitlines() if line.endswith("}")]
    log = parse_log(text.encode())
    for read, key in zip(log.tests, ("frames", "seconds", "test_return"), strict=True):
        np.testing.assert_equal(read, np.array([line[key] for line in whole], float))
    assert log.damaged_lines == 0


def test_numbers_are_short_and_keep_three_digits():
    shown = [number(x) for x in (0, 0.04567, 9.996, 825.68, 16926.5, 3e12)]
    assert shown == ["0", "0.0457", "10.0", "825.7", "16,926", "3e+12"]
    assert [short_count(x) for x in (950, 62210, 999_900, 1e9)] == ["950", "62.2k", "1M", "1B"]
