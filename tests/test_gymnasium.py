"""Gymnasium environments in worker processes: what they may do, and what they may do wrong."""

import sys
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from folders import metrics, results
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from own_parts import Dial, with_spaces

import jaxsaerl
from jaxsaerl import InputError, RunError
from jaxsaerl.envs import raw
from jaxsaerl.envs.load import load
from jaxsaerl.envs.spaces import layout_of
from jaxsaerl.policies.baselines import ConstantActor
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Request, Stream, episode_seeds
from jaxsaerl.settings import own
from jaxsaerl.settings.environment import EnvSettings

RUN = {"frames": 800, "population": 8, "hidden": [], "step_size": 0.5, "test_episodes": 2}


def workers():
    return [p for p in psutil.Process().children() if "jaxsaerl.envs.worker" in p.cmdline()]


def play(members, **settings):
    """With a limit and no masks, nothing is tried in a worker of its own beforehand."""
    settings = {"max_episode_frames": 20, "action_masks": False, "workers": 1} | settings
    with closing(load(EnvSettings(**own.adopt(settings)))) as env:
        actor = ConstantActor(env)
        request = Request(actor=actor, members=len(members), episodes=2, transitions=True)
        return make_collector(env, 0).episodes(request, np.array(members), None, 0)


@given(st.integers(0, 2**16))
def test_observations_are_flattened_as_gymnasium_does(seed):
    inner = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary(2)])
    parts = {"z": spaces.Box(-1, 1, (2, 2)), "a": spaces.Discrete(3, start=2), "m": inner}
    space = spaces.Dict(parts, seed=seed)
    sample = space.sample()
    assert (
        raw.observation(layout_of(space, EnvSettings(env="")), sample).tolist()
        == spaces.flatten(space, sample).tolist()
    )


def test_workers_score_as_plain_gymnasium_does():
    played = play([[-1.0], [2.0]], env="gymnasium:Pendulum-v1", max_episode_frames=250, workers=3)
    env = gymnasium.make("Pendulum-v1", max_episode_steps=250)
    for (member, episode), found in np.ndenumerate(played.returns):
        env.reset(seed=int(episode_seeds(0, Stream.TRAIN, 0, 2)[episode]))
        rewards = [env.step(np.float32([[-1], [2]][member]))[1] for _ in range(250)]
        assert found == pytest.approx(sum(rewards), rel=1e-5)
    assert not workers()


def test_an_environments_own_truncation_is_no_termination():
    steps = play([0], env=Dial).transitions
    assert steps.truncated[0, 0].tolist() == [False] * 9 + [True] and not steps.terminated.any()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", r"raised KeyError\('valve'\) at own_parts.py, line"),
        ("hang", "took over 0.5 s for one step"),
        ("exit", "ended its process"),
        ("shape", r"shape \(3,\), not \(2,\)"),
        ("nan", "observation with NaN"),
        ("reward", "the reward nan"),
        ("large", r"an observation as large as 3.4e\+38"),
    ],
)
def test_a_fault_names_the_environment_and_the_member_and_leaves_no_worker(fault, cause, tmp_path):
    (flag := tmp_path / "flag").write_text(fault)
    with pytest.raises(RunError, match=f"custom:Dial failed for member 0: it .*{cause}"):
        play(
            [0, 1], env=partial(Dial, flag), step_timeout=0.5 if fault == "hang" else 60, workers=1
        )
    assert not workers()


class Laggard(gymnasium.Env):
    """Every step takes a while, and the second action never returns."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        time.sleep(1000 if action else 0.15)
        return 0, 0.0, True, False, {}


def test_each_step_has_its_own_time_limit_and_the_one_that_hangs_is_named():
    with pytest.raises(RunError, match=r"for member 3: it .*took over 0\.6 s"):
        play([0, 0, 0, 1, 0], env=Laggard, step_timeout=0.6)


def test_a_run_resumes_exactly_after_a_fault_and_its_policy_takes_raw_observations(tmp_path):
    flag, whole, broken = (tmp_path / name for name in ("flag", "whole", "broken"))
    env = partial(Dial, flag)
    assert jaxsaerl.train("ces", env=env, **RUN, out=whole)["test_return"] == 10

    def sabotage(line):
        if line["step"] == 3:
            flag.write_text("raise")

    with pytest.raises(RunError, match="valve"):
        jaxsaerl.train("ces", env=env, **RUN, out=broken, callback=sabotage)
    assert len(metrics(broken)) == 3 and not workers()
    flag.unlink()
    jaxsaerl.resume(broken, env=env, workers=1)
    assert results(broken) == results(whole) and not workers()

    policy = jaxsaerl.load_policy(whole / "policy.npz")
    assert [policy({"hint": hint, "noise": [0.5, 0.5]}) for hint in (5, 6)] == [5, 6]
    with pytest.raises(InputError, match="lacks one of the parts"):
        policy(np.zeros(4))


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (with_spaces(action_space=spaces.Tuple([spaces.Discrete(2)])), "Wrap it to take Discrete"),
        (with_spaces(action_space=spaces.Box(-np.inf, np.inf, (1,))), "no finite bounds"),
        (with_spaces(observation_space=spaces.Text(5)), "has Text observations"),
        (lambda: 1 / 0, "could not be made: ZeroDivisionError"),
        (partial(gymnasium.make, "CartPole-v1", max_episode_steps=5), "cuts its own episodes"),
        (lambda: "Pong", "no Gymnasium, gymnax or Brax environment"),
        ("gymnasium:CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("gymnasium:no_such_module:Env-v0", "no module 'no_such_module'"),
    ],
)
def test_what_cannot_be_played_is_refused_before_training(env, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        jaxsaerl.train("ces", env=env, **RUN, max_episode_frames=9, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker must be able to run Python")
def test_a_hung_worker_ends_when_its_parent_is_killed(tmp_path):
    (flag := tmp_path / "flag").write_text("hang")
    script = f"""
import sys; sys.path.append({str(Path(__file__).parent)!r})
import numpy as np
from jaxsaerl.envs.load import load
from jaxsaerl.settings import environment, own
env = load(environment.EnvSettings(**own.adopt({{"env": "own_parts:Dial({flag.name!r})"}}),
                                   max_episode_frames=9, action_masks=False))
pool = env.make_pool([1], 1)
pool.reset()
pool.step(np.zeros(1, int), np.zeros(1, int))
"""
    script = f"import jaxsaerl, os; os.chdir({str(tmp_path)!r})" + script
    parent = psutil.Popen([sys.executable, "-c", script])
    try:
        while not any(tmp_path.glob("hung-*")):
            assert parent.poll() is None
            time.sleep(0.05)
        (worker,) = parent.children()
    finally:
        parent.kill()
        parent.wait()
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, "the worker outlived its parent"
            time.sleep(0.05)


def test_workers_import_nothing_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    assert play([0], env=Dial).steps.tolist() == [[10, 10]]


def test_a_factory_that_gives_one_object_twice_is_named(tmp_path):
    (tmp_path / "one.py").write_text(
        "import own_parts\nDIAL = own_parts.Dial()\nget = lambda: DIAL"
    )
    with pytest.raises(RunError, match="one object for two environments"):
        play([0], env=f"{tmp_path}/one.py:get", workers=1)
