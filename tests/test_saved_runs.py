"""Runs that earlier code saved must open for ever. Never write these folders again."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from folders import contents, metrics

import jaxsaerl
from jaxsaerl.base import files
from jaxsaerl.runs import checkpoint, job, migrate
from jaxsaerl.runs.checkpoint import to_arrays
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.meta import TaskSettings

SAVED = Path(__file__).parent / "saved_runs"
NAMES = ["evolution", "critic", "gaussian-process", "ces", "ppo", "a3c"]
ALL = sorted(x.parent.name for x in SAVED.glob("*/config.json") if x.parent.name != "2-gymnasium")


# saerl's rules for its turns are gone. Its replay and parents are laid out anew, which
# test_format_2.py checks.
OF_TURNS = r"^due/|^ledger/(rate|actor|credit|far_behind|risen)|/store/|/parents"


@pytest.fixture
def copy(request, tmp_path):
    return shutil.copytree(SAVED / f"1-{request.param}", tmp_path / "run")


def newest(folder):
    return files.read_arrays(max(folder.glob("checkpoints/*.npz")))[1]


@pytest.mark.parametrize("name", ALL)
def test_every_saved_array_reaches_the_resumed_state(name, tmp_path):
    copy = shutil.copytree(SAVED / name, tmp_path / "run")
    config, saved = RunFolder(copy).read_config(), newest(copy)
    first = job.prepare(config["algorithm"], config["settings"]).init(jax.random.key(0))
    restored = to_arrays(checkpoint.restore(RunFolder(copy), first)[0])
    values = [np.asarray(array).tobytes() for array in restored.values()]
    for key, array in saved.items():
        if name.startswith("2-saerl") and re.search(OF_TURNS, key):
            continue
        if "store/rows" in key:  # The buffer has been cut to what the budget can fill.
            (kept,) = (x for k, x in restored.items() if k.endswith(key[key.index("store") :]))
            kept = kept / 255 if array.dtype == np.float16 else kept
            np.testing.assert_array_equal(kept, array[: len(kept)], key)
            assert not array[len(kept) :].any()
        elif re.search(r"/params/\w+_\d|/statistics/", key):  # Now a part of one vector.
            assert any(array.tobytes() in value for value in values), key
        elif not key.endswith("reward_power"):
            assert array.tobytes() in values, key


@pytest.mark.parametrize("copy", NAMES, indirect=True)
def test_a_run_of_format_1_evaluates_and_takes_the_steps_that_its_release_took(copy, request):
    summary, before = json.loads((copy / "summary.json").read_text()), metrics(copy)
    untouched, name = contents(copy), request.node.callspec.params["copy"]
    assert jaxsaerl.evaluate(copy)["mean"] == pytest.approx(summary["test_return"], rel=0.05)
    policy = jaxsaerl.load_policy(copy)
    assert [policy(np.array([0, 0, 1, 1]) * lean) for lean in (-0.2, 0.2)] == [0, 1]
    assert contents(copy) == untouched
    saved = newest(copy)
    # Training from nothing would score about 20.
    assert jaxsaerl.resume(copy, frames=summary["frames"] + 1)["test_return"] > 80
    assert metrics(copy)[:-1] == before
    # Optimisers and replay buffers count on from where they were.
    counters = ("optimiser/count", "optimiser/0/count", "surrogate/steps", "experience/steps")
    old, new = (
        sorted(x[key] for key in x if key.endswith((*counters, "segments")))
        for x in (saved, newest(copy))
    )
    assert len(old) == len(new) and all(b > a > 0 for a, b in zip(old, new, strict=True))
    released = json.loads((SAVED / "1-next-step.json").read_text())[name]
    for key, value in released.items():
        # A3C plays between its updates, which amplifies rounding: the release's own loss varies by
        # 11% with the CPU and the compiler's flags.
        within = 0.2 if (name, key) == ("a3c", "value_loss") else 0.02
        np.testing.assert_allclose(
            np.float64(metrics(copy)[-1][key]), np.float64(value), within, 1e-4, err_msg=key
        )


@pytest.mark.parametrize("copy", ["meta"], indirect=True)
def test_a_meta_run_of_format_1_adapts_and_resumes(copy):
    summary, before = json.loads((copy / "summary.json").read_text()), metrics(copy)
    assert jaxsaerl.adapt(copy, goal=(0.3, -0.2)).gradient_steps > 0
    resumed = jaxsaerl.resume(copy, iterations=summary["steps"] + 1)
    assert metrics(copy)[:-1] == before and resumed["frames"] > summary["frames"]


@pytest.mark.parametrize(
    ("tasks", "pipeline", "substeps"),
    [
        ("ant-velocity", "generalized", 2),
        ("ant-direction", "mjx", 2),
        ("ant-velocity", "spring", 4),
    ],
)
def test_an_ant_of_format_1_keeps_the_steps_of_its_physics(tasks, pipeline, substeps):
    config = json.loads((SAVED / "1-meta/config.json").read_text())
    config["settings"] |= {"tasks": tasks, "physics": "brax", "pipeline": pipeline}
    assert TaskSettings.pick(config["settings"]).resolve().substeps == 4
    assert TaskSettings.pick(migrate.config(config)["settings"]).resolve().substeps == substeps


@pytest.mark.parametrize("copy", ["evolution"], indirect=True)
def test_a_run_whose_defaults_have_changed_since_is_resumed_and_not_repeated(copy):
    config = json.loads((copy / "config.json").read_text())
    config["settings"] |= {
        "episodes": 2,
        "initial_range": 5.0,
    }  # As if these had been the defaults.
    files.write_json(copy / "config.json", config)
    command = {"env": "CartPole-v1", "frames": 70_000, "hidden": [4], "out": copy}
    command |= {name: config["settings"][name] for name in ("code_size", "archive_size", "seed")}
    with pytest.raises(jaxsaerl.InputError, match="use `jaxsaerl resume`"):
        jaxsaerl.train("pe-fcps-ncs", **command, resume_if_exists=True)
    assert jaxsaerl.resume(copy, frames=70_000)["frames"] >= 70_000
    last = metrics(copy)[-1]
    assert last["member_frames"] == [2 * mean for mean in last["returns"]]


@pytest.mark.parametrize("copy", ["meta"], indirect=True)
def test_a_meta_run_keeps_its_own_values_of_the_defaults_that_follow_the_family(copy):
    config = json.loads((copy / "config.json").read_text())
    config["settings"] |= {"max_kl": 0.02, "initial_std": 0.7}  # As if they were the defaults.
    files.write_json(copy / "config.json", config)
    assert jaxsaerl.resume(copy, iterations=3)["steps"] == 3
    kept = RunFolder(copy).read_config()["settings"]
    assert (kept["meta_batch"], kept["rollouts"], kept["max_kl"]) == (2, 2, 0.02)


@pytest.mark.parametrize("name", NAMES)
def test_a_migrated_run_has_every_setting_that_a_new_one_resolves(name):
    """Or a report would tell its seeds from those that were added since."""
    released = json.loads((SAVED / f"1-{name}/config.json").read_text())
    migrated = migrate.config(released)
    assert migrated["settings"] == job.prepare(migrated["algorithm"], migrated["settings"]).settings


def test_an_atari_run_of_format_1_keeps_its_own_protocol():
    config = json.loads((SAVED / "1-evolution/config.json").read_text())
    config["settings"] |= {"env": "atari:Pong", "network": "nature-cnn", "lookahead": 7}
    settings = migrate.config(config)["settings"]
    assert (settings["stall_frames"], settings["validation_episodes"]) == (0, 0)
    config["settings"] |= {"env": "custom:Mine", "surrogate": "critic", "population": 64}
    own = migrate.config(config)["settings"]
    assert (own["env_format"], own["channels_first"], own["envs_a_batch"]) == (1, False, 66 * 3)
    assert (settings["n_step"], settings["activation"], settings["episodes"]) == (7, "relu", 3)


@pytest.mark.parametrize("copy", ["ppo"], indirect=True)
def test_ppo_of_format_1_on_a_pool_saved_no_episodes_and_resumes_with_new_ones(copy):
    config, (path,) = json.loads((copy / "config.json").read_text()), copy.glob("checkpoints/*")
    config["settings"] |= {"env": "gymnasium:CartPole-v1", "test_episodes": 3}
    files.write_json(copy / "config.json", config)
    header, arrays = files.read_arrays(path)
    files.write_arrays(path, header, {k: v for k, v in arrays.items() if "games" not in k})
    assert jaxsaerl.resume(copy, frames=header["position"]["frames"] + 1)["test_return"] > 80
