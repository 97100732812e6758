"""The frames and the time that it takes to reach a score and stay there."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.reports import statistics
from jaxsaerl.reports.baselines import Baselines, baseline
from jaxsaerl.reports.document import (
    MOST_ROWS,
    Bar,
    Bars,
    Block,
    Cell,
    Column,
    Figure,
    Heading,
    Table,
    number,
    only_leaders,
    styles,
)
from jaxsaerl.reports.grouping import Results
from jaxsaerl.reports.reading import Run
from jaxsaerl.reports.scores import shortfall
from jaxsaerl.settings.fields import short_count

_DEFAULT_SHARE = 0.9


class Targets(NamedTuple):
    """What the user, or else a study, asked for."""

    given: Mapping[str, float]
    label: str | None


def check_targets(target: Any, target_from: Any, everything: Sequence[Results]) -> Targets:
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


def _choose(results: Results, baselines: Baselines, targets: Targets) -> tuple[float | None, str]:
    """The target and where it comes from, or why there is none."""
    if results.env in targets.given:
        return targets.given[results.env], "as given"
    means = {label: float(scores.mean()) for label, scores in results.scores.items()}
    if targets.label in means:
        return means[targets.label], f"the mean final score of {targets.label}"
    (low, origin), best = baseline(results, baselines), max(means, key=means.__getitem__)
    if means[best] < low and not math.isclose(means[best], low):
        return (
            None,
            f"No method ends above {origin}, so there is no target unless --target sets it.",
        )
    source = f"{_DEFAULT_SHARE:.0%} of the way from {origin} to the mean final score of {best}"
    source += f", since {targets.label} has no score here" if targets.label else ""
    return low + _DEFAULT_SHARE * (means[best] - low), source


def _costs(runs: Sequence[Run], target: float) -> np.ndarray:
    """The frames and seconds [2, N] of each run that was tested; infinite if it never arrived."""
    costs = []
    for tests in (run.log.tests for run in runs if len(run.log.tests.values)):
        first = statistics.arrival(tests.values, target)
        costs.append([np.inf if first is None else axis[first] for axis in tests[:2]])
    return np.reshape(costs, (-1, 2)).T


def time_to_target(
    results: Results, baselines: Baselines, targets: Targets, labels: Sequence[str]
) -> Iterator[Block]:
    # Meta-training is tested only at its end, and is judged by how its models adapt.
    if not results.scores or (results.is_meta and results.env not in targets.given):
        return
    yield Heading("Frames and time to a target")
    target, source = _choose(results, baselines, targets)
    if target is None:
        yield source
        return
    costs = {label: _costs(runs, target) for label, runs in results.groups.items()}
    costs = {label: both for label, both in costs.items() if both.size}
    medians = {
        label: [statistics.bootstrap(statistics.median, [seeds]) for seeds in both]
        for label, both in costs.items()
    }
    arrived = {label: int(np.isfinite(both[0]).sum()) for label, both in costs.items()}
    rows: list[list[Cell]] = [
        [label, target, arrived[label], both.shape[1], *medians[label], shortfall(runs)]
        for label, runs in results.groups.items()
        if (both := costs.get(label)) is not None
    ]
    columns = [Column("Method"), Column("Target", number), Column("Arrived", str)]
    columns += [Column("Seeds", str), Column("Frames", short_count), Column("Seconds", number)]
    name, score = f"target-{results.env}", number(target).replace("-", "−")
    caption = (
        f"Training frames and seconds on {results.env} until the first test from which a run "
        f"stays at or above {score} ({source}). Medians over seeds with 95% intervals; a seed "
        "that never arrives counts as infinitely slow. Each is an upper bound (≤), since a run may "
        "have arrived at any time after the test before."
    )
    yield Table(name, caption, [*columns, Column("Note")], rows)
    if any(run.finished and len(run.log.tests.values) == 1 for run in results.runs):
        yield "A run that was tested only once cannot arrive before its end. Use --test-every."
    if all(len(run.log.tests.values) <= 1 for run in results.runs):
        return
    shown = styles(results.leaders(costs, MOST_ROWS), labels)

    def bars(axis: int) -> Iterator[Bar]:
        for label, style in shown.items():
            seeds = costs[label][axis].tolist()
            remark = f"{arrived[label]} of {len(seeds)} arrived" * (arrived[label] < len(seeds))
            yield Bar(label, statistics.Estimate(medians[label][axis].value), style, seeds, remark)

    panels = [
        Bars("Training frames", list(bars(0)), scale="count"),
        Bars("Training time (s)", list(bars(1))),
    ]
    caption = "Bars are medians and dots are seeds. There is no bar unless most seeds arrived."
    caption += only_leaders(len(shown), len(costs))
    yield Figure(name, f"{results.env}: reaching {score}", caption, panels)
