"""Ordinary environments are played as their authors built them."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnax.environments import CartPole, Pendulum
from gymnax.wrappers.purerl import GymnaxWrapper
from hypothesis import given
from hypothesis import strategies as st
from puzzles import Doors, Mixed
from stock import Stock
from toys import compiled_walk

import jaxsaerl
from jaxsaerl.envs import channels, raw
from jaxsaerl.envs.actions import Box
from jaxsaerl.envs.base import arguments_of
from jaxsaerl.envs.load import load
from jaxsaerl.gradient.targets import RewardScale
from jaxsaerl.policies.blind import ConstantActor
from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.rollout.base import Request
from jaxsaerl.rollout.collectors import make_collector
from jaxsaerl.runs import baselines
from jaxsaerl.runtime import hardware
from jaxsaerl.settings import own
from jaxsaerl.settings.algorithms import ALGORITHMS
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import short_score
from jaxsaerl.settings.launch import DeviceSettings

SHORT = {"frames": 1, "hidden": [], "test_episodes": 2, "max_episode_frames": 2}


def loaded(env, **settings):
    return load(EnvSettings(**own.adopt({"env": env, **settings})))


def held(env, action):
    request = Request(actor=ConstantActor(env), transitions=True)
    played = make_collector(env, 0).episodes(request, jnp.array([action]), None, 0)
    return jax.tree.map(lambda x: np.asarray(x[0, 0]), played)


@pytest.mark.parametrize("flags", [1, 2])
def test_a_gymnax_wrapper_gives_its_own_rewards_and_observations_to_the_very_end(flags):
    class Doubled(GymnaxWrapper):
        def step(self, key, state, action, params=None):
            seen, state, reward, ended, cut, info = self._env.step(key, state, action, params)
            return 2 * seen, state, 0 * reward + 1, *([ended | cut], [ended, cut])[flags - 1], info

    env, params = gymnax.make("Pendulum-v1")
    wrapped = loaded((Doubled(env), params))
    played = held(wrapped, [1.0])
    seen, steps = played.transitions.observations, played.transitions
    assert played.returns == 200 and steps.truncated[199] and not steps.terminated.any()
    np.testing.assert_allclose(np.hypot(seen[1:, 0], seen[1:, 1]), 2, rtol=1e-5)
    assert held(loaded((Doubled(env), params), max_episode_frames=333), [1.0]).returns == 333
    assert held(loaded((Doubled(env), params), wrappers=False), [1.0]).returns < 0
    # The last observation follows from the one before by Pendulum's equation, with no reset.
    sine, speed = seen[-2, 1:] / 2
    assert seen[-1, 2] / 2 == pytest.approx(np.clip(speed + (15 * sine + 3) / 20, -8, 8), abs=1e-3)


class CutWrapper(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        *first, ended, cut, info = self._env.step(key, state, action, params)
        return *first, ended, cut | (first[1].time >= 5), info


class CutPendulum(Pendulum):
    def is_truncated(self, state, params):
        return state.time >= 5


@pytest.mark.parametrize(
    ("env", "truncated"),
    [(CutWrapper(Pendulum()), True), (CutPendulum(), True), (GymnaxWrapper(CutPendulum()), False)],
)
def test_a_gymnax_environments_own_cut_ends_its_episode(env, truncated):
    env = loaded(env)
    played, collector = held(env, [1.0]), make_collector(env, 0)
    envs, key = collector.start(jax.random.key(0), 1), jax.random.key(1)
    steps = collector.steps(envs, lambda t, seen: (jnp.ones((1, 1)), None), 11, key)[1].transitions
    assert played.steps == 5
    for found, ends in ((played.transitions, [4]), (steps, [4, 9])):
        assert np.flatnonzero(found.truncated).tolist() == ends * truncated
        assert np.flatnonzero(found.terminated).tolist() == ends * (not truncated)


def test_a_gymnax_mask_is_said_to_be_ignored(caplog):
    class Masked(CartPole):
        def step_env(self, *arguments):
            return *super().step_env(*arguments)[:-1], {"action_mask": jnp.ones(2)}

    loaded(Masked(), action_masks=False), loaded(CartPole())
    assert not caplog.text
    assert loaded(Masked()).actions.size == 2 and "forbidden actions are taken" in caplog.text


@pytest.mark.parametrize(("length", "repeat", "steps"), [(1500, 1, 1500), (25, 2, 13)])
def test_a_brax_episode_has_its_own_length_and_ends_in_a_truncation(length, repeat, steps):
    from brax import envs

    played = held(loaded(envs.create("fast", length, repeat)), [1.0])
    assert played.steps == steps and played.transitions.truncated[-1]
    assert not played.transitions.terminated.any()
    assert played.transitions.observations[-1, 0] > played.transitions.observations[-2, 0]


def test_a_gymnasium_environment_keeps_its_limit_and_one_without_gets_a_warning(caplog):
    class Emulator(Stock):
        ale = type("Ale", (), {"getInt": lambda self, key: 108_000})()

    assert (
        loaded(lambda: wrappers.ClipReward(wrappers.TimeLimit(Stock(), 1500), -1, 1)).max_steps
        == 1500
    )
    assert loaded(Emulator).max_steps == 108_000 and not caplog.text
    assert loaded(Stock).max_steps == 1000 and "states no time limit" in caplog.text
    loaded(lambda: wrappers.TimeLimit(Stock(), 4), max_episode_frames=9)
    assert "cuts its episodes at 4 steps" in caplog.text


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_running_statistics_get_a_warning(wrapper, caplog):
    loaded(lambda: wrappers.TimeLimit(wrapper(Stock()), 5))
    assert f"has {wrapper.__name__}, whose statistics" in caplog.text


@given(st.floats(-1e3, 1e3), st.floats(1e-2, 1e3))
def test_saturated_actions_stay_within_their_bounds(low, width):
    actions = Box.of(low, low + width, (1,)).from_unit(np.float32([[-1], [1]])).astype(float)
    assert low <= actions.min() and actions.max() <= low + width
    assert actions.ravel() == pytest.approx([low, low + width], abs=1e-3)


def test_pictures_with_channels_first_are_seen_with_channels_last():
    pictures = type("Pictures", (Stock,), {"observation_space": spaces.Box(0, 9, (3, 8, 7))})
    env, picture = loaded(pictures, max_episode_frames=1), np.arange(168.0).reshape(3, 8, 7)
    assert env.observation_shape == (8, 7, 3)
    assert raw.observation(env.raw["observations"], picture)[5, 6, 2] == picture[2, 5, 6]
    assert loaded(pictures, channels_first=False).observation_shape == (3, 8, 7)
    compiled = replace(compiled_walk(), observation_shape=(3, 8, 7), reset=lambda _: (picture, 0))
    compiled = channels.moved_last(compiled)
    assert compiled.observation_shape == raw.shape_of(compiled.raw["observations"]) == (8, 7, 3)
    assert compiled.reset(None)[0][5, 6, 2] == picture[2, 5, 6]


def test_arrays_dictionaries_and_private_attributes_tell_environments_apart():
    env, other = Stock(np.float32([1, 2])), Stock(np.float32([1, 2]))
    env._costs, env.generator = {"order": np.float32(0.5)}, np.random.default_rng()
    assert arguments_of([env]) == {"Stock.best": [1, 2], "Stock._costs": {"order": 0.5}}
    env.demand, other.demand = np.zeros(10_000), np.arange(10_000) == 5000.0
    first, second = (arguments_of([x])["Stock.demand"] for x in (env, other))
    assert first != second and len(first) < 20


def test_a_controller_gains_nothing_beyond_the_bounds_and_arrays_of_no_axes_are_info(tmp_path):
    class Told(Stock):
        def step(self, action):
            return *super().step(action)[:-1], {"cost": np.array(2.0), "rows": np.ones(2)}

    env = partial(Told, 99.0)
    jaxsaerl.train("ncs", env=env, frames=1, max_episode_frames=3, workers=1, out=tmp_path)
    result = jaxsaerl.evaluate(tmp_path, env=env, episodes=1, controller=lambda seen: [99.0])
    assert result["mean"] == 3 * (10 - 99) and result["info"] == {"cost": {"last": 2, "sum": 6}}


@pytest.mark.parametrize("unit", [1e-12, 1e-6, 1e6])
def test_the_unit_of_reward_changes_neither_ppos_rewards_nor_what_is_shown(unit):
    rewards, blank = jnp.array([[2.0], [0], [4]]), RewardScale(jnp.zeros(1), Moments.empty(()))
    plain, other = (blank.after(x * rewards, rewards < 0, 0.5)[1] for x in (1, unit))
    np.testing.assert_allclose(other, plain, rtol=1e-4)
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
    for module in ("training_job", "saved"):
        monkeypatch.setattr(f"jaxsaerl.runs.{module}.load", lambda _: env)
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
    command = f"-m jaxsaerl train {options} --env CartPole-v1 --frames 1".split()
    capped = ["sh", "-c", 'ulimit -v 8000000; exec "$@"', "sh", sys.executable, *command]
    done = subprocess.run(capped, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_study_that_is_no_name_is_an_input_error():
    with pytest.raises(jaxsaerl.InputError):
        jaxsaerl.study({"envs": ["CartPole-v1"]})
