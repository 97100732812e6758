"""`saerl`'s parts and its whole, and validation for every algorithm."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import metrics, results
from toys import compiled_walk, spaces

import jaxsaerl
from jaxsaerl.algorithms.hybrid import Saerl
from jaxsaerl.algorithms.off_policy import OffPolicy
from jaxsaerl.envs.base import Box
from jaxsaerl.evolution import allocation, validation
from jaxsaerl.evolution.allocation import Standing
from jaxsaerl.evolution.validation import Validated
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies.baselines import ConstantActor
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Request, Stream, stream_key
from jaxsaerl.search import head
from jaxsaerl.search.head import HeadEmbedding
from jaxsaerl.settings.environment import PolicySettings

HERE = Path(__file__).parent
SHORT = {"frames": 400, "hidden": [4], "max_episode_frames": 10, "test_episodes": 1}

ELITE, CHALLENGER = 0.0, 1.0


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


def test_survivors_are_the_best_and_ties_and_failures_are_ordered():
    fitness = jnp.array([5, 1, jnp.nan, 5, 2, jnp.inf])
    assert head.survivors(jnp.arange(6), fitness).tolist() == [3, 0]


@pytest.mark.parametrize(
    ("rival", "rounds", "wins"),
    [([4, 9, 9, 9], 1, False), ([9, 12, 9, 12], 4, True), ([9, 9, 9, 9], 4, False)],
)
def test_a_rival_that_falls_clearly_behind_plays_no_more(rival, rounds, wins):
    # A steady 9 is never a standard error behind these, and is lower in the end.
    returns, played = np.float32([[8], [11], [8], [11]]), []
    result = challenged(Validated(ELITE, returns, 9.5), lambda i: played.append(i) or rival[i])
    assert (len(played), result.frames) == (rounds, 1000 * rounds)
    assert (result.elite.policy == CHALLENGER, result.won) == (wins, wins)
    assert result.score == 9.5 + np.mean(rival[:rounds]) - returns[:rounds].mean()


def challenged(elite, score):
    def play(policy, index, carry):
        return jnp.array([score(index)], float), 1000, carry

    return validation.challenge(elite, CHALLENGER, play, None)


def test_a_failure_loses_only_where_the_elite_did_not_fail():
    first = challenged(Validated.none_yet(ELITE, 4), lambda i: [np.nan, 1, 2, 3][i])
    assert first.won and first.score == 2
    assert challenged(first.elite, lambda i: [np.nan, 1, 2, 4][i]).won
    assert not challenged(first.elite, lambda i: [9, np.nan, 9, 9][i]).won
    assert not challenged(Validated.none_yet(ELITE, 4), lambda i: np.nan).won


def test_the_last_validation_ends_with_the_schedule():
    wait = partial(validation.frames_until_next, challenged(Validated.none_yet(ELITE, 4), abs))
    assert (wait(left=50_000), wait(left=15_000), wait(left=7000)) == (16_000, 11_000, 16_000)
    assert wait(left=50_000, stored=False) == 32_000
    assert (wait(left=50_000, least=40_000), wait(left=30_000, least=40_000)) == (40_000, 26_000)
    early, late = (Standing(learner_frames=x, risen_at=x) for x in (1000, 3000))
    assert [allocation.gap_alone(early, 3000, atari) for atari in (False, True)] == [500, 500]
    assert [allocation.gap_alone(late, 1000, atari) for atari in (False, True)] == [1500, 250]
    assert [allocation.gap_after_a_rise(x, 1, 100) for x in (early, late)] == [1000, 1200]


@pytest.mark.parametrize("way", [None, "inject_actor", "start_from"])
def test_members_inherit_a_last_layer_only_if_asked_to(way, tmp_path, monkeypatch):
    """The actor is made to walk forward so firmly that no mutation of it turns back."""
    real = Saerl._actor

    def forward(self, learning):
        actor = real(self, learning)
        named = self.policy.split(actor.vector) | {"layer1/bias": jnp.full(1, 1e3)}
        return actor._replace(vector=self.policy.join(named))

    monkeypatch.setattr(Saerl, "_actor", forward)
    monkeypatch.setattr("jaxsaerl.algorithms.base.load", lambda _: compiled_walk(max_steps=5))
    settings = {"env": "Pendulum-v1", "frames": 400, "hidden": [8], "random_frames": 300}
    settings |= {"population": 12, "population_share": 1, "test_episodes": 1}
    if way == "start_from":
        jaxsaerl.train("saerl", **settings | {"frames": 1}, out=tmp_path / "source")
    asked = {"inject_actor": True, "start_from": tmp_path / "source"}
    jaxsaerl.train("saerl", **settings, **({way: asked[way]} if way else {}), out=tmp_path / "run")
    first = next(line for line in metrics(tmp_path / "run") if line["turn"] == "population")
    assert (min(first["returns"]) == 3) == bool(way)
    assert 0 not in first["returns"]  # Which a last layer of zeros would get.


def test_episodes_share_the_learners_replay_in_proportion_to_their_steps():
    env = compiled_walk(max_steps=10)
    collector, replay = make_collector(env, 0), Replay(env, 3000, lanes=3)
    envs = collector.start(jax.random.key(0), 2)
    _, steps = collector.steps(envs, lambda *_: (jnp.zeros((2, 1)), None), 150, jax.random.key(0))
    request = Request(actor=ConstantActor(env), members=10, transitions=True)
    episodes = collector.episodes(request, jnp.full((10, 1), 0.25), None, 0).transitions
    store = replay.add_episodes(
        replay.add_steps(replay.init(), steps), episodes, jnp.ones(10, bool)
    )
    batch = replay.sample(jax.random.key(1), store, 4000, 1, 0.9)
    rewards = batch.rewards[batch.usable]
    assert set(rewards.tolist()) == {0, 0.25}
    assert np.mean(rewards > 0) == pytest.approx(100 / 400, abs=0.03)


@pytest.fixture
def stored(monkeypatch):
    """The returns of the members that each call put into the replay buffer."""
    added, real = [], OffPolicy.with_episodes

    def with_episodes(self, state, played, kept):
        after = real(self, state, played, kept)
        # An episode takes a row for each step, and one for its last observation.
        rows = after.experience.store.end[-1] - state.experience.store.end[-1]
        assert rows == (played.steps[kept] + 1).sum()
        added.append(played.returns[kept].mean(axis=1).tolist())
        return after

    monkeypatch.setattr(OffPolicy, "with_episodes", with_episodes)
    return added


@pytest.mark.parametrize(("env", "wanted"), [("CartPole-v1", False), ("Pendulum-v1", True)])
def test_only_continuous_validation_episodes_are_stored(env, wanted, stored, tmp_path):
    jaxsaerl.train("saerl", env=env, population_share=0, **SHORT, out=tmp_path)
    assert np.isfinite(metrics(tmp_path)[-1]["validation_return"])
    assert bool(stored) == wanted


@pytest.mark.parametrize("shared", [True, False])
def test_dqn_gets_all_of_the_populations_episodes_if_replay_is_shared(shared, stored, tmp_path):
    settings = SHORT | {"env": "CartPole-v1", "population_share": 1, "share_replay": shared}
    jaxsaerl.train("saerl", **settings, random_frames=300, out=tmp_path)
    played = [line["returns"] for line in metrics(tmp_path) if line["turn"] == "population"]
    assert played and stored == played * shared


def test_sac_gets_only_the_episodes_that_beat_its_own(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxsaerl.algorithms.base.load", lambda _: compiled_walk(max_steps=10))
    real = allocation.after_learning
    monkeypatch.setattr(
        allocation, "after_learning", lambda *x: real(*x)._replace(level=np.float32(0.5))
    )
    settings = SHORT | {"env": "Pendulum-v1", "population": 12, "population_share": 1}
    jaxsaerl.train("saerl", **settings, random_frames=300, out=tmp_path)
    first = next(line for line in metrics(tmp_path) if line["turn"] == "population")
    better = [x for x in first["returns"] if x > 0.5]
    assert 0 < len(better) < 12 and stored[0] == better


def test_the_population_solves_what_the_learner_cannot_and_resuming_is_exact(tmp_path, capsys):
    """Alone, the learner stands still on this task, for a return of 0."""
    settings = {"env": "MountainCarContinuous-v0", "frames": 20_000, "critic_updates": 0.05}
    settings |= {"hidden": [32], "critic_hidden": [16], "replay_size": 4096, "candidates": 2}
    settings |= {"population": 12, "test_episodes": 5}
    run = jaxsaerl.train("saerl", **settings, out=tmp_path / "whole")
    lines = metrics(tmp_path / "whole")
    first = next(line for line in lines if line["turn"] == "population")
    assert first["elite_from"] == "population" and first["validation_return"] > 50
    assert run["test_return"] > 80 and " plays, population leads\n" in capsys.readouterr().err
    validated = [line["validation_return"] for line in lines if line["validation_return"]]
    assert validated == sorted(validated)
    assert all(x["learner_frames"] + x["population_frames"] == x["frames"] for x in lines)
    released = json.loads((HERE / "reference_runs.json").read_text())["saerl"]["metrics"]
    assert {*released} <= lines[-1].keys()
    assert all({x for x in released if "test" not in x} <= line.keys() for line in lines)

    parts = tmp_path / "parts"
    jaxsaerl.train("saerl", **settings | {"frames": 3000}, schedule_frames=20_000, out=parts)
    jaxsaerl.resume(parts, frames=20_000)
    assert (parts / "policy.npz").read_bytes() == results(tmp_path / "whole")[1]
    untested = [
        [{k: v for k, v in x.items() if "test" not in k} for x in y]
        for y in (metrics(parts), lines)
    ]
    assert untested[0] == untested[1]


@pytest.mark.parametrize("algorithm", ["ppo", "ces"])
def test_any_algorithm_reports_its_elite_and_stops_at_a_return(algorithm, tmp_path):
    settings = {"env": "CartPole-v1", "frames": "2M", "max_episode_frames": 100, "hidden": [8]}
    settings |= {"population": 16} if algorithm == "ces" else {}
    run = jaxsaerl.train(algorithm, **settings, stop_at=60, out=tmp_path)
    *earlier, last = metrics(tmp_path)
    assert run["finished"] and run["frames"] < 500_000 and run["test_return"] > 45
    assert (
        last["validation_return"] >= 60 > max((x["validation_return"] for x in earlier), default=0)
    )
    assert jaxsaerl.resume(tmp_path)["frames"] == run["frames"]
    assert jaxsaerl.resume(tmp_path, stop_at=100)["test_return"] > 90
    assert jaxsaerl.evaluate(tmp_path)["mean"] == metrics(tmp_path)[-1]["test_return"]


def test_validation_is_counted_and_keeps_a_policy_that_later_steps_spoil(tmp_path, monkeypatch):
    # Training's starts pay for going forward, and validation's fixed one for going back.
    def reset(key):
        return jnp.zeros(1), jnp.where(jnp.all(jax.random.key_data(key) == validated), -1.0, 1.0)

    first = jax.random.fold_in(stream_key(0, Stream.VALIDATION, 0), 0)
    validated = jax.random.key_data(jax.random.fold_in(first, 0))
    step = lambda _, sign, action: (jnp.zeros(1), sign, sign * action[0], False, {})  # noqa: E731
    env = replace(compiled_walk(max_steps=5), reset=reset, step=step)
    monkeypatch.setattr("jaxsaerl.algorithms.base.load", lambda _: env)
    settings = {"env": "Pendulum-v1", "population": 8, "hidden": [], "frames": 2000}
    last = jaxsaerl.train("ces", **settings, out=tmp_path / "last")
    kept = jaxsaerl.train("ces", **settings, validation_episodes=1, out=tmp_path / "kept")
    assert last["test_return"] > 4.5 and kept["test_return"] < 2
    plain, lines = metrics(tmp_path / "last"), metrics(tmp_path / "kept")
    assert [x["returns"] for x in lines] == [x["returns"] for x in plain][: len(lines)]
    assert lines[0]["frames"] == 8 * 5 + 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"env": "brax:inverted_pendulum", "population": 1024, "frames": 30_000},
        {"env": "atari:Pong", "max_episode_frames": 80, "replay_size": 1024, "probes": 32},
        {"env": "mujoco:Hopper-v4", "history": 2},
    ],
    ids=lambda settings: settings["env"],
)
def test_both_take_turns_and_resume_exactly_on_each_simulator(settings, tmp_path):
    settings = {"frames": 3000, "max_episode_frames": 20, "test_episodes": 2, **settings}
    jaxsaerl.train("saerl", **settings, out=tmp_path / "whole")
    jaxsaerl.train("saerl", **settings, out=tmp_path / "parts", max_seconds=1e-6)
    jaxsaerl.resume(tmp_path / "parts")
    assert results(tmp_path / "parts") == results(tmp_path / "whole")
    sizes = {line["turn"]: len(line["returns"]) for line in metrics(tmp_path / "whole")}
    assert sizes == {"learner": 1, "population": settings.get("population", 6)}


def test_the_learning_rate_is_the_learners(tmp_path):
    losses = []
    for rate in (1e-6, 1e-2):
        settings = SHORT | {"learning_rate": rate, "population_share": 0}
        jaxsaerl.train("saerl", env="CartPole-v1", **settings, out=tmp_path / str(rate))
        losses.append(metrics(tmp_path / str(rate))[-1]["critic_loss"])
    assert losses[0] != losses[1]
