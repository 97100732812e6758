import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxsaerl import maml

fit = jax.jit(maml.linear_baseline)
gae = jax.jit(maml.gae)
prepare = jax.jit(maml.task_samples)
quick = settings(max_examples=15, deadline=None, derandomize=True)


def episodes(seed, rollouts=5, horizon=40):
    rng = np.random.default_rng(seed)
    observations = rng.normal(0, 6, (rollouts, horizon, 3)).astype(np.float32)
    actions = rng.normal(size=(rollouts, horizon, 2)).astype(np.float32)
    rewards = rng.normal(size=(rollouts, horizon)).astype(np.float32)
    live = np.arange(horizon) < rng.integers(horizon // 2, horizon, (rollouts, 1))
    return observations, actions, rewards, live


def test_with_no_baseline_gae_is_the_discounted_sum():
    assert_allclose(gae(np.array([1.0, 2.0, 4.0]), np.zeros(3), 0.5, 1.0), [3, 4, 4])


def test_gae_by_hand():
    # The errors are 1 + 0.5·2 − 1, 0 + 0.5·4 − 2 and 2 − 4, summed at a discount of 0.25.
    estimates = gae(np.array([1.0, 0.0, 2.0]), np.array([1.0, 2.0, 4.0]), 0.5, 0.5)
    assert_allclose(estimates, [0.875, -0.5, -2])


@quick
@given(st.integers(0, 1000), st.floats(0.125, 1, width=32))
def test_gae_with_a_full_trace_is_the_return_less_the_baseline(seed, discount):
    rewards, values = np.random.default_rng(seed).normal(size=(2, 12))
    returns = [sum(discount**k * r for k, r in enumerate(rewards[t:])) for t in range(12)]
    assert_allclose(gae(rewards, values, discount, 1.0), returns - values, atol=1e-5)


@quick
@given(st.integers(0, 1000))
def test_the_baseline_is_the_ridge_regression_on_live_steps(seed):
    observations, _, returns, live = episodes(seed)
    o = observations[live].astype(float).clip(-10, 10)
    t = np.nonzero(live)[1] / 100
    x = np.column_stack([o, o**2, t, t**2, t**3, np.ones_like(t)])
    weights = np.linalg.solve(x.T @ x + 1e-5 * np.eye(10), x.T @ returns[live])
    assert_allclose(np.asarray(fit(observations, returns, live))[live], x @ weights, atol=1e-3)


def test_constant_features_give_a_finite_baseline_that_still_fits():
    observations, _, _, live = episodes(0)
    observations[..., 0], observations[..., 1] = 10, 0
    returns = 3 + 2 * observations[..., 2].clip(-10, 10)
    assert_allclose(np.asarray(fit(observations, returns, live))[live], returns[live], atol=1e-3)


def test_steps_after_the_end_change_no_sample():
    *arrays, live = episodes(1)
    clean = prepare(*arrays, live)
    for array in arrays:
        array[~live] = np.nan
    for spoiled, expected in zip(prepare(*arrays, live), clean, strict=True):
        assert np.isfinite(spoiled).all()
        assert_array_equal(spoiled, expected)


def test_a_longer_horizon_after_the_end_changes_no_advantage():
    arrays = episodes(2)
    padded = prepare(*(np.concatenate([x, np.zeros_like(x)], axis=1) for x in arrays))
    plain = prepare(*arrays)
    assert_allclose(padded.advantages[padded.live], plain.advantages[plain.live], atol=1e-3)


def test_advantages_are_standardised_over_live_steps():
    samples = prepare(*episodes(3))
    values = samples.advantages[samples.live]
    assert_allclose([values.mean(), values.std()], [0, 1], atol=1e-5)


def test_a_task_with_no_live_step_has_zero_advantages():
    *arrays, live = episodes(4)
    assert_array_equal(prepare(*arrays, np.zeros_like(live)).advantages, 0)


@pytest.mark.parametrize(
    ("scale", "offset"), [(1e-12, 0), (1e-6, 0), (1e6, 0), (1e17, 0), (1, 1000)]
)
def test_the_rewards_unit_changes_no_advantage(scale, offset):
    observations, actions, rewards, live = episodes(5, horizon=200)
    live[:] = True
    usual = prepare(observations, actions, rewards, live).advantages
    other = prepare(observations, actions, scale * rewards + offset, live).advantages
    assert_allclose(other, usual, atol=1e-3)


@pytest.mark.parametrize("trace", [1.0, 0.9])
@pytest.mark.parametrize("reward", [1.0, -1.0])
def test_an_offset_still_counts_where_episodes_end_early(reward, trace):
    live, blank = np.arange(20) < np.array([[20], [5]]), np.zeros((2, 20, 1))
    rewards = np.full((2, 20), reward)
    samples = prepare(blank, blank, rewards, live, discount=0.99, trace=trace)
    lasting, ending = samples.advantages.reshape(2, 20)[:, :5].mean(axis=1)
    assert reward * (lasting - ending) > 1
