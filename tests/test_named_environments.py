"""EnvPool's and Playground's names, arguments to any name, and the search among names."""

from contextlib import closing

import jax
import numpy as np
import pytest
from envpool.registration import registry
from folders import results
from hypothesis import given
from hypothesis import strategies as st

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.envs.load import load
from jaxsaerl.policies.baselines import RandomActor
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Request
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.algorithms import checked
from jaxsaerl.settings.catalogue import parse_env
from jaxsaerl.settings.environment import EnvSettings

FAMILIES = {home: name for name, (home, *_) in reversed(registry.specs.items())}
VALUES = st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text(max_size=5)


def random_play(name, **settings):
    with closing(load(EnvSettings(env=name, **settings))) as env:
        request = Request(actor=RandomActor(env), episodes=2, transitions=True, info=True)
        with closing(make_collector(env, 0)) as collector:
            return env, collector.episodes(request, jax.random.key(0)[None], None, 0)


@given(st.dictionaries(st.sampled_from(["a", "size", "b2"]), VALUES | st.lists(VALUES, max_size=2)))
def test_arguments_survive_the_canonical_name(arguments):
    typed = ",".join(f"{key} = {value!r}" for key, value in arguments.items())
    name = parse_env(str(parse_env(f"cartpole_v1({typed})")))
    assert (name.simulator, name.name, name.arguments) == ("gymnax", "CartPole-v1", arguments)


@pytest.mark.parametrize(
    ("name", "shape", "actions", "steps"),
    [
        ("gymnax:Catch-bsuite(rows=6)", (6, 5), 3, 1000),
        ("gymnax:CartPole-v1(max_steps_in_episode=7)", (4,), 2, 7),
        ("gymnasium:FrozenLake-v1(map_name='8x8')", (64,), 4, 100),
        ("gymnasium:Taxi-v4", (506,), 6, 200),
        ("mujoco:Hopper-v4(exclude_current_positions_from_observation=False)", (12,), 3, 1000),
        ("atari:Pong(full_action_space=True)", (4, 84, 84), 18, 25_000),
        ("envpool:Pong-v5", (4, 84, 84), 6, 25_000),
        ("envpool:CartpoleBalance-v1(max_episode_steps=30)", (5,), 1, 30),
    ],
)
def test_arguments_reach_each_simulator(name, shape, actions, steps):
    with closing(load(EnvSettings(env=name))) as env:
        assert (env.observation_shape, env.actions.size, env.max_steps) == (shape, actions, steps)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("CartPole-v1(gravty=1)", "gravty"),
        ("CartPole-v1(3)", "need names"),
        ("CartPole-v1(gravity=__import__('os'))", "plain values"),
        ("envpool:CartpoleBalance-v1(nothing=1)", "nothing"),
        ("envpool:CartpoleBalance-v1(num_envs=4)", "cannot take num_envs"),
        ("envpool:CartpoleBalanse-v1", "Did you mean 'CartpoleBalance-v1'"),
        ("envpool:Go9x9-v1", "several players"),
    ],
)
def test_a_wrong_name_or_argument_is_named_before_any_writing(name, cause, tmp_path):
    with pytest.raises(jaxsaerl.InputError, match=cause):
        jaxsaerl.train("ncs", env=name, frames=1, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_minigrid_keeps_its_own_limit_and_a_run_records_its_arguments_and_resumes(tmp_path):
    name = "envpool:MiniGrid-Empty-5x5-v0(max_episode_steps=20)"
    settings = {"env": name, "frames": 400, "hidden": [4], "test_episodes": 2, "replay_size": 1024}
    jaxsaerl.train("dqn", **settings, out=tmp_path / "whole")
    jaxsaerl.train("dqn", **settings, max_seconds=1e-6, out=tmp_path / "parts")
    jaxsaerl.resume(tmp_path / "parts")
    assert results(tmp_path / "parts") == results(tmp_path / "whole")
    assert RunFolder(tmp_path / "whole").read_config()["settings"]["env"] == name
    assert jaxsaerl.render(tmp_path / "whole", max_frames=3)["pictures"] > 1
    _, played = random_play(name)
    assert played.steps.max() == 20 and played.transitions.truncated[..., -1].any()


def test_any_name_can_pay_its_return_at_the_last_step():
    (_, plain), (_, late) = (random_play(f"CartPole-v1{x}") for x in ("", "(delay_reward=True)"))
    assert late.returns.tolist() == plain.returns.tolist() == plain.steps.tolist()
    assert late.transitions.rewards.max(axis=2).tolist() == plain.returns.tolist()


def test_a_delayed_return_is_never_lost_to_the_stall_rule():
    given = {"env": "atari:Pong(delay_reward=True)", "frames": 1}
    assert checked("saerl", given)["stall_frames"] == 0
    with pytest.raises(jaxsaerl.InputError, match="unpaid episodes"):
        checked("ncs", given | {"stall_frames": 100})


def test_names_can_be_searched(capsys):
    assert main(["list", "cheetah", "RUN"]) == 0
    assert {"envpool:CheetahRun-v1", "playground:CheetahRun"} <= {*capsys.readouterr().out.split()}
    assert jaxsaerl.available("no such name") == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES.values(), ids=FAMILIES)
def test_every_envpool_family_steps_or_says_why_not(name):
    try:
        env, played = random_play(f"envpool:{name}", max_episode_frames=8)
    except jaxsaerl.InputError as error:
        causes = ("several players", "cannot run here", "no finite bounds", "masks combinations")
        assert any(cause in str(error) for cause in causes), error
    else:
        assert played.steps.min() >= 1 and np.isfinite(played.returns).all()
        assert played.transitions.observations.shape[3:] == env.observation_shape


@pytest.mark.slow
def test_a_playground_task_pays_as_its_own_step_does():
    from jaxsaerl.envs.compiled import playground_registry

    env, played = random_play("playground:CartpoleBalance(episode_length=5)")
    assert played.steps.tolist() == [[5, 5]] and "reward/upright" in played.info
    own, key = (
        playground_registry().load("CartpoleBalance", config_overrides={"impl": "jax"}),
        jax.random.key(1),
    )
    wanted = jax.jit(lambda: own.step(own.reset(key), np.ones(1, "f")))()
    seen, _, reward, *_ = jax.jit(lambda: env.step(key, env.reset(key)[1], np.ones(1, "f")))()
    np.testing.assert_allclose([*seen, reward], [*wanted.obs, wanted.reward], 1e-5)
