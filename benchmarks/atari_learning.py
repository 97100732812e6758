"""One Atari run: its curve and memory, beside random play and every constant action.

The run is a child process of the ordinary command line, and resumes if it was stopped.
Options that this script does not know go to that command.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from common import save
from jaxsaerl.rollout.play import make_tester

import jaxsaerl
from jaxsaerl.base import estimates
from jaxsaerl.envs.load import load
from jaxsaerl.policies.blind import ConstantActor, RandomActor
from jaxsaerl.settings.environment import EnvSettings

TEST_EPISODES = 30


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


def interval(returns: Any) -> dict[str, float]:
    """The mean, and half of its 95% interval over episodes."""
    return {"mean": float(np.mean(returns)), "half_interval": estimates.interval(returns)}


def floors(folder: Path) -> dict[str, Any]:
    """Random play and each constant action, from the starts of the run's own test."""
    settings = json.loads((folder / "config.json").read_text())["settings"]
    env, seed = load(EnvSettings.pick(settings)), settings["seed"]
    with closing(make_tester(env, RandomActor(env.actions), seed, TEST_EPISODES)) as tester:
        random = tester.play(jax.random.key(seed)[None], None, 0).returns[0]
    with closing(make_tester(env, ConstantActor(), seed, TEST_EPISODES)) as tester:
        held = [tester.play(jnp.array([a]), None, 0).returns[0] for a in range(env.actions.size)]
    return {"random": interval(random), "constant": [interval(returns) for returns in held]}


def plot(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes, curve = figure.add_subplot(), result["curve"]
    millions = np.array(curve["frames"]) / 1e6
    axes.plot(millions, curve["return_mean"], color="C0", alpha=0.4, label="training: mean")
    if any(curve["best_return"]):  # A distribution-based search keeps no best.
        axes.plot(millions, curve["best_return"], color="C0", ls=":", label="training: best so far")
    tests = [result["first_generation"]["mean"], *curve["test_return"][1:]]
    tested = [(x, y) for x, y in zip(millions, tests, strict=True) if y is not None]
    axes.plot(*zip(*tested, strict=True), "o-", color="C1", label="test: 30 episodes")
    constant = max(floor["mean"] for floor in result["constant"])
    axes.axhline(constant, color="black", ls="--", lw=1, label="best constant action")
    axes.axhline(result["random"]["mean"], color="grey", ls="-.", lw=1, label="random play")
    axes.set(xlabel="training frames (millions)", ylabel="score", title=result["title"])
    axes.set_ylim(bottom=min(0, *curve["return_mean"]))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--algorithm", default="pe-fcps-ncs")
    parser.add_argument("--env", default="atari:Freeway")
    parser.add_argument("--frames", default="5M")
    parser.add_argument("--test-every", dest="every", default="2.5M")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/atari-learning"))
    parser.add_argument("--save", type=Path)
    parser.add_argument("--figure", type=Path)
    args, more = parser.parse_known_args()
    options = (args.algorithm, "--env", args.env, "--seed", str(args.seed), *more)
    resident = train(
        args.out / "whole", *options, "--frames", args.frames, "--test-every", args.every
    )
    train(args.out / "first", *options, "--frames", "1", "--test-episodes", "1")

    log = (args.out / "whole" / "metrics.jsonl").read_text()
    lines = [json.loads(line) for line in log.splitlines()]
    correlations = [line.get("surrogate_correlation") for line in lines]
    correlations = [value for value in correlations if value is not None]
    shown = ("frames", "return_mean", "best_return", "test_return")
    result = {
        "title": f"{args.algorithm} on {args.env}, seed {args.seed}",
        "options": options,
        "first_generation": interval(jaxsaerl.evaluate(args.out / "first")["returns"]),
        "final": interval(jaxsaerl.evaluate(args.out / "whole")["returns"]),
        **floors(args.out / "whole"),
        "surrogate_correlation": interval(correlations) if correlations else None,
        "peak_gigabytes_by_fifth": [max(part) / 1e9 for part in np.array_split(resident, 5)],
    }
    print(json.dumps(result, indent=2))
    result["curve"] = {key: [line.get(key) for line in lines] for key in shown}
    save(args.save, result)
    if args.figure:
        plot(result, args.figure)


if __name__ == "__main__":
    main()
