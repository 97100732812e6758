import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxsaerl.envs.tasks.family import halve
from jaxsaerl.meta import noise
from jaxsaerl.meta.partition import level, parent, partition
from jaxsaerl.policies.gaussian import Gaussian

STATES = jnp.array([[1.0, 1.0], [-1.0, 1.0]])


def linear(params, observations):
    return Gaussian(params["gain"] * observations, params["log_std"])


def weights(gain):
    gain = jnp.asarray(gain, float)
    return {"gain": gain, "log_std": jnp.ones((*gain.shape, 2))}


def test_injection_leaves_the_log_std_alone():
    noisy = noise.inject(weights(2), weights(10), 0.1)
    assert noisy["gain"] == 3
    assert_array_equal(noisy["log_std"], 1)


def test_the_action_distance_by_hand():
    states = jnp.array([[1.0, 7.0], [5.0, 5.0]])  # whose mean square is 25
    assert_allclose(noise.action_distance(linear, weights(1), weights(3), states), 2 * 5)


@pytest.mark.parametrize(
    ("gains", "alpha"),
    [
        ([1, 3], 0.01 * 1.1**42),  # the distance is 2α, and 0.01·1.1⁴¹ = 0.498
        ([150, 250], 0.01 / 1.1**8),  # 200α, and 0.01/1.1⁷ = 0.00513
        ([2, np.nan], 0.01 * 1.1**42),
        ([0, 0], noise.ALPHA_BOUNDS[1]),
        ([1e9, 1e9], noise.ALPHA_BOUNDS[0]),
    ],
)
def test_alpha_stops_at_the_first_crossing_or_a_bound(gains, alpha):
    assert_allclose(noise.find_alpha(linear, weights(1), weights(gains), STATES, 1), alpha, 1e-5)


def test_gaussian_noise_is_standard_and_differs_between_layers():
    drawn = noise.gaussian_noise(jax.random.key(0), {"a": jnp.ones(5000), "b": jnp.ones(5000)})
    assert_allclose(np.cov(drawn["a"], drawn["b"]), np.eye(2), atol=0.06)


def test_the_partition_of_the_cheetahs_goals_is_the_papers():
    regions = partition((0, 2), halve, 3)
    assert len(regions) == 15
    assert_array_equal(
        regions[:7], [[0, 2], [0, 1], [1, 2], [0, 0.5], [0.5, 1], [1, 1.5], [1.5, 2]]
    )


def test_a_square_is_halved_along_its_axes_in_turn():
    regions = partition(((-1, -1), (1, 1)), halve, 3)
    sides = [tuple(high - low) for low, high in regions[[0, 1, 3, 7]]]
    assert sides == [(2, 2), (1, 2), (1, 1), (0.5, 1)]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 5), st.integers(1, 3))
def test_each_level_holds_a_goal_once_and_inside_its_parent(seed, depth, dimensions):
    rng = np.random.default_rng(seed)
    box = np.sort(rng.normal(size=(2, dimensions)), axis=0)
    regions, goal = partition(box, halve, depth), rng.uniform(*box)
    holders = np.flatnonzero(((regions[:, 0] <= goal) & (goal < regions[:, 1])).all(1))
    assert [j in level(d) for d, j in enumerate(holders)] == [True] * (depth + 1)
    assert [parent(j) for j in holders[1:]] == list(holders[:-1])
