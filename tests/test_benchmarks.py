"""The benchmarks' scripts and studies, and the tables that they write into the results page."""

import ast
import csv
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

import jaxsaerl

ROOT = Path(__file__).parent.parent
STUDY = """envs = "CartPole-v1"
seeds = "0-1"
variants = [{ label = "Mine", algorithms = "ces" }]

[settings]
frames = 1
population = 4
test_episodes = 3
normalise_observations = false
compress_observations = false
"""


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("benchmarks/studies/*.toml")), ids=lambda x: x.stem
)
def test_a_benchmarks_study_is_valid_and_in_the_index(path, tmp_path):
    assert jaxsaerl.study(path, out=tmp_path, dry_run=True)["runs"]
    assert f"studies/{path.name}" in (ROOT / "benchmarks/README.md").read_text()


def public_names():
    for name in jaxsaerl.__all__:
        yield f"jaxsaerl.{name}"
        inner = getattr(getattr(jaxsaerl, name), "__all__", ())
        yield from (f"jaxsaerl.{name}.{x}" for x in inner)


def names_used(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node).replace(".", "").isidentifier():
            yield ast.unparse(node)


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda x: x.stem)
def test_a_script_imports_and_keeps_to_the_public_interface(path):
    import_module(path.stem)
    assert path.name in (ROOT / "benchmarks/README.md").read_text()
    if path.stem not in ("brax_speed", "contenders", "launches", "low_rank"):
        assert {x for x in names_used(path) if x.startswith("jaxsaerl.")} <= set(public_names())


def test_a_studys_rows_are_its_finished_runs_and_its_reports_baselines(tmp_path):
    (file := tmp_path / "mine.toml").write_text(STUDY)
    jaxsaerl.study(file, out=tmp_path, part="1/2")
    jaxsaerl.report(tmp_path / "study-mine.json", floors=True)
    (run,) = import_module("run_files").finished_runs(tmp_path, "mine")
    rows = {row["algorithm"]: row["test_return"] for row in import_module("record").rows_of(run)}
    (scores,) = tmp_path.glob("report/tables/scores-*.csv")
    shown = {x["Method"]: float(x["Mean"]) for x in csv.DictReader(scores.read_text().splitlines())}
    assert rows.keys() == {"Mine", "Random play", "Best constant action"}
    assert rows == pytest.approx(shown)

    # The peers' network is the one that trained.
    with np.load(run.path / "policy.npz") as saved:
        arrays = unflatten_dict({k: saved[k] for k in saved if k.startswith("params/")}, sep="/")
    seen = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
    actions = import_module("networks").mlp(2).apply(arrays, seen).argmax(axis=1)
    assert actions.tolist() == jaxsaerl.load_policy(run.path).batch(seen).tolist()


PROGRAM = """%fused (a: f32[]) -> f32[] {
  ROOT %n = f32[] negate(%a)
}
%one (a: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  ROOT %f = f32[] fusion(%a), kind=kLoop, calls=%fused
}
%two (a: f32[]) -> f32[] {
  %c = f32[] copy(%a)
  ROOT %g = (f32[], s8[4]{0}) custom-call(%c), custom_call_target="gemm"
}
%block (a: f32[]) -> f32[] {
  ROOT %w = f32[] while(%a), condition=%one, body=%two, config={"known_trip_count":{"n":"16"}}
}
ENTRY %main (a: f32[]) -> f32[] {
  %if = f32[] conditional(%a, %a, %a), branch_computations={%one, %two}
  %play = f32[] while(%if), condition=%one, body=%block
  ROOT %t = (f32[]) tuple(%play)
}"""


def test_launches_are_counted_through_loops_and_the_dearest_branch():
    blocks_of = import_module("launches").blocks_of
    step = blocks_of(PROGRAM, episode_steps=40)
    assert (step.launches, step.exact) == (2 + 3 * (1 + 16 * 2), True)
    step = blocks_of(PROGRAM.replace("body=%block", "body=%two"), episode_steps=40)
    assert (step.launches, step.exact) == (2 + 1 + 2, False)


def test_a_run_that_falls_short_of_its_target_counts_against_us():
    def seeds(*seconds):
        runs = ({"cpu": abs(x), "reached": x > 0} for x in seconds)
        return {str(seed): {"cold": run} for seed, run in enumerate(runs)}

    timing = import_module("time_to_return")
    runs = {"ours a": seeds(-1, -2, 3), "ours b": seeds(9, 7, 8), "sbx": seeds(-5, -6, 2)}
    assert timing.fastest(runs, "cold", ours=True) == (8, "ours b")
    assert timing.fastest(runs, "cold", ours=False) == (5, "sbx")
    assert [timing.allowed_seconds(runs, x, 2, "cold") for x in ("ours c", "rejax")] == [9, 6]


@pytest.mark.slow
def test_a_timed_run_ends_at_its_first_check_that_reaches_the_target(tmp_path):
    timing = import_module("time_to_return")
    entries = {"ours ces": (1000, 40, {"population": 4, "max_episode_frames": 5, "episodes": 1})}
    for target, frames in ((-1000, 40), (1, 1000)):
        task = timing.Task("Pendulum-v1", target, 2, entries)
        run = timing.timed("", task, "ours ces", 0, 1000, str(tmp_path))
        assert (run["frames"], run["reached"]) == (frames, target < 0) and run["cpu"] > 0


def test_a_peers_turns_are_left_out_of_the_timed_steps():
    populations = []

    def peer(settings):
        populations.append(settings["population"])
        time.sleep(0.5)

    run = {"env": "envpool:Pendulum-v1", "frames": "1M", "max_episode_frames": 5, "population": 2}
    lines = import_module("common").timed_steps("ces", 2, peer, warm=2, **run, episodes=1)
    assert [(x["step"], x["spent"]["frames"]) for x in lines] == [(3, 10), (4, 10)]
    assert populations == [2, 2]
    assert 0 < lines[1]["spent"]["seconds"] < 0.5


def test_saerl_stands_beside_its_peer_and_the_published_returns_of_the_same_task():
    rows = [
        {"env": "mujoco:Ant-v4", "algorithm": name, "test_return": x}
        | {"frames": 100_000, "population_share": x / 200}
        for name, own in {"saerl": [20, 40], "evosax": [10, 12]}.items()
        for x in own
    ]
    (line,) = import_module("shares").table(rows)[1:]
    assert line == ["Ant", "100k", "30.0 (20.0 to 40.0)", "15%", "11.0", *line[5:8], "", ""]
    assert line[5:8] == ["747", "2,299", "3,942"]


def test_an_ablation_stands_beside_the_defaults_with_the_same_seeds():
    def rows(name, *returns):
        row = {"env": "mujoco:Ant-v4", "algorithm": name}
        return [row | {"seed": seed, "test_return": x} for seed, x in enumerate(returns)]

    peers = rows("saerl", 20, 40, 900) + rows("sac", 5, 5)
    assert import_module("shares").ablation(rows("No learner", 10, 12), peers) == [
        ["", "Ant"],
        ["The defaults", "30.0 (20.0 to 40.0)"],
        ["No learner", "11.0 (10.0 to 12.0)"],
    ]


def test_a_grid_has_one_number_for_one_seed_and_only_the_tasks_asked_for():
    rows = scored(("dqn", 1, 1), ("dqn", 1, 5), ("Random play", 0, -2))
    rows += [rows[0] | {"env": "b"}, rows[0] | {"env": "c", "algorithm": "sac"}]
    titles = {"b": "B", "unplayed": "U", "gymnax:Pong": "Pong"}
    assert import_module("shares").grid(rows, titles) == [
        ["", "B", "Pong"],
        ["`dqn`", "1.00", "3.00 (1.00 to 5.00)"],
        ["Random play", "", "-2.00"],
    ]


def test_a_difference_of_methods_is_paired_and_bold_only_beyond_its_interval():
    adapting = import_module("adapting")
    returns = dict.fromkeys(adapting.METHODS, "0 100 200") | {"esnps": "9 110 211"}
    rows = [
        dict.fromkeys(adapting.COLUMNS, "1")
        | {"env": "ant-velocity", "algorithm": name, "seed": "1", "task_returns": own}
        for name, own in (returns | {"psne": "10 110 210"}).items()
    ]
    cells = {line[0]: line[2] for line in adapting.table(rows)}
    # Both differences have a deviation of 1, and Student's t is 4.303.
    assert (cells["ESNPS − MAML"], cells["ESNPS − PSNE"]) == ("**10.0 ± 2.48**", "0 ± 2.48")
    assert not adapting.by_family(rows[1:])


def test_with_several_training_seeds_an_interval_is_over_those_that_are_complete():
    adapting = import_module("adapting")
    returns = dict.fromkeys(adapting.METHODS, (0, 100, 200)) | {"esnps": (9, 110, 211, 9999)}
    rows = [
        dict.fromkeys(adapting.COLUMNS, "1 2")
        | {"env": "ant-velocity", "algorithm": name, "seed": seed, "returns": f"0 {last}"}
        for name, own in returns.items()
        for seed, last in enumerate(own)
    ]
    cells = {line[0]: line[2] for line in adapting.table(rows)}
    assert (cells["MAML"], cells["ESNPS − MAML"]) == ("100.0 ± 248.4", "**10.0 ± 2.48**")
    half = adapting.by_family(rows)["ant-velocity"]["maml"]["intervals"]
    assert half == pytest.approx([0, 248.4], abs=0.1)


def test_the_recorded_tables_are_those_on_the_results_page():
    page = (ROOT / "docs/results.md").read_text()
    assert import_module("record").with_tables(page) == page
    assert "| 129.5 (92.9) |" in page
    assert import_module("record").with_tables(page.replace("129.5 (", "99.9 (")) == page


def scored(*rows):
    keys = ("algorithm", "frames", "test_return")
    return [dict(zip(keys, row, strict=True)) | {"env": "gymnax:Pong"} for row in rows]


def test_a_saving_has_each_sides_own_frames_and_seeds():
    rows = scored(
        ("evosax", 2e6, 5), ("Random play", 0, -1), ("pe-saerl", 1e5, 2), ("pe-saerl", 3e5, 6)
    ) + scored(("Best constant action", 0, 1))
    assert import_module("shares").savings(rows)[1:] == [
        ["Pong", "-1.00", "1.00", "200k", "4.00 (2.00 to 6.00)", "2M", "5.00"]
    ]


def test_a_variants_gain_is_over_the_maml_of_the_variant_named():
    returns = {"Warm: ESNPS": "9 110 211", "Cold: MAML": "0 100 200", "Cold: PSNE": "-1 100 201"}
    rows = [
        {"algorithm": label, "step_episodes": "0 20", "task_returns": own}
        for label, own in returns.items()
    ]
    columns = {"Warm": (rows, "Warm", "Cold"), "Cold": (rows, "Cold", "Cold")}
    assert import_module("adapting").gains(columns) == [
        ["", "Episodes", "Warm", "Cold"],
        ["ESNPS", "20", "**10.0 ± 2.48**", ""],
        ["PSNE", "20", "", "0 ± 2.48"],
    ]


def test_the_papers_table_marks_stalling_and_its_figure_times_a_lasting_arrival():
    paper = import_module("paper")

    def run(method, length, *returns):
        log = [
            {"frames": 1e6 * i + 900, "seconds": 120 * i, "test_return": x}
            for i, x in enumerate(returns, 1)
        ]
        row = {"env": "atari:Bowling", "algorithm": method, "episode_frames": length}
        return row | {"test_return": returns[-1], "curve": paper.curve([{"frames": 1}, *log])}

    rows = [run("Random play", 8000, 20), run("NCS", 24_000, 10, 50, 50, 50)]
    rows.append(run("PE-FCPS-NCS", 24_001, 60, 40, 70, 99))
    column = [line[3] for line in paper.table3(rows, [run("pe-fcps-ncs", 8000, 120)])]
    assert column[:2] + column[-4:] == [
        *("Bowling", "20.0", "Not run (25.0)", "50.0 (64.5)", "99.0† (92.9)", "120.0")
    ]
    assert paper.figure3(rows)[1:] == [["Bowling", "50.0", "2M, 4 min", "3M, 6 min"]]


def test_the_surrogates_worth_is_paired_over_the_seeds_that_have_both_runs():
    returns = {"PE-FCPS-NCS": (9, 110, 211, 999), "No surrogate": (0, 100, 200)}
    rows = [
        {"algorithm": name, "seed": seed, "curve": f"1e6:1:0 2e6:2:{seed} 3.01e6:3:{last}"}
        for name, own in returns.items()
        for seed, last in enumerate(own)
    ]
    assert import_module("paper").worth(rows)[1:] == [
        ["2M", "1.00 (0 to 2.00)", "1.00 (0 to 2.00)", "0 ± 0"],
        ["3M", "110.0 (9.00 to 211.0)", "100.0 (0 to 200.0)", "10.0 ± 2.48"],
    ]
