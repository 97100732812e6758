"""Scores that need no learning: random play, and the best constant action."""

import json
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsaerl.errors import InputError
from jaxsaerl.reports.grouping import Results
from jaxsaerl.reports.statistics import Estimate, mean
from jaxsaerl.runs import files
from jaxsaerl.runs.folder import RunFolder

RANDOM, CONSTANT = "Random play", "Best constant action"


class Floor(NamedTuple):
    score: Estimate
    source: str


class Floors(NamedTuple):
    found: dict[str, Floor]
    note: str = ""


def find_floors(results: Results, measure: bool) -> Floors:
    """The floors in any run of the environment. With `measure`, played now if none has them."""
    if results.is_meta or not results.runs:
        return Floors({})
    folders = [run.entry.path for run in results.runs]
    found = next(_readable(folders), None)
    mend = "Add --floors to measure them"
    if not found and measure:
        try:
            import_module("jaxsaerl.runs.floors").measure(folders[0])  # It imports JAX.
        except (InputError, OSError) as error:
            mend = f"Measuring them failed: {str(error).rstrip('.')}"
        found = next(_readable(folders[:1]), None)
    if found:
        return Floors(found)
    damaged = any(RunFolder(folder).floors.exists() for folder in folders)
    cause = "are in a floors.json that cannot be read" if damaged else "were not measured"
    return Floors({}, f"Random play and the best constant action {cause}. {mend}.")


def _readable(folders: list[Path]) -> Iterator[dict[str, Floor]]:
    for folder in folders:
        try:
            yield _read(RunFolder(folder).floors)
        except (OSError, ValueError, TypeError, KeyError, files.DamagedFileError):
            continue


def _read(path: Path) -> dict[str, Floor]:
    content = json.loads(path.read_bytes())
    files.check_format(content, path)
    floors = {RANDOM: Floor(mean(content["random"]), f"{len(content['random'])} episodes")}
    constants = [
        Floor(
            mean(one["returns"]), f"action {_action(one['action'])}, {len(one['returns'])} episodes"
        )
        for one in content["constant"]
    ]
    if constants := [floor for floor in constants if np.isfinite(floor.score.value)]:
        floors[CONSTANT] = max(constants, key=lambda floor: floor.score.value)
    return {name: floor for name, floor in floors.items() if np.isfinite(floor.score.value)}


def _action(action: object) -> str:
    if not isinstance(action, list):
        return str(action)
    values = [f"{value:g}" for value in np.ravel(action)]
    return f"all {values[0]}" if len(set(values)) == 1 < len(values) else " ".join(values)


def baseline(results: Results, floors: Floors) -> tuple[float, str]:
    """The score from which progress is measured, and what it is. Some run must have a score."""
    if RANDOM in floors.found:
        return floors.found[RANDOM].score.value, "random play"
    tests = [run.log.tests.known().values for run in results.runs]
    return float(min(values[0] for values in tests if len(values))), "the lowest first test"
