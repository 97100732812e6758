"""Studies: their files, their grids, and running them."""

import codecs
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from folders import contents
from hypothesis import given
from hypothesis import strategies as st

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.settings.run import parse_seeds

STUDY = """title = "Tést <b>"
algorithms = "ces"
envs = ["CartPole-v1"]
seeds = "0-2"

[settings]
frames = 300
max-episode-frames = 20
hidden = []
test_episodes = 2
population = [4, 8]
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(text, tmp_path, **options):
    (tmp_path / "s.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return jaxsaerl.study("s.toml", dry_run=True, **options)["runs"]


def test_lists_are_axes_and_a_dry_run_writes_nothing(tmp_path):
    runs = listed(STUDY.replace("hidden = []", "hidden = [[], [8, 8]]"), tmp_path)
    assert len({run["folder"] for run in runs}) == len(runs) == 12
    assert runs[-1]["label"] == "ces hidden=[8, 8] population=8"
    assert [path.name for path in tmp_path.iterdir()] == ["s.toml"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_from_windows_reads_as_a_clean_one(encoding, tmp_path):
    data = STUDY.replace("\n", "\r\n").encode(encoding)
    assert listed(data, tmp_path) == listed(STUDY, tmp_path)
    assert listed(codecs.BOM_UTF16_BE + STUDY.encode("utf-16-be"), tmp_path) == listed(
        data, tmp_path
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[settings]", "[settings]\ntest_every = 100k", 'needs quotes. Write "100k"'),
        # Newer Pythons refuse so long a key themselves.
        pytest.param(
            "[settings]", "[settings]\n" + "a." * 3000 + "a = 1", "(nested|1000 parts)", id="deep"
        ),
        pytest.param("[settings]", "[settings]\nchunk = " + "9" * 5000, "not valid", id="long"),
        pytest.param("[settings]", "[settings]\nchunk = 0x" + "f" * 5000, "64 bits", id="hex"),
        ("seeds =", "seds =", "line 4: unknown key 'seds'. Did you mean 'seeds'"),
        (
            "population",
            "populaton",
            "line 11: unknown setting 'populaton'. Did you mean 'population'",
        ),
        ("CartPole-v1", "CartPoll-v1", "line 3: unknown environment .*'gymnax:CartPole-v1'"),
        ('"ces"', '["ces", "pop"]', "line 2: unknown algorithm 'pop'. Did you mean 'ppo'"),
        ('"ces"', '"ppo"', "--population is for saerl"),
        ("[4, 8]", "[4, 1]", "line 11: --population must be"),
        ("[4, 8]", "[]", "empty list"),
        ("[4, 8]", "[4, 4]", "both called"),
        ("[4, 8]", "[4, 8", "not valid TOML"),
        ("frames = 300", "frames =\u00a0300", "column 9.* the no-break space"),
        ('"ces"', "“ces”", "line 2.* the left double quotation mark"),
        ("[settings]", "```toml\n[settings]", "That line is '```toml'"),
        ("[4, 8]", "2026-01-01", "--population must be"),
        ("frames = 300", "", "--frames is required"),
        ("frames = 300", "seed = 1", "Use the key seeds"),
        ('"0-2"', '"0-60000"', "120,002 runs"),
        ('"0-2"', '"0-4000000000"', "more than 100,000"),
        ('"0-2"', '"2-0"', "backward"),
        ("hidden = []", 'network = "nature-cnn"', "Use mlp"),
        ("hidden = []", 'search = "cma-es"\nembedding = "none"\nhidden = [99, 99]', "holds a"),
        ("hidden = []", 'network = "nowhere:Net"', "no module 'nowhere'"),
        ("[settings]", "variants = 3\n[settings]", "'variants' must be a list of tables"),
        ("[settings]", "[[variants]]\nlable = 1\n[settings]", r"line 7, in variants\[1\].*'label'"),
        ("[settings]", '[[variants]]\nstart_from = "a"\n[settings]', "no earlier variant .* 'a'"),
        ("[4, 8]", '4\n[[variants]]\n[[variants]]\nseeds = 7\nstart_from = "ces"', "no seed 7"),
        ("[4, 8]", '4\nstart_from = "x"\n[[variants]]\nstart_from = "ces"', "Keep one"),
        ("[settings]", "[scales.papr]\n[settings]", "Did you mean 'paper'"),
        ("[settings]", 'report = {target_from = "x"}\n[settings]', "unknown label 'x'"),
    ],
)
def test_a_mistake_is_placed_before_anything_is_written(old, new, cause, tmp_path, capsys):
    (tmp_path / "s.toml").write_text(STUDY.replace(old, new))
    assert main(["study", "s.toml"]) == 2
    error = capsys.readouterr().err
    assert re.search(f"s.toml.*{cause}", error) and error.count("\n") == 1
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("pe-saerl-table", "Did you mean 'pe-saerl-table3'"),
        ("none.toml", "cannot read"),
        ("pe-saerl-table3 --part 0/2", "from 1 to n"),
        ("pe-saerl-table3 --scale big", "unknown --scale"),
    ],
)
def test_a_wrong_command_is_refused(command, cause, capsys):
    assert main(["study", *command.split()]) == 2
    assert cause in capsys.readouterr().err


@given(st.sets(st.integers(0, 2**32 - 3), min_size=1, max_size=5))
def test_seeds_read_the_same_as_text_and_as_numbers(seeds):
    first, *others = sorted(seeds, reverse=True)
    text = ", ".join([f"{first}-{first + 2}", *map(str, others)])
    assert parse_seeds(text) == parse_seeds([*range(first, first + 3), *others])
    assert parse_seeds(text)[:3] == [first, first + 1, first + 2]


@pytest.mark.parametrize("count", [1, 4, 7])
def test_the_parts_hold_every_run_once(count, tmp_path):
    parts = [listed(STUDY, tmp_path, part=f"{i + 1}/{count}") for i in range(count)]
    whole = [run["folder"] for run in listed(STUDY, tmp_path)]
    assert sorted(run["folder"] for part in parts for run in part) == sorted(whole)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def at_paper_scale(name):
    return jaxsaerl.study(name, scale="paper", out="out", dry_run=True)["runs"]


def test_the_paper_scale_has_the_papers_protocols():
    table, candidates = at_paper_scale("pe-saerl-table3"), at_paper_scale("pe-saerl-figure4")
    budgets = {"a3c": 4e7, "ppo": 4e7, "ces": 1e8, "ncs": 1e8, "pe-fcps-ncs": 1e8}
    assert Counter((run["algorithm"], run["frames"]) for run in table) == dict.fromkeys(
        budgets.items(), 15
    )
    games = {f"atari:{game}" for game in ("BeamRider", "Bowling", "Freeway")}
    assert {run["env"] for run in table} == games | {"atari:Alien", "atari:DoubleDunk"}
    assert {(run["env"], run["frames"]) for run in at_paper_scale("pe-saerl-figure3")} == {
        (game, 1e7) for game in games
    }
    assert {run["settings"]["candidates"] for run in candidates} == {3, 5, 10, 100}
    # Three candidates are the table's own runs.
    assert len({run["folder"] for run in table} & {run["folder"] for run in candidates}) == 9
    assert len(at_paper_scale("pe-saerl-ablation")) == 3 * 3 * 5 * 3
    # 15 models, 500 iterations, 40 tasks, 20 or 40 rollouts before and after a step, 200 steps.
    assert [run["frames"] for run in at_paper_scale("esnps-figure2")] == [2.4e9] * 3 + [4.8e9]
    assert {"ESNPS alpha=1.0", "PSNE sigma=0.005"} < {*at_paper_scale("esnps-figure3")[0]["tests"]}


def test_a_flat_list_is_one_value_of_any_setting_that_is_a_list(tmp_path):
    text = 'algorithms = "sac"\nenvs = "Pendulum-v1"\n[settings]\nframes = 1\ncritic_hidden = '
    for value, wanted in {"[8, 4]": [[8, 4]], "[[8, 4], [2]]": [[8, 4], [2]]}.items():
        runs = listed(text + value, tmp_path)
        assert [run["settings"]["critic_hidden"] for run in runs] == wanted


def test_a_setting_must_be_read_by_one_of_the_runs_that_are_given_it(tmp_path):
    text = (
        'envs = "CartPole-v1"\n[settings]\nframes = 1\n{}\n[[variants]]\nalgorithms = "ces"\n{}\n'
    )
    text += '[[variants]]\nalgorithms = "ncs"'
    assert len(listed(text.format("epoch = 2", ""), tmp_path)) == 2
    with pytest.raises(jaxsaerl.InputError, match=r"line 7, in variants\[1\]: no run .* --epoch"):
        listed(text.format("", "settings = {epoch = 2}"), tmp_path)


def test_runs_that_stop_at_different_returns_are_different_runs(tmp_path):
    runs = listed(STUDY.replace("[4, 8]", "4\nstop_at = [10, 20]"), tmp_path)
    assert len({run["folder"] for run in runs}) == 6


@pytest.fixture
def old_study(tmp_path):
    """A study of an earlier release, and a function that lists its runs of ncs as they are now."""
    folder = shutil.copytree(Path(__file__).parent / "saved_runs/2-study", tmp_path / "old")

    def runs_of_ncs():
        runs = jaxsaerl.study(folder / "small.toml", out=folder, dry_run=True)["runs"]
        return [run for run in runs if run["algorithm"] == "ncs"]

    return folder, runs_of_ncs


def edit_configs(folder, part, **values):
    """As if the runs had been trained when these were the defaults."""
    for path in folder.glob("*/*/*/config.json"):
        config = json.loads(path.read_text())
        config[part] |= values
        path.write_text(json.dumps(config))


@pytest.mark.parametrize("then", [{"epoch": 7}, {"max_episode_frames": 200}, {"episodes": 5}])
def test_old_runs_are_reused_only_while_their_defaults_hold(then, old_study):
    folder, runs_of_ncs = old_study
    before = runs_of_ncs()
    assert all(run["finished"] for run in before)
    edit_configs(folder, "settings", **then)
    after = runs_of_ncs()
    assert not any(run["finished"] for run in after)
    Path(before[0]["folder"]).parent.rename(Path(after[0]["folder"]).parent)
    with pytest.raises(jaxsaerl.InputError, match="and the study now means"):
        runs_of_ncs()


def test_an_old_study_goes_on_with_its_unfinished_run(old_study):
    folder, runs_of_ncs = old_study
    Path(runs_of_ncs()[0]["folder"], "summary.json").unlink()
    result = jaxsaerl.study(folder / "small.toml", out=folder, part="1/4")
    assert not result["failures"] and result["runs"][0]["finished"]
    assert len(list(folder.glob("*/ncs-*"))) == 1


def test_runs_are_not_reused_once_their_environment_has_changed(old_study):
    folder, runs_of_ncs = old_study
    edit_configs(folder, "protocol", gravity=5.0)
    with pytest.raises(jaxsaerl.InputError, match=r"had gravity 5\.0, and now has 9\.8"):
        runs_of_ncs()


def test_a_study_skips_what_is_done_resumes_what_is_not_and_outlives_a_failure(tmp_path, capsys):
    (tmp_path / "s.toml").write_text(STUDY.replace("[4, 8]", "4\ntest_every = 1"))

    def crash(line):
        if line["seed"] == 1:
            raise ConnectionError("the tracker is down")

    result = jaxsaerl.study("s.toml", out="out", callback=crash)
    folders = [tmp_path / run["folder"] for run in result["runs"]]
    assert [run["finished"] for run in result["runs"]] == [True, False, True]
    assert [failure["error"] for failure in result["failures"]] == ["the tracker is down"]
    floors = json.loads((folders[0] / "floors.json").read_text())
    assert all(7 <= x <= 12 for held in floors["constant"] for x in held["returns"])

    before, seen = contents(folders[0]), []
    result = jaxsaerl.study("s.toml", out="out", callback=seen.append)
    assert all(run["finished"] for run in result["runs"]) and contents(folders[0]) == before
    assert {line["seed"] for line in seen} == {1} and seen[0]["step"] == 2
    assert "Tést &lt;b&gt;" in (tmp_path / result["report"]).read_text()

    for folder in folders[:2]:
        (folder / "summary.json").unlink()
    (folders[0] / "config.json").write_text("{")
    assert main(["study", "s.toml", "--out", "out"]) == 1
    assert (
        "1 of the runs failed" in capsys.readouterr().err and (folders[1] / "summary.json").exists()
    )


def test_each_run_starts_from_the_earlier_variants_run_with_its_seed(tmp_path):
    variants = '4\n[[variants]]\n[[variants]]\nlabel = "more"\nseeds = "1-2"\nstart_from = "ces"'
    (tmp_path / "s.toml").write_text(STUDY.replace("[4, 8]", variants))
    (later,) = jaxsaerl.study("s.toml", out="out", part="5/5")["runs"]
    runs = jaxsaerl.study("s.toml", out="out", dry_run=True)["runs"]
    assert [run["finished"] for run in runs] == [False, False, True, False, True]
    config = json.loads((tmp_path / later["folder"] / "config.json").read_text())
    assert config["settings"]["start_from"] == str(tmp_path / runs[2]["folder"])
    assert later["seed"] == runs[2]["seed"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        'algorithms = ["saerl", "sac", "ppo", "pe-saerl"]\nenvs = "Pendulum-v1"\n'
        "settings = {frames = 1, hidden = [4], max_episode_frames = 5, test_episodes = 1}\n"
        'report = {floors = false}\n[[variants]]\n[[variants]]\nlabel = "more"\n'
        'algorithms = "ncs"\nstart_from = "sac"',
        'tasks = "navigation"\ntests = [{test_tasks = 2}]\n'
        '[[variants]]\nalgorithms = "goal-search"\n'
        'settings = {frames = 1, hidden = [4]}\n[[variants]]\nalgorithms = "maml"\n'
        'start_from = "goal-search"\nsettings = {iterations = 1, meta_batch = 2, rollouts = 2}',
    ],
    ids=["train", "meta-train"],
)
def test_a_finished_study_knows_its_runs_again_even_once_it_has_moved(text, tmp_path):
    (tmp_path / "s.toml").write_text(text)
    assert not jaxsaerl.study("s.toml", out="out")["failures"]
    (tmp_path / "out").rename(tmp_path / "moved")
    assert all(run["finished"] for run in listed(text, tmp_path, out="moved"))


@pytest.mark.slow
@pytest.mark.parametrize("paper", ["pe-saerl", "esnps", "learners", "saerl", "goal"])
def test_every_built_in_study_runs_at_the_smoke_scale(paper, tmp_path):
    names = jaxsaerl.available()["studies"]
    kinds = {"pe-saerl", "esnps", "learners", "saerl", "goal"}
    assert {name.rsplit("-", 1)[0] for name in names} == kinds
    for name in (name for name in names if name.startswith(paper)):
        result = jaxsaerl.study(name, scale="smoke", out="out")
        assert not result["failures"] and all(run["finished"] for run in result["runs"])
        page = (tmp_path / result["report"]).read_text()
        assert all(run["label"] in page for run in result["runs"]) and "<img" in page
