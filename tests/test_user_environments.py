"""Ordinary environments are played as their authors built them."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from hypothesis import given
from hypothesis import strategies as st
from puzzles import Doors, Mixed
from stock import Stock
from toys import compiled_walk

import jaxsaerl
from jaxsaerl.envs.base import Box
from jaxsaerl.envs.worker import attributes_of
from jaxsaerl.runs import baselines
from jaxsaerl.runtime import hardware
from jaxsaerl.settings.algorithms import ALGORITHMS
from jaxsaerl.settings.fields import short_score
from jaxsaerl.settings.run import DeviceSettings

SHORT = {"frames": 1, "hidden": [], "test_episodes": 2, "max_episode_frames": 2}


@given(st.floats(-1e3, 1e3), st.floats(1e-2, 1e3))
def test_saturated_actions_stay_within_their_bounds(low, width):
    actions = Box.of(low, low + width, (1,)).from_unit(np.float32([[-1], [1]])).astype(float)
    assert low <= actions.min() and actions.max() <= low + width
    assert actions.ravel() == pytest.approx([low, low + width], abs=1e-3)


def test_arrays_dictionaries_and_private_attributes_tell_environments_apart():
    env, other = Stock(np.float32([1, 2])), Stock(np.float32([1, 2]))
    env._costs, env.generator = {"order": np.float32(0.5)}, np.random.default_rng()
    assert attributes_of([env]) == {"Stock.best": [1, 2], "Stock._costs": {"order": 0.5}}
    env.demand, other.demand = np.zeros(10_000), np.arange(10_000) == 5000.0
    first, second = (attributes_of([x])["Stock.demand"] for x in (env, other))
    assert first != second and len(first) < 20


def test_a_controller_gains_nothing_beyond_the_bounds_and_arrays_of_no_axes_are_info(tmp_path):
    class Told(Stock):
        def step(self, action):
            return *super().step(action)[:-1], {"cost": np.array(2.0), "rows": np.ones(2)}

    env = partial(Told, 99.0)
    jaxsaerl.train("ncs", env=env, frames=1, max_episode_frames=3, workers=1, out=tmp_path)
    result = jaxsaerl.evaluate(tmp_path, env=env, episodes=1, controller=lambda seen: [99.0])
    assert result["mean"] == 3 * (10 - 99) and result["info"] == {
        "cost": {"last": 2, "sum": 6, "episodes": 1}
    }


@pytest.mark.parametrize("unit", [1e-12, 1e-6, 1e6])
def test_the_unit_of_reward_does_not_change_what_is_shown(unit):
    assert float(short_score(9.87 * unit, 2)) == pytest.approx(9.87 * unit)


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_a_system_that_is_not_supported_is_named(system, monkeypatch):
    monkeypatch.setattr("sys.platform", system)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(jaxsaerl.InputError, match="Windows or an Intel Mac"):
        hardware.using(DeviceSettings()).__enter__()


def test_double_precision_is_named(tmp_path):
    jax.config.update("jax_enable_x64", True)
    try:
        with pytest.raises(jaxsaerl.InputError, match="jax_enable_x64 is on"):
            jaxsaerl.train("saerl", env="CartPole-v1", frames=1, out=tmp_path / "run")
    finally:
        jax.config.update("jax_enable_x64", False)
    assert not (tmp_path / "run").exists()


def test_an_environments_arguments_are_recorded_and_its_best_constant_is_found(tmp_path, caplog):
    def recorded():
        return json.loads((tmp_path / "a/config.json").read_text())["protocol"]["arguments"]

    jaxsaerl.train("ncs", env=partial(Stock, 2.7), **SHORT, out=tmp_path / "a")
    jaxsaerl.train("ncs", env=partial(Stock, 8.0), **SHORT, seed=1, out=tmp_path / "b")
    assert any("not comparable" in x and "2.7" in x for x in jaxsaerl.report(tmp_path)["warnings"])
    constants = baselines.measure(tmp_path / "a", {"env": Stock})["constant"]
    assert max(constants, key=lambda x: x["returns"])["action"] == pytest.approx([2.7], abs=0.03)
    assert recorded() == {"Stock.best": 2.7}
    jaxsaerl.resume(tmp_path / "a", frames=50, env=lambda: Stock(4))
    assert recorded() == {"Stock.best": 4} and "and now has" in caplog.text


def test_test_episodes_that_fail_are_counted_and_the_rest_averaged(tmp_path, monkeypatch, caplog):
    walk = compiled_walk(max_steps=1, spread=1.0)
    env = replace(walk, step=lambda _, x, a: (x, x, jnp.where(x[0] > 0.8, jnp.nan, 3.0), False, {}))
    monkeypatch.setattr("jaxsaerl.algorithms.base.load", lambda _: env)
    monkeypatch.setattr("jaxsaerl.runs.saved.load", lambda _: env)
    run = jaxsaerl.train("ces", env="Pendulum-v1", frames=1, population=2, out=tmp_path)
    result = jaxsaerl.evaluate(tmp_path)
    assert (run["test_return"], result["mean"], result["std"]) == (3, 3, 0)
    assert 0 < result["failed"] == result["returns"].count(None) < 15
    assert f"{result['failed']} test episodes met NaN" in caplog.text


def in_units(unit, continuous):
    return wrappers.TransformReward(Mixed() if continuous else Doors(), partial(np.multiply, unit))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_algorithm_depends_on_the_unit_of_reward(algorithm, tmp_path):
    """The units are powers of two, so that nothing is rounded otherwise."""
    settings = {"frames": 300, "hidden": [4], "test_episodes": 2, "workers": 1}
    settings |= {"ces": {"population": 8}, "ppo": {"segment": 16}}.get(algorithm, {})
    trained = []
    for unit in (1, 2.0 ** int(np.random.default_rng(len(algorithm)).choice([-20, 20]))):
        env, out = partial(in_units, unit, algorithm == "sac"), tmp_path / str(unit)
        run = jaxsaerl.train(algorithm, env=env, **settings, out=out)
        with np.load(out / "policy.npz") as saved:
            trained.append([run["test_return"] / unit, *saved["params/layer1/kernel"].ravel()])
    np.testing.assert_allclose(*trained, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("ces --population 16M", "lower --population"),
        ("ncs --population 100k", "at most 20,000"),
        ("saerl --population 16M --num-envs 2", "lower --"),
        ("saerl --validation-episodes 1e9", "--validation-episodes"),
        ("ppo --validation-episodes 1e9", "--validation-episodes"),
        ("dqn --replay-size 1e9", "lower --replay-size"),
        ("ppo --history 1e6", "at most 1,000"),
    ],
)
def test_a_size_beyond_a_cap_on_memory_is_refused_before_any_writing(options, cause, tmp_path):
    command = f"-m jaxsaerl train {options} --env CartPole-v1 --frames 1B".split()
    capped = ["sh", "-c", 'ulimit -v 8000000; exec "$@"', "sh", sys.executable, *command]
    done = subprocess.run(capped, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_study_that_is_no_name_is_an_input_error():
    with pytest.raises(jaxsaerl.InputError):
        jaxsaerl.study({"envs": ["CartPole-v1"]})
