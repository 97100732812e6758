"""PPO and A3C: their equations, their segments of play, and whole runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from folders import metrics, results
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import spaces

import jaxsaerl
from jaxsaerl.algorithms.on_policy import A3c, clipped_objective
from jaxsaerl.envs.base import Box, Discrete
from jaxsaerl.learner.agent import Agent, RewardScale, Segment, clipped, generalised_advantages
from jaxsaerl.policies.policy import Policy, Turn
from jaxsaerl.rollout.base import Steps, Transition
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.learner import GradientSettings

KEY = jax.random.key(0)
advantages = jax.jit(generalised_advantages)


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
    steps = Transition(None, None, rewards, ended, ended & False, ended | True)
    played = Steps(steps, None, jnp.array([[0], [1], [7]]), None, None)
    _, scaled = RewardScale.empty(1).after(played, 0.5)
    np.testing.assert_allclose(scaled, rewards / np.std([2, 3, 4]), rtol=1e-6)


def test_a_long_gradient_is_shortened_and_a_broken_one_dropped():
    np.testing.assert_allclose(clipped([jnp.array(3.0), jnp.array(4.0)], 1), [0.6, 0.8])
    assert clipped(jnp.array([1.0, jnp.nan]), 1).tolist() == [0, 0]


def test_an_actor_learner_differentiates_its_stale_copy_and_then_takes_a_new_one():
    class Bowl(A3c):
        def __init__(self):
            self.config = GradientSettings(num_envs=3, max_gradient_norm=40)
            self.optimizer = self.default_optimizer

        def loss(self, params, context, batch):
            return jnp.sum(params**2) / 2, {}

    learner = Bowl()
    state, batch = learner.fresh(jnp.array([2.0])), jnp.zeros((1, 3))
    shared, square, copies = 2.0, 0.0, [2.0] * 3
    for _ in range(2):
        state, _ = learner.learn(KEY, state, None, batch, 0.1)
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


def test_gradients_on_screens_are_those_of_flaxs_own_convolutions():
    env = spaces((4, 84, 84), Discrete(3), screen=True)
    policy = Policy(PolicySettings(hidden=(8,), virtual_batch_norm=False), env)
    context, vector = policy.blank_context(), policy.initial(KEY, 0.05)
    seen = jax.random.randint(KEY, (3, 4, 84, 84), 0, 256).astype(jnp.uint8)
    ours = jax.jit(jax.grad(lambda x: jnp.sin(policy.outputs(x, context, seen)).sum()))(vector)
    flax = jax.jit(
        jax.grad(lambda x: jnp.sin(policy.network.apply(policy.variables(x, context), seen)).sum())
    )(vector)
    for name, expected in policy.split(np.asarray(flax)).items():
        assert expected.any()
        np.testing.assert_allclose(policy.split(ours)[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["ppo", "a3c"])
def test_on_screens_a_cpu_takes_the_same_step_in_parts_as_an_accelerator_does_whole(name):
    def step(alone):
        # 70 rows make two parts of 35.
        own = {"epochs": 1, "minibatches": 1} if name == "ppo" else {}
        own |= {"network": "patch-cnn", "hidden": (8,), "num_envs": 2, "segment": 35}
        made = getattr(jaxsaerl.algorithms, name)("atari:Pong", frames=1000, **own)
        made.policy.alone, made.optimizer = alone, optax.sgd(1.0)
        weights, context = made.fresh(made.agent.init(KEY)), made.policy.blank_context()
        seen = jax.random.randint(KEY, (35, 2, 4, 84, 84), 0, 256).astype(jnp.uint8)
        _, decisions = jax.lax.map(lambda x: made.decide(weights, context, KEY, x), seen)
        batch = Segment(seen, decisions, jax.random.normal(KEY, (35, 2)) + 1)
        after, metrics = made.learn(KEY, weights, context, batch, 0.01)
        return after.params.body - weights.params.body, metrics["value_loss"], decisions.value

    for in_parts, whole in zip(*(jax.jit(step, static_argnums=0)(x) for x in (1, 0)), strict=True):
        assert np.abs(whole).max() > 1e-4
        np.testing.assert_allclose(in_parts, whole, rtol=1e-3, atol=1e-6)


def test_sampled_actions_follow_the_softmax():
    policy = Policy(PolicySettings(sample_actions=True), spaces((1,), Discrete(2)))
    actions = policy.choose(
        jnp.tile(jnp.log(jnp.array([[0.2, 0.8]])), (4000, 1)), None, Turn(7, jnp.arange(4000))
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


@pytest.mark.parametrize(
    ("env", "given", "hidden"),
    [
        ("Asterix-MinAtar", {}, (128,)),
        ("Asterix-MinAtar", {"hidden": (32,)}, (32,)),
        ("CartPole-v1", {}, (32, 32)),
    ],
)
def test_ppo_widens_only_a_small_cnn_whose_width_was_left_open(env, given, hidden):
    assert jaxsaerl.algorithms.ppo(env, frames=1000, **given).config.hidden == hidden


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "a3c", "env": "mujoco:Hopper-v4", "frames": 3000},
        {"algorithm": "ppo", "env": "atari:Pong", "frames": 8192, "max_episode_frames": 200}
        | {"network": "patch-cnn", "hidden": 8, "epochs": 1, "num_envs": 2, "segment": 512},
    ],
    ids=lambda settings: settings["env"],
)
def test_on_envpool_a_run_resumes_exactly_in_mid_episode(settings, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    summary = jaxsaerl.train(**settings, test_episodes=2, out=whole)
    assert not jaxsaerl.train(**settings, test_episodes=2, out=parts, max_seconds=1e-6)["finished"]
    jaxsaerl.resume(parts)
    assert results(parts) == results(whole)
    assert all(line["episodes"] > 0 for line in metrics(whole))
    assert jaxsaerl.evaluate(whole, episodes=2)["mean"] == summary["test_return"]
