"""goal-search: relabelling, the search, and its way from training to a saved policy."""

import json
from dataclasses import replace
from functools import partial
from unittest import mock

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import results
from puzzles import Wind

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.envs.families import GoalSpace, conditioned
from jaxsaerl.envs.locomotion import NAVIGATION, built_in_family
from jaxsaerl.learner.replay import Replay
from jaxsaerl.meta import goal_search
from jaxsaerl.meta.models import MamlModels
from jaxsaerl.rollout import make_collector
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.meta import TaskSettings

SMALL = {"hidden": [32], "critic_hidden": [32, 32], "replay_size": 4096, "learning_rate": 3e-3}


def step(speed, action):
    speed = 0.5 * speed + 0.5 * action[0]
    return speed, speed[None], {"speed": speed}


CRUISE = jaxsaerl.TaskFamily(
    "cruise",
    jaxsaerl.Simulator(1, lambda key: (jnp.zeros(()), jnp.zeros(1)), step),
    horizon=20,
    goals=(-0.2, 0.8),
    reward=lambda goal, outcome, action: -jnp.abs(outcome["speed"] - goal),
)


def stored_batch(family, action, n_step):
    env = conditioned(family, GoalSpace.of(family))
    collector, replay, key = make_collector(env, 0), Replay(env, 1024, 2), jax.random.key(0)
    act = lambda *_: (jnp.tile(jnp.array([action]), (2, 1)), None)  # noqa: E731
    _, steps = collector.steps(collector.start(key, 2), act, 8, key)
    batch = replay.sample(key, replay.add_steps(replay.init(), steps), 2000, n_step, 0.5)
    return steps, jax.tree.map(lambda x: np.asarray(x[batch.usable]), batch)


def test_a_stored_step_is_paid_and_ended_by_the_new_goal_that_it_shows():
    family = replace(NAVIGATION, ends=lambda goal, outcome: outcome["position"][0] > goal[0] + 0.55)
    _, batch = stored_batch(family, [0.2, 0.0], n_step=2)
    goals, places = batch.observations[:, 2:] / 2, batch.observations[:, :2]
    assert len(np.unique(goals[:, 0])) > 1000 and abs(goals).max() <= 0.5
    np.testing.assert_array_equal(batch.next_observations[:, 2:], batch.observations[:, 2:])
    first, second = (
        -np.linalg.norm(places + np.array([0.02 * k, 0]) - goals, axis=1) for k in (1, 2)
    )
    steps = np.rint((batch.next_observations - batch.observations)[:, 0] / 0.02)
    np.testing.assert_allclose(batch.rewards, first + 0.5 * second * (steps == 2), atol=1e-5)
    ended = batch.next_observations[:, 0] > goals[:, 0] + 0.55
    assert ended.any() and not ended.all()
    np.testing.assert_array_equal(batch.discounts, np.where(ended, 0, 0.5**steps))


def test_mujoco_pays_for_the_goal_whose_code_it_shows():
    family = built_in_family(TaskSettings(tasks="cheetah-velocity", physics="mujoco").resolve())
    steps, batch = stored_batch(family, [0.5] * 6, n_step=1)
    goals, (_, speeds) = (
        steps.transitions.observations[..., -1] + 1,
        steps.outcomes.transpose(2, 0, 1),
    )
    np.testing.assert_allclose(steps.transitions.rewards, -abs(speeds - goals) - 0.075, atol=1e-5)
    moved = (batch.next_observations - batch.observations)[:, -4] / 0.01
    wanted = -abs(moved - batch.observations[:, -1] - 1) - 0.075
    np.testing.assert_allclose(batch.rewards, wanted, atol=1e-3)


@pytest.mark.parametrize(("size", "episodes", "error"), [(1, 10, 0.05), (2, 30, 0.12)])
def test_the_search_spends_its_episodes_and_nears_each_hidden_goal(size, episodes, error):
    goals, calls = np.random.default_rng(0).uniform(-1.2, 1.2, (40, size)), []

    def play(codes):
        calls.append(codes.copy())
        return -np.linalg.norm(codes - goals, axis=1)

    found = goal_search.search(play, jax.random.split(jax.random.key(0), 40), size, episodes)
    distances = np.linalg.norm(found - goals, axis=2)
    tried = np.linalg.norm(np.array(calls) - goals, axis=2)
    assert len(calls) == episodes and distances[-1].mean() < error
    np.testing.assert_allclose(distances[1:], np.minimum.accumulate(tried), atol=1e-6)


def test_the_default_episodes_find_goals_of_four_numbers_whatever_the_rewards_unit():
    goals = np.random.default_rng(0).uniform(-1, 1, (10, 4))
    keys, episodes = jax.random.split(jax.random.key(0), 10), goal_search.usual_episodes(4)
    for scale, offset in ((1e-6, 0), (1e6, 0), (1, 1000)):

        def play(codes, scale=scale, offset=offset):
            return offset - scale * np.linalg.norm(codes - goals, axis=1)

        found = goal_search.search(play, keys, 4, episodes)[-1]
        assert np.sqrt(np.mean((found - goals) ** 2)) < 0.1  # With 10 episodes it is over 0.2.


@pytest.fixture(scope="module")
def cruise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cruise")
    jaxsaerl.meta_train("goal-search", CRUISE, frames=4000, **SMALL, out=folder)
    return folder


def test_it_adapts_in_ten_episodes_and_resumes_exactly(cruise, tmp_path):
    result = jaxsaerl.meta_test(cruise, tasks=CRUISE, rollouts=1)
    assert (result["episodes"], result["frames"], len(result["returns"])) == (10, 200, 11)
    assert len(result["goals"]) == 40
    # The middle goal is off by 0.25 at each of 20 steps.
    assert result["returns"][0] < -4 and result["returns"][-1] > -1 < result["oracle_return"]
    beyond = jaxsaerl.meta_test(cruise, tasks=CRUISE, rollouts=1, goal_low=0.8, goal_high=0.9)
    assert min(beyond["goals"]) >= 0.8 and np.median(beyond["codes"]) > 1
    jaxsaerl.meta_train("goal-search", CRUISE, frames=4000, **SMALL, max_seconds=1e-6, out=tmp_path)
    jaxsaerl.resume(tmp_path, tasks=CRUISE)
    assert results(tmp_path) == results(cruise)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/search.json").write_text(json.dumps(result))
    assert any("episodes-" in name for name in jaxsaerl.report(tmp_path)["files"])


def test_an_adapted_policy_is_saved_loaded_and_filmed(cruise, tmp_path):
    tasks = ["--tasks", "test_goal_search:CRUISE"]
    assert (
        main(["adapt", str(cruise), "--goal", "0.6", *tasks, "--out", str(tmp_path / "a.npz")]) == 0
    )
    policy, speed = jaxsaerl.load_policy(tmp_path / "a.npz"), np.zeros(1)
    for _ in range(20):
        speed = 0.5 * speed + 0.5 * policy(speed)
    assert speed == pytest.approx(0.6, abs=0.06)
    assert main(["adapt", str(cruise), "--goal", "0", *tasks, "--out", f"{cruise}/policy.npz"]) == 2
    before, after = jaxsaerl.render(cruise, tasks=CRUISE, out=tmp_path / "a.gif")["returns"]
    assert before < after - 3


def test_esnps_starts_each_model_at_the_middle_of_its_goals(cruise, tmp_path):
    still = {"max_kl": 1e-12, "meta_batch": 2, "rollouts": 2, "depth": 1, "initial_std": 0.1}
    jaxsaerl.meta_train("esnps", CRUISE, 1, **still, start_from=cruise, out=tmp_path)
    models = MamlModels.unpack(RunFolder(tmp_path).read_policy())
    middles = jnp.array([[0.3], [0.05], [0.55]])  # At its goal, the right action is that speed.
    actions = jax.vmap(models.network.distribution)(models.params, middles)
    np.testing.assert_allclose(actions.mean, middles, atol=0.15)
    np.testing.assert_allclose(np.exp(actions.log_std), 0.1, 1e-3)


def test_a_run_refuses_a_family_of_other_sizes(tmp_path):
    jaxsaerl.meta_train("goal-search", CRUISE, frames=40, **SMALL, out=tmp_path)
    wider = replace(CRUISE.simulator, action_size=2)
    pairs = {"goals": ([0, 0], [1, 1]), "reward": lambda goal, outcome, action: goal[0]}
    for change, cause in (
        ({"simulator": wider}, "to 1 actions, but cruise has 1 and 2"),
        (pairs, "have 1 numbers, but those of cruise have 2"),
        ({"goals": (0, [1, 2])}, "Give both ends one shape"),
    ):
        with pytest.raises(jaxsaerl.InputError, match=cause):
            jaxsaerl.meta_test(tmp_path, tasks=replace(CRUISE, **change))


def test_a_gymnasium_factory_is_a_family_and_any_environment_is_a_task(tmp_path):
    winds = jaxsaerl.TaskFamily.from_gymnasium("wind", Wind, goals=(1.0, 3.0), horizon=5)
    with mock.patch("jaxsaerl.algorithms.meta._CHECK_TASKS", 2):
        jaxsaerl.meta_train("goal-search", winds, frames=2500, discount=0.5, **SMALL, out=tmp_path)
    policy = jaxsaerl.adapt(tmp_path, env="puzzles:Wind(2.7)")
    assert (policy.episodes, policy.frames) == (10, 50)
    policy.save(tmp_path / "gale.npz")
    action = jaxsaerl.load_policy(tmp_path / "gale.npz")([0])
    assert action == pytest.approx(np.asarray(policy([0])), abs=1e-5) and action == pytest.approx(
        2.7, abs=0.15
    )
    with pytest.raises(jaxsaerl.InputError, match="the spaces of its family"):
        jaxsaerl.adapt(tmp_path, env="Pendulum-v1")
    with pytest.raises(jaxsaerl.InputError, match="brings its own physics"):
        jaxsaerl.adapt(tmp_path, env="puzzles:Wind(2.7)", physics="mujoco")
    with pytest.raises(jaxsaerl.InputError, match="with goal-search"):
        jaxsaerl.meta_train("maml", winds, 1, out=tmp_path / "maml")


def test_an_environment_is_cut_at_the_familys_horizon_or_at_its_own_earlier_limit(tmp_path):
    def pendulum(gravity, limit=200):
        return gymnasium.make("Pendulum-v1", g=gravity, max_episode_steps=limit)

    planets = jaxsaerl.TaskFamily.from_gymnasium("planets", pendulum, goals=(2.0, 15.0), horizon=20)
    # One worker for each held-out task would take most of the time.
    with mock.patch("jaxsaerl.algorithms.meta._CHECK_TASKS", 1):
        jaxsaerl.meta_train("goal-search", planets, frames=40, **SMALL, out=tmp_path)
    for limit, steps in ((200, 20), (7, 7)):
        policy = jaxsaerl.adapt(tmp_path, env=partial(pendulum, 4.0, limit), episodes=1)
        assert policy.frames == steps


def test_maml_returns_the_best_policy_that_it_saw_and_its_cost_in_episodes(
    navigation_run, tmp_path
):
    policy = jaxsaerl.adapt(navigation_run, (0.3, -0.2), steps=3, later_rate=30, rollouts=10)
    assert policy.returns[policy.step] == max(policy.returns) > policy.returns[-1]
    again = jaxsaerl.adapt(navigation_run, (0.3, -0.2), steps=policy.step or 1, rollouts=10)
    assert policy.episodes == 30 and np.allclose(policy([0.1, 0]), again([0.1, 0]))
    policy.save(tmp_path / "best.npz")
    for seen in ([0.1, 0], [9, -9]):
        assert jaxsaerl.load_policy(tmp_path / "best.npz")(seen) == pytest.approx(
            np.asarray(policy(seen)), 1e-4
        )


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("goal-search --tasks navigation --iterations 3 --frames 9", "Give --frames"),
        ("maml --tasks navigation --iterations 3 --frames 9", "--frames is for goal-search"),
        ("goal-search --tasks cheetah-weak-leg --frames 9 --physics mujoco", "runs on Brax"),
    ],
)
def test_the_other_algorithms_budget_is_named(command, cause, tmp_path, capsys):
    assert main(["meta-train", *command.split(), "--out", str(tmp_path / "run")]) == 2
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_familys_step_with_the_wrong_arguments_is_named(tmp_path):
    family = replace(CRUISE, simulator=replace(CRUISE.simulator, step=lambda speed: speed))
    with pytest.raises(jaxsaerl.InputError, match="fails when JAX traces it: TypeError"):
        jaxsaerl.meta_train("goal-search", family, frames=1, out=tmp_path)


@pytest.mark.slow
def test_a_weak_leg_is_the_plain_cheetah_with_smaller_actions():
    plain, weak = (
        built_in_family(TaskSettings(tasks=name).resolve()).simulator
        for name in ("cheetah-velocity", "cheetah-weak-leg")
    )
    key, smaller = jax.random.key(0), jnp.array([0.6] * 3 + [1.0] * 3)
    wanted = jax.jit(lambda: plain.step(plain.reset(key)[0], smaller)[1])()
    seen = jax.jit(lambda: weak.step(weak.reset(key, jnp.array(-0.5))[0], jnp.ones(6))[1])()
    np.testing.assert_allclose(seen, wanted, atol=1e-5)
