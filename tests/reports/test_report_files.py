"""The files of a report, the folder that they go to, and the command."""

import os
import re
import subprocess
import sys
from html import escape
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image
from synthetic import (
    ENV,
    column,
    page,
    write_floors,
    write_json,
    write_meta_test,
    write_run,
    write_study,
)

from jaxsaerl import InputError, report
from jaxsaerl.cli.commands import report as command
from jaxsaerl.reports import figures as drawing
from jaxsaerl.reports.figures import Chart, Line, Plot

NAMES = ["=1+1", r"_a<b>&c 5% $\nope$|[x]"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_baseline_is_drawn_and_named():
    line = drawing.Line("ours", np.arange(2), np.ones((3, 2)), 0)
    plot = drawing.Plot("x", "y", [line], [(name, i) for i, name in enumerate("abcde")])
    (legend,) = drawing.compose(drawing.Chart("name", "title", "", [plot])).legends
    assert [text.get_text() for text in legend.get_texts()] == ["ours", *"abcde"]


def test_names_stay_text_in_every_output(tmp_path, monkeypatch):
    drawn, compose = set(), drawing.compose

    def watched(figure):
        canvas = compose(figure)
        drawn.update(text.get_text() for text in canvas.findobj(Text))
        return canvas

    monkeypatch.setattr(drawing, "compose", watched)
    env = r"gymnasium:../<i>$\nope$"
    write_floors(write_run(tmp_path / "a", env=env))
    write_run(tmp_path / "b", (1, 2, 3), env=env)
    runs = [("a", NAMES[0], 0), ("b", NAMES[1], 0)]
    result = report(write_study(tmp_path, runs, title="<u>", note="# <u>"))
    folder, name = tmp_path / "report", "scores-gymnasium-i-nope"

    assert {*NAMES, env} <= drawn
    assert escape(NAMES[1]) in page(result)
    assert not re.search("<[biu]>", page(result) + (folder / "report.md").read_text("utf-8"))
    markdown = r"| \_a&lt;b&gt;&amp;c 5% \$\\nope\$\|\[x\] |"
    assert markdown in (folder / "report.md").read_text("utf-8")
    assert column(result, name, "Method")[:2] == ["'=1+1", NAMES[1]]
    latex = r"\_a\textless{}b\textgreater{}\&c 5\% \$\textbackslash{}nope\$\textbar{}{[}x{]} &"
    assert latex in (folder / f"tables/{name}.tex").read_text("utf-8")
    assert all(re.fullmatch(r"[a-z0-9-]+\.[a-z]+", path.name) for path in contents(folder))

    sources = re.findall(r'(?:src|href)="([^"]*)', page(result))
    assert all(source.startswith(("data:image/png", "#")) for source in sources)
    for picture in folder.glob("figures/*.png"):
        assert Image.open(picture).width > 700
        assert picture.with_suffix(".pdf").read_bytes().startswith(b"%PDF")


def test_meta_figures_are_drawn(tmp_path):
    run = write_run(tmp_path, (), tasks="navigation", finished=False)
    for sigma in (0.01, 0.1):
        write_meta_test(run / f"tests/{sigma}.json", "psne", [1, 2], sigma=sigma)
    names = {Path(file).name for file in report(run)["files"]}
    assert {"adaptation-navigation.png", "noise-navigation.pdf"} <= names


def test_a_figure_repeats_whatever_the_users_style():
    line = Line("one point", np.array([1.0]), np.array([[2], [np.nan], [np.nan]]), 0)
    figure = Chart("name", "title", "", [Plot("x", "y", [line])])
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        styled = drawing.draw(figure)
    assert styled == drawing.draw(figure)


def test_a_rerun_repeats_and_replaces_only_its_own_files(tmp_path, figures):
    for seed in range(3):
        write_run(tmp_path / f"a{seed}", (1, 2 + seed**2), seed=seed)
    write_run(tmp_path / "b", env="brax:ant")
    report(tmp_path)
    mine = tmp_path / "report/figures/mine.png"
    mine.write_text("mine")
    before = contents(tmp_path)
    report(tmp_path)
    assert contents(tmp_path) == before
    result = report(tmp_path / "a0", out=tmp_path / "report")
    index = tmp_path / "report/report-files.json"
    assert set(contents(tmp_path / "report")) == {*map(Path, result["files"]), mine, index}


def test_only_a_reports_kind_of_file_is_ever_removed(tmp_path, figures):
    run = write_run(tmp_path / "a")
    write_json(run / "report/report-files.json", {"files": ["../config.json"]})
    report(run)
    assert (run / "config.json").exists()


def test_environments_with_like_names_get_their_own_files(tmp_path, figures):
    write_run(tmp_path / "a", env="gymnasium:A_b")
    write_run(tmp_path / "b", env="gymnasium:a/B")
    report(tmp_path)
    assert {"curves-gymnasium-a-b", "curves-gymnasium-a-b-2"} <= set(figures)


def test_the_default_folder(tmp_path, monkeypatch, figures):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "out/a")
    write_run(tmp_path / "out/b", seed=1)
    write_study(tmp_path / "out", [("a", "A", 0)])
    assert report("out/a")["folder"] == "out/a/report"
    assert report("out/study-demo.json")["page"] == "out/report/report.html"
    assert report("out/a", "out/b")["folder"] == "report"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: DIR"),
        ("runs/b", "does not exist. Did you mean 'runs/a'"),
        ("other", "holds no runs"),
        ("newer", "Upgrade jaxsaerl"),
        ("other/config.json", "not a study's manifest"),
        ("runs --out other/config.json/x", "not a folder that can be written"),
        ("runs --out other", "report.md is in the way"),
        ("runs --out paper", "runs.csv is in the way"),
        ("runs --target nan", "must be a finite number"),
        ("runs --target cartpole=3", f"Did you mean '{ENV}'"),
        (f"runs --target 3 --target {ENV}=4", "two scores"),
        ("runs --target-from NCS", "Did you mean 'ncs'"),
        ("runs --target 3 --target-from ncs", "Give one of them"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, monkeypatch, figures, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs/a")
    write_json(write_run(tmp_path / "newer") / "config.json", {"format_version": 99})
    for name in ("other/config.json", "other/report.md", "paper/tables/runs.csv"):
        write_json(tmp_path / name, {})
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=message) as error:
        command(arguments.split())
    assert "\n" not in str(error.value)
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize("target", ["-5", f"{ENV}=-5"])
def test_the_command_prints_the_page_and_the_warnings(tmp_path, capsys, figures, target):
    command([str(write_run(tmp_path, finished=False)), "--target", target])
    printed = capsys.readouterr()
    assert str(tmp_path / "report/report.html") in printed.out
    assert "1 unfinished" in printed.err
    assert column({"folder": tmp_path / "report"}, "target-gymnax-cartpole-v1", "Target") == ["-5"]


def test_reports_do_not_import_jax():
    code = "from jaxsaerl import report; import sys; sys.exit('jax' in sys.modules)"
    path = {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | path)
