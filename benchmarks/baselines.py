"""What the baselines and low-rank noise learn on small tasks. See docs/results.md.

python benchmarks/baselines.py [--memory]

It goes on where it stopped. --memory also measures a generation of `ces` on Atari.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from common import RESULTS, save
from curves import Curves
from saving_report import column, estimate, final, row

SEEDS, TEST_EPISODES = range(5), 100
_OPEN_ES = {"surrogate": "none", "population": 64, "step_size": 0.1}
_CES = {"algorithm": "ces", "population": 256, "step_size": 0.1, "episodes": 2}
RUNS: list[tuple[str, int, dict[str, Any]]] = [
    ("CartPole-v1", 200_000, {"algorithm": "ppo"}),
    ("CartPole-v1", 500_000, {"algorithm": "a3c"}),
    ("Pendulum-v1", 500_000, {"algorithm": "ppo"}),
    ("Breakout-MinAtar", 500_000, _CES),
    ("Breakout-MinAtar", 500_000, _CES | {"rank": 1}),
    ("Breakout-MinAtar", 200_000, _OPEN_ES),
    ("Breakout-MinAtar", 200_000, _OPEN_ES | {"rank": 1}),
]


def train(folder: Path, *options: str) -> list[int]:
    """Run the command, and return its resident bytes twice a second."""
    command = [sys.executable, "-m", "jaxsaerl", "train", *options]
    child = psutil.Popen([*command, "--out", str(folder), "--resume-if-exists"])
    resident = []
    while child.poll() is None:
        with suppress(psutil.Error):
            resident.append(child.memory_info().rss)
        time.sleep(0.5)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return resident


def table(may_train: bool) -> None:
    curves = Curves(RESULTS / "baselines.jsonl", may_train)
    for env, frames, settings in RUNS:
        runs = curves.get(f"gymnax:{env}", settings, SEEDS, [0, frames], TEST_EPISODES)
        worst = column(runs, "returns", -1).min()
        row(env, frames, settings, estimate(column(runs, "returns", 0)), final(runs), worst)


def memory() -> None:
    """Episodes last one or two steps: what takes memory does not grow with their length."""
    options = "ces --env atari:Alien --frames 1 --max-episode-frames 8 --test-episodes 1"
    with tempfile.TemporaryDirectory() as out:
        peak = max(train(Path(out), *options.split())) / 1e9
    print(f"{peak:.2f} GB")
    save(RESULTS / "ces-memory.json", {"options": options, "peak_gigabytes": peak})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true")
    if parser.parse_args().memory:
        memory()
    table(may_train=True)
