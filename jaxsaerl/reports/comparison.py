"""Comparisons across environments: normalised scores, and the probability of improvement."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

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
    fraction,
    number,
    only_leaders,
    styles,
)
from jaxsaerl.reports.grouping import Results, listed
from jaxsaerl.reports.scores import shortfall

_MOST_FOR_ALL_PAIRS = 6


def aggregate(
    everything: Sequence[Results], baselines: Mapping[str, Baselines], labels: Sequence[str]
) -> Iterator[Block]:
    """The interquartile mean of normalised scores, for the labels that ran everywhere."""
    if len(everything) < 2:
        return
    yield Heading("Aggregate score")
    usable, scales = [], list[list[Cell]]()
    normalised: dict[str, list[np.ndarray]] = {label: [] for label in labels}
    for results in everything:
        low, origin = baseline(results, baselines[results.env])
        best = results.leaders(results.scores, 1)[0]
        high = float(results.scores[best].mean())
        if high - low <= 1e-9 * abs(high):
            yield f"{results.env} is left out: no method ends above {origin}, so it has no scale."
            continue
        usable.append(results)
        scales.append([results.env, low, origin, high, best])
        for label, scores in results.scores.items():
            normalised[label].append((scores - low) / (high - low))
    if partial := [label for label in labels if 0 < len(normalised[label]) < len(usable)]:
        yield f"Left out for lack of a score on every environment: {listed(partial)}."
    estimates = {
        label: statistics.bootstrap(statistics.interquartile_mean, strata)
        for label, strata in normalised.items()
        if strata and label not in partial
    }
    if not estimates:
        return
    rows: list[list[Cell]] = []
    for label, estimate in estimates.items():
        runs = [run for results in usable for run in results.groups[label]]
        rows.append([label, estimate, sum(map(len, normalised[label])), shortfall(runs)])
    caption = (
        f"Interquartile mean (IQM) of normalised final scores on {listed(r.env for r in usable)}"
        ", with 95% stratified bootstrap intervals. On each environment 0 is random play (or, if "
        "that was not measured, the lowest first test) and 1 is the best method's mean."
    )
    columns = [Column("Method"), Column("IQM", fraction), Column("Runs", str), Column("Note")]
    yield Table("aggregate", caption, columns, rows)
    best_labels = sorted(estimates, key=lambda label: -estimates[label].value)[:MOST_ROWS]
    shown = styles([label for label in estimates if label in best_labels], labels)
    bars = [Bar(label, estimates[label], style) for label, style in shown.items()]
    caption = "The IQM of normalised scores, with its 95% interval." + only_leaders(
        len(shown), len(estimates)
    )
    yield Figure("aggregate", "", caption, [Bars("IQM of normalised scores", bars)])
    columns = [Column("Environment"), Column("Score at 0", number), Column("0 is")]
    columns += [Column("Score at 1", number), Column("1 is the mean of")]
    yield Table("normalisation", "The normalisation of each environment.", columns, scales)


def improvements(
    everything: Sequence[Results], labels: Sequence[str], reference: str | None
) -> Iterator[Block]:
    scored = [label for label in labels if any(label in r.scores for r in everything)]
    pairs, against = list(combinations(scored, 2)), ""
    if len(scored) > _MOST_FOR_ALL_PAIRS:
        reference = reference if reference in scored else scored[0]
        pairs = [(label, str(reference)) for label in scored if label != reference]
        against = f" Each method is set against {reference}; --target-from chooses another."
    rows, bars = list[list[Cell]](), []
    for x, y in pairs:
        shared = [r for r in everything if x in r.scores and y in r.scores]
        if shared:
            estimate = statistics.improvement([(r.scores[x], r.scores[y]) for r in shared])
            runs = [run for r in shared for run in (*r.groups[x], *r.groups[y])]
            rows.append([x, y, estimate, len(shared), shortfall(runs)])
            bars.append(Bar(f"{x} > {y}", estimate, 0))
    if not rows:
        return
    yield Heading("Probability of improvement")
    yield Table(
        "improvement",
        "The chance that a run of X ends above a run of Y, averaged over the environments that "
        "both have, with 95% stratified bootstrap intervals. A tie counts half." + against,
        [
            *(Column("X"), Column("Y"), Column("P(X > Y)", fraction)),
            *(Column("Environments", str), Column("Note")),
        ],
        rows,
    )
    caption = "An interval that spans 0.5 leaves open which is better."
    caption += f" The first {MOST_ROWS} pairs are shown." * (len(bars) > MOST_ROWS)
    panel = Bars("Probability of improvement", bars[:MOST_ROWS], 0.5, "probability")
    yield Figure("improvement", "", caption, [panel])
