import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsaerl
from jaxsaerl.meta.sampler import Sampler
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import meta


def log(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if "second" not in k} for line in lines]


def weights(run):
    """[models, values]"""
    arrays = RunFolder(run).read_policy().arrays
    return np.hstack([x.reshape(len(x), -1) for k, x in arrays.items() if k.startswith("params")])


def assert_same_run(run, other):
    untested = [[line | {"test_return": None} for line in log(x)] for x in (run, other)]
    assert untested[0] == untested[1] and log(run)[-1] == log(other)[-1]
    assert (run / "policy.npz").read_bytes() == (other / "policy.npz").read_bytes()


def test_navigation_learns_to_adapt_within_the_kl_bound(navigation_run):
    lines = log(navigation_run)
    assert all(0 < line["kl"] <= 0.01 and line["failed_line_searches"] == 0 for line in lines)
    returns = jaxsaerl.meta_test(navigation_run, steps=1)["returns"]
    assert returns[1] > returns[0] + 10 and returns[1] > lines[0]["return_mean"] + 20


def test_every_frame_of_every_model_is_counted(dial_run):
    models, batches, tasks, rollouts, horizon = 3, 2, 4, 16, 4
    each = models * batches * tasks * rollouts * horizon
    assert [line["frames"] for line in log(dial_run)] == [each * n for n in range(1, 13)]


def test_with_no_inner_step_each_specialist_leans_to_its_own_goals(dial, small, tmp_path):
    # The best setting is then the middle of a model's goals.
    settings = small | {"inner_steps": 0, "initial_std": 0.3, "depth": 1}
    jaxsaerl.meta_train("esnps", dial, 40, out=tmp_path, **settings)
    a = RunFolder(tmp_path).read_policy().arrays
    hidden = np.maximum(a["params/hidden_0/kernel"] + a["params/hidden_0/bias"][:, None], 0)
    pushes = (hidden @ a["params/mean/kernel"]).ravel() + a["params/mean/bias"].ravel()
    assert_allclose(a["regions"], [[-0.8, 0.8], [-0.8, 0], [0, 0.8]])
    assert_allclose(pushes[1:], [-0.4, 0.4], atol=0.25)
    assert log(tmp_path)[0]["frames"] == 3 * 4 * 16 * 4  # one batch, not two


def test_the_base_of_esnps_is_plain_maml_and_vmapping_models_only_changes_rounding(
    dial, small, tmp_path
):
    jaxsaerl.meta_train("maml", dial, 2, out=tmp_path / "maml", **small)
    for chunk in (4, 12):
        jaxsaerl.meta_train(
            "esnps", dial, 2, out=tmp_path / str(chunk), depth=1, chunk=chunk, **small
        )
    assert_array_equal(weights(tmp_path / "maml")[0], weights(tmp_path / "4")[0])
    returns = [log(tmp_path / name)[-1]["model_returns"] for name in ("4", "12")]
    assert_allclose(*returns, rtol=0.02)


def test_warm_specialists_start_as_their_parents_and_stopping_changes_nothing(
    dial, small, dial_run, tmp_path
):
    def train(name, **more):
        settings = small | {"depth": 2, "warm_start": 2, "start_from": dial_run, "max_kl": 1e-4}
        settings["chunk"] = 4  # a model at a time, so that one program serves every level
        return jaxsaerl.meta_train("esnps", dial, 4, out=tmp_path / name, **settings, **more)

    train("whole")
    models = weights(tmp_path / "whole")
    assert_array_equal(models[0], weights(dial_run)[0])
    apart = np.linalg.norm(models[:, None] - models, axis=-1)
    cold = np.linalg.norm(weights(dial_run)[1] - models[0])
    assert all(0 < apart[j, (j - 1) // 2] < cold / 4 for j in range(1, 7))
    assert [line["models"] for line in log(tmp_path / "whole")] == [[1, 2]] * 2 + [[3, 4, 5, 6]] * 2

    assert not train("broken", max_seconds=1e-9)["finished"]
    with pytest.raises(jaxsaerl.InputError, match=r"not yet trained them all.*resume"):
        jaxsaerl.meta_test(tmp_path / "broken", tasks=dial, method="esnps")
    with pytest.raises(jaxsaerl.InputError, match="is your own code"):
        jaxsaerl.resume(tmp_path / "broken")
    train("broken", resume_if_exists=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_resume_is_exact_on_mujoco_with_two_inner_steps(tmp_path):
    settings = {"physics": "mujoco", "meta_batch": 2, "rollouts": 2, "hidden": 4, "inner_steps": 2}
    settings |= {"hide_position": True}
    for name, iterations in (("whole", 3), ("extended", 1)):
        jaxsaerl.meta_train("maml", "ant_direction", iterations, out=tmp_path / name, **settings)
    jaxsaerl.resume(tmp_path / "extended", iterations=3)
    assert_same_run(tmp_path / "whole", tmp_path / "extended")
    settings |= {"start_from": tmp_path / "whole", "out": tmp_path / "next"}
    for other, fix in (
        ({"velocity_scale": 1}, r"Add --velocity-scale 0\.1"),
        ({"hide_position": False}, "Add --hide-position"),
    ):
        with pytest.raises(jaxsaerl.InputError, match=fix):
            jaxsaerl.meta_train("maml", "ant-velocity", 1, **settings | other)


def test_starting_from_a_run_builds_one_algorithm_and_resuming_needs_no_source(
    dial, small, dial_run, tmp_path, monkeypatch
):
    source = shutil.copytree(dial_run, tmp_path / "source")
    settings = small | {"start_from": source, "out": tmp_path / "run", "resume_if_exists": True}
    monkeypatch.setattr(Sampler, "within_memory", Mock(wraps=Sampler.within_memory))
    jaxsaerl.meta_train("maml", dial, 1, **settings)
    assert Sampler.within_memory.call_count == 1
    shutil.rmtree(source)
    assert jaxsaerl.meta_train("maml", dial, 1, **settings)["finished"]


def test_a_family_whose_every_episode_blows_up_is_an_error(dial, small, tmp_path):
    family = replace(dial, reward=lambda goal, outcome, action: jnp.nan * goal)
    with pytest.raises(jaxsaerl.RunError, match="every episode of dial blew up"):
        jaxsaerl.meta_train("maml", family, 1, out=tmp_path, **small)


def test_when_all_rewards_tie_the_log_says_so_and_the_policy_stays(dial, small, tmp_path):
    family = replace(dial, reward=lambda goal, outcome, action: goal)
    settings = small | {"depth": 2, "warm_start": 1, "chunk": 4, "initial_std": 0.25}
    jaxsaerl.meta_train("esnps", family, 4, out=tmp_path, base_iterations=1, **settings)
    lines = log(tmp_path)
    # Warm starts train the base, then each level, and then all.
    assert [line["models"] for line in lines] == [[0], [1, 2], [3, 4, 5, 6], [*range(7)]]
    assert [line["failed_line_searches"] for line in lines] == [1, 2, 4, 7]
    assert_allclose([line["action_std"] for line in lines], 0.25, 1e-6)
    # With no learning to blur it, every level is seen to be a copy of its parents.
    assert_array_equal(weights(tmp_path), weights(tmp_path)[[0] * 7])


@pytest.mark.parametrize(
    ("given", "batch", "spread", "bound"),
    [
        ({"tasks": "cheetah-velocity"}, 40, 1, 0.01),
        ({"tasks": "ant-direction"}, 10, 0.4, 0.05),
        ({"tasks": "ant-velocity", "initial_std": 1.0}, 10, 1, 0.05),
    ],
)
def test_only_the_ant_departs_from_the_original_settings(given, batch, spread, bound):
    maml = meta.checked("maml", given | {"iterations": 1})[2]
    assert (maml.meta_batch, maml.initial_std, maml.max_kl) == (batch, spread, bound)


def test_a_stratified_batch_has_a_goal_in_each_slice_of_each_models_region(dial, small, tmp_path):
    def reset(key, goal):
        jax.debug.callback(lambda goal: goals.append(float(goal)), goal)
        return dial.simulator.reset(key)

    goals, family = [], replace(dial, simulator=replace(dial.simulator, reset=reset))
    settings = small | {"depth": 1, "stratified": True, "rollouts": 1, "inner_steps": 0}
    jaxsaerl.meta_train("esnps", family, 1, out=tmp_path, normalise_observations=False, **settings)
    lows, widths = np.array([[-0.8], [-0.8], [0]]), np.array([[0.4], [0.2], [0.2]])
    assert_array_equal((np.reshape(goals[:12], (3, 4)) - lows) // widths, [[0, 1, 2, 3]] * 3)
    family = replace(dial, sample=lambda key, box: box[0])
    with pytest.raises(jaxsaerl.InputError, match="Leave out --stratified"):
        jaxsaerl.meta_train("esnps", family, 1, out=tmp_path / "own", **settings)


def test_a_family_may_have_its_own_sampler_and_split(dial, small, tmp_path):
    family = replace(
        dial,
        goals=[1, 1, 1, 1],  # which of four settings are possible
        sample=lambda key, on: jax.random.choice(key, jnp.array([-9, -3, 3, 9.0]), p=on / on.sum()),
        split=lambda on: (on * [1, 0, 0, 1], on * [0, 1, 1, 0]),
    )
    jaxsaerl.meta_train("esnps", family, 1, depth=1, out=tmp_path, **small)
    assert_allclose(log(tmp_path)[0]["model_returns"][1:], [-4 * 9, -4 * 3], atol=3)


@pytest.mark.slow
def test_resume_is_exact_after_a_kill(tmp_path):
    def command(name):
        options = "--tasks navigation --iterations 40 --meta-batch 4 --hidden 16 --depth 2"
        options += " --warm-start 10 --checkpoint-seconds 0.01"
        program = [sys.executable, "-m", "jaxsaerl", "meta-train", "esnps"]
        return [*program, *options.split(), "--out", str(tmp_path / name)]

    root, metrics = Path(jaxsaerl.__file__).parents[1], tmp_path / "killed" / "metrics.jsonl"
    subprocess.run(command("whole"), check=True, cwd=root)
    with subprocess.Popen(command("killed"), cwd=root) as process:
        while process.poll() is None and not (
            metrics.exists() and metrics.read_text().count("\n") > 24
        ):
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed" / "summary.json").exists()
    jaxsaerl.resume(tmp_path / "killed")
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.slow
def test_a_policy_trained_on_brax_resumes_and_plays_on_mujoco(tmp_path):
    settings = {"meta_batch": 2, "rollouts": 2, "hidden": 4}
    for name, iterations in (("whole", 2), ("extended", 1)):
        jaxsaerl.meta_train("maml", "ant-velocity", iterations, out=tmp_path / name, **settings)
    jaxsaerl.resume(tmp_path / "extended", iterations=2)
    assert_same_run(tmp_path / "whole", tmp_path / "extended")
    result = jaxsaerl.meta_test(tmp_path / "whole", physics="mujoco", test_tasks=2, steps=1)
    assert (result["physics"], result["pipeline"]) == ("mujoco", None)
    assert np.max(result["task_measures"]["contact_cost"]) > 0
