"""A run as a report sees it. Whatever is wrong with one is recorded, and stops nothing."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.reports.finding import Entry
from jaxsaerl.reports.logs import Log, Trace, parse_log
from jaxsaerl.runs.folder import RunFolder

_PROTOCOL_SETTINGS = (
    "max_episode_frames",
    "sticky_actions",
    "pipeline",
    "test_episodes",
    "physics",
)


@dataclass(eq=False)
class Run:
    entry: Entry
    name: str
    """Its folder, without the part that says where on this machine it lies."""
    label: str
    env: str | None
    seed: int | None
    config: Mapping[str, Any] = field(default_factory=dict)
    """Empty if the run is missing or cannot be read."""
    log: Log = field(default_factory=Log)
    finished: bool = False
    problems: list[str] = field(default_factory=list)

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.config.get("settings", {})

    @property
    def protocol(self) -> dict[str, Any]:
        own = self.config.get("protocol")
        chosen = {name: self.settings.get(name) for name in _PROTOCOL_SETTINGS}
        return (own if isinstance(own, dict) else {}) | {
            name: value for name, value in chosen.items() if value is not None
        }

    @property
    def score(self) -> float:
        """The last test's return, or NaN."""
        return float(self.log.tests.values[-1]) if len(self.log.tests.values) else math.nan


def read_run(entry: Entry, name: str) -> Run:
    folder = RunFolder(entry.path)
    run = Run(entry, name, entry.label or "", entry.env, entry.seed)
    if not folder.holds_run():
        run.problems.append("has not started, or failed before it wrote anything")
        return run
    try:
        run.config = folder.read_config()
    except InputError as error:
        reason = str(error).removeprefix(f"{folder.path} is not a run: ").split(". ")[0]
        run.problems.append(f"cannot be read: {reason.replace(str(folder.path), name)}")
        return run
    run.label = entry.label or run.config["algorithm"]
    run.env = str(run.settings.get("env") or run.settings.get("tasks") or entry.env)
    run.seed = run.settings.get("seed", entry.seed)
    _read_results(run, folder)
    return run


def _read_results(run: Run, folder: RunFolder) -> None:
    try:
        run.log = parse_log(folder.metrics.read_bytes())
    except OSError:
        run.problems.append("has no log that can be read")
    if run.log.damaged_lines:
        run.problems.append(f"has damaged log lines ({run.log.damaged_lines:,}), which are skipped")
    try:
        run.log, run.finished = _with_summary(run.log, folder.summary)
    except FileNotFoundError:
        pass
    except (OSError, ValueError, TypeError, KeyError):
        run.problems.append("has a damaged summary.json")
    tested = len(run.log.tests.values) > 0
    if not run.finished:
        reached = f" at {run.log.frames:,.0f} frames" if run.log.frames > 0 else ""
        score = "its last test is its score" if tested else "has no test yet, so no score"
        run.problems.append(f"is unfinished{reached}, and {score}")
    if tested and math.isnan(run.score):
        run.problems.append("has no score, since its last test was not finite")


def _with_summary(log: Log, path: Path) -> tuple[Log, bool]:
    """The log ending in the summary's test, and whether the run finished."""
    summary = json.loads(path.read_bytes())
    frames, seconds = float(summary["frames"]), float(summary["seconds"])
    finished, score = bool(summary.get("finished", True)), summary["test_return"]
    if log.frames > frames:  # The run was extended between our two reads.
        return log, False
    log = log._replace(frames=frames, seconds=seconds)
    if score is None and not finished:
        return log, False
    score = float(score) if score is not None and math.isfinite(score) else math.nan
    earlier = log.tests.frames < frames
    columns = zip(log.tests, (frames, seconds, score), strict=True)
    tests = Trace(*(np.append(column[earlier], last) for column, last in columns))
    return log._replace(tests=tests), finished
