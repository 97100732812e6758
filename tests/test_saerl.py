"""`saerl`'s population, and the algorithm as a whole."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import metrics, results
from toys import compiled_walk, pooled_walk, spaces

import jaxsaerl
from jaxsaerl.envs.base import Box
from jaxsaerl.learner.networks import flattened
from jaxsaerl.policies.policy import Policy
from jaxsaerl.search.head import HeadEmbedding
from jaxsaerl.settings.environment import PolicySettings

SHORT = {"frames": 400, "hidden": [4], "max_episode_frames": 10, "test_episodes": 1}
SMALL = {"hidden": [8], "critic_hidden": [16], "critic_updates": 0.25, "probes": 32}


def test_a_code_adds_a_linear_policy_of_size_one_and_changes_only_the_last_layer():
    settings = PolicySettings(hidden=(64,), activation="relu", normalise_observations=False)
    policy = Policy(settings, spaces((3,), Box((-1.0,), (1.0,))))
    inputs = np.random.default_rng(0).normal([0, 1, -1], [1, 2, 0.5], (512, 3)).astype("f")
    embedding, anchor = HeadEmbedding(policy, 32, 512), policy.initial(jax.random.key(0), 0)
    space = embedding.fit(anchor, inputs)

    def added(code):
        vectors = embedding.decode(space, jnp.array(code, float)[:, None]), anchor
        assert (vectors[0] != anchor).sum() <= 64 + 1
        return np.subtract(*(policy.outputs(x, policy.blank_context(), inputs) for x in vectors))

    wanted = (inputs[:, 1:2] - inputs[:, 1].mean()) / inputs[:, 1].std() / np.sqrt(3)
    np.testing.assert_allclose(added([0, 1, 0, 0]), wanted, atol=0.05)
    np.testing.assert_allclose(added([0, 0, 0, 1]), 0.2, atol=1e-5)


def test_a_policy_without_its_head_keeps_its_features_and_puts_out_zeros():
    settings = PolicySettings(hidden=(8,), activation="relu", normalise_observations=False)
    policy = Policy(settings, spaces((3,), Box((-1.0,), (1.0,))))
    embedding, vector = HeadEmbedding(policy, 32, 512), policy.initial(jax.random.key(0), 1)
    inputs, bare = jnp.eye(3), embedding.without_head(vector)
    assert policy.outputs(vector, policy.blank_context(), inputs).all()
    assert not policy.outputs(bare, policy.blank_context(), inputs).any()
    np.testing.assert_array_equal(*(embedding.features(x, inputs) for x in (vector, bare)))


@pytest.fixture
def on(monkeypatch):
    """`saerl` on a toy environment."""

    def made(env, **settings):
        monkeypatch.setattr("jaxsaerl.algorithms.base.load", lambda _: env)
        return jaxsaerl.algorithms.saerl("Pendulum-v1", **SMALL | settings)

    return made


def stepped(algorithm, state, steps):
    rows = []
    for _ in range(steps):
        state, row = algorithm.step(state)
        rows.append(row)
    return state, rows


def paid_for(reward, max_steps):
    """The observation is noise, and the reward depends on the action alone."""

    def step(key, state, action):
        return jax.random.normal(key, (1,)), state, reward(action[0]), False, {}

    return replace(compiled_walk(max_steps), step=step)


@pytest.mark.parametrize("walk", [compiled_walk, pooled_walk])
def test_a_members_fitness_is_the_return_of_the_policy_that_its_code_stands_for(walk, on):
    """Episodes of three to seven steps end in the middle of rounds, and none has any luck."""
    algorithm = on(walk(max_steps=7), frames=3200, population_share=0.5, share_replay=False)
    state, rows = stepped(algorithm, algorithm.init(jax.random.key(0)), 4)
    population, elite = state.inner.population, state.inner.elite
    played = np.flatnonzero(population.returns.count)
    assert len(played) >= 3 and population.returns.variance.max() < 1e-6
    for place in played:
        vector = algorithm.population.embedding.decode(population.space, population.codes[place])
        member = elite._replace(policy=elite.policy._make([vector, population.moments]))
        alone = state._replace(inner=state.inner._replace(elite=member))
        returns = algorithm.evaluate(alone, jax.random.key(1), episodes=1)
        np.testing.assert_allclose(returns[0], population.fitness[place], atol=1e-3)
    assert rows[-1]["population_frames"] == pytest.approx(3 * 320 / 2, abs=30)
    assert state.inner.learning.experience.steps <= rows[-1]["learner_frames"]


def test_long_episodes_earn_the_population_no_more_than_its_share(on):
    """Random play soon falls, and an action that saturates never does."""

    def step(key, state, action):
        return state + action, state, 1.0, jnp.abs(action[0]) < 0.5, {}

    env = replace(compiled_walk(max_steps=100), step=step)
    algorithm = on(env, frames=8000, random_frames=800, population_share=0.2, learning_rate=1e-9)
    state, rows = stepped(algorithm, algorithm.init(jax.random.key(0)), 10)
    assert rows[-1]["centre_return"] == 100 > 10 * rows[-1]["return_mean"]
    assert rows[-1]["population_frames"] == pytest.approx(0.2 * 7200, abs=100)
    assert state.inner.learning.experience.steps == 8000  # All of it was stored.
    assert algorithm.evaluate(state, jax.random.key(1), episodes=1) == 100


def test_a_member_that_earns_nothing_is_cut_short(on):
    algorithm = on(paid_for(lambda x: 0 * x, 200), frames=8000, population_share=1, stall_frames=24)
    state, rows = stepped(algorithm, algorithm.init(jax.random.key(0)), 2)
    ages = np.asarray(state.inner.learning.experience.store.rows.ages)
    lengths = ages[:-1][ages[1:] < ages[:-1]]
    assert rows[0]["episodes"] == 4 and rows[1]["population_frames"] > 300
    assert 24 <= np.median(lengths) <= 24 + 8


def test_a_member_is_not_judged_on_only_the_episodes_that_did_not_blow_up(on):
    """Actions above 0.5 pay best, but half of their episodes fail."""

    def step(key, state, action):
        fails = (action[0] > 0.5) & (jax.random.uniform(key) < 0.5)
        return state, state, jnp.where(fails, jnp.nan, action[0]), True, {}

    env = replace(compiled_walk(), step=step)
    algorithm = on(env, frames=8000, population_share=1, candidates=1, episodes=20)
    state = algorithm.run(jax.random.key(0))
    assert state.inner.elite.evolved
    assert 0.2 < algorithm.evaluate(state, jax.random.key(1)).mean() <= 0.5


def test_the_critic_chooses_better_children_than_chance(on):
    """Its reward is at hand after one step, so the critic soon knows it."""
    env, means = paid_for(lambda action: -((action - 0.3) ** 2), 4), []
    for candidates in (1, 32):
        settings = {"population": 24, "population_share": 0.5, "discount": 0, "critic_updates": 1}
        algorithm = on(env, frames=8000, candidates=candidates, **settings)
        _, rows = stepped(algorithm, algorithm.init(jax.random.key(0)), 6)
        means.append(np.nanmean([row["returns"][1:] for row in rows[2:]]))
    assert means[1] > 0.6 * means[0]


def test_a_learner_that_collapses_leaves_its_best_policy(on):
    settings = {"frames": 8000, "population_share": 0, "learning_rate": 0.01, "discount": 0}
    algorithm = on(paid_for(lambda action: action, 10), **settings)
    state, _ = stepped(algorithm, algorithm.init(jax.random.key(0)), 5)
    learning = state.inner.learning
    for bias in (-30, np.nan):
        layers = algorithm.learning.learner.network.nested(learning.learner.actor)
        ruined = flattened(jax.tree.map(lambda x, b=bias: 0 * x + b * (x.shape == (2,)), layers))
        after = learning._replace(learner=learning.learner._replace(actor=ruined, average=ruined))
        after, row = algorithm.step(state._replace(inner=state.inner._replace(learning=after)))
        assert not row["return_mean"] > -9
        assert algorithm.evaluate(after, jax.random.key(1), episodes=3).mean() > 8


def test_luck_does_not_put_an_earlier_policy_in_place_of_the_latest(on):
    """A tenth of the episodes fall, whatever is played."""

    def step(key, state, action):
        return state, state, jnp.where(jax.random.uniform(key) < 0.002, -10.0, 0.1), False, {}

    algorithm = on(replace(compiled_walk(50), step=step), frames=3200, population_share=0)
    state, latest = algorithm.init(jax.random.key(0)), []
    for _ in range(60):
        state, _ = algorithm.step(state)
        actor = algorithm.learning.policy_of(state.inner.learning)[0]
        latest.append(np.array_equal(algorithm.current_policy(state)[0], actor))
    assert np.mean(latest) > 0.9


@pytest.mark.parametrize("way", [None, "inject_actor", "start_from"])
def test_members_inherit_a_last_layer_only_if_asked_to(way, on):
    """The actor walks forward so firmly that no mutation of it turns back."""
    asked = {"inject_actor": True, "start_from": "a run"}
    settings = {"population": 12, "population_share": 1, "validation_episodes": 0}
    settings |= {way: asked[way]} if way else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxsaerl.algorithms._OF_A_RUN", ())
        algorithm = on(compiled_walk(max_steps=5), frames=3200, **settings)
    named = algorithm.policy.split(algorithm.policy.initial(jax.random.key(0), 0))
    forward = algorithm.policy.join(named | {"layer1/bias": jnp.full(1, 1e3)})
    first = algorithm.init(jax.random.key(0), (forward, algorithm.policy.blank_context()))
    returns = stepped(algorithm, first, 2)[1][1]["returns"]
    assert (np.nanmin(returns) == 3) == bool(way)
    assert 0 not in returns  # Which a last layer of zeros would get.


def test_the_population_solves_what_the_learner_cannot_and_resuming_is_exact(tmp_path, capsys):
    """A learner that looks one step ahead stands still on this task, for a return of 0."""
    settings = {"env": "MountainCarContinuous-v0", "frames": 30_000, "discount": 0}
    settings |= SMALL | {"critic_updates": 0.05, "max_episode_frames": 300, "episodes": 6}
    run = jaxsaerl.train("saerl", **settings, out=tmp_path / "whole")
    lines = metrics(tmp_path / "whole")
    assert run["test_return"] > 80 and " plays, population leads\n" in capsys.readouterr().err
    assert lines[-1]["validation_return"] == pytest.approx(run["test_return"], abs=10)
    assert lines[-1]["population_share"] > 0.3
    assert all(x["learner_frames"] + x["population_frames"] == x["frames"] for x in lines)

    parts = tmp_path / "parts"
    jaxsaerl.train("saerl", **settings | {"frames": 12_000}, schedule_frames=30_000, out=parts)
    jaxsaerl.resume(parts, frames=30_000)
    assert (parts / "policy.npz").read_bytes() == results(tmp_path / "whole")[1]
    untested = [
        [{k: v for k, v in x.items() if "test" not in k} for x in y]
        for y in (metrics(parts), lines)
    ]
    assert untested[0] == untested[1]


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1", "Breakout-MinAtar"])
@pytest.mark.parametrize("frames", [2500, 10_000, 25_001, 123_456])
def test_a_run_overshoots_by_at_most_a_fiftieth(env, frames):
    algorithm = jaxsaerl.algorithms.saerl(env, frames=frames)
    each = algorithm.learning.totals(None)["frames"]
    assert -(-frames // each) * each <= 1.02 * frames and each <= frames / 10 + 16


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"env": "brax:inverted_pendulum", "population": 1024, "frames": 30_000},
        {"env": "atari:Pong", "max_episode_frames": 80, "replay_size": 1024, "num_envs": 4},
        {"env": "mujoco:Hopper-v4", "history": 2},
    ],
    ids=lambda settings: settings["env"],
)
def test_both_sides_play_and_resume_exactly_on_each_simulator(settings, tmp_path):
    settings = {"frames": 3000, "max_episode_frames": 20, "test_episodes": 2, **settings}
    settings |= {"population_share": 0.5, "probes": 32, "stall_frames": 16, "critic_updates": 0.05}
    jaxsaerl.train("saerl", **settings, out=tmp_path / "whole")
    jaxsaerl.train("saerl", **settings, out=tmp_path / "parts", max_seconds=1e-6)
    jaxsaerl.resume(tmp_path / "parts")
    assert results(tmp_path / "parts") == results(tmp_path / "whole")
    last = metrics(tmp_path / "whole")[-1]
    assert 0.25 < last["population_frames"] / last["frames"] < 0.6
    assert len(last["returns"]) == settings.get("population", 6)


def test_the_learning_rate_is_the_learners(tmp_path):
    losses = []
    for rate in (1e-6, 1e-2):
        settings = SHORT | {"learning_rate": rate, "population_share": 0}
        jaxsaerl.train("saerl", env="CartPole-v1", **settings, out=tmp_path / str(rate))
        losses.append(metrics(tmp_path / str(rate))[-1]["critic_loss"])
    assert losses[0] != losses[1]
