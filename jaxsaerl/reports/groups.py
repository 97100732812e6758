"""Runs by environment and label, the baselines beside them, and what makes a comparison uneven."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.reports.runs import ReportedRun
from jaxsaerl.reports.statistics import Estimate, mean
from jaxsaerl.runs.evaluation import evaluate
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.own import is_own

RANDOM, CONSTANT = "Random play", "Best constant action"
# These do not change what is learnt, or show in the protocol where they do.
_BOOKKEEPING = {
    *("seed", "threads", "chunk", "workers", "step_timeout", "max_seconds", "checkpoint_seconds"),
    *("test_every", "test_episodes", "channels_first", "env_format", "action_masks"),
}
_MOST_NAMED = 4
# Choices come first, because the settings whose defaults follow from them then need no mention.
_FIRST = ("method", "search", "surrogate", "embedding", "decoding", "network", "physics")


class Baseline(NamedTuple):
    """Play that needs no training: random, constant, or a user's controller."""

    score: Estimate
    source: str
    episode_frames: float | None
    """Their mean length. Format 1 did not record it."""
    info: Mapping[str, float] = MappingProxyType({})
    """As in a run's log."""

    @classmethod
    def of(
        cls, returns: Sequence[float], frames: Sequence[int] | None, about: str = ""
    ) -> "Baseline":
        length = None if frames is None else float(np.mean(frames))
        return cls(mean(returns), f"{about}{len(returns)} episodes", length)


def read_baselines(path: Path) -> dict[str, Baseline]:
    """Those in a floors.json that have a finite score."""
    content = json.loads(path.read_bytes())
    files.check_format(content, path)
    found = {RANDOM: Baseline.of(content["random"], content.get("random_frames"))}
    constants = [
        Baseline.of(one["returns"], one.get("frames"), f"action {_action(one['action'])}, ")
        for one in content["constant"]
    ]
    if constants := [baseline for baseline in constants if np.isfinite(baseline.score.value)]:
        found[CONSTANT] = max(constants, key=lambda baseline: baseline.score.value)
    return {name: baseline for name, baseline in found.items() if np.isfinite(baseline.score.value)}


def _action(action: object) -> str:
    if not isinstance(action, list):
        return str(action)
    values = [f"{value:g}" for value in np.ravel(action)]
    return f"all {values[0]}" if len(set(values)) == 1 < len(values) else " ".join(values)


@dataclass
class EnvResults:
    """One environment's runs, by label."""

    env: str
    groups: dict[str, list[ReportedRun]] = field(default_factory=dict)
    baselines: dict[str, Baseline] = field(default_factory=dict)
    baseline_note: str = ""
    """Why random and constant play are not among the baselines."""

    @cached_property
    def runs(self) -> list[ReportedRun]:
        """Those that could be read."""
        return [run for group in self.groups.values() for run in group if run.config]

    @cached_property
    def scores(self) -> dict[str, np.ndarray]:
        """The final scores [N] of each label that has any."""
        known = {
            label: np.array([run.score for run in group if math.isfinite(run.score)])
            for label, group in self.groups.items()
        }
        return {label: scores for label, scores in known.items() if len(scores)}

    @property
    def is_meta(self) -> bool:
        return any(run.config["kind"] == "meta" for run in self.runs)

    def leaders(self, labels: Iterable[str], count: int) -> list[str]:
        """The `count` of `labels` with the highest mean final scores, in their own order."""
        means = {label: np.mean(self.scores.get(label, -np.inf)) for label in labels}
        best = sorted(means, key=lambda label: -means[label])[:count]
        return [label for label in means if label in best]

    def scale(self) -> tuple[float, str, float, str]:
        """The score that counts as 0 and what it is, and then the best mean and its label."""
        (best,) = self.leaders(self.scores, 1)
        top = float(self.scores[best].mean())
        if RANDOM in self.baselines:
            return self.baselines[RANDOM].score.value, "random play", top, best
        tests = [run.log.tests.known().values for run in self.runs]
        return float(min(x[0] for x in tests if len(x))), "the lowest first test", top, best

    def add_baselines(self, measure: bool, controllers: Mapping[str, Any], env: Any) -> None:
        """`measure` plays those that no run has yet. `env` is the user's own, given again."""
        if self.is_meta or not self.runs:
            return
        first, fix = self.runs[0], "Add --floors to measure them"
        parts = {"env": env} if is_own(self.env) else {}
        if not self._read_baselines() and measure:
            try:
                import_module("jaxsaerl.runs.baselines").measure(first.path, parts)  # It needs JAX.
            except (InputError, OSError) as error:
                fix = f"Measuring them failed: {str(error).rstrip('.')}"
        self.baselines = self._read_baselines()
        if not self.baselines:
            damaged = any(RunFolder(run.path).floors.exists() for run in self.runs)
            cause = "are in a floors.json that cannot be read" if damaged else "were not measured"
            self.baseline_note = f"Random play and the best constant action {cause}. {fix}."
        for label, controller in controllers.items():
            episodes = first.settings["test_episodes"]
            played = evaluate(first.path, episodes=episodes, controller=controller, **parts)
            returns = [value for value in played["returns"] if value is not None]
            info = {
                f"{name}/{kind}": value
                for name, kinds in played["info"].items()
                for kind, value in kinds.items()
                if value is not None
            }
            baseline = Baseline.of(returns, played["frames"], "your controller, ")
            self.baselines[str(label)] = baseline._replace(info=info)

    def _read_baselines(self) -> dict[str, Baseline]:
        for run in self.runs:
            with suppress(OSError, ValueError, TypeError, KeyError, files.DamagedFileError):
                return read_baselines(RunFolder(run.path).floors)
        return {}


def group_runs(runs: Sequence[ReportedRun]) -> tuple[list[EnvResults], list[str]]:
    """Label the runs and sort them into environments. Also returns notes on those left out."""
    readable = [run for run in runs if run.config]
    variants = [(run.label, str(run.env), _learning_settings(run)) for run in readable]
    for run, label in zip(readable, distinguish(variants), strict=True):
        run.label = label
    order = {label: place for place, label in enumerate(dict.fromkeys(r.label for r in runs))}
    results = {run.env: EnvResults(run.env) for run in runs if run.env is not None}
    notes, originals = [], dict[str, ReportedRun]()
    for run in sorted(runs, key=lambda run: (order[run.label], str(run.seed).zfill(10))):
        if run.env is None:
            notes.append(f"The run {run.name} {run.problems[0]}. It is left out.")
            continue
        outcome = (run.env, run.label, run.seed, run.protocol, run.log.frames, run.score)
        original = originals.setdefault(repr(outcome), run) if run.config else run
        if original is run:
            results[run.env].groups.setdefault(run.label, []).append(run)
        else:
            notes.append(f"The run {run.name} repeats {original.name}, and is counted once.")
    return list(results.values()), notes


def _learning_settings(run: ReportedRun) -> dict[str, Any]:
    settings = {key: value for key, value in run.settings.items() if key not in _BOOKKEEPING}
    # Each seed starts from a folder of its own.
    pretrained = bool(settings.get("start_from"))
    # A schedule says something of its own only in a run that was extended.
    if settings.get("schedule_frames") == settings.get("frames"):
        settings.pop("schedule_frames", None)
    return {"algorithm": run.config["algorithm"], **settings, "start_from": pretrained}


def distinguish(variants: Sequence[tuple[str, str, Mapping[str, Any]]]) -> list[str]:
    """Each name, env and settings as a label, with the fewest settings that keep it apart."""
    namesakes: dict[tuple[str, str], list[Mapping[str, Any]]] = defaultdict(list)
    for name, env, settings in variants:
        namesakes[name, env].append(settings)
    telling = {place: _telling(group) for place, group in namesakes.items()}
    varied: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, env, settings in variants:
        for key in telling[name, env]:
            varied[name][key].add(_shown(settings, key))
    shown: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (name, env), group in namesakes.items():
        for key, values in varied[name].items():
            # An environment that has only one of a sweep's values labels it as the others do.
            found = {_shown(settings, key) for settings in group}
            if key in telling[name, env] or (len(found) == 1 and found <= values):
                shown[name, env].append(key)
    return [
        " ".join([name, *(f"{key}={_shown(settings, key)}" for key in shown[name, env])])
        for name, env, settings in variants
    ]


def _telling(group: Sequence[Mapping[str, Any]]) -> list[str]:
    """Settings that between them split `group` as finely as all its settings do."""
    keys = dict.fromkeys([*_FIRST, *(key for settings in group for key in settings)])
    chosen: list[str] = []
    kinds: list[tuple[str, ...]] = [()] * len(group)
    for key in keys:
        finer = [(*kind, _shown(s, key)) for kind, s in zip(kinds, group, strict=True)]
        if len(set(finer)) > len(set(kinds)):
            chosen, kinds = [*chosen, key], finer
    return chosen


def _shown(settings: Mapping[str, Any], key: str) -> str:
    return spelt(settings.get(key), count=key.endswith("frames"))


def spelt(value: Any, count: bool = False) -> str:
    """A setting's value in few characters, but never rounded."""
    if value is None or isinstance(value, bool):
        return {None: "none", True: "on", False: "off"}[value]
    if isinstance(value, list):
        return "[" + ",".join(map(spelt, value)) + "]"
    if count and isinstance(value, int):
        for size, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
            if value >= size and value % (size // 10) == 0:
                return f"{value / size:.15g}{suffix}"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def listed(names: Iterable[str]) -> str:
    """The first few of the distinct names."""
    names = list(dict.fromkeys(names))
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def differences(results: EnvResults) -> Iterator[str]:
    """What makes the comparison of an environment's runs uneven."""
    runs, protocols = results.runs, [run.protocol for run in results.runs]
    contrasts = [
        f"{key} is {contrast}"
        for key in dict.fromkeys(key for protocol in protocols for key in protocol)
        if (contrast := _contrast(runs, _spelt_all(protocols, key)))
    ]
    if contrasts:
        yield (
            f"The protocols differ on {results.env}, so its scores are not comparable: "
            f"{'; '.join(contrasts)}."
        )
    for unit in ("iterations", "frames"):
        if contrast := _contrast(runs, [spelt(run.settings.get(unit), count=True) for run in runs]):
            yield f"The budgets differ on {results.env}: {unit} are {contrast}."


def _spelt_all(protocols: Sequence[dict[str, Any]], key: str) -> list[str]:
    """Format 1 did not record an environment's arguments, so its runs count as having others'."""
    usual = next(x[key] for x in protocols if key in x) if key == "arguments" else None
    return [spelt(protocol.get(key, usual)) for protocol in protocols]


def _contrast(runs: Sequence[ReportedRun], values: Sequence[str]) -> str:
    """Which labels have which value, or nothing if all have the same."""
    labels = defaultdict(list)
    for run, value in zip(runs, values, strict=True):
        labels[value].append(run.label)
    parts = [f"{value} ({listed(names)})" for value, names in labels.items()]
    return " or ".join(parts) if len(parts) > 1 else ""


def seed_notes(results: EnvResults) -> Iterator[str]:
    """Every seed that is not a finished run like the others."""
    for label, group in results.groups.items():
        notes = [f"seed {run.seed} {problem}" for run in group for problem in run.problems]
        notes += [
            f"seed {seed} appears {count} times, so its runs are not independent"
            for seed, count in Counter(run.seed for run in group).items()
            if count > 1
        ]
        if others := listed(other for run in group for other in run.other_labels):
            notes.append(f"its runs are also listed as {others}, and are counted once")
        if notes:
            yield f"{label}: {'; '.join(notes)}."
