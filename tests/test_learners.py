"""The learners' equations against SciPy and hand-derived values, and sac and dqn as whole runs."""

import json
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import metrics, results
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import spaces

import jaxsaerl
from jaxsaerl.envs.base import Box, Discrete
from jaxsaerl.learner import losses, networks
from jaxsaerl.learner.critic import Critic
from jaxsaerl.learner.experience import standardised
from jaxsaerl.learner.learners import QLearner, averaged, random_actions, squashed_gaussian
from jaxsaerl.learner.networks import Layers, batch_norm
from jaxsaerl.learner.replay import Batch, Replay
from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.policies.policy import Policy
from jaxsaerl.runs.job import prepare
from jaxsaerl.settings.algorithms import ALGORITHMS
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.learner import QLearnerSettings

KEY = jax.random.key(0)
TINY = {"hidden": [8], "batch_size": 8, "critic_updates": 0.125, "random_frames": 500}
TINY |= {"replay_size": 1024, "test_episodes": 2}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest" if jax.default_backend() != "cpu" else None):
        yield


@given(st.integers(0, 2**16))
def test_a_squashed_gaussians_density_is_scipys_over_the_slope_of_tanh(seed):
    spread, mean, noise = np.random.default_rng(seed).normal(size=(3, 4, 2))
    actions, log_probs = squashed_gaussian(jnp.concatenate([spread, mean], axis=1), noise)
    std = np.exp(-5 + 3.5 * (np.tanh(spread + 0.3) + 1))
    drawn = mean + std * noise
    expected = stats.norm.logpdf(drawn, mean, std) + 2 * np.log(np.cosh(drawn))
    np.testing.assert_allclose(actions, np.tanh(drawn), atol=1e-5)
    np.testing.assert_allclose(log_probs, expected.sum(axis=1), rtol=1e-4, atol=1e-4)


@given(st.integers(0, 2**16))
def test_batch_normalisation_and_its_gradient_are_those_of_flax(seed):
    random = np.random.default_rng(seed)
    (x, upstream), (scale, bias) = map(
        np.float32, map(random.normal, (0, 0), (1, 1), [(2, 9, 3), (2, 3)])
    )

    def theirs(x, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}}
        return nn.BatchNorm(False).apply(variables, x, mutable=["batch_stats"])[0]

    ours, pull_back = jax.vjp(lambda *all_: batch_norm(*all_, None)[0], x, scale, bias)
    expected, their_pull_back = jax.vjp(theirs, x, scale, bias)
    pairs = zip((ours, *pull_back(upstream)), (expected, *their_pull_back(upstream)), strict=True)
    for found, wanted in pairs:
        np.testing.assert_allclose(found, wanted, atol=1e-3)
    np.testing.assert_allclose(
        batch_norm(x, scale, bias, None)[1], [x.mean(0), x.var(0)], atol=1e-5
    )


def batch_of(rewards, discounts, actions, usable=True):
    seen = jnp.zeros((len(rewards), 1))
    rewards, discounts = jnp.array(rewards, float), jnp.array(discounts, float)
    return Batch(
        seen, actions, rewards, discounts, seen, jnp.broadcast_to(jnp.array(usable), len(seen))
    )


def test_the_losses_by_hand():
    batch = batch_of([1, 2, 0, 9], [0.5, 0, 1, 1], None, [True, True, True, False])
    values, following = jnp.array([[2.5, 5, 0, 0]]), jnp.array([2, 7, jnp.nan, 0])
    loss, gradient = jax.value_and_grad(losses.critic_loss, 1)(values, following, batch, 1)
    assert loss == (0.5**2 / 2 + (3 - 0.5)) / 4 and not gradient.any()
    twins = jnp.array([[1.0, 5], [3, 2]])
    assert losses.actor_loss(twins, jnp.array([-2.0, 4]), 0.5) == (-1 - 1 + 2 - 2) / 2
    assert jax.grad(losses.temperature_loss)(0.0, 1.0, -3) > 0  # Too random, so α must fall.


def constant(critic, *outputs):
    """A state in which critic i gives `outputs[i]` for every input."""
    state = critic.init(KEY)
    each = critic.flat.nested(state.params)
    for params, own in zip(each, outputs, strict=True):
        params["params"]["Dense_1"]["bias"] = jnp.array(own, float)
    params = networks.flattened(each).reshape(state.params.shape)
    return state._replace(params=params, targets=None if state.targets is None else params)


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_twin_critics_bootstrap_from_the_lower_one(norm, on_cpu, monkeypatch):
    monkeypatch.setattr("jaxsaerl.runtime.hardware.on_cpu", lambda: on_cpu)
    env, actions = spaces((1,), Box((-1.0,), (1.0,))), jnp.zeros((2, 1))
    critic = Critic(env, Layers((), (4,), 1, False, norm), 2, 0.25, huber_delta=100)
    state = constant(critic, [6], [2])
    after, loss = critic.update(state, batch_of([1, 1], [0.5, 0.5], actions), 0.1, actions, 4.0)
    target = 1 + 0.5 * (2 + 4)
    assert loss == pytest.approx(((6 - target) ** 2 + (2 - target) ** 2) / 4)
    # Adam's first step is as long as its rate, and a target network takes its share of that.
    values = critic.outputs(after, jnp.zeros((1, 1)), actions[:1])
    assert values[:, 0] == pytest.approx(np.array([5.9, 2.1]), abs=1e-4)
    if norm == "layer":
        slow = critic.outputs(after, jnp.zeros((1, 1)), actions[:1], slow=True)
        assert slow[0, 0] == pytest.approx(5.975, abs=1e-4)


def test_discrete_twins_take_the_best_of_each_actions_lower_value():
    critic = Critic(spaces((1,), Discrete(2)), Layers((), (4,), 3, False, "layer"), 2, 1, None, 100)
    state = constant(critic, [3, 2, -2], [4, -2, 2])  # Values of (5, 1) and (2, 6).
    loss = critic.update(state, batch_of([0], [1], jnp.array([0])), 0)[1]
    assert loss == pytest.approx(((5 - 2) ** 2 + (2 - 2) ** 2) / 4)


def test_epsilon_falls_and_random_actions_are_uniform():
    critic = Critic(spaces((1,), Discrete(4)), Layers((), (4,), 5, False, None), 1, 1)
    learner = QLearner(critic, QLearnerSettings(final_epsilon=0.2, exploration_fraction=0.5))
    assert [learner.epsilon(x) for x in (0, 0.25, 0.5, 1)] == pytest.approx([1, 0.6, 0.2, 0.2])
    actor = constant(critic, [9, 0, 0, 1, 0]).params[0]
    shares = np.bincount(learner.act(KEY, actor, jnp.zeros((20_000, 1)), 1)) / 20_000
    np.testing.assert_allclose(shares, [0.05, 0.05, 0.85, 0.05], atol=0.01)


@pytest.mark.parametrize(("size", "fruitless"), [(1, False), (2, False), (2, True)])
def test_random_actions_are_uniform_and_last_unless_they_could_topple_a_body(size, fruitless):
    env, seen = spaces((1,), Box((0.0,) * size, (4.0,) * size)), jnp.zeros((5000, 1))
    first, later = (random_actions(KEY, env, seen, t, fruitless)[:, 0] for t in (0, 8))
    assert stats.kstest(first, stats.uniform(0, 4).cdf).pvalue > 0.01
    # Three of the seven draws last for over 8 steps.
    shared = 6 / np.pi * np.arcsin(3 / 7 / 2) * (size == 1 or fruitless)
    assert np.corrcoef(first, later)[0, 1] == pytest.approx(shared, abs=0.04)


def test_half_of_the_learners_draws_are_from_the_newest_quarter():
    replay = Replay(spaces((1,), Discrete(2)), 2000, 1, recency=2)
    store = replay.init()._replace(end=jnp.array([1000]), filled=jnp.array([1000]))
    places = replay.draw(KEY, store, 20_000)
    assert places.min() >= 0 and places.max() == 999
    assert np.mean(places >= 750) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("shape", [(3,), (6, 5, 2), (4, 84, 84)])
def test_the_saved_policy_computes_what_the_learners_network_does(shape):
    env = spaces(shape, Discrete(3), screen=shape[-1] == 84)
    settings = PolicySettings(hidden=(6, 5), activation="relu", layer_norm=True)
    policy = Policy(replace(settings, network="patch-cnn" if env.screen else None), env)
    seen = jax.random.uniform(KEY, (4, *shape), maxval=255 if env.screen else 2)
    seen = seen.astype(jnp.uint8) if env.screen else seen
    context, network = policy.blank_context(), Layers.like(policy, outputs=5)
    if context.moments:
        ones = jnp.ones(shape[-1])
        context = context._replace(moments=Moments(1.0, ones, 4 * ones))

    @jax.jit
    def both():
        vector = policy.initial(KEY, 0.5)
        params = networks.with_vector(policy, network.init(KEY, seen), vector)
        learners = network.apply(params, standardised(policy, context, seen))[0]
        flax = policy.network.apply(
            policy.variables(vector, context), standardised(policy, context, seen)
        )
        acting = policy.forward(policy.prepare(vector, context), seen)
        return vector, networks.to_vector(policy, params), learners, flax, acting

    vector, again, learners, flax, acting = both()
    np.testing.assert_array_equal(again, vector)
    np.testing.assert_allclose([learners[:, 2:], acting], [flax, flax], atol=2e-3)


def test_sac_swings_the_pendulum_up_and_evolution_can_start_from_it(tmp_path):
    small = {
        "hidden": [32, 32],
        "critic_hidden": [32, 32],
        "critic_updates": 2,
        "random_frames": 500,
    }
    run = jaxsaerl.train(
        "sac", env="Pendulum-v1", frames="20k", learning_rate=3e-3, **small, out=tmp_path / "a"
    )
    # Hanging still scores about -1200, and the best policies about -150.
    assert jaxsaerl.evaluate(tmp_path / "a")["mean"] == run["test_return"] > -300
    lines = metrics(tmp_path / "a")
    assert [line["frames"] for line in lines] == list(range(2000, 20_001, 2000))
    assert lines[-1]["episodes"] == 10 and lines[-1]["entropy"] == pytest.approx(-0.5, abs=0.5)
    more = {"env": "Pendulum-v1", "frames": 1, "start_from": tmp_path / "a", "out": tmp_path / "b"}
    assert jaxsaerl.train("ncs", **more)["test_return"] == pytest.approx(run["test_return"], abs=1)


def test_dqn_balances_the_pole_and_goes_on_from_its_own_policy(tmp_path):
    run = jaxsaerl.train(
        "dqn", env="CartPole-v1", frames="30k", hidden=[32, 32], out=tmp_path / "a"
    )
    assert run["test_return"] > 150  # Random play scores about 22.
    policy = jaxsaerl.load_policy(tmp_path / "a")
    assert [policy(np.array([0, 0, 1, 1]) * lean) for lean in (-0.1, 0.1)] == [0, 1]
    more = {"env": "CartPole-v1", "frames": 1, "random_frames": 9000, "out": tmp_path / "b"}
    assert jaxsaerl.train("dqn", **more, start_from=tmp_path / "a")["test_return"] > 150


@pytest.mark.parametrize(
    ("algorithm", "env", "more"),
    [
        ("sac", "mujoco:Hopper-v4", {"critic_hidden": [8]}),
        ("dqn", "Breakout-MinAtar", {}),
        pytest.param("dqn", "gymnasium:CartPole-v1", {"workers": 1}, marks=slow),
        pytest.param(
            "dqn", "atari:Breakout", {"frames": "16k", "max_episode_frames": 600}, marks=slow
        ),
        pytest.param(
            "sac", "brax:hopper", {"pipeline": "spring", "critic_norm": "layer"}, marks=slow
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_learner_resumes_exactly_in_mid_episode(algorithm, env, more, tmp_path, caplog):
    settings = {"env": env, "frames": 4000, "max_episode_frames": 70, **TINY, **more}
    jaxsaerl.train(algorithm, **settings, out=tmp_path / "whole")
    jaxsaerl.train(algorithm, **settings, out=tmp_path / "parts", max_seconds=1e-6)
    (saved,) = (tmp_path / "parts").glob("checkpoints/*.npz")
    assert np.load(saved)["inner/envs/steps"].any() and len(metrics(tmp_path / "parts")) == 1
    jaxsaerl.train(algorithm, **settings, out=tmp_path / "parts", resume_if_exists=True)
    assert results(tmp_path / "parts") == results(tmp_path / "whole")
    assert metrics(tmp_path / "whole")[-1]["critic_loss"] > 0 and "repeat" not in caplog.text


def test_seeds_that_learn_together_agree_with_each_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxsaerl.runtime.loops.Blocks.vectorises", lambda _: True)
    settings = {"env": "CartPole-v1", "frames": 1, **TINY, "random_frames": 1900}
    settings["schedule_frames"] = 20_000
    jaxsaerl.train("dqn", **settings, seeds="3-4", seeds_at_once=2, out=tmp_path)
    jaxsaerl.train("dqn", **settings, seed=4, out=tmp_path / "alone")
    (other,), (together,), (alone,) = (metrics(tmp_path / x) for x in ("seed3", "seed4", "alone"))
    assert together == pytest.approx(alone, rel=1e-2) and other != pytest.approx(alone, rel=1e-2)


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        ("sac", {}, "needs continuous actions.*use dqn"),
        ("dqn", {"env": "Pendulum-v1"}, "needs discrete actions.*use sac"),
        ("dqn", {"sample_actions": True}, "values, not odds"),
        ("dqn", {"num_envs": 10_000}, "needs a --replay-size of 160,000"),
        (
            "dqn",
            {"replay_size": 2**30, "env": "Pong", "schedule_frames": 1e9},
            "lower --replay-size",
        ),
        ("dqn", {"twin_critics": True}, "is for saerl.*sac, not dqn"),
        ("saerl", {"search": "snes"}, "--search is for pe-saerl, .*not saerl"),
        ("saerl", {"network": "gru"}, "by evolution"),
        ("saerl", {"critic_hidden": [8]}, "nothing in this run reads --critic-hidden"),
        ("saerl", {"env": "Pendulum-v1", "final_epsilon": 0.1}, "reads --final-epsilon"),
    ],
)
def test_what_a_learner_cannot_do_is_refused_before_any_writing(
    algorithm, settings, cause, tmp_path
):
    with pytest.raises(jaxsaerl.InputError, match=cause):
        jaxsaerl.train(
            algorithm, **{"env": "CartPole-v1", **settings}, frames=1, out=tmp_path / "x"
        )
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_resolved_settings_are_what_a_config_gives_back(algorithm):
    """Or a run with its defaults could not be resumed."""
    env = "Pendulum-v1" if algorithm == "sac" else "CartPole-v1"
    settings = prepare(algorithm, {"env": env, "frames": 1}).settings
    saved = json.loads(json.dumps(settings))
    assert settings == saved == prepare(algorithm, saved).settings


@pytest.mark.parametrize(
    ("learner", "env", "n_step"),
    [
        ("sac", "Pendulum-v1", 0),
        ("sac", "envpool:CheetahRun-v1", 2),
        ("sac", "envpool:HalfCheetah-v4", 0),
        ("dqn", "CartPole-v1", 3),
        ("dqn", "Breakout-MinAtar", 3),
        ("dqn", "atari:Pong", 20),
    ],
)
def test_a_learner_has_the_same_defaults_alone_and_in_saerl(learner, env, n_step):
    alone, inside = (prepare(x, {"env": env, "frames": "1M"}).settings for x in (learner, "saerl"))
    assert alone["n_step"] == n_step
    assert alone.items() <= inside.items()


@pytest.mark.parametrize(
    ("settings", "episodes"),
    [
        ({"frames": "900k"}, 0),
        ({"frames": "4M"}, 4),
        ({"frames": "100M"}, 10),
        ({"frames": "4M", "stop_at": 20}, 12),
        ({"frames": "4M", "validation_episodes": 0}, 0),
    ],
)
def test_atari_plays_a_greedy_policy_before_it_is_saved(settings, episodes):
    made = prepare("dqn", {"env": "atari:Pong", "replay_size": 1024} | settings)
    assert made.config.validation_episodes == episodes


@slow
def test_a_validation_on_atari_ends_once_the_policy_stalls():
    settings = {"validation_episodes": 1, "replay_size": 1024, "critic_updates": 0.01}
    made = jaxsaerl.algorithms.dqn("atari:Bowling", frames=6400, num_envs=2, **settings)
    _, first = made.step(made.init(KEY))  # Its untrained policy never bowls.
    made.close()
    assert first["validation_return"] == 0 and 3000 <= first["frames"] < 12_000


def test_the_running_mean_spans_a_fiftieth_of_the_updates():
    zero, one = jnp.zeros(1), jnp.ones(1)
    assert averaged(zero, one, 4, jnp.int32(100)) == 1
    assert averaged(zero, one, 4, jnp.int32(2000)) == pytest.approx(0.1)
