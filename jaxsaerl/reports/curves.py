"""The course of training: learning curves, the cost of a target, and the surrogate's accuracy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.reports import statistics
from jaxsaerl.reports.document import Block, Columns, Heading, Table, Value, fraction, number
from jaxsaerl.reports.figures import (
    MOST_BARS,
    MOST_LINES,
    Bar,
    Bars,
    Chart,
    Line,
    Plot,
    only_leaders,
    styles,
)
from jaxsaerl.reports.groups import EnvResults
from jaxsaerl.reports.runs import ReportedRun, Trace, shortfall
from jaxsaerl.reports.statistics import Estimate
from jaxsaerl.settings.fields import short_count

_POINTS = 100
_AXES = {"frames": ("Training frames", "count"), "seconds": ("Training time (s)", "linear")}
_MEASURES = {"tests": "Test return", "training": "Training return"}
_DEFAULT_SHARE = 0.9
Curve = tuple[np.ndarray, np.ndarray]


def pooled(seeds: Sequence[tuple[Trace, bool]], axis: str) -> Curve:
    """Places [X] on an axis, and the band [3, X] of the traces, each with whether it finished.

    A finished run keeps its last value, or else the mean would jump as the faster seeds end.
    """
    places = [getattr(trace, axis) for trace, _ in seeds]
    start, end = max(x[0] for x in places), max(x[-1] for x in places)
    grid = np.unique(np.concatenate(places))
    grid = grid[grid >= start]
    grid = grid if len(grid) <= _POINTS else np.linspace(start, end, _POINTS)
    values = [
        np.interp(grid, x, trace.values, right=None if finished else np.nan)
        for x, (trace, finished) in zip(places, seeds, strict=True)
    ]
    return grid, statistics.band(np.stack(values))


def _curve(runs: Sequence[ReportedRun], trace: str, axis: str) -> Curve | None:
    seeds = [(getattr(run.log, trace).known(), run.finished) for run in runs]
    seeds = [seed for seed in seeds if len(seed[0].values)]
    return pooled(seeds, axis) if seeds else None


def _trace_to_draw(runs: Sequence[ReportedRun]) -> str:
    several = [run.test_count > 1 for run in runs]
    enough = any(several) and all(s for s, run in zip(several, runs, strict=True) if run.finished)
    return (
        "tests" if enough or not any(len(run.log.training.values) for run in runs) else "training"
    )


def learning_curves(results: EnvResults, labels: Sequence[str]) -> Iterator[Block]:
    traces = {label: _trace_to_draw(runs) for label, runs in results.groups.items()}
    measures = {label: _MEASURES[trace] for label, trace in traces.items()}
    curves = {
        (label, axis): curve
        for label, runs in results.groups.items()
        for axis in _AXES
        if (curve := _curve(runs, traces[label], axis))
    }
    drawable = dict.fromkeys(label for label, _ in curves)
    if not drawable:
        return
    shown = styles(results.leaders(drawable, MOST_LINES), labels)
    kinds = {measures[label] for label in shown}
    mixed, panels = len(kinds) > 1, []
    y_label = "Return" if mixed else min(kinds)
    levels = [(name, baseline.score.value) for name, baseline in results.baselines.items()]
    for axis, (x_label, scale) in _AXES.items():
        lines = [
            Line(label + f" ({measures[label].lower()})" * mixed, *curves[label, axis], style)
            for label, style in shown.items()
        ]
        panels.append(Plot(x_label, y_label, lines, levels, scale))
    caption = f"{y_label} on {results.env}: the mean over seeds, with its 95% interval."
    caption += " A curve starts after training has: nothing is tested at frame 0."
    if _MEASURES["training"] in kinds:
        caption += " Training returns include exploration, and stand in where a run has one test."
    if not all(run.finished for run in results.runs):
        caption += " An unfinished seed counts as far as it got."
    caption += only_leaders(len(shown), len(drawable))
    yield Heading("Learning curves")
    yield Chart(f"curves-{results.env}", results.env, caption, panels)
    rows = [
        (label, measures[label], axis, x, Estimate(*point))
        for (label, axis), (places, band) in curves.items()
        for x, point in zip(places.tolist(), band.T.tolist(), strict=True)
    ]
    columns = dict.fromkeys(("Method", "Measure", "Axis", "At", "Mean"))
    yield Table(f"curves-{results.env}", "The curves' points", columns, rows, data_only=True)


def surrogate_accuracy(results: EnvResults, labels: Sequence[str]) -> Iterator[Block]:
    curves, rows = {}, []
    for label, runs in results.groups.items():
        if curve := _curve(runs, "correlation", "frames"):
            curves[label] = curve[0], curve[1].clip(-1, 1)
            means = [run.log.mean_correlation for run in runs]
            estimate = Estimate(*np.clip(statistics.mean(means), -1, 1))
            rows.append((label, estimate, int(np.isfinite(means).sum())))
    if not curves:
        return
    name = f"surrogate-{results.env}"
    caption = (
        f"Spearman's correlation on {results.env} between the surrogate's scores and the returns "
        "that followed: each run's mean over generations, then the mean over seeds with its 95% "
        "interval. Chance is 0."
    )
    yield Heading("Surrogate accuracy")
    yield Table(name, caption, {"Method": None, "Correlation": fraction, "Seeds": str}, rows)
    shown = styles(results.leaders(curves, MOST_LINES), labels)
    lines = [Line(label, *curves[label], style) for label, style in shown.items()]
    plot = Plot("Training frames", "Rank correlation", lines, [("Chance", 0)], "count")
    caption = "The surrogate's accuracy during training, with 95% intervals over seeds."
    yield Chart(name, results.env, caption + only_leaders(len(shown), len(curves)), [plot])


class Targets(NamedTuple):
    """What the user, or else a study, asked for."""

    given: Mapping[str, float]
    label: str | None


def check_targets(target: Any, target_from: Any, everything: Sequence[EnvResults]) -> Targets:
    envs = [results.env for results in everything]
    labels = dict.fromkeys(label for results in everything for label in results.groups)
    if target_from is not None and str(target_from) not in labels:
        raise unknown("--target-from label", target_from, labels)
    label = None if target_from is None else str(target_from)
    if target is None or isinstance(target, Mapping):
        for env in target or {}:
            if env not in envs:
                raise unknown("--target environment", env, envs)
        return Targets({env: _score(value) for env, value in (target or {}).items()}, label)
    if label is not None:
        raise InputError("--target X and --target-from both set every target. Give one of them.")
    return Targets(dict.fromkeys(envs, _score(target)), None)


def _score(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(float(value)) and not isinstance(value, bool):
            return float(value)
    raise InputError(f"--target must be a finite number, or ENV=NUMBER, not {value!r}.")


def _target(results: EnvResults, targets: Targets) -> tuple[float | None, str]:
    """The target and where it comes from, or why there is none."""
    if results.env in targets.given:
        return targets.given[results.env], "as given"
    if targets.label and targets.label in results.scores:
        return results.scores[targets.label].mean(), f"the mean final score of {targets.label}"
    low, origin, high, best = results.scale()
    if high < low and not math.isclose(high, low):
        why = f"No method ends above {origin}, so there is no target unless --target sets it."
        return None, why
    source = f"{_DEFAULT_SHARE:.0%} of the way from {origin} to the mean final score of {best}"
    source += f", since {targets.label} has no score here" if targets.label else ""
    return low + _DEFAULT_SHARE * (high - low), source


def _costs(runs: Sequence[ReportedRun], target: float) -> np.ndarray:
    """The frames and seconds [2, N] of each run that was tested; infinite if it never arrived."""
    costs = []
    for tests in (run.log.tests for run in runs if run.test_count):
        first = statistics.arrival(tests.values, target)
        costs.append([np.inf if first is None else axis[first] for axis in tests[:2]])
    return np.reshape(costs, (-1, 2)).T


def time_to_target(results: EnvResults, targets: Targets, labels: Sequence[str]) -> Iterator[Block]:
    # Meta-training is tested only at its end, and is scored by how its models adapt.
    if not results.scores or (results.is_meta and results.env not in targets.given):
        return
    yield Heading("Frames and time to a target")
    target, source = _target(results, targets)
    if target is None:
        yield source
        return
    rows: list[Sequence[Value]] = []
    bars = {}
    for label, runs in results.groups.items():
        if (costs := _costs(runs, target)).size:
            arrived, seeds = int(np.isfinite(costs[0]).sum()), costs.shape[1]
            medians = [statistics.bootstrap(statistics.median, [axis]) for axis in costs]
            rows.append((label, target, arrived, seeds, *medians, shortfall(runs)))
            remark = f"{arrived} of {seeds} arrived" * (arrived < seeds)
            bars[label] = [
                Bar(label, Estimate(median.value), 0, axis.tolist(), remark)
                for median, axis in zip(medians, costs, strict=True)
            ]
    name, score = f"target-{results.env}", number(target).replace("-", "−")
    caption = (
        f"Training frames and seconds on {results.env} until the first test from which a run "
        f"stays at or above {score} ({source}). Medians over seeds with 95% intervals; a seed "
        "that never arrives counts as infinitely slow. Each is an upper bound (≤), since a run may "
        "have arrived at any time after the test before."
    )
    columns: Columns = {"Method": None, "Target": number, "Arrived": str, "Seeds": str}
    yield Table(
        name, caption, columns | {"Frames": short_count, "Seconds": number, "Note": None}, rows
    )
    if any(run.finished and run.test_count == 1 for run in results.runs):
        yield "A run that was tested only once cannot arrive before its end. Use --test-every."
    if all(run.test_count <= 1 for run in results.runs):
        return
    shown = styles(results.leaders(bars, MOST_BARS), labels)
    panels = [
        Bars(x_label, [bars[x][axis]._replace(style=shown[x]) for x in shown], scale=scale)
        for axis, (x_label, scale) in enumerate(_AXES.values())
    ]
    caption = "Bars are medians and dots are seeds. There is no bar unless most seeds arrived."
    caption += only_leaders(len(shown), len(bars))
    yield Chart(name, f"{results.env}: reaching {score}", caption, panels)
