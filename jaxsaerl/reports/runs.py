"""Finding runs and reading them. Whatever is wrong with one is recorded, and stops nothing."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.runs.folder import RunFolder

_MEND = "Give a run's folder, a folder of runs, or a study-NAME.json."
_PROTOCOL = ("max_episode_frames", "sticky_actions", "pipeline", "test_episodes", "physics")
# A generation's correlation is over a few members, so it needs more smoothing than its return.
_RETURN_POINTS, _CORRELATION_POINTS = 100, 25
_INFO = "test_info/"
_NUMBER = rb'": ?(?:(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)|null|NaN|-?Infinity) ?[,}]'


class Trace(NamedTuple):
    """A logged value [T], with the frames and training seconds at which it was logged."""

    frames: np.ndarray = np.empty(0)
    seconds: np.ndarray = np.empty(0)
    values: np.ndarray = np.empty(0)

    def known(self) -> "Trace":
        return Trace(*(column[np.isfinite(self.values)] for column in self))

    def thinned(self, points: int) -> "Trace":
        """The means of at most `points` stretches of the known values."""
        known = self.known()
        count = len(known.values)
        if count <= points:
            return known
        edges = np.arange(points + 1) * count // points
        return Trace(*(np.add.reduceat(column, edges[:-1]) / np.diff(edges) for column in known))


class RunLog(NamedTuple):
    tests: Trace = Trace()
    """Every test. NaN is a return that was not finite."""
    training: Trace = Trace()
    correlation: Trace = Trace()
    mean_correlation: float = np.nan
    frames: float = np.nan
    seconds: float = np.nan
    episode_frames: float = np.nan
    """The mean length of the last test's episodes."""
    info: Mapping[str, float] = MappingProxyType({})
    """The last test's means of what the environment reported, such as "success/last"."""
    damaged_lines: int = 0
    """Those before the last. A torn last line is only a run that was stopped, or is writing."""


def parse_log(text: bytes) -> RunLog:
    """The few columns that a report needs. They are found by pattern, since most of a line is
    lists that would take far longer to parse."""
    if not text:
        return RunLog()
    text = text.replace(b"\r\n", b"\n") if b"\r" in text else text
    text = text if text.endswith(b"\n") else text + b"\n"
    characters = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(characters == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    (frames, _), (seconds, _) = (_column(text, ends, key) for key in (b"frames", b"seconds"))
    whole = (characters[starts] == ord("{")) & (characters[ends - 1] == ord("}"))
    whole &= np.isfinite(frames) & np.isfinite(seconds)

    def trace(key: bytes) -> Trace:
        values, present = _column(text, ends, key)
        return Trace(*(column[whole & present] for column in (frames, seconds, values)))

    correlation = trace(b"surrogate_correlation")
    # Beside a learner, `return_mean` leaves out the population, which may be what the run saves.
    has_two_sides = len(trace(b"population_frames").values) > 0
    training = trace(b"validation_return" if has_two_sides else b"return_mean")
    return RunLog(
        tests=trace(b"test_return"),
        training=training.thinned(_RETURN_POINTS),
        correlation=correlation.thinned(_CORRELATION_POINTS),
        mean_correlation=float(mean_of_known(correlation.values)),
        frames=_last(frames[whole]),
        seconds=_last(seconds[whole]),
        episode_frames=_last(trace(b"test_episode_frames").values),
        info=_last_info(text),
        damaged_lines=int(np.sum((~whole & (ends > starts))[:-1])),
    )


def _last(values: np.ndarray) -> float:
    return float(values[-1]) if len(values) else math.nan


def _last_info(text: bytes) -> dict[str, float]:
    if (place := text.rfind(b'"' + _INFO.encode())) < 0:
        return {}
    with suppress(ValueError, TypeError, AttributeError):
        line = json.loads(text[text.rfind(b"\n", 0, place) + 1 : text.find(b"\n", place)])
        return {
            key.removeprefix(_INFO): float(value)
            for key, value in line.items()
            if key.startswith(_INFO) and value is not None
        }
    return {}


def _column(text: bytes, ends: np.ndarray, key: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each line's value of `key`, or NaN, and whether the line has that key."""
    values, present = np.full(len(ends), np.nan), np.zeros(len(ends), bool)
    # Led by the key, and not by the quote that every key has, the search is much faster.
    matches = list(re.finditer(key + b'(?<="' + key + b")" + _NUMBER, text))
    lines = np.searchsorted(ends, [match.start() for match in matches])
    values[lines], present[lines] = [float(match[1] or "nan") for match in matches], True
    return np.where(np.isfinite(values), values, np.nan), present


def _with_summary(log: RunLog, path: Path) -> tuple[RunLog, bool]:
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


@dataclass(eq=False)
class ReportedRun:
    """A run that was found, or that a study lists whether or not it exists."""

    path: Path
    label: str = ""
    env: str | None = None
    seed: int | None = None
    tests: dict[str, str] = field(default_factory=dict)
    """The label of each meta-test's file, where a study gives one."""
    other_labels: list[str] = field(default_factory=list)
    name: str = ""
    """Its folder, without the part that says where on this machine it lies."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Empty if the run is missing or cannot be read."""
    log: RunLog = field(default_factory=RunLog)
    finished: bool = False
    problems: list[str] = field(default_factory=list)

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.config.get("settings", {})

    @property
    def protocol(self) -> dict[str, Any]:
        facts = self.config.get("protocol")
        chosen = {
            name: self.settings[name] for name in _PROTOCOL if self.settings.get(name) is not None
        }
        return (facts if isinstance(facts, dict) else {}) | chosen

    @property
    def test_count(self) -> int:
        return len(self.log.tests.values)

    @property
    def score(self) -> float:
        """The last test's return, or NaN."""
        return _last(self.log.tests.values)

    @property
    def state(self) -> str:
        if not self.config:
            return "missing"
        if math.isfinite(self.score):
            return "finished" if self.finished else "unfinished"
        return "not finite" if self.test_count else "unfinished and untested"

    def read(self, root: Path) -> None:
        """Fill in what its files say. It is named from `root` down, as a report may be shared."""
        folder = RunFolder(self.path)
        self.name = (
            root.name if self.path == root else Path(os.path.relpath(self.path, root)).as_posix()
        )
        if not folder.holds_run():
            return self.problems.append("has not started, or failed before it wrote anything")
        try:
            self.config = folder.read_config()
        except InputError as error:
            reason = str(error).removeprefix(f"{self.path} is not a run: ").split(". ")[0]
            return self.problems.append(
                f"cannot be read: {reason.replace(str(self.path), self.name)}"
            )
        self.label = self.label or self.config["algorithm"]
        self.env = str(self.settings.get("env") or self.settings.get("tasks") or self.env)
        self.seed = self.settings.get("seed", self.seed)
        self._read_results(folder)

    def _read_results(self, folder: RunFolder) -> None:
        note = self.problems.append
        try:
            self.log = parse_log(folder.metrics.read_bytes())
        except OSError:
            note("has no log that can be read")
        if self.log.damaged_lines:
            note(f"has damaged log lines ({self.log.damaged_lines:,}), which are skipped")
        try:
            self.log, self.finished = _with_summary(self.log, folder.summary)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, KeyError):
            note("has a damaged summary.json")
        if not self.finished:
            reached = f" at {self.log.frames:,.0f} frames" if self.log.frames > 0 else ""
            score = (
                "its last test is its score" if self.test_count else "has no test yet, so no score"
            )
            note(f"is unfinished{reached}, and {score}")
        if self.test_count and math.isnan(self.score):
            note("has no score, since its last test was not finite")


def shortfall(runs: Sequence[ReportedRun]) -> str:
    """Such as "1 unfinished, 2 missing", or nothing if every seed is in."""
    states = [run.state for run in runs]
    return ", ".join(f"{states.count(s)} {s}" for s in dict.fromkeys(states) if s != "finished")


class Manifest(NamedTuple):
    """A study's study-NAME.json."""

    title: str
    note: str
    scale: str | None
    target_from: str | None
    runs: list[ReportedRun]


def find_runs(paths: Sequence[Path]) -> tuple[list[Manifest], list[ReportedRun]]:
    """The studies at or below `paths`, and each run once, unread. The studies' own come first."""
    studies, unlisted = {}, []
    for path in paths:
        if not path.exists():
            RunFolder(path).read_config()  # Raises, with the nearest name.
        found = [path] if path.is_file() else list(_walk(path, set()))
        if not found:
            raise InputError(f"{path} holds no runs. {_MEND}")
        for place in found:
            if place.is_file():
                studies[place.resolve()] = _read_manifest(place)
            else:
                tests = {f"tests/{test.name}": "" for test in sorted(place.glob("tests/*.json"))}
                unlisted.append(ReportedRun(place.resolve(), tests=tests))
    runs: dict[Path, ReportedRun] = {}
    for run in [*(run for study in studies.values() for run in study.runs), *unlisted]:
        first = runs.setdefault(run.path, run)
        if run.label:
            first.tests |= {
                file: name for file, name in run.tests.items() if file not in first.tests
            }
            if run.label not in (first.label, *first.other_labels):
                first.other_labels.append(run.label)
    return list(studies.values()), list(runs.values())


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The manifests and run folders at or below `folder`. Links are followed, but only once."""
    if folder.resolve() in seen or not os.access(folder, os.R_OK | os.X_OK):
        return
    seen.add(folder.resolve())
    if _is_run(RunFolder(folder)):
        yield folder
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            yield from _walk(child, seen)
        elif child.match("study-*.json") and _mentions(child, b'"format_version"'):
            yield child


def _is_run(folder: RunFolder) -> bool:
    """A damaged run counts, so that it is reported. Another program's config.json does not."""
    trained = folder.metrics.exists() and (folder.config.exists() or folder.summary.exists())
    return trained or _mentions(folder.config, b'"format_version"', b'"algorithm"')


def _mentions(path: Path, *words: bytes) -> bool:
    try:
        text = path.read_bytes()
    except OSError:
        return False
    return all(word in text for word in words)


def _read_manifest(path: Path) -> Manifest:
    def listed(run: dict[str, Any]) -> ReportedRun:
        tests = {str(test["file"]): str(test["label"]) for test in run.get("tests") or []}
        folder = (path.parent / run["folder"]).resolve()
        return ReportedRun(folder, str(run["label"]), str(run["env"]), run.get("seed"), tests)

    try:
        content = json.loads(path.read_bytes())
        files.check_format(content, path)
        return Manifest(
            title=str(content.get("title") or content.get("name") or path.stem),
            note=str(content.get("note") or ""),
            scale=content.get("scale"),
            target_from=(content.get("report") or {}).get("target_from"),
            runs=[listed(run) for run in content["runs"]],
        )
    except InputError:
        raise
    except KeyError as error:
        reason = f"it lacks {error}"
    except (OSError, ValueError, TypeError, AttributeError, files.DamagedFileError) as error:
        reason = str(error)
    raise InputError(f"{path} is not a study's manifest ({reason}). {_MEND}")
