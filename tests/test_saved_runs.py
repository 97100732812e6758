"""Runs that earlier code saved must open for ever. Never write these folders again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from folders import metrics

import jaxsaerl

SAVED = Path(__file__).parent / "saved_runs"


@pytest.mark.parametrize("name", ["evolution", "critic", "gaussian-process", "ces", "ppo", "a3c"])
def test_a_run_of_format_1_evaluates_and_resumes(name, tmp_path):
    folder = shutil.copytree(SAVED / f"1-{name}", tmp_path / "run")
    summary, before = json.loads((folder / "summary.json").read_text()), metrics(folder)
    assert jaxsaerl.evaluate(folder)["mean"] == pytest.approx(summary["test_return"], rel=0.05)
    policy = jaxsaerl.load_policy(folder)
    assert [policy(np.array([0, 0, 1, 1]) * lean) for lean in (-0.2, 0.2)] == [0, 1]
    # Training from nothing would score about 20.
    assert jaxsaerl.resume(folder, frames=summary["frames"] + 1)["test_return"] > 80
    assert metrics(folder)[:-1] == before


def test_a_meta_run_of_format_1_adapts_and_resumes(tmp_path):
    folder = shutil.copytree(SAVED / "1-meta", tmp_path / "run")
    summary, before = json.loads((folder / "summary.json").read_text()), metrics(folder)
    assert jaxsaerl.adapt(folder, goal=(0.3, -0.2)).gradient_steps > 0
    resumed = jaxsaerl.resume(folder, iterations=summary["steps"] + 1)
    assert metrics(folder)[:-1] == before and resumed["frames"] > summary["frames"]
