"""The statistics of the savings benchmark, and its page against the recorded curves."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("saving_report")


def runs(*curves):
    return [{"frames": [0, 10, 20, 40], "returns": returns} for returns in curves]


def test_a_run_arrives_when_it_reaches_the_target_and_stays(report):
    curves = runs([9, 9, 9, 9], [0, 9, 0, 5], [0, 9, 9, 4], [0, 0, 9, None])
    assert report.arrivals(curves, 5).tolist() == [10, 40, np.inf, np.inf]
    assert report.capped(curves, 5).tolist() == [10, 40, 40, 40]


def test_the_target_is_nine_tenths_of_the_way(report):
    assert report.target_of(runs([-100, 0, 0, -10], [-120, 0, 0, -10])) == pytest.approx(-20)


def test_a_saving_is_a_ratio_of_medians_in_which_failures_count(report):
    peer = np.full(5, 100.0)
    assert report.Saving.of(peer, np.array([5, 10, 20, np.inf, np.inf])) == (5, 0, 20)
    assert report.Saving.of(peer, np.array([5, 10, np.inf, np.inf, np.inf])).ratio == 0


def test_the_pages_figures_follow_from_the_recorded_curves(report, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(report, "FIGURES", tmp_path)
    report.main()
    figure = r"−?[\d.]+ ± [\d.]*\d|[\d.]+ \([\d.]+ to [\w.]+\)|[\d,]+k \(\d of \d\)"
    page = (ROOT / "docs/savings.md").read_text().partition("## Atari")[0]
    stated = set(re.findall(figure, page))
    assert len(stated) > 50
    assert not stated - set(re.findall(figure, capsys.readouterr().out))
