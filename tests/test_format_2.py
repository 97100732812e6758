"""Runs that dc4bbe7 saved must open for ever. Never write tests/saved_runs/2-* again.

2-results.json holds what that release got from them: a test's returns, and the test return after
resuming to a larger budget.
"""

import json
import shutil
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from folders import contents, metrics

import jaxsaerl
from jaxsaerl.learner.networks import Statistics
from jaxsaerl.runs import checkpoint, migrate
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.job import prepare

SAVED = Path(__file__).parent / "saved_runs"
RELEASED = json.loads((SAVED / "2-results.json").read_text())
META_TESTS = {"goal-search": {}, "esnps": {"method": "esnps"}}
WITH_REPLAY = ["saerl", "saerl-pixels", "sac", "dqn", "pe-saerl", "goal-search"]


def copy_of(name, place):
    return shutil.copytree(SAVED / f"2-{name}", place)


def newest(folder):
    return max(folder.glob("checkpoints/*.npz"))


def updates(folder):
    """That each optimiser has made."""
    with np.load(newest(folder)) as saved:
        return sorted(saved[key] for key in saved if "optimiser" in key and key.endswith("count"))


@pytest.mark.parametrize("name", RELEASED)
def test_a_run_gives_the_returns_that_it_gave_then(name, tmp_path):
    run = copy_of(name, tmp_path / "run")
    untouched = contents(run)
    if name in META_TESTS:
        found = jaxsaerl.meta_test(run, test_tasks=2, **META_TESTS[name])
    else:
        found = jaxsaerl.evaluate(run, episodes=8)
    same = np.isclose(found["returns"], RELEASED[name]["returns"], rtol=0.02, atol=0.05)
    assert (~same).sum() <= 1  # Another CPU's rounding can topple a pole that barely stands.
    assert contents(run) == untouched


@pytest.mark.parametrize("name", RELEASED)
def test_a_run_keeps_its_log_and_what_it_had_learnt_when_it_goes_on(name, tmp_path):
    run, budget = copy_of(name, tmp_path / "run"), dict(RELEASED[name]["resumed"])
    before, then = metrics(run), budget.pop("test_return")
    counts = updates(run)
    resumed = jaxsaerl.resume(run, **budget)
    assert metrics(run)[: len(before)] == before and len(metrics(run)) > len(before)
    # Untrained, Pendulum has -1200, CartPole 20, Breakout 0.5 and navigation -40.
    assert resumed["finished"] and resumed["test_return"] > then - abs(then) / 2
    assert all(after > count for after, count in zip(updates(run), counts, strict=True))


def weights_after_more_steps(run, spoiled=None):
    """With the checkpoint's arrays whose keys hold `spoiled` made ten times as large."""
    with np.load(path := newest(run)) as saved:
        arrays, header = dict(saved), saved["header.json"]
    del arrays["header.json"]
    np.savez(path, **{k: 10 * v if spoiled and spoiled in k else v for k, v in arrays.items()})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("header.json", header)
    jaxsaerl.resume(run, frames=json.loads((run / "summary.json").read_text())["frames"] + 3000)
    with np.load(newest(run)) as after:
        return np.concatenate([after[key].ravel() for key in sorted(after) if "params" in key])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WITH_REPLAY, "ppo"])
def test_a_run_goes_on_with_its_own_optimiser_and_replay(name, tmp_path):
    usual = weights_after_more_steps(copy_of(name, tmp_path / "usual"))
    for number, part in enumerate(["/nu/", *["rows/observations"] * (name in WITH_REPLAY)]):
        spoiled = weights_after_more_steps(copy_of(name, tmp_path / str(number)), part)
        assert not np.array_equal(usual, spoiled), part


def test_a_study_is_reported_and_its_runs_go_on(tmp_path):
    study = copy_of("study", tmp_path / "study")
    report = jaxsaerl.report(study / "study-small.json")
    assert report["runs"] == 4 and not report["warnings"]
    table = Path(report["folder"], "tables/runs.csv").read_text()
    for run in sorted(study.glob("*/*/seed1")):
        summary, before = json.loads((run / "summary.json").read_text()), metrics(run)
        assert f"{summary['test_return']:.12g}" in table
        assert jaxsaerl.evaluate(run, episodes=4)["mean"] == pytest.approx(summary["test_return"])
        assert jaxsaerl.resume(run, frames=summary["frames"] + 1)["finished"]
        assert metrics(run)[:-1] == before


@pytest.mark.parametrize("name", ["saerl", "saerl-pixels"])
def test_saerl_goes_on_with_its_learner_replay_population_and_elite(name, tmp_path):
    run = copy_of(name, tmp_path / "run")
    algorithm = prepare("saerl", RunFolder(run).read_config()["settings"])
    state, _ = checkpoint.restore(RunFolder(run), algorithm.init(jax.random.key(0)))
    new, old = checkpoint.to_arrays(state), dict(np.load(newest(run)))
    learner, weights = algorithm.learning.learner, state.inner.learning.learner
    hidden = learner.critic.network.hidden

    def by_layers(path, array):
        name = jax.tree_util.keystr(path)
        if name.endswith("statistics"):
            return [[Statistics(*x) for x in each.reshape(len(hidden), 2, -1)] for each in array]
        if array.ndim == 2:
            return learner.critic.flat.nested(array)
        return learner.network.nested(array) if array.ndim else array

    if name == "saerl-pixels":  # dqn's state was its critic's.
        np.testing.assert_array_equal(weights.average, weights.critic.params[0])
        assert weights.updates == old["learning/learner/optimiser/0/count"] > 0
        weights = weights.critic
    layered = {"learning": {"learner": jax.tree.map_with_path(by_layers, weights)}}
    found = checkpoint.to_arrays(layered | {"population": state.inner.population})
    for key in [key for key in old if key.startswith(("learning/learner/", "population/space/"))]:
        np.testing.assert_array_equal(found[key], old[key])
    np.testing.assert_array_equal(algorithm.current_policy(state)[0], old["elite/holder/vector"])
    np.testing.assert_array_equal(new["inner/population/codes"][:2], old["population/parents"])

    def steps(arrays, store):
        """Each stored observation with the one that followed."""
        lanes, seen = len(arrays[f"{store}end"]), np.asarray(arrays[f"{store}rows/observations"])
        seen, acted = np.sign(seen) if seen.ndim > 2 else seen, arrays[f"{store}rows/acted"]
        length = len(seen) // lanes
        pairs = ((i, i // length * length + (i + 1) % length) for i in np.flatnonzero(acted))
        return {np.float32(seen[list(pair)]).tobytes() for pair in pairs}

    before = steps(old, "learning/experience/store/")
    after = steps(new, "inner/learning/experience/store/")
    assert after <= before and len(after) >= len(before) - 8 > 100


def test_an_open_n_step_does_not_take_a_newer_default():
    saved = json.loads((SAVED / "2-sac/config.json").read_bytes())
    saved["settings"] |= {"env": "envpool:PendulumSwingup-v1", "n_step": None}
    assert prepare("sac", migrate.config(saved)["settings"]).config.n_step == 0
