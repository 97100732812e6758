"""Train and test the meta-RL runs of docs/results.md. Both steps go on where they stopped.

python benchmarks/meta_learning.py NAME... --out runs/meta [--save benchmarks/results/meta]
"""

import argparse
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from common import save
from meta_runs import RUNS, Run

import jaxsaerl
from jaxsaerl.meta.tester import Tester
from jaxsaerl.runs.meta_testing import held_out, open_tester, shared_by
from jaxsaerl.settings.meta import MetaTestSettings

_CURVES = ("frames", "return_before", "return_mean", "episode_length")


def train(run: Run, folder: Path) -> dict[str, Any]:
    settings = dict(run.training)
    if "start_from" in settings:
        settings["start_from"] = folder.with_name(settings["start_from"])
    jaxsaerl.meta_train(**settings, out=folder, resume_if_exists=True)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {
        "settings": run.training,
        "frames": rows[-1]["frames"],
        "largest_kl": max(row["kl"] for row in rows),
        "failed_line_searches": sum(row["failed_line_searches"] for row in rows),
        "blown_up": sum(row["blown_up"] for row in rows),
        "curves": {name: [row[name] for row in rows] for name in _CURVES},
    }


@cache
def tester(folder: Path, shared: MetaTestSettings) -> Tester:
    """Methods that share a tester share the models' own adaptation, which is half their work."""
    return open_tester(folder, None, shared, shared.test_tasks)


def test(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    how = MetaTestSettings(**settings)
    result = held_out(tester(folder, shared_by(how)), how)
    for name in ("returns", "intervals", "episode_lengths"):
        result[name] = _ends(result[name])
    result["task_returns"] = _ends(result["task_returns"])
    result["task_measures"] = {name: _ends(x) for name, x in result["task_measures"].items()}
    return result


def _ends(steps: list[Any]) -> list[Any]:
    """Of a long adaptation, the first four steps and the last."""
    return steps[:4] + steps[4:][-1:]


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(x) for name, x in value.items()}
    if isinstance(value, list):
        return [_rounded(x) for x in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=RUNS, metavar="NAME")
    parser.add_argument("--out", type=Path, required=True, help="Holds the runs' folders.")
    parser.add_argument("--save", type=Path, help="Holds the results. By default --out.")
    arguments = parser.parse_args()
    for name in arguments.names:
        run, folder = RUNS[name], arguments.out / name
        path = (arguments.save or arguments.out) / f"{name}.json"
        result = {"training": _rounded(train(run, folder)), "tests": {}}
        old = json.loads(path.read_text()) if path.exists() else {}
        if old.get("training") == result["training"]:
            result["tests"] = old["tests"]
        else:
            save(path, result)
        for label, settings in run.tests.items():
            if label not in result["tests"]:
                result["tests"][label] = _rounded(test(folder, settings))
                save(path, result)
            print(name, label, np.round(result["tests"][label]["returns"], 1), flush=True)


if __name__ == "__main__":
    main()
