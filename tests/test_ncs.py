"""Diversity, acceptance and NCS as an evosax algorithm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evosax.algorithms.population_based.base import PopulationBasedAlgorithm
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy import integrate, stats

from jaxsaerl import NCS, InputError
from jaxsaerl.ncs import acceptance, bhattacharyya, diversity, one_fifth_rule, raw_acceptance

pytestmark = pytest.mark.usefixtures("strict_ranks")
KEY = jax.random.key(0)
STD = st.floats(0.25, 4, width=32)
POSITIVE = st.floats(0.125, 64, width=32)


@given(st.floats(-3, 3, width=32), STD, STD)
def test_distance_is_the_integral_that_defines_it(shift, s, t):
    def overlap(x):
        return np.exp(-((x / s) ** 2 + ((x - shift) / t) ** 2) / 4) / np.sqrt(2 * np.pi * s * t)

    expected = -np.log(integrate.quad(overlap, -40, 40, points=[0, shift], epsabs=0)[0])
    found = bhattacharyya(jnp.zeros(1), s, jnp.array([shift]), t)
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_distance_keeps_its_digits_in_millions_of_dimensions():
    x, s, t = jnp.zeros(1_700_000), np.float32(0.2), np.float32(0.2001)
    expected = 850_000 * np.log((float(s) ** 2 + float(t) ** 2) / (2 * float(s) * float(t)))
    assert bhattacharyya(x, s, x, t) == pytest.approx(expected, rel=1e-3)


def test_distance_and_diversity_have_the_gradients_of_finite_differences():
    a, b = jnp.array([0.5, -1.0]), jnp.array([2.0, 0.0])
    check_grads(jax.jit(bhattacharyya), (a, 0.7, b, 1.3), order=1, eps=1e-2)
    means, parents = jnp.stack([a, b, a - b]), jnp.stack([a + 1, 2 * b, -a])
    check_grads(jax.jit(diversity), (means, parents, jnp.array([1, 1.5, 2])), order=1, eps=1e-2)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(AssertionError, match="rank"):
        bhattacharyya(jnp.zeros(2), jnp.ones(2), jnp.zeros(2), 1.0)
    with pytest.raises(AssertionError, match="shape"):
        diversity(jnp.zeros((3, 2)), jnp.zeros((3, 2)), jnp.ones(2))


def test_diversity_is_the_least_distance_to_another_parent():
    parents, stds = jnp.array([[0.0], [4.0], [12.0]]), jnp.ones(3)
    np.testing.assert_allclose(diversity(parents, parents, stds), [16 / 8, 16 / 8, 64 / 8])
    children = jnp.array([[10.0], [4.0], [-2.0]])
    np.testing.assert_allclose(diversity(children, parents, stds), [4 / 8, 16 / 8, 4 / 8])


@given(POSITIVE, POSITIVE, POSITIVE, POSITIVE, st.floats(0.75, 1.25), st.floats(0, 3))
def test_acceptance_is_each_published_rule(gap, parent_gap, spread, parent_spread, noise, phi):
    terms = tuple(map(jnp.float32, (7 - gap, 7 - parent_gap, spread, parent_spread)))
    f, c = gap / (gap + parent_gap), spread / (spread + parent_spread)
    # Each margin is positive where its rule accepts.
    rules = [
        (acceptance(*terms, 7, 1, noise), noise - f / c),
        (acceptance(*terms, 7, phi, 1), (1 - f + phi * c) - (f + phi * (1 - c))),
        (raw_acceptance(*terms, phi), (phi * spread - gap) - (phi * parent_spread - parent_gap)),
    ]
    for accepted, margin in rules:
        assert abs(margin) < 1e-4 or bool(accepted) == (margin > 0)


def test_diversity_alone_decides_between_tied_returns():
    tied, apart = jnp.ones(3), (jnp.array([3.0, 1, 0]), jnp.array([2, 2, 0.0]))
    assert acceptance(tied, tied, *apart, 1.0).tolist() == [True, False, False]


def test_a_failed_child_loses_and_a_failed_parent_gives_way():
    children, parents = jnp.array([np.nan, np.inf, 0, 0]), jnp.array([0, 0, np.nan, -np.inf])
    terms = children, parents, jnp.ones(4), jnp.ones(4)
    for accepted in (acceptance(*terms, 0.0), raw_acceptance(*terms)):
        assert accepted.tolist() == [False, False, True, True]


def test_one_fifth_rule():
    found = one_fifth_rule(jnp.full(3, 6.0), jnp.array([0, 1, 2]), epoch=5, rate=1.2)
    np.testing.assert_allclose(found, [5, 6, 7.2], rtol=1e-6)


def search(function, key, generations, size=2, rule="ratio", **settings):
    ncs = NCS(6, jnp.zeros(size), acceptance=rule)
    params = ncs.default_params.replace(**settings)

    def generation(state, keys):
        children, state = ncs.ask(keys[0], state, params)
        state, _ = ncs.tell(keys[1], children, function(children), state, params)
        return state, state.std

    key, start_key = jax.random.split(key)
    start = jax.random.uniform(start_key, (6, size), minval=-5, maxval=5)
    state = ncs.init(key, start, function(start), params)
    return jax.lax.scan(generation, state, jax.random.split(key, (generations, 2)))


def sphere(x):
    return jnp.sum(x**2, axis=1)


def test_it_searches_a_pytree_as_evosax_does():
    ncs = NCS(4, {"a": jnp.zeros(2), "b": jnp.zeros(())})
    assert isinstance(ncs, PopulationBasedAlgorithm)
    start = {"a": jnp.arange(8.0).reshape(4, 2), "b": jnp.arange(4.0)}
    state = ncs.init(KEY, start, jnp.array([3.0, 1, 2, 4]), ncs.default_params)
    assert ncs.get_best_solution(state)["a"].tolist() == [2, 3]
    children, state = ncs.ask(KEY, state, ncs.default_params)
    state, metrics = ncs.tell(KEY, children, jnp.array([5.0, 5, 0, 5]), state, ncs.default_params)
    assert ncs.get_best_solution(state)["b"] == children["b"][2]
    assert metrics["best_fitness"] == 0


def test_step_sizes_change_once_an_epoch_and_stay_bounded_on_a_plateau():
    _, stds = search(lambda x: jnp.zeros(6), KEY, 200, std_max=3.0)
    changed = np.flatnonzero((np.diff(stds, axis=0) != 0).any(axis=1)) + 2
    assert len(changed) and (changed % 5 == 0).all()
    assert stds.max() == 3


def test_children_are_mirrored_at_the_bounds():
    ncs = NCS(2, jnp.zeros(2000))
    free = ncs.default_params
    state = ncs.init(KEY, jnp.zeros((2, 2000)), jnp.zeros(2), free)
    drawn = np.asarray(ncs.ask(KEY, state, free)[0])
    bounded = ncs.ask(KEY, state, free.replace(lower=-0.5, upper=1.0))[0]
    mirrored = np.select([drawn > 1, drawn < -0.5], [2 - drawn, -1 - drawn], drawn)
    np.testing.assert_allclose(bounded, mirrored.clip(-0.5, 1), atol=1e-6)


@pytest.mark.parametrize("rule", ["ratio", "weighted", "raw"])
@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_a_fitness_that_is_not_finite_is_never_kept(rule, broken):
    def function(x):
        return jnp.where(x[:, 0] > 1, broken, sphere(x))

    state, _ = search(function, KEY, 300, rule=rule, std_min=1.0, lower=-5, upper=5)
    assert (state.population[:, 0] <= 1).all()
    np.testing.assert_allclose(state.fitness, sphere(state.population), rtol=1e-5)
    assert 0 <= state.best_fitness < 25


def test_diversity_helps_to_find_a_far_basin():
    def schwefel(x):
        return jnp.sum(418.9829 - 100 * x * jnp.sin(jnp.sqrt(100 * jnp.abs(x))), axis=1)

    def best(weight, key):
        settings = {"lower": -5, "upper": 5, "std_rate": 1.01, "epoch": 10, "num_generations": 2000}
        return search(schwefel, key, 2000, diversity_weight=weight, **settings)[0].best_fitness

    # The second best minimum is 118.
    run = jax.jit(jax.vmap(best, (None, 0)))
    on, off = (np.asarray(run(weight, jax.random.split(KEY, 60))) < 100 for weight in (1.0, 0.0))
    assert (
        stats.binomtest((on & ~off).sum(), (on != off).sum(), alternative="greater").pvalue < 0.01
    )


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match="at least 2"):
        NCS(1, jnp.zeros(2))
    with pytest.raises(InputError, match="Did you mean 'ratio'"):
        NCS(2, jnp.zeros(2), acceptance="ration")
