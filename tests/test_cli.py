"""The command line: what it prints, and what it refuses."""

import json
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.runs.progress import Progress
from jaxsaerl.runtime import memory
from jaxsaerl.settings.algorithms import ALGORITHMS
from jaxsaerl.settings.fields import flag

TRAIN = "train pe-fcps-ncs --env CartPole-v1 --frames 1k"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "give a command"),
        ("trian", "Did you mean 'train'"),
        ("train pe-fcps --env Pong --frames 1", "Did you mean 'pe-fcps-ncs'"),
        ("train ncs --env atari:Freway --frames 1", "Did you mean 'atari:Freeway'"),
        ("train ncs --env Pong", "--frames"),
        ("train ncs --env Pong --frames -5M", "--frames must be"),
        ("train ncs --env Pong --frames 1 --decoding literal", "needs an embedding"),
        (f"{TRAIN} --network lstm", "'lstm'. Choose from"),
        ("train ncs --env Zzqx --frames 1", "'Zzqx'. `jaxsaerl list WORD`"),
        (f"{TRAIN} --candidates 1e9", "at most 100,000"),
        (f"{TRAIN} --population 100k", "at most 20,000"),
        (f"{TRAIN} --populaton 4", "Did you mean '--population'"),
        (f"{TRAIN} --surrogate fuzy", "Did you mean 'fuzzy'"),
        (f"{TRAIN} --population 1", "at least 2"),
        (f"{TRAIN} --network nature-cnn", "Use mlp"),
        (f"{TRAIN} --hidden 1M 1M", "GB of memory"),
        (f"{TRAIN} --code-size 2B", "GB of memory"),
        (f"{TRAIN} --test-episodes 2B", "lower --test-episodes"),
        ("train ncs --env Pong --frames 1 --population 20k", "lower --population"),
        ("resume nowhere", "nowhere is not a run: it does not exist"),
        ("resume ~no-such-user/x", "does not exist"),
        (f"{TRAIN} --out=", "name is empty"),
        ("evaluate .", "it has no config.json"),
        ("evaluate . --episodes 0", "--episodes must be"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, cause, capsys, tmp_path):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert cause in err and err.count("\n") == 1
    assert not out and not list(tmp_path.iterdir())


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf"])
def test_no_setting_takes_a_number_that_makes_no_sense(value, capsys):
    may_be_zero = {"seed", "sticky_actions", "initial_range", "diversity_weight"}
    may_be_zero |= {"surrogate_generations", "optimism", "discount", "target_noise"}
    may_be_zero |= {"validation_episodes", "stall_frames", "n_step"}
    may_be_zero |= {"population_share", "random_frames", "final_epsilon"}
    signed = {"stop_at", "target_entropy"} if value in ("0", "-1") else set()
    for algorithm in ("saerl", "pe-saerl"):
        every = (
            field for group in ALGORITHMS[algorithm].config.groups() for field in fields(group)
        )
        names = {field.name for field in every if field.type not in (bool, bool | None)}
        names -= {"env", "start_from", *signed}
        for name in names - (may_be_zero if value == "0" else set()):
            assert main([*TRAIN.replace("pe-fcps-ncs", algorithm).split(), flag(name), value]) == 2
            assert flag(name) in capsys.readouterr().err


def test_an_out_that_is_a_file_is_left_alone(capsys, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert main([*TRAIN.split(), "--out", "notes"]) == 2
    assert "cannot write a run in notes" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "mine"


def test_train_resume_and_evaluate(capsys, tmp_path):
    assert main([*TRAIN.split(), "--surrogate", "none", "--test_episodes=4"]) == 0
    out, err = capsys.readouterr()
    folder = "runs/pe-fcps-ncs-gymnax-CartPole-v1-seed0"
    assert "test return" in out and folder in out and "left" in err
    assert main(["resume", folder, "--frames", "500"]) == 2
    assert main(["resume", folder, "--iterations", "5"]) == 2
    assert main(["resume", folder[:-1]]) == 2
    assert f"Did you mean '{folder}'" in capsys.readouterr().err
    assert main(["evaluate", folder, "--episodes", "4", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    summary = json.loads((tmp_path / folder / "summary.json").read_text())
    assert result["mean"] == sum(result["returns"]) / 4 == summary["test_return"]


def test_list_names_everything_on_offer(capsys):
    assert main(["list"]) == 0
    names = {name for own in jaxsaerl.available().values() for name in own}
    assert {"pe-fcps-ncs", "literal", "atari:Freeway"} < names <= {*capsys.readouterr().out.split()}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithms_help_starts_with_its_common_options(algorithm, capsys):
    assert main(["train", algorithm, "--help"]) == 0
    text = capsys.readouterr().out
    head, _, rest = text.partition("\noptions:")
    common, every = (re.findall(r"^  (--[\w-]+)", x, re.MULTILINE) for x in (head, rest))
    assert head.count("\n") < 24 and max(map(len, head.splitlines()[3:])) <= 80
    assert common[:2] == ["--env", "--frames"] and 8 <= len(common) == len({*common}) <= 12
    assert {*common} < {*every}
    learns = algorithm in ("saerl", "sac", "dqn", "ppo", "a3c")
    assert ("--learning-rate" in common) == learns
    assert ("--population" in common) == (algorithm == "saerl" or not learns)
    assert not re.search(r"\bformat \d|\bolde?r? runs?", " ".join(text.split()))


def test_a_folder_may_have_an_algorithms_name(capsys):
    assert main(["meta-train", "maml", "--start-from", "goal-search", "--help"]) == 0
    assert "--meta-batch" in capsys.readouterr().out


@pytest.mark.parametrize("algorithm", ["goal-search", "maml", "esnps"])
def test_meta_trainings_help_starts_with_its_common_options(algorithm, capsys):
    assert main(["meta-train", algorithm, "--help"]) == 0
    head, _, rest = capsys.readouterr().out.partition("\noptions:")
    common, every = (re.findall(r"^  (--[\w-]+)", x, re.MULTILINE) for x in (head, rest))
    assert common[:2] == ["--tasks", "--frames" if algorithm == "goal-search" else "--iterations"]
    assert 8 <= len(common) <= 12 and {*common} < {*every}


@pytest.mark.parametrize(
    "command", ["--help", "train --help", "list", "train ncs --env Pung --frames 1", "resume x"]
)
def test_help_and_typing_errors_import_no_jax(command):
    script = (
        "import sys; from jaxsaerl.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    )
    arguments = [sys.executable, "-c", script, *command.split()]
    modules = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()
    assert "jaxsaerl.base.errors" in modules and not {"jax", "envpool"} & {*modules}


@pytest.mark.parametrize("place", ["log", "terminal", "notebook"])
def test_progress_shows_the_rate_and_the_time_left(place, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    with Progress("frames", 100_000) as progress:
        progress.update({"step": 3, "frames": 25_000, "seconds": 10.0, "return_mean": 7.0}, 1e9)
    out, err = capsys.readouterr()
    assert "25k frames  2.5k/s  0:00:30 left  mean 7.0" in err and not out
    assert ("███░" in err) == (place != "log")


@pytest.mark.parametrize(
    "limits",
    [
        {
            "membership": "0::/job/step",
            "job/memory.max": "1000",
            "job/step/memory.max": "max",
            "cpu.max": "50000 100000",
        },
        {
            "membership": "2:memory:/job\n1:cpu:/job",
            "memory/job/memory.limit_in_bytes": "1000",
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "cpu/job/cpu.cfs_quota_us": "50000",
            "cpu/job/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_a_containers_limits_bound_memory_and_cores(limits, tmp_path, monkeypatch):
    for name, text in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    assert (memory.host_bytes(), memory.usable_cores()) == (1000, 1)


def test_quiet_hides_all_progress_and_only_for_that_call(tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setattr("jaxsaerl.runs.signals._NOTICE_SECONDS", 0.01)
    small = {"frames": 1, "hidden": [], "test_episodes": 1, "max_episode_frames": 5}
    jaxsaerl.train("ncs", env="CartPole-v1", out="run", quiet=True, **small)
    (tmp_path / "s.toml").write_text(
        'algorithms = "ncs"\nenvs = "CartPole-v1"\n[settings]\n'
        + "\n".join(f"{name} = {value}" for name, value in small.items())
    )
    assert main(["study", "s.toml", "--quiet"]) == 0
    out, err = capsys.readouterr()
    assert "1 finished" in out and not err and not caplog.text
    jaxsaerl.resume("run", frames=200)
    assert "frames" in capsys.readouterr().err


def test_evaluate_and_render_can_sample_a_policys_actions(tmp_path, capsys):
    run = Path(__file__).parent / "saved_runs/2-ppo"
    assert main(["evaluate", str(run), "--episodes", "6", "--sample-actions", "--json"]) == 0
    sampled = json.loads(capsys.readouterr().out)["returns"]
    assert sampled != jaxsaerl.evaluate(run, episodes=6)["returns"]
    film = jaxsaerl.render(run, out="a.gif", episode=5, max_frames=2, sample_actions=True)
    assert film["returns"] == sampled[5:]
    with pytest.raises(jaxsaerl.InputError, match="needs discrete actions"):
        jaxsaerl.evaluate(run.with_name("2-sac"), sample_actions=True)
