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


FIGURE = r"−?[\d.]+ ± [\d.]*\d|[\d.]+ \([\d.]+ to [\w.]+\)|(?:[\d,]+k|never) \(\d of \d\)"


def figures(rows):
    return [found for row in rows if (found := re.findall(FIGURE, row))]


def test_each_of_the_pages_cells_follows_from_the_recorded_curves(
    report, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(report, "FIGURES", tmp_path)
    report.main()
    printed = capsys.readouterr().out.splitlines()

    def rows(pattern):
        return figures(line for line in printed if re.match(rf"\| {pattern}", line))

    page = (ROOT / "docs/results.md").read_text().partition("## What a surrogate saves")[2]
    page = page.partition("### The critic on Atari")[0]
    tables = [figures(text.splitlines()) for text in re.findall(r"(?m)(?:^\|.*\n)+", page)]
    finals, savings, parts, screen, spoiled = filter(None, tables)
    assert finals == rows(r"\w+ \| \[")[:6]
    tasks = ("Pendulum", "Breakout", "Swimmer", "MountainCar", "Hopper")
    assert savings == [rows(rf"{task} \| \S+ \| population")[0] for task in tasks]
    assert parts == rows("{")
    changes = (
        "Base",
        "One critic",
        "More",
        "1-step",
        "No target",
        "A quarter",
        "Obs",
        "8 sur",
        "64",
    )
    assert screen == [[*rows(f"Pendulum . {x}")[0], *rows(f"Swimmer . {x}")[0]] for x in changes]
    # The page has the ratios in the other order, and leaves out those of a run to itself.
    expected = [
        [*row[:2], *(row[:1:-1] if index % 3 else ())]
        for index, row in enumerate(rows(r"\w+ \| [a-z ]+ \| (plain|noise|flip) \|"))
    ]
    # Two cells say "as above".
    assert [expected[row].pop(0) for row in (6, 9)] == [row[1] for row in rows(r"Swimmer \| \[")]
    assert spoiled == expected
