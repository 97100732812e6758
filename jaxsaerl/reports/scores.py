"""Final scores: ours, the baselines and the published ones, and every run's own."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.reports import statistics
from jaxsaerl.reports.baselines import Baselines
from jaxsaerl.reports.document import MOST_ROWS, Block, Cell, Column, Table, number
from jaxsaerl.reports.grouping import Results
from jaxsaerl.reports.published import PROTOCOL, published
from jaxsaerl.reports.reading import Run
from jaxsaerl.settings.fields import short_count

_KINDS = {"last": "at the end", "sum": "summed over the steps"}


def final_scores(results: Results, baselines: Baselines) -> Iterator[Block]:
    rows = [_row(label, runs, results.scores.get(label)) for label, runs in results.groups.items()]
    for name, baseline in baselines.found.items():
        score, source, length, _ = baseline
        rows.append([name, score, None, None, 0, None, source, length])
    others = published(results.env)
    for method, value, frames, source in others:
        rows.append([f"{method} (published)", value, None, None, frames, None, source, None])
    caption = (
        f"Final test return on {results.env}: the mean and the interquartile mean (IQM) over "
        "seeds, with 95% intervals, a run's mean training frames and seconds, and the "
        "length of its test episodes."
    )
    caption += " The intervals of play without training are over episodes." * bool(baselines.found)
    columns = [Column("Method"), Column("Mean", number), Column("IQM", number)]
    columns += [Column("Seeds", str), Column("Frames", short_count), Column("Seconds", number)]
    yield Table(
        f"scores-{results.env}",
        caption,
        [*columns, Column("Note"), Column("Episode frames", short_count)],
        rows,
    )
    yield from filter(None, [baselines.note, PROTOCOL if others else ""])


def reported_numbers(results: Results, baselines: Baselines) -> Iterator[Block]:
    """What the environment put in `info` during each run's last test, and for each controller."""
    infos = [(label, [run.log.info for run in runs]) for label, runs in results.groups.items()]
    infos += [(label, [baseline.info]) for label, baseline in baselines.found.items()]
    rows: list[list[Cell]] = []
    for key in dict.fromkeys(key for _, seeds in infos for info in seeds for key in info):
        name, _, kind = key.rpartition("/")
        for label, seeds in infos:
            if values := [info[key] for info in seeds if key in info]:
                rows.append([name, _KINDS.get(kind, kind), label, statistics.mean(values)])
    columns = [Column("Name"), Column("Taken"), Column("Method"), Column("Mean", number)]
    caption = f"Numbers in the info of {results.env}, over the last test's episodes and the seeds."
    if rows:
        yield Table(f"info-{results.env}", caption, columns, rows, len(rows) > 2 * MOST_ROWS)


def _row(label: str, runs: Sequence[Run], scores: np.ndarray | None) -> list[Cell]:
    if scores is None:
        return [label, None, None, 0, None, None, shortfall(runs), None]
    scored = [run for run in runs if np.isfinite(run.score)]
    return [
        label,
        statistics.mean(scores),
        statistics.bootstrap(statistics.interquartile_mean, [scores]),
        len(scores),
        mean_of_known([run.log.tests.frames[-1] for run in scored]),
        mean_of_known([run.log.tests.seconds[-1] for run in scored]),
        shortfall(runs),
        mean_of_known([run.log.episode_frames for run in scored]),
    ]


def shortfall(runs: Sequence[Run]) -> str:
    """Such as "1 unfinished, 2 missing", or nothing if every seed is in."""
    states = [_state(run) for run in runs]
    return ", ".join(f"{states.count(s)} {s}" for s in dict.fromkeys(states) if s != "finished")


def _state(run: Run) -> str:
    if not run.config:
        return "missing"
    if np.isfinite(run.score):
        return "finished" if run.finished else "unfinished"
    return "not finite" if len(run.log.tests.values) else "unfinished and untested"


def every_run(everything: Sequence[Results]) -> Table:
    columns = [Column(heading) for heading in ("Environment", "Method", "Folder", "State")]
    columns += [Column(heading, str) for heading in ("Seed", "Score", "Frames", "Seconds")]
    rows: list[list[Cell]] = [
        [
            run.env,
            label,
            run.name,
            _state(run),
            run.seed,
            run.score,
            run.log.frames,
            run.log.seconds,
        ]
        for results in everything
        for label, runs in results.groups.items()
        for run in runs
    ]
    return Table("runs", "Every run", columns, rows, data_only=True)
