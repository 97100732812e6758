"""Many seeds in one process."""

import json

import numpy as np
import pytest
from folders import metrics, results

import jaxsaerl
from jaxsaerl.runtime.loops import Blocks

TINY = {"hidden": [], "max_episode_frames": 30, "test_episodes": 2}
PENDULUM = {"algorithm": "pe-fcps-ncs", "env": "Pendulum-v1", "frames": 4000, "phase": 3, **TINY}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    jaxsaerl.train(**PENDULUM, seed=2, out=(folder := tmp_path_factory.mktemp("alone")))
    return folder


def test_seeds_in_turn_are_the_runs_that_they_would_be_alone(alone, tmp_path):
    lines = []
    result = jaxsaerl.train(
        **PENDULUM, seeds="1-2", out=tmp_path, callback=lines.append, tensorboard=True
    )
    assert [run["folder"] for run in result["runs"]] == [str(tmp_path / f"seed{n}") for n in (1, 2)]
    assert results(tmp_path / "seed2") == results(alone) != results(tmp_path / "seed1")
    assert (tmp_path / "seed2/config.json").read_text() == (alone / "config.json").read_text()
    logged = map(json.loads, (tmp_path / "seed2/metrics.jsonl").read_text().splitlines())
    assert [line for line in lines if line["seed"] == 2] == [{"seed": 2, **x} for x in logged]
    (events,) = (tmp_path / "seed2/tensorboard").iterdir()
    assert np.float32(lines[-1]["test_return"]).tobytes() in events.read_bytes()
    with pytest.raises(jaxsaerl.InputError, match="seed2 already holds a run"):
        jaxsaerl.train(**PENDULUM, seeds="3,2", out=tmp_path)
    assert not (tmp_path / "seed3").exists()


@pytest.mark.parametrize("vmap", [False, True])
def test_seeds_at_once_agree_with_it_though_one_is_ahead(alone, vmap, tmp_path, monkeypatch):
    monkeypatch.setattr(Blocks, "vectorises", lambda _: vmap)
    jaxsaerl.train(**PENDULUM, seed=1, out=tmp_path / "seed1", max_seconds=1e-6)
    jaxsaerl.train(**PENDULUM, seeds=[1, 2], seeds_at_once=2, out=tmp_path, resume_if_exists=True)
    first, second = ([line["returns"] for line in metrics(tmp_path / f"seed{n}")] for n in (1, 2))
    np.testing.assert_allclose(second, [line["returns"] for line in metrics(alone)], rtol=1e-3)
    assert len(first) == len(second) and first != second
    assert vmap or results(tmp_path / "seed2") == results(alone)


def test_pooled_seeds_that_train_together_change_nothing(tmp_path):
    settings = {"env": "mujoco:Hopper-v4", "frames": 500, "population": 4, **TINY}
    jaxsaerl.train("ces", **settings, seeds="0-2", seeds_at_once=3, out=tmp_path / "all")
    jaxsaerl.train("ces", **settings, seed=1, out=tmp_path / "one")
    assert results(tmp_path / "all/seed1") == results(tmp_path / "one")
