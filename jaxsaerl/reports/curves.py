"""Learning curves and the surrogate's accuracy, as means over seeds with bands."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxsaerl.reports import statistics
from jaxsaerl.reports.baselines import Baselines
from jaxsaerl.reports.document import (
    MOST_LINES,
    Block,
    Cell,
    Column,
    Figure,
    Heading,
    Line,
    Plot,
    Table,
    fraction,
    only_leaders,
    styles,
)
from jaxsaerl.reports.grouping import Results
from jaxsaerl.reports.logs import Trace
from jaxsaerl.reports.reading import Run

_POINTS = 100
_AXES = {"frames": ("Training frames", "count"), "seconds": ("Training time (s)", "linear")}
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


def _curve(runs: Sequence[Run], trace: str, axis: str) -> Curve | None:
    seeds = [(getattr(run.log, trace).known(), run.finished) for run in runs]
    seeds = [seed for seed in seeds if len(seed[0].values)]
    return pooled(seeds, axis) if seeds else None


def _trace_to_draw(runs: Sequence[Run]) -> str:
    several = [len(run.log.tests.values) > 1 for run in runs]
    enough = any(several) and all(s for s, run in zip(several, runs, strict=True) if run.finished)
    return (
        "tests" if enough or not any(len(run.log.training.values) for run in runs) else "training"
    )


def learning_curves(
    results: Results, baselines: Baselines, labels: Sequence[str]
) -> Iterator[Block]:
    traces = {label: _trace_to_draw(runs) for label, runs in results.groups.items()}
    curves = {
        (label, axis): curve
        for label, runs in results.groups.items()
        for axis in _AXES
        if (curve := _curve(runs, traces[label], axis))
    }
    drawable = list(dict.fromkeys(label for label, _ in curves))
    if not drawable:
        return
    shown = styles(results.leaders(drawable, MOST_LINES), labels)
    kinds = {traces[label] for label in shown}
    names = {"tests": "Test return", "training": "Training return"}
    mixed, panels = len(kinds) > 1, []
    y_label = "Return" if mixed else names[min(kinds)]
    levels = [(name, baseline.score.value) for name, baseline in baselines.found.items()]
    for axis, (x_label, scale) in _AXES.items():
        lines = [
            Line(label + f" ({names[traces[label]].lower()})" * mixed, *curves[label, axis], style)
            for label, style in shown.items()
        ]
        panels.append(Plot(x_label, y_label, lines, levels, scale))
    caption = f"{y_label} on {results.env}: the mean over seeds, with its 95% interval."
    caption += " A curve starts after training has: nothing is tested at frame 0."
    if "training" in kinds:
        caption += " Training returns include exploration, and stand in where a run has one test."
    if not all(run.finished for run in results.runs):
        caption += " An unfinished seed counts as far as it got."
    caption += only_leaders(len(shown), len(drawable))
    yield Heading("Learning curves")
    yield Figure(f"curves-{results.env}", results.env, caption, panels)
    yield _points(results.env, curves, {label: names[trace] for label, trace in traces.items()})


def _points(env: str, curves: Mapping[tuple[str, str], Curve], kinds: Mapping[str, str]) -> Table:
    columns = [Column("Method"), Column("Measure"), Column("Axis")]
    rows: list[list[Cell]] = [
        [label, kinds[label], axis, x, statistics.Estimate(*point)]
        for (label, axis), (places, band) in curves.items()
        for x, point in zip(places.tolist(), band.T.tolist(), strict=True)
    ]
    columns += [Column("At", str), Column("Mean", str)]
    return Table(f"curves-{env}", "The curves' points", columns, rows, data_only=True)


def surrogate_accuracy(results: Results, labels: Sequence[str]) -> Iterator[Block]:
    curves = {
        label: curve
        for label, runs in results.groups.items()
        if (curve := _curve(runs, "correlation", "frames"))
    }
    if not curves:
        return
    rows: list[list[Cell]] = []
    for label in curves:
        means = np.array([run.log.mean_correlation for run in results.groups[label]])
        rows.append(
            [
                label,
                statistics.Estimate(*np.clip(statistics.mean(means), -1, 1)),
                int(np.isfinite(means).sum()),
            ]
        )
    name = f"surrogate-{results.env}"
    yield Heading("Surrogate accuracy")
    yield Table(
        name,
        f"Spearman's correlation on {results.env} between the surrogate's scores and the returns "
        "that followed: each run's mean over generations, then the mean over seeds with its 95% "
        "interval. Chance is 0.",
        [Column("Method"), Column("Correlation", fraction), Column("Seeds", str)],
        rows,
    )
    shown = styles(results.leaders(curves, MOST_LINES), labels)
    lines = [
        Line(label, curves[label][0], curves[label][1].clip(-1, 1), style)
        for label, style in shown.items()
    ]
    plot = Plot("Training frames", "Rank correlation", lines, [("Chance", 0)], "count")
    caption = "The surrogate's accuracy during training, with 95% intervals over seeds."
    yield Figure(name, results.env, caption + only_leaders(len(shown), len(curves)), [plot])
