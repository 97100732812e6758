"""Finished runs, read from the files that docs/runs.md and docs/studies.md describe."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cells import CONSTANT, RANDOM


class Run(NamedTuple):
    path: Path
    label: str
    tests: dict[str, str]
    """The label of each meta-test, by its file."""

    def read(self, name: str) -> Any:
        return json.loads((self.path / name).read_bytes())

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def log(self) -> list[dict[str, Any]]:
        return list(map(json.loads, (self.path / "metrics.jsonl").read_bytes().splitlines()))

    def meta_tests(self) -> list[dict[str, Any]]:
        """Those that have finished, each with its `label`."""
        return [self.read(x) | {"label": label} for x, label in self.tests.items() if self.has(x)]

    def baselines(self) -> dict[str, dict[str, float]]:
        """The mean return and length of random play and of the best constant action, if played."""
        if not self.has("floors.json"):
            return {}
        floors = self.read("floors.json")
        constant = max(floors["constant"], key=lambda played: np.mean(played["returns"]))
        episodes = {
            RANDOM: (floors["random"], floors["random_frames"]),
            CONSTANT: (constant["returns"], constant["frames"]),
        }
        return {
            name: {"test_return": np.mean(returns), "episode_frames": np.mean(frames)}
            for name, (returns, frames) in episodes.items()
        }


def _listed(place: Path, study: str) -> list[Run]:
    if (place / "config.json").exists():
        tests = {f"tests/{path.name}": path.stem for path in sorted(place.glob("tests/*.json"))}
        return [Run(place, "", tests)]
    scales = ("", "-laptop", "-overnight")
    manifests = [path for scale in scales for path in place.glob(f"study-{study}{scale}.json")]
    if not manifests:
        raise SystemExit(f"{place} holds neither a run nor the study {study}.")
    return [
        Run(place / run["folder"], run["label"], {x["file"]: x["label"] for x in run["tests"]})
        for manifest in manifests
        for run in json.loads(manifest.read_bytes())["runs"]
    ]


def finished_runs(place: Path, study: str) -> list[Run]:
    """`place` is the folder of that study, or of a single run."""
    listed = _listed(place, study)
    runs = [x for x in listed if x.has("summary.json") and x.read("summary.json")["finished"]]
    print(f"{place} lists {len(listed)} runs, of which {len(runs)} have finished.")
    return runs
