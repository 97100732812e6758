"""Scores that need no learning: random play, and the best constant action."""

import json
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.reports.grouping import Results
from jaxsaerl.reports.statistics import Estimate, mean
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.own import is_own

RANDOM, CONSTANT = "Random play", "Best constant action"


class Baseline(NamedTuple):
    score: Estimate
    source: str
    episode_frames: float | None
    """Their mean length. Format 1 did not record it."""
    info: Mapping[str, float] = MappingProxyType({})
    """As in a run's `Log`."""


class Baselines(NamedTuple):
    found: dict[str, Baseline]
    note: str = ""


def find_baselines(results: Results, measure: bool, env: Any = None) -> Baselines:
    """The baselines in any run of the environment. With `measure`, played now if none has them."""
    if results.is_meta or not results.runs:
        return Baselines({})
    folders = [run.entry.path for run in results.runs]
    found = next(_readable(folders), None)
    fix = "Add --floors to measure them"
    if not found and measure:
        try:
            parts = {"env": env} if is_own(results.env) else {}
            import_module("jaxsaerl.runs.baselines").measure(folders[0], parts)  # It imports JAX.
        except (InputError, OSError) as error:
            fix = f"Measuring them failed: {str(error).rstrip('.')}"
        found = next(_readable(folders[:1]), None)
    if found:
        return Baselines(found)
    damaged = any(RunFolder(folder).floors.exists() for folder in folders)
    cause = "are in a floors.json that cannot be read" if damaged else "were not measured"
    return Baselines({}, f"Random play and the best constant action {cause}. {fix}.")


def _readable(folders: list[Path]) -> Iterator[dict[str, Baseline]]:
    for folder in folders:
        try:
            yield read(RunFolder(folder).floors)
        except (OSError, ValueError, TypeError, KeyError, files.DamagedFileError):
            continue


def read(path: Path) -> dict[str, Baseline]:
    content = json.loads(path.read_bytes())
    files.check_format(content, path)
    baselines = {
        RANDOM: Baseline(
            mean(content["random"]),
            f"{len(content['random'])} episodes",
            _mean(content.get("random_frames")),
        )
    }
    constants = [
        Baseline(
            mean(one["returns"]),
            f"action {_action(one['action'])}, {len(one['returns'])} episodes",
            _mean(one.get("frames")),
        )
        for one in content["constant"]
    ]
    if constants := [baseline for baseline in constants if np.isfinite(baseline.score.value)]:
        baselines[CONSTANT] = max(constants, key=lambda baseline: baseline.score.value)
    return {
        name: baseline for name, baseline in baselines.items() if np.isfinite(baseline.score.value)
    }


def _mean(frames: list[int] | None) -> float | None:
    return None if frames is None else float(np.mean(frames))


def _action(action: object) -> str:
    if not isinstance(action, list):
        return str(action)
    values = [f"{value:g}" for value in np.ravel(action)]
    return f"all {values[0]}" if len(set(values)) == 1 < len(values) else " ".join(values)


def baseline(results: Results, baselines: Baselines) -> tuple[float, str]:
    """The score from which progress is measured, and what it is. Some run must have a score."""
    if RANDOM in baselines.found:
        return baselines.found[RANDOM].score.value, "random play"
    tests = [run.log.tests.known().values for run in results.runs]
    return float(min(values[0] for values in tests if len(values))), "the lowest first test"
