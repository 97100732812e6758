"""Runs that each released format wrote. Never write these folders again: migrate instead."""

import json
import shutil
from pathlib import Path

import pytest
from folders import metrics

import jaxsaerl

SAVED = Path(__file__).parent / "saved_runs"


def test_an_evolution_run_of_format_1_evaluates_and_resumes(tmp_path):
    folder = shutil.copytree(SAVED / "1-evolution", tmp_path / "run")
    summary, before = json.loads((folder / "summary.json").read_text()), metrics(folder)
    assert jaxsaerl.evaluate(folder)["mean"] == pytest.approx(summary["test_return"], rel=0.05)
    jaxsaerl.resume(folder, frames=summary["frames"] + 1)
    *old, new = metrics(folder)
    assert old == before and new["best_return"] >= before[-1]["best_return"] > 100


def test_a_meta_run_of_format_1_adapts_and_resumes(tmp_path):
    folder = shutil.copytree(SAVED / "1-meta", tmp_path / "run")
    summary, before = json.loads((folder / "summary.json").read_text()), metrics(folder)
    assert jaxsaerl.adapt(folder, goal=(0.3, -0.2)).gradient_steps > 0
    resumed = jaxsaerl.resume(folder, iterations=summary["steps"] + 1)
    assert metrics(folder)[:-1] == before and resumed["frames"] > summary["frames"]
