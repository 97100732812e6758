"""An environment is played as its author built it, or refused."""

import json
import random
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import oddities
import pytest
from folders import metrics
from gymnasium import spaces, wrappers
from gymnax.environments import CartPole, Pendulum
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper, LogWrapper
from oddities import Clock, Gallery, Gambler, Loiterer, OneDoor, Reporter, Veteran

import jaxsaerl
from jaxsaerl.envs import raw
from jaxsaerl.envs.load import load
from jaxsaerl.policies.baselines import ConstantActor, RandomActor
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Request, Stream, episode_seeds
from jaxsaerl.settings import own
from jaxsaerl.settings.environment import EnvSettings

SHORT = {"frames": 1, "hidden": [], "test_episodes": 2, "validation_episodes": 0}
BYTES = partial(spaces.Box, 0, 255, dtype=np.uint8)


def loaded(env, **settings):
    return load(EnvSettings(**own.adopt({"env": env, **settings})))


def held(env, action):
    """One episode of one action."""
    request = Request(actor=ConstantActor(env), transitions=True, kept_steps=env.usual_steps)
    with closing(env), closing(make_collector(env, 0)) as collector:
        played = collector.episodes(request, jnp.array([action]), None, 0)
    return jax.tree.map(lambda x: np.asarray(x[0, 0]), played)


def at_random(env, episodes=4):
    request = Request(actor=RandomActor(env), episodes=episodes, info=True)
    with closing(env), closing(make_collector(env, 0)) as collector:
        return collector.episodes(request, jax.random.key(0)[None], None, 0)


def altered(base=CartPole, **methods):
    return type("Altered", (base,), methods)()


# The length of an episode


def test_an_environment_with_no_limit_is_played_to_its_own_end(tmp_path):
    env = partial(Clock, 1100)
    run = jaxsaerl.train("ces", env=env, **SHORT, population=2, workers=1, out=tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["settings"]
    assert run["test_return"] == 1100 and settings["max_episode_frames"] is None


def brax_clock(length):
    from brax.envs.fast import Fast

    class Timed(Fast):
        def step(self, state, action):
            after = super().step(state, action)
            return after.replace(done=jnp.float32(after.obs[0] > length))

    return Timed()


def test_compiled_environments_with_no_limit_are_played_to_their_own_ends():
    late = altered(Pendulum, is_truncated=lambda self, state, params: state.time >= 1500)
    assert held(loaded(late), [0.0]).steps == held(loaded(LogWrapper(late)), [0.0]).steps == 1500
    # At t steps of 0.02 s, each of which adds 0.02 to its speed, it has gone 0.0002 t (t + 1).
    assert held(loaded(brax_clock(450), max_episode_frames=2000), [1.0]).steps == 1500
    with pytest.raises(jaxsaerl.InputError, match="Give --max-episode-frames"):
        loaded(brax_clock(np.inf))
    with pytest.raises(jaxsaerl.InputError, match="no episode_length"):
        loaded(type(brax_clock(0)).__base__)


def test_an_environment_that_never_ends_asks_for_a_limit():
    with pytest.raises(jaxsaerl.InputError, match="Give --max-episode-frames"):
        loaded(partial(Clock, None))
    assert held(loaded(partial(Clock, None), max_episode_frames=7), 0).steps == 7


def test_a_policy_that_never_ends_its_episode_is_not_scored_on_a_part_of_it(monkeypatch):
    monkeypatch.setattr("jaxsaerl.rollout.base.LONGEST_EPISODE", 50)
    with pytest.raises(jaxsaerl.RunError, match="Give --max-episode-frames"):
        held(replace(loaded(Loiterer), max_steps=50), 2)


def test_a_gymnasium_environment_keeps_its_own_limit():
    class Emulator(Clock):
        ale = type("Ale", (), {"getInt": lambda self, key: 108_000})()

    def limited():
        return wrappers.ClipReward(wrappers.TimeLimit(Clock(None), 1500), -1, 1)

    assert loaded(limited, action_masks=False).max_steps == 1500
    assert loaded(Emulator, action_masks=False).max_steps == 108_000
    with pytest.raises(jaxsaerl.InputError, match="cuts its own episodes at 1,500"):
        loaded(limited, max_episode_frames=1501, action_masks=False)


@pytest.mark.parametrize(("length", "repeat", "steps"), [(1500, 1, 1500), (25, 2, 13)])
def test_a_brax_episode_has_its_own_length_and_ends_in_a_truncation(length, repeat, steps):
    from brax import envs

    played = held(loaded(envs.create("fast", length, repeat)), [1.0])
    assert played.steps == steps and played.transitions.truncated[-1]
    assert not played.transitions.terminated.any()
    assert played.transitions.observations[-1, 0] > played.transitions.observations[-2, 0]


def test_babyai_is_cut_where_its_mission_says():
    played = held(loaded("envpool:BabyAI-GoToRedBallGrey-v0"), 6)
    assert played.steps == 64 and played.transitions.truncated[63]


# gymnax's wrappers


@pytest.mark.parametrize("flags", [1, 2])
def test_a_gymnax_wrapper_gives_its_own_rewards_and_observations_to_the_very_end(flags):
    class Doubled(GymnaxWrapper):
        def step(self, key, state, action, params=None):
            seen, state, reward, ended, cut, info = self._env.step(key, state, action, params)
            return 2 * seen, state, 0 * reward + 1, *([ended | cut], [ended, cut])[flags - 1], info

    env, params = gymnax.make("Pendulum-v1")
    played = held(loaded((Doubled(env), params)), [1.0])
    seen, steps = played.transitions.observations, played.transitions
    assert played.returns == 200 and steps.truncated[199] and not steps.terminated.any()
    np.testing.assert_allclose(np.hypot(seen[1:, 0], seen[1:, 1]), 2, rtol=1e-5)
    assert held(loaded((Doubled(env), params), max_episode_frames=333), [1.0]).returns == 333
    assert held(loaded((Doubled(env), params), env_format=1), [1.0]).returns < 0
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
    "env", [CutWrapper(Pendulum()), CutPendulum(), FlattenObservationWrapper(CutPendulum())]
)
def test_a_gymnax_environments_own_cut_is_a_truncation(env):
    env = loaded(env)
    played, collector = held(env, [1.0]), make_collector(env, 0)
    envs, key = collector.start(jax.random.key(0), 1), jax.random.key(1)
    steps = collector.steps(envs, lambda *_: (jnp.ones((1, 1)), None), 11, key)[1].transitions
    for found, ends in ((played.transitions, [4]), (steps, [4, 9])):
        assert np.flatnonzero(found.truncated).tolist() == ends and not found.terminated.any()
    (_, sine, speed), last = played.transitions.observations[4:6]
    assert last[2] == pytest.approx(speed + (15 * sine + 3) / 20, abs=1e-3)


# Statistics, generators, registries and other state


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_running_statistics_are_refused(wrapper):
    with pytest.raises(jaxsaerl.InputError, match=f"has {wrapper.__name__}, whose statistics"):
        loaded(lambda: wrappers.TimeLimit(wrapper(Clock()), 5))


def test_global_generators_follow_each_episodes_seed_however_many_workers_there_are():
    quick = {"max_episode_frames": 5, "action_masks": False}
    one, two = (at_random(loaded(Gambler, workers=n, **quick)).returns[0] for n in (1, 2))
    assert one.tolist() == two.tolist()
    for seed, found in zip(episode_seeds(0, Stream.TRAIN, 0, 4).tolist(), one, strict=True):
        normal, python = np.random.RandomState(seed).normal(size=5), random.Random(seed)
        stake = np.random.RandomState(0).random()
        assert found == pytest.approx(sum(stake + x + python.random() for x in normal), rel=1e-5)


def test_workers_keep_off_the_accelerator_and_info_counts_the_episodes_that_gave_it(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    info = at_random(loaded(Reporter, workers=1), episodes=20).info_means()
    assert info["cpu"] == {"last": 1, "sum": 5, "episodes": 20}
    assert (
        info["depth"]["last"] == info["depth"]["sum"] == 60 and 4 < info["depth"]["episodes"] < 16
    )


def test_an_id_that_the_script_registers_reaches_the_workers(monkeypatch):
    class Local(Clock):
        pass

    monkeypatch.setattr(sys.modules["__main__"], "Local", Local, raising=False)
    spec = gymnasium.envs.registration.EnvSpec("Local-v0", "__main__:Local", max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert held(loaded(lambda: gymnasium.make("Local-v0")), 0).returns == 3


def test_a_module_and_an_id_train_but_opening_the_run_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "shed.py").write_text(
        'import gymnasium\ngymnasium.register("Shed-v0", "oddities:Clock", max_episode_steps=4)'
    )
    monkeypatch.syspath_prepend(tmp_path)
    env = "gymnasium:shed:Shed-v0(length=3)"
    run = jaxsaerl.train("ncs", env=env, **SHORT, workers=1, out=tmp_path / "run")
    assert run["test_return"] == 3 and own.is_own(own.adopt({"env": "shed:Shed-v0"})["env"])
    with pytest.raises(jaxsaerl.InputError, match="your own code"):
        jaxsaerl.evaluate(run["folder"])


@pytest.mark.parametrize("algorithm", ["ncs", "dqn"])
@pytest.mark.parametrize("env", [Clock, Veteran])
def test_resume_says_if_the_environment_keeps_state(algorithm, env, tmp_path, caplog):
    """`Clock` also fails on a seed beyond int32."""
    settings = {"frames": 40, "hidden": [2], "test_episodes": 1, "workers": 1}
    run = jaxsaerl.train(algorithm, env=env, **settings, out=tmp_path)
    assert "repeat" not in caplog.text
    jaxsaerl.resume(tmp_path, env=env, frames=run["frames"] + 1)
    assert ("will not repeat exactly" in caplog.text) == (env is Veteran)


@pytest.mark.parametrize("place", [0, 2], ids=["observation", "reward"])
def test_a_compiled_environments_huge_numbers_are_refused(place):
    def step_env(self, *arguments):
        seen, state, reward, *rest = CartPole.step_env(self, *arguments)
        return seen, state, reward * 1e10**place, *rest

    def reset_env(self, *arguments):
        seen, state = CartPole.reset_env(self, *arguments)
        return seen * (1 if place else 1e30), state

    with pytest.raises(jaxsaerl.InputError, match="a reward" if place else "an observation"):
        loaded(altered(step_env=step_env, reset_env=reset_env))


# Masks


def test_a_mask_in_the_observation_is_obeyed_in_training_and_by_the_deployed_policy(tmp_path):
    import onnxruntime

    run = jaxsaerl.train("ncs", env=OneDoor, **SHORT, workers=1, out=tmp_path / "run")
    assert run["test_return"] == metrics(tmp_path / "run")[0]["return_mean"] == 0
    policy, masks, level = (
        jaxsaerl.load_policy(run["folder"]),
        np.eye(3, dtype="f"),
        np.ones((3, 1)),
    )
    assert policy({"level": [1], "rules": {"action_mask": masks[2]}}) == 2
    assert policy.batch({"level": level, "rules": {"action_mask": masks}}).tolist() == [0, 1, 2]
    jaxsaerl.export(run["folder"], out=tmp_path / "policy.onnx")
    inputs = {"observations.level": np.float32(level), "observations.rules.action_mask": masks}
    actions = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["actions"], inputs)[0]
    assert actions.tolist() == [0, 1, 2]


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_a_gymnax_mask_is_obeyed(source):
    def mask(state):
        return jnp.arange(2) == state.time % 2

    def shown(seen, state):
        return {"seen": seen, "action_mask": mask(state)} if source == "observation" else seen

    def reset_env(self, key, params):
        seen, state = CartPole.reset_env(self, key, params)
        return shown(seen, state), state

    def step_env(self, key, state, action, params):
        seen, after, _, ended, _ = CartPole.step_env(self, key, state, action, params)
        forbidden = ~mask(state)[action] & ((state.time > 0) | (source != "info"))
        info = {"action_mask": mask(after)} if source == "info" else {}
        return shown(seen, after), after, forbidden, ended, info

    methods = {"action_masks": lambda self, state: mask(state)} if source == "method" else {}
    env = LogWrapper(altered(reset_env=reset_env, step_env=step_env, **methods))
    assert not at_random(loaded(env), 16).returns.any()
    assert at_random(loaded(env, action_masks=False), 16).returns.any()


def test_envpools_legal_action_mask_is_obeyed():
    """A forbidden move ends a game at once, and filling the board takes 14 others."""
    assert at_random(loaded("envpool:Play2048-v1")).steps.min() >= 14


# Pictures


@pytest.mark.parametrize(
    ("space", "shape", "pixel", "seen_at"),
    [
        (BYTES((9, 8)), (9, 8, 1), (5, 6), (5, 6, 0)),
        (spaces.Box(-9, 9, (16, 17)), (16, 17, 1), (5, 6), (5, 6, 0)),
        (spaces.Box(-9, 9, (8, 17)), (8, 17), (5, 6), (5, 6)),
        (BYTES((3, 8, 7)), (8, 7, 3), (2, 5, 6), (5, 6, 2)),
        (BYTES((16, 8, 8)), (8, 8, 16), (2, 5, 6), (5, 6, 2)),
        (BYTES((4, 8, 7, 3)), (8, 7, 12), (1, 5, 6, 2), (5, 6, 5)),
        (BYTES((4, 3, 8, 7)), (8, 7, 12), (1, 2, 5, 6), (5, 6, 5)),
    ],
)
def test_a_picture_is_seen_with_its_channels_last(space, shape, pixel, seen_at):
    quick = {"max_episode_frames": 1, "action_masks": False}
    env, picture = loaded(partial(Gallery, space), **quick), space.sample()
    seen = raw.observation(env.layout, picture)
    assert env.observation_shape == seen.shape == shape
    assert seen[seen_at] == pytest.approx(picture[pixel] * env.layout["scale"])
    np.testing.assert_array_equal(raw.restored(env.layout, seen), picture)
    as_it_comes = loaded(partial(Gallery, space), **quick, channels_first=False)
    assert as_it_comes.observation_shape == space.shape


def test_a_compiled_environments_pictures_are_seen_with_their_channels_last():
    picture = np.arange(2 * 3 * 8 * 7.0).reshape(2, 3, 8, 7)
    env = loaded(altered(get_obs=lambda self, *_, **__: jnp.asarray(picture)))
    assert env.observation_shape == (8, 7, 6)
    assert env.reset(jax.random.key(0))[0][5, 6, 5] == picture[1, 2, 5, 6]


def test_a_picture_among_other_parts_gets_convolutions_and_deploys(tmp_path):
    import onnxruntime

    space = spaces.Dict(speed=spaces.Box(-9, 9, (2,)), view=BYTES((3, 16, 16)), seed=0)
    env, rows = partial(Gallery, space), [space.sample() for _ in range(12)]
    layout = loaded(env, max_episode_frames=1, action_masks=False).layout
    seen = raw.observation(layout, rows[0])
    assert seen.shape == (16, 16, 5) and (seen[..., 3:] == rows[0]["speed"]).all()
    jax.tree.map(np.testing.assert_array_equal, raw.restored(layout, seen), rows[0])
    jaxsaerl.train("ncs", env=env, **SHORT, workers=1, out=tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["network"] == "small-cnn"
    policy, stacked = jaxsaerl.load_policy(tmp_path), jax.tree.map(lambda *x: np.float32(x), *rows)
    actions = [policy(row) for row in rows]
    jaxsaerl.export(tmp_path, out=tmp_path / "policy.onnx")
    inputs = {f"observations.{name}": part for name, part in stacked.items()}
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["actions"], inputs)[0]
    assert policy.batch(stacked).tolist() == exported.tolist() == actions and len({*actions}) > 1


def test_a_run_of_format_2_keeps_its_reading_of_the_environment(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "saved_runs/2-gymnasium", tmp_path / "run")
    then, env = json.loads((run / "summary.json").read_text()), oddities.as_format_2_saw_it
    now = jaxsaerl.evaluate(run, env=env, episodes=3)["mean"]
    assert now == pytest.approx(then["test_return"], rel=1e-5)
    assert jaxsaerl.resume(run, env=env, frames=then["frames"] + 1)["finished"]
    settings = json.loads((run / "config.json").read_text())["settings"]
    assert (settings["max_episode_frames"], settings["env_format"]) == (1000, 2)


# EnvPool and Playground


def test_metaworld_shows_its_goal():
    goal = loaded("envpool:MetaWorld/Reach-v3").make_pool([0], 1).reset()[0, -3:]
    assert 0.8 <= goal[1] <= 0.9


@pytest.mark.slow
def test_a_robots_privileged_state_is_left_out_and_its_memory_is_measured():
    env = loaded("envpool:Go1JoystickFlatTerrain-v1")
    assert env.observation_shape == (48,) and not env.replayable
    assert env.env_bytes > 10 * loaded("envpool:CartPole-v1").env_bytes


@pytest.mark.parametrize(
    ("name", "pools"), [("CheetahRun-v1", 1), ("MiniGrid-Dynamic-Obstacles-8x8-v0", 3)]
)
def test_a_pool_is_kept_between_rounds_only_if_its_starts_forget_earlier_play(name, pools):
    env, made = loaded(f"envpool:{name}", max_episode_frames=20), []
    counted = replace(env, make_pool=lambda *given: made.append(1) or env.make_pool(*given))
    request = Request(actor=RandomActor(env), stream=Stream.VALIDATION, transitions=True)
    keys, going, resumed = jax.random.key(0)[None], *(make_collector(x, 0) for x in (counted, env))
    rounds = [going.episodes(request, keys, None, number) for number in range(3)]
    jax.tree.map(np.testing.assert_array_equal, rounds[2], resumed.episodes(request, keys, None, 2))
    assert len(made) == pools


def test_playgrounds_warp_is_refused():
    with pytest.raises(jaxsaerl.InputError, match="Leave out impl"):
        loaded("playground:CartpoleBalance(impl='warp')")
