"""PPO and A3C: their equations, their segments of play, and whole runs."""

import threading
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import metrics, results
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import WalkPool, compiled_walk, pooled_walk, spaces

import jaxsaerl
from jaxsaerl.algorithms.a3c import A3c
from jaxsaerl.algorithms.ppo import clipped_objective
from jaxsaerl.envs.base import Box, Discrete
from jaxsaerl.gradient import targets
from jaxsaerl.gradient.agent import Agent, Decision
from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.policies.policy import Policy
from jaxsaerl.policies.turn import Turn
from jaxsaerl.rollout import segments
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.gradient import GradientSettings

KEY = jax.random.key(0)
advantages = jax.jit(targets.advantages)


@given(st.integers(0, 2**16), st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_discounted_sums_of_errors_within_an_episode(seed, discount, trace):
    random = np.random.default_rng(seed)
    rewards, values, ended = random.normal(size=6), random.normal(size=7), random.random(6) < 0.3
    errors = rewards + discount * values[1:] * ~ended - values[:-1]
    expected = [
        sum((discount * trace) ** (k - t) * errors[k] for k in range(t, 6) if not ended[t:k].any())
        for t in range(6)
    ]
    found = advantages(rewards, values[:-1], jnp.array(values[-1]), ended, discount, trace)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_clipping_takes_away_gains_but_never_losses():
    ratios, gains = jnp.array([1.5, 0.5, 1.5, 0.5]), jnp.array([1.0, 1.0, -1.0, -1.0])
    value, gradient = jax.value_and_grad(clipped_objective)(ratios, gains, 0.2)
    assert value == pytest.approx((1.2 + 0.5 - 1.5 - 0.8) / 4)
    assert gradient.tolist() == [0, 0.25, -0.25, 0]


def test_rewards_are_scaled_by_the_spread_of_their_discounted_sums():
    rewards, ended = jnp.array([[2.0], [2.0], [4.0]]), jnp.array([[False], [True], [False]])
    _, scaled = targets.RewardScale(jnp.zeros(1), Moments.empty(())).after(rewards, ended, 0.5)
    np.testing.assert_allclose(scaled, rewards / np.std([2, 3, 4]), rtol=1e-6)


def test_a_long_gradient_is_shortened_and_a_broken_one_dropped():
    np.testing.assert_allclose(targets.clipped([jnp.array(3.0), jnp.array(4.0)], 1), [0.6, 0.8])
    assert targets.clipped(jnp.array([1.0, jnp.nan]), 1).tolist() == [0, 0]


def test_an_actor_learner_differentiates_its_stale_copy_and_then_takes_a_new_one():
    class Bowl(A3c):
        def loss(self, params, context, batch):
            return jnp.sum(params**2) / 2, {}

    learner = Bowl(None, GradientSettings(games=3, max_gradient_norm=40))
    state, batch = learner.init(jnp.array([2.0])), jnp.zeros((1, 3))
    shared, square, copies = 2.0, 0.0, [2.0] * 3
    for _ in range(2):
        state, _ = learner.update(KEY, state, None, batch, 0.1)
        for game, gradient in enumerate(copies):
            square = 0.99 * square + 0.01 * gradient**2
            copies[game] = shared = shared - 0.1 * gradient / np.sqrt(square + 0.1)
    np.testing.assert_allclose(state.copies[:, 0], copies, rtol=1e-5)
    assert state.params[0] == pytest.approx(shared, rel=1e-5)


@pytest.mark.parametrize("shape", [(3,), (5, 5, 2)])
def test_the_saved_policy_is_the_agents_own_and_its_odds_are_scipys(shape):
    policy = Policy(PolicySettings(), spaces(shape, Box((-2.0, 0.0), (2.0, 1.0))))
    agent, context, seen = (
        Agent(policy),
        policy.blank_context(),
        jax.random.normal(KEY, (4, *shape)),
    )

    @jax.jit
    def decide():
        vector = policy.initial(KEY, 0.3)
        params = agent.with_vector(agent.init(KEY), vector)._replace(log_std=jnp.array([0.0, -1]))
        means = policy.outputs(vector, context, seen)
        return vector, agent.vector(params), means, *agent.decide(params, context, KEY, seen)

    vector, again, means, actions, decision = jax.device_get(decide())
    assert (vector == again).all()
    expected = stats.norm.logpdf(decision.choice, means, [1, np.exp(-1)]).sum(axis=1)
    np.testing.assert_allclose(decision.log_prob, expected, rtol=1e-4)
    np.testing.assert_allclose(actions, np.tanh(decision.choice) * [2, 0.5] + [0, 0.5], atol=1e-6)


def walking(t, observations):
    """One game ends in three steps, one meets the time limit of four, and one blows up."""
    return jnp.array([[1.0], [0.5], [-1.0]]), Decision(*(jnp.zeros(3),) * 3)


ACTING = segments.Acting(walking, lambda observations: 10 * observations[:, 0])


@pytest.mark.parametrize("pooled", [False, True])
def test_a_segment_starts_games_again_and_bootstraps_only_after_a_time_limit(pooled):
    if pooled:
        games = segments.PooledSegments(pooled_walk(4), [1, 2, 3], 1, threading.Event())
        played = games.play(ACTING, 5)
    else:
        env = compiled_walk(4)
        _, played = segments.play_segment(env, KEY, segments.start(env, KEY, 3), ACTING, 5)
    assert played.observations[..., 0].T.tolist() == [[0, 1, 2, 0, 1], [0, 0.5, 1, 1.5, 0], [0] * 5]
    assert played.ended.T.tolist() == [[0, 0, 1, 0, 0], [0, 0, 0, 1, 0], [1] * 5]
    assert played.tails.T.tolist() == [[0] * 5, [0, 0, 0, 20, 0], [0] * 5]
    assert np.nan_to_num(played.returns.T).tolist() == [[0, 0, 3, 0, 0], [0, 0, 0, 2, 0], [0] * 5]
    assert not played.rewards[:, 2].any() and played.last_values.tolist() == [20, 5, 0]


def test_a_lost_life_ends_what_is_learnt_from_but_not_the_episode():
    class Mortal(WalkPool):
        def step(self, actions, games):
            outcome = super().step(actions, games)
            return outcome._replace(lives=np.where(outcome.observations[:, 0] < 1.5, 3, 2))

    env = replace(pooled_walk(9), make_pool=lambda seeds, threads: Mortal(seeds, 0))
    played = segments.PooledSegments(env, [1, 2, 3], 1, threading.Event()).play(ACTING, 6)
    assert played.ended[:, 1].tolist() == [0, 0, 1, 0, 0, 1]
    assert np.nan_to_num(played.returns[:, 1]).tolist() == [0, 0, 0, 0, 0, 3]


def test_sampled_actions_follow_the_softmax():
    policy = Policy(PolicySettings(sample_actions=True), spaces((1,), Discrete(2)))
    actions = policy.choose(
        jnp.tile(jnp.log(jnp.array([[0.2, 0.8]])), (4000, 1)), Turn(7, jnp.arange(4000))
    )
    assert actions.mean() == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("algorithm", ["ppo", "a3c"])
def test_cartpole_is_solved_and_a_stop_changes_nothing(algorithm, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    summary = jaxsaerl.train(algorithm, env="CartPole-v1", frames="100k", out=whole)
    assert jaxsaerl.evaluate(whole)["mean"] == summary["test_return"] >= 475
    # CartPole pays 1 a frame, so finished episodes account for all but the games' last.
    earned = sum(line["episodes"] * (line["return_mean"] or 0) for line in metrics(whole))
    assert 0 <= summary["frames"] - round(earned) < 16 * 500
    jaxsaerl.train(algorithm, env="CartPole-v1", frames="100k", out=parts, max_seconds=1e-6)
    jaxsaerl.resume(parts)
    assert results(parts) == results(whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "a3c", "env": "mujoco:Hopper-v4", "frames": 3000},
        {"algorithm": "ppo", "env": "atari:Pong", "frames": 8192, "max_episode_frames": 200}
        | {"network": "patch-cnn", "hidden": 8, "epochs": 1, "games": 2, "segment": 512},
    ],
    ids=lambda settings: settings["env"],
)
def test_on_envpool_a_resumed_run_starts_new_episodes(settings, tmp_path):
    first = jaxsaerl.train(**settings, test_episodes=2, out=tmp_path, max_seconds=1e-6)
    before, summary = metrics(tmp_path), jaxsaerl.resume(tmp_path)
    assert metrics(tmp_path)[:1] == before and summary["frames"] >= 2 * first["frames"]
    assert all(line["episodes"] > 0 for line in metrics(tmp_path))
    assert jaxsaerl.evaluate(tmp_path, episodes=2)["mean"] == summary["test_return"]
