from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxsaerl import esnps
from jaxsaerl.envs.families import halve

STATES = jnp.array([[1.0, 1.0], [-1.0, 1.0]])


def linear(params, observations):
    return params["gain"] * observations, params["log_std"]


find_scale = jax.jit(partial(esnps.find_scale, linear))


def weights(gain):
    gain = jnp.asarray(gain, float)
    return {"gain": gain, "log_std": jnp.ones((*gain.shape, 2))}


def test_injection_leaves_the_log_std_alone():
    noisy = esnps.inject(weights(2), weights(10), 0.1)
    assert noisy["gain"] == 3
    assert_array_equal(noisy["log_std"], 1)


def test_injection_works_under_jit_vmap_and_grad_on_nested_weights():
    base, specialist = ({"params": weights(gain)} for gain in (2, 10))
    noisy = jax.jit(jax.vmap(esnps.inject, (None, None, 0)))(base, specialist, jnp.array([0.1, 1]))
    assert_allclose(noisy["params"]["gain"], [3, 12])
    assert_array_equal(noisy["params"]["log_std"], 1)
    assert (
        jax.grad(lambda scale: esnps.inject(base, specialist, scale)["params"]["gain"])(0.1) == 10
    )
    with pytest.raises(AssertionError, match="shape"):
        esnps.inject(weights(2), weights([1, 2]), 0.1)


@given(st.floats(0.25, 100), st.floats(0.125, 2))
def test_the_scale_is_within_one_factor_of_the_exact_one(gain, threshold):
    scale = find_scale(weights(1), weights([gain, gain]), STATES, threshold)
    assert 1 / 1.1001 < scale * gain / threshold < 1.1001  # The distance is scale times gain.


def test_the_action_distance_by_hand():
    states = jnp.array([[1.0, 7.0], [5.0, 5.0]])  # whose mean square is 25
    assert_allclose(esnps.action_distance(linear, weights(1), weights(3), states), 2 * 5)


@pytest.mark.parametrize(
    ("gains", "alpha"),
    [
        ([1, 3], 0.01 * 1.1**42),  # the distance is 2α, and 0.01·1.1⁴¹ = 0.498
        ([150, 250], 0.01 / 1.1**8),  # 200α, and 0.01/1.1⁷ = 0.00513
        ([2, np.nan], 0.01 * 1.1**42),
        ([0, 0], 10),
        ([1e9, 1e9], 1e-4),
    ],
)
def test_alpha_stops_at_the_first_crossing_or_a_bound(gains, alpha):
    assert_allclose(find_scale(weights(1), weights(gains), STATES, 1), alpha, 1e-5)


def test_gaussian_noise_is_standard_and_differs_between_layers():
    drawn = esnps.gaussian_noise(jax.random.key(0), {"a": jnp.ones(5000), "b": jnp.ones(5000)})
    assert_allclose(np.cov(drawn["a"], drawn["b"]), np.eye(2), atol=0.06)


def test_the_partition_of_the_cheetahs_goals_is_the_papers():
    regions = esnps.partition((0, 2), halve, 3)
    assert len(regions) == 15
    assert_array_equal(
        regions[:7], [[0, 2], [0, 1], [1, 2], [0, 0.5], [0.5, 1], [1, 1.5], [1.5, 2]]
    )


def test_a_square_is_halved_along_its_axes_in_turn():
    regions = esnps.partition(((-1, -1), (1, 1)), halve, 3)
    sides = [tuple(high - low) for low, high in regions[[0, 1, 3, 7]]]
    assert sides == [(2, 2), (1, 2), (1, 1), (0.5, 1)]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 5), st.integers(1, 3))
def test_each_level_holds_a_goal_once_and_inside_its_parent(seed, depth, dimensions):
    rng = np.random.default_rng(seed)
    box = np.sort(rng.normal(size=(2, dimensions)), axis=0)
    regions, goal = esnps.partition(box, halve, depth), rng.uniform(*box)
    holders = np.flatnonzero(((regions[:, 0] <= goal) & (goal < regions[:, 1])).all(1))
    assert list(np.log2(holders + 1).astype(int)) == list(range(depth + 1))
    assert [(j - 1) // 2 for j in holders[1:]] == list(holders[:-1])
