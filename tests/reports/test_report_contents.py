"""What a report says about runs, studies and meta-tests."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from synthetic import (
    ENV,
    column,
    page,
    table,
    write_floors,
    write_meta_test,
    write_run,
    write_study,
)

from jaxsaerl import report

pytestmark = pytest.mark.usefixtures("figures")
SCORES, TARGET = "scores-gymnax-cartpole-v1", "target-gymnax-cartpole-v1"


def cells(result, name, *headings):
    return [[row[heading] for heading in headings] for row in table(result, name)]


def test_real_runs_are_read(tmp_path):
    result = report(*Path(__file__).parents[1].glob("saved_runs/1-*/"), out=tmp_path)
    assert ["ppo", "500", "30720"] in cells(result, SCORES, "Method", "Mean", "Frames")
    assert float(column(result, "scores-navigation", "Mean")[0]) == pytest.approx(-147.3663)
    assert "Training return on gymnax:CartPole-v1" in page(result)
    assert "No meta-tests were found" in page(result)


def test_labels_name_only_what_differs_and_agree_across_environments(tmp_path):
    write_run(tmp_path / "a", search="ncs", population=6, threads=1)
    write_run(tmp_path / "b", search="ncs", population=6, threads=8, seed=1, test_every=5)
    write_run(tmp_path / "c", search="pgpe", population=64)
    write_run(tmp_path / "d", search="ncs", population=6, env="brax:hopper")
    write_run(tmp_path / "e", algorithm="ppo")
    assert cells(report(tmp_path), "runs", "Folder", "Method") == [
        ["a", "ncs search=ncs"],
        ["b", "ncs search=ncs"],
        ["c", "ncs search=pgpe"],
        ["e", "ppo"],
        ["d", "ncs search=ncs"],
    ]


def test_budgets_are_not_pooled_even_under_one_label(tmp_path):
    write_run(tmp_path / "a", frames=10_000_000)
    write_run(tmp_path / "b", frames=1_500_000, seed=1)
    write_study(tmp_path, [("a", "NCS", 0)], name="one")
    write_study(tmp_path, [("b", "NCS", 1)], name="two")
    result = report(tmp_path)
    assert column(result, SCORES, "Method") == ["NCS frames=10M", "NCS frames=1.5M"]
    assert "The budgets differ" in page(result)


def test_differing_protocols_are_named(tmp_path):
    write_run(tmp_path / "a", protocol={"gravity": 9.8})
    write_run(tmp_path / "b", protocol={"gravity": 1.6}, algorithm="ces", test_episodes=5)
    (warning,) = report(tmp_path)["warnings"]
    assert "gravity is 9.8 (ncs) or 1.6 (ces); test_episodes is 30 (ncs) or 5 (ces)" in warning


def test_a_run_is_counted_once(tmp_path):
    run = write_run(tmp_path / "runs/a")
    (tmp_path / "runs/link").symlink_to(tmp_path / "runs")
    shutil.copytree(run, tmp_path / "runs/copy")
    study = write_study(tmp_path, [("runs/a", "ncs", 0), ("runs/link/a", "Again", 0)])
    result = report(run, tmp_path, study, out=tmp_path / "out")
    assert cells(result, SCORES, "Method", "Seeds") == [["ncs", "1"]]
    assert "runs/copy repeats runs/a" in page(result)
    assert "also listed as Again" in page(result)


def test_no_seed_is_dropped_silently(tmp_path):
    write_run(tmp_path / "done")
    torn = write_run(tmp_path / "torn", (10, 20, 999), seed=1, finished=False) / "metrics.jsonl"
    torn.write_bytes(torn.read_bytes()[:-3])
    write_run(tmp_path / "young", (...,), seed=2, finished=False)
    write_run(tmp_path / "nan", (10, None), seed=3)
    (write_run(tmp_path / "broken", seed=4) / "config.json").write_text("{")
    names = ["done", "torn", "young", "nan", "broken", "absent"]
    runs = [("later", "Z", 0), *((name, "A", seed) for seed, name in enumerate(names))]
    result = report(write_study(tmp_path, runs))
    assert cells(result, SCORES, "Method", "Mean", "Seeds", "Note") == [
        ["Z", "", "0", "1 missing"],
        ["A", "25", "2", "1 unfinished, 1 unfinished and untested, 1 not finite, 2 missing"],
    ]
    for words in ("1 is unfinished at 2,000", "3 has no score", "4 cannot be", "5 has not started"):
        assert f"seed {words}" in page(result)
    assert str(tmp_path) not in page(result)


def test_a_study_that_has_not_begun_is_reported(tmp_path):
    study = write_study(tmp_path, [("a", "A", 0)], note="Soon.", report={"target_from": "A"})
    assert "Soon." in page(report(study))


def test_damage_inside_a_run_is_reported(tmp_path):
    run = write_run(tmp_path / "a")
    (run / "metrics.jsonl").write_bytes(b"\0\xff\n" + (run / "metrics.jsonl").read_bytes())
    (run / "summary.json").write_text("[]")
    (run / "floors.json").write_text("{}")
    text = page(report(run))
    assert all(words in text for words in ("damaged log", "damaged summary", "floors.json that"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [["27.2", "2", "3000", "6"], ["27.2", "0", "inf", "inf"]]),  # 2 + 0.9 * (30 - 2)
        ({"target": 15}, [["15", "2", "2500", "5"], ["15", "1", "inf", "inf"]]),
        ({"target": {ENV: 4}}, [["4", "2", "1000", "2"], ["4", "2", "1000", "2"]]),
        ({"target_from": "b"}, [["14", "2", "2500", "5"], ["14", "1", "inf", "inf"]]),
    ],
)
def test_frames_and_seconds_to_a_target(tmp_path, options, expected):
    write_floors(write_run(tmp_path / "0", (10, 20, 30), algorithm="a"))
    write_run(tmp_path / "1", (28, 5, 30), algorithm="a", seed=1)
    write_run(tmp_path / "2", (5, 29, 8), algorithm="b")
    write_run(tmp_path / "3", (5, 20, 20), algorithm="b", seed=1)
    result = report(tmp_path, **options)
    assert cells(result, TARGET, "Target", "Arrived", "Frames", "Seconds") == expected


def test_a_study_chooses_the_target_unless_the_user_does(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", (1, 2, 12))
    study = write_study(tmp_path, [("a", "A", 0), ("b", "B", 0)], report={"target_from": "B"})
    assert column(report(study), TARGET, "Target") == ["12", "12"]
    assert column(report(study, target_from="A"), TARGET, "Target") == ["30", "30"]


def test_scores_are_normalised_and_compared_across_environments(tmp_path):
    write_floors(write_run(tmp_path / "0", (5, 12), algorithm="a"))  # from 2 to 12
    write_run(tmp_path / "1", (5, 7), algorithm="b")
    write_run(tmp_path / "2", (100, 175), algorithm="a", env="brax:ant")  # from 100 to 200
    write_run(tmp_path / "3", (150, 200), algorithm="b", env="brax:ant")
    write_run(tmp_path / "4", (5, 6), algorithm="c")
    result = report(tmp_path)
    assert cells(result, "aggregate", "Method", "IQM") == [["a", "0.875"], ["b", "0.75"]]
    assert "lack of a score on every environment: c" in page(result)
    assert cells(result, "improvement", "X", "Y", "P(X > Y)", "Environments") == [
        ["a", "b", "0.5", "2"],
        ["a", "c", "1", "1"],
        ["b", "c", "1", "1"],
    ]


def test_many_labels_are_set_against_one_and_only_the_best_drawn(tmp_path, figures):
    for n in range(12):
        write_run(tmp_path / f"{n:02}", (0, n), algorithm=f"m{n}")
    result = report(tmp_path, target_from="m3")
    assert column(result, "improvement", "Y") == ["m3"] * 11
    lines = figures["curves-gymnax-cartpole-v1"].panels[0].lines
    assert [line.label for line in lines] == [f"m{n}" for n in range(2, 12)]


def test_a_whole_suite_gets_only_its_curves_drawn(tmp_path, figures):
    for n in range(21):
        write_run(tmp_path / str(n), env=f"brax:{n}")
    assert table(report(tmp_path), "target-brax-0")
    assert {name.split("-")[0] for name in figures} == {"aggregate", "curves"}


def test_a_curve_says_whether_it_is_of_tests(tmp_path, figures):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", (..., ..., 9), algorithm="ppo")
    report(tmp_path)
    by_frames, by_time = figures["curves-gymnax-cartpole-v1"].panels
    tests, training = by_frames.lines
    assert (tests.label, tests.band[0].tolist()) == ("ncs (test return)", [10, 20, 30])
    assert (training.label, training.band[0].tolist()) == ("ppo (training return)", [1, 2, 3])
    assert by_time.lines[0].x.tolist() == [2, 4, 6]


def test_surrogate_accuracy_weighs_seeds_equally(tmp_path, figures):
    write_run(tmp_path / "a", correlation=(None, None, 0.8))
    write_run(tmp_path / "b", correlation=(0.1, 0.2, 0.3), seed=1)
    rows = cells(report(tmp_path), "surrogate-gymnax-cartpole-v1", "Correlation", "Seeds")
    assert rows == [["0.5", "2"]]
    # Student's interval for these two seeds would reach from −2.6 to 3.7.
    figure = figures["surrogate-gymnax-cartpole-v1"]
    assert figure.panels[0].lines[0].band[1:, -1].tolist() == [-1, 1]


def test_published_scores_stand_only_beside_the_real_game(tmp_path):
    write_run(tmp_path / "a", env="atari:Freeway")
    write_run(tmp_path / "b", env="gymnax:Freeway-MinAtar")
    result = report(tmp_path)
    rows = cells(result, "scores-atari-freeway", "Method", "Mean", "Frames", "Note")
    assert ["OpenAI ES (published)", "31", "1000000000", "Salimans et al. 2017"] in rows
    assert column(result, "scores-gymnax-freeway-minatar", "Method") == ["ncs"]


def test_floors_are_measured_once_and_only_on_request(tmp_path, monkeypatch):
    measured = []

    def measure(folder, parts):
        measured.append(folder.name)
        write_floors(folder)

    monkeypatch.setitem(sys.modules, "jaxsaerl.runs.baselines", SimpleNamespace(measure=measure))
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", seed=1)
    write_run(tmp_path / "c", tasks="navigation")
    assert "Add --floors" in page(report(tmp_path))
    assert not measured
    report(tmp_path, floors=True)
    assert cells(report(tmp_path, floors=True), SCORES, "Method", "Mean", "Note")[1:] == [
        ["Random play", "2", "2 episodes"],
        ["Best constant action", "7", "action 1, 2 episodes"],
    ]
    assert measured == ["a"]


def test_floors_that_are_asked_for_and_cannot_be_measured_give_a_warning(tmp_path):
    write_run(tmp_path / "a", env="custom:tank:Tank")
    assert report(tmp_path)["warnings"] == []
    (warning,) = report(tmp_path, floors=True)["warnings"]
    assert warning.startswith("custom:tank:Tank: Random play") and "them failed" in warning


def test_meta_tests_are_pooled_over_training_seeds(tmp_path, figures):
    for seed in (0, 1):
        run = write_run(tmp_path / str(seed), algorithm="esnps", tasks="navigation", seed=seed)
        write_meta_test(run / "tests/a.json", "maml", [0, 10 + 2 * seed])
        for alpha, last in ((None, 30), (0.1, 20), (1.0, 5)):
            write_meta_test(run / f"tests/e{alpha}.json", "esnps", [0, last + seed], alpha=alpha)
    result = report(tmp_path)
    rows = cells(result, "adaptation-navigation", "Method", "Return", "Step 1", "Seeds")
    assert rows[0] == ["maml", "fresh rollouts", "11", "2"]
    assert ["esnps alpha=auto", "as selected", "32.5", "2"] in rows
    steps = figures["adaptation-navigation"].panels[0]
    assert [line.label for line in steps.lines] == ["maml", "esnps alpha=auto"]
    noise = figures["noise-navigation"].panels[0]
    assert (noise.scale, noise.levels) == ("log", [("maml", 11)])
    assert (noise.lines[0].x.tolist(), noise.lines[0].band[0].tolist()) == ([0.1, 1], [20.5, 5.5])


def test_a_study_labels_its_meta_tests_and_owns_up_to_missing_ones(tmp_path):
    run = write_run(tmp_path / "a", tasks="navigation")
    write_meta_test(run / "low.json", "psne", [1, 5], sigma=0.1)
    write_meta_test(run / "high.json", "psne", [1, None], sigma=1)
    (run / "junk.json").write_text("{}")
    tests = [{"label": n.title(), "file": f"{n}.json"} for n in ("low", "high", "junk", "late")]
    entry = {"folder": "a", "label": "A", "env": "navigation", "seed": 0, "tests": tests}
    result = report(write_study(tmp_path, [entry]))
    rows = cells(result, "adaptation-navigation", "Method", "Step 1 low", "Step 1 high")
    assert rows[:2] == [["Low", "4", "6"], ["High", "", ""]]  # One seed: the tasks' interval.
    assert column(result, "noise-navigation", "Level") == ["0.1", "1"]
    assert "Junk is not what" in page(result)
    assert "Late has not been run" in page(result)
