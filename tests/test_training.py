"""Whole runs through the public functions."""

import json
import shutil
from dataclasses import replace

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import contents, metrics, results
from toys import compiled_walk

import jaxsaerl
from jaxsaerl import InputError

CARTPOLE = {"env": "CartPole-v1", "frames": 400_000}
FUZZY_NCS = {"search": "ncs", "surrogate": "fuzzy", "candidates": 3}


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cartpole")
    jaxsaerl.train("pe-fcps-ncs", **CARTPOLE, out=folder)
    return folder


@pytest.fixture
def copy(cartpole, tmp_path):
    return shutil.copytree(cartpole, tmp_path / "copy")


def test_cartpole_is_solved_and_evaluate_repeats_the_test(cartpole):
    summary = json.loads((cartpole / "summary.json").read_text())
    assert jaxsaerl.evaluate(cartpole)["mean"] == summary["test_return"] >= 475


def test_the_saved_policy_plays_from_its_plain_arrays(cartpole):
    saved, (env, params) = np.load(cartpole / "policy.npz"), gymnax.make("CartPole-v1")
    arrays, key = {name: saved[name] for name in saved}, jax.random.key(5)
    (observation, state), step = env.reset_env(key, params), jax.jit(env.step_env)
    for _ in range(450):
        x = (observation - arrays["observations/mean"]) / np.sqrt(arrays["observations/variance"])
        for layer in ("layer0", "layer1", "layer2"):
            x = np.tanh(x @ arrays[f"params/{layer}/kernel"] + arrays[f"params/{layer}/bias"])
        observation, state, _, fell, _ = step(key, state, x.argmax(), params)
        assert not fell


def test_the_log_counts_every_frame_and_reports_each_part(cartpole):
    lines = metrics(cartpole)
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert lines[-2]["frames"] < CARTPOLE["frames"] <= lines[-1]["frames"]
    # CartPole pays 1 a frame, and a fitness is the mean of three episodes.
    for line in lines:
        np.testing.assert_allclose(3 * np.array(line["returns"]), line["member_frames"], 1e-6)
    spent = np.diff([0, *(line["frames"] for line in lines)])
    tie_breaks = spent - [sum(line["member_frames"]) for line in lines]
    assert (tie_breaks >= 0).all() and tie_breaks.max() == 3 * 500
    best = np.maximum.accumulate([line["return_max"] for line in lines])
    assert [line["best_return"] for line in lines] == best.tolist()
    for key in ("diversity", "acceptance_rate", "surrogate_correlation"):
        assert len({line[key] for line in lines} - {None}) > 2


def test_stops_tests_and_resumes_change_nothing(cartpole, tmp_path):
    first = {**CARTPOLE, "frames": 150_000, "schedule_frames": CARTPOLE["frames"]}
    assert not jaxsaerl.train("pe-fcps-ncs", **first, out=tmp_path, max_seconds=1e-6)["finished"]
    jaxsaerl.train("pe-fcps-ncs", **first, out=tmp_path, resume_if_exists=True)
    jaxsaerl.resume(tmp_path, frames="400k")
    lines, policy = results(tmp_path)
    tested = next(line for line in lines if "test_return" in line)
    del tested["test_return"], tested["test_episode_frames"], tested["test_failed"]
    assert (lines, policy) == results(cartpole)


def test_an_extended_run_keeps_its_schedule_and_its_first_command_still_works(copy):
    extended = jaxsaerl.resume(copy, frames=450_000)
    settings = json.loads((copy / "config.json").read_text())["settings"]
    assert (settings["frames"], settings["schedule_frames"]) == (450_000, 400_000)
    assert jaxsaerl.train("pe-fcps-ncs", **CARTPOLE, out=copy, resume_if_exists=True) == extended


@pytest.mark.parametrize(
    ("algorithm", "more", "cause"),
    [
        ("pe-fcps-ncs", {}, "already holds a run"),
        ("pe-fcps-ncs", {"resume_if_exists": True, "seed": 1}, "--seed 0, not 1"),
        ("ncs", {"resume_if_exists": True}, "holds a pe-fcps-ncs run"),
    ],
)
def test_a_run_is_never_overwritten(copy, algorithm, more, cause):
    before = contents(copy)
    with pytest.raises(InputError, match=cause):
        jaxsaerl.train(algorithm, **CARTPOLE, out=copy, **more)
    assert contents(copy) == before


@pytest.mark.parametrize("function", [jaxsaerl.resume, jaxsaerl.evaluate])
@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"format_version": 99}', "newer format"), ("[1]", "is damaged"), ('{"form', "is damaged")],
)
def test_a_config_that_cannot_be_used(copy, function, text, cause):
    (copy / "config.json").write_text(text)
    before = contents(copy)
    with pytest.raises(InputError, match=cause):
        function(copy)
    assert contents(copy) == before


def test_a_budget_changes_only_for_a_run_that_can_go_on(copy):
    for path in copy.glob("checkpoints/*"):
        path.unlink()
    before = contents(copy)
    with pytest.raises(InputError, match="no checkpoint is usable"):
        jaxsaerl.resume(copy, frames="900k")
    assert contents(copy) == before


def test_a_budget_that_was_raised_by_mistake_can_be_lowered_again(copy):
    used = jaxsaerl.resume(copy, frames="200M", max_seconds=1e-6)["frames"]
    with pytest.raises(InputError, match=f"already used {used:,}"):
        jaxsaerl.resume(copy, frames=used)
    assert jaxsaerl.resume(copy, frames=used + 1)["finished"]
    assert json.loads((copy / "config.json").read_text())["settings"]["frames"] == used + 1


def test_a_damaged_policy_is_named_and_resume_mends_it(cartpole, copy):
    (copy / "policy.npz").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"damaged.*resume"):
        jaxsaerl.evaluate(copy)
    jaxsaerl.resume(copy)
    assert results(copy) == results(cartpole)


def test_members_that_blow_up_are_counted_and_harm_nothing(tmp_path, monkeypatch):
    walk = compiled_walk(spread=1.0)

    def step(key, state, action):
        """Speed earns most, until it makes everything infinite."""
        outcome = walk.step(key, state, action)
        return *(jnp.where(action[0] > 0.5, jnp.inf, part) for part in outcome[:3]), *outcome[3:]

    monkeypatch.setattr("jaxsaerl.algorithms.base.load", lambda _: replace(walk, step=step))
    summary = jaxsaerl.train("ncs", env="Pendulum-v1", frames=3000, hidden=[], out=tmp_path)
    lines, saved = metrics(tmp_path), np.load(tmp_path / "policy.npz")
    assert [line["failed_members"] for line in lines] == [
        line["returns"].count(None) for line in lines
    ]
    assert sum(line["failed_members"] for line in lines) > 10
    assert 1.5 < lines[-1]["best_return"] <= 3 and summary["finished"]
    assert 0 < saved["observations/variance"] < 10 and saved["observations/count"] > 1000


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "mujoco:Hopper-v4", "replay_size": 1024},
        {"env": "mujoco:Hopper-v4", **FUZZY_NCS, "decoding": "literal", "acceptance": "raw"}
        | {"chunk": 4},
        {"env": "Breakout-MinAtar", **FUZZY_NCS, "decoding": "candidate"}
        | {"virtual_batch_norm": True},
        *(
            pytest.param(settings, marks=pytest.mark.slow)
            for settings in (
                {"env": "brax:hopper", "pipeline": "spring", **FUZZY_NCS},
                {"env": "Breakout-MinAtar", "search": "simple-ga", "replay_size": 1024},
                {"env": "Pendulum-v1", "search": "cma-es", "surrogate": "gaussian-process"}
                | {"phase": 2, "refresh": 2},
                {"env": "CartPole-v1", "surrogate": "oracle", "candidates": 2, "population": 4},
                {"env": "atari:Pong", "replay_size": 1024, "max_episode_frames": 60},
            )
        ),
    ],
    ids=lambda settings: f"{settings['env']}-{settings.get('surrogate', 'critic')}",
)
def test_other_assemblies_resume_exactly(tmp_path, settings):
    settings = {"frames": 1500, "max_episode_frames": 20, "test_episodes": 2, **settings}
    summary = jaxsaerl.train("pe-saerl", **settings, out=tmp_path / "whole")
    jaxsaerl.train("pe-saerl", **settings, out=tmp_path / "parts", max_seconds=1e-6)
    jaxsaerl.resume(tmp_path / "parts")
    assert results(tmp_path / "parts") == results(tmp_path / "whole")
    assert summary["steps"] > 3
    assert jaxsaerl.evaluate(tmp_path / "parts", episodes=2)["mean"] == summary["test_return"]


def test_the_critic_swings_the_pendulum_up_from_few_frames_and_resumes_exactly(tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    settings = {"env": "Pendulum-v1", "frames": 24_000, "replay_size": 8192, "test_every": 4000}
    jaxsaerl.train("pe-saerl", **settings, out=whole)
    lines = metrics(whole)
    # Hanging still scores about -1200, and the best policies about -150. Any one test can meet a
    # worse policy, and which one does depends on the CPU's rounding.
    assert np.median([line["test_return"] for line in lines if "test_return" in line][-3:]) > -300
    assert lines[-1]["trust"] == 1 and sum(line["scout_adopted"] for line in lines) > 3
    compared = np.array([line["scout_return"] is not None for line in lines])
    assert np.diff([0, *(line["frames"] for line in lines)]).tolist() == list(
        200 * (4 + 2 * compared)
    )

    # By then the replay buffer has come full circle.
    jaxsaerl.train("pe-saerl", **settings | {"frames": 12_000}, schedule_frames=24_000, out=parts)
    jaxsaerl.resume(parts, frames=24_000)
    assert results(parts) == results(whole)
