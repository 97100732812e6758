"""Runs by environment and label, and what a reader must know before comparing them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxsaerl.reports.labels import Variant, distinguish, spelt
from jaxsaerl.reports.reading import Run

# These do not change what is learnt, or show in the protocol where they do.
_BOOKKEEPING = {
    *("seed", "threads", "chunk", "workers", "step_timeout", "max_seconds", "checkpoint_seconds"),
    *("test_every", "test_episodes", "channels_first", "wrappers", "action_masks"),
}
_MOST_NAMED = 4


@dataclass
class Results:
    """One environment's runs, by label."""

    env: str
    groups: dict[str, list[Run]] = field(default_factory=dict)

    @cached_property
    def runs(self) -> list[Run]:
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


def group_runs(runs: Sequence[Run]) -> tuple[list[Results], list[str]]:
    """Label the runs and sort them into environments. Also returns notes on those left out."""
    readable = [run for run in runs if run.config]
    variants = [Variant(run.label, str(run.env), _learning_settings(run)) for run in readable]
    for run, label in zip(readable, distinguish(variants), strict=True):
        run.label = label
    order = {label: place for place, label in enumerate(dict.fromkeys(r.label for r in runs))}
    results = {run.env: Results(run.env) for run in runs if run.env is not None}
    notes, originals = [], dict[str, Run]()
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


def _learning_settings(run: Run) -> dict[str, Any]:
    settings = {key: value for key, value in run.settings.items() if key not in _BOOKKEEPING}
    # Each seed starts from a folder of its own.
    pretrained = bool(settings.get("start_from"))
    # A schedule says something of its own only in a run that was extended.
    if settings.get("schedule_frames") == settings.get("frames"):
        settings.pop("schedule_frames", None)
    return {"algorithm": run.config["algorithm"], **settings, "start_from": pretrained}


def listed(names: Iterable[str]) -> str:
    """The first few of the distinct names."""
    names = list(dict.fromkeys(names))
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def differences(results: Results) -> Iterator[str]:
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


def _contrast(runs: Sequence[Run], values: Sequence[str]) -> str:
    """Which labels have which value, or nothing if all have the same."""
    labels = defaultdict(list)
    for run, value in zip(runs, values, strict=True):
        labels[value].append(run.label)
    parts = [f"{value} ({listed(names)})" for value, names in labels.items()]
    return " or ".join(parts) if len(parts) > 1 else ""


def seed_notes(results: Results) -> Iterator[str]:
    """Every seed that is not a finished run like the others."""
    for label, group in results.groups.items():
        notes = [f"seed {run.seed} {problem}" for run in group for problem in run.problems]
        notes += [
            f"seed {seed} appears {count} times, so its runs are not independent"
            for seed, count in Counter(run.seed for run in group).items()
            if count > 1
        ]
        if others := listed(other for run in group for other in run.entry.other_labels):
            notes.append(f"its runs are also listed as {others}, and are counted once")
        if notes:
            yield f"{label}: {'; '.join(notes)}."
