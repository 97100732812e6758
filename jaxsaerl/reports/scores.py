"""Final scores: on each environment beside baselines and published ones, and across them."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.reports import statistics
from jaxsaerl.reports.document import Block, Columns, Heading, Table, Value, fraction, number
from jaxsaerl.reports.figures import MOST_BARS, Bar, Bars, Chart, only_leaders, styles
from jaxsaerl.reports.groups import EnvResults, listed
from jaxsaerl.reports.runs import ReportedRun, shortfall
from jaxsaerl.settings.fields import short_count

_MOST_FOR_ALL_PAIRS, _MOST_ROWS = 6, 60
_KINDS = {"last": "at the end", "sum": "summed over the steps", "episodes": "episodes with it"}

_PAPER, _STANDARD = "PE-SAERL paper", "the standard Atari reference"
_PUBLISHED_NOTE = (
    f"The {_PAPER} averages three training seeds and 30 test episodes, with up to 30 no-ops and "
    "100,000 frames an episode. Published scores have their own budgets and protocols, so they "
    "are context and not a controlled comparison."
)
# The real games. MinAtar's only share their names.
_GAMES = [f"atari:{game}" for game in ("Alien", "BeamRider", "Bowling", "DoubleDunk", "Freeway")]
_PUBLISHED = (
    ("Random", None, _STANDARD, (227.8, 363.9, 23.1, -18.6, 0)),
    ("Human", None, _STANDARD, (7127.7, 16926.5, 160.7, -16.4, 29.6)),
    ("PE-FCPS-NCS", 100e6, _PAPER, (825.68, 724.8, 92.87, -0.6, 22.69)),
    ("NCS", 100e6, _PAPER, (1043.4, 703.8, 64.53, -1.3, 16.7)),
    ("NCS", 10e6, f"{_PAPER}, Figure 3", (None, 656, 34, None, 14.9)),
    ("CES", 100e6, _PAPER, (561.8, 433.1, 25, -3.7, 14.2)),
    ("PPO", 40e6, _PAPER, (638.2, 600.8, 23.4, -3.1, 14.8)),
    ("A3C", 40e6, _PAPER, (766, 633.8, 0, -2, 0)),
    ("OpenAI ES", 1e9, "Salimans et al. 2017", (994, 744, 30, 0.2, 31)),
    ("PPO", 40e6, "CleanRL", (1736, 2478, None, None, 33.1)),
)


def final_scores(results: EnvResults) -> Iterator[Block]:
    rows = [_row(label, runs, results.scores.get(label)) for label, runs in results.groups.items()]
    for name, (score, source, length, _) in results.baselines.items():
        rows.append([name, score, None, None, 0, None, source, length])
    for method, frames, source, values in _PUBLISHED if results.env in _GAMES else ():
        if (value := values[_GAMES.index(results.env)]) is not None:
            rows.append([f"{method} (published)", value, None, None, frames, None, source, None])
    caption = (
        f"Final test return on {results.env}: the mean and the interquartile mean (IQM) over "
        "seeds, with 95% intervals, a run's mean training frames and seconds, and the "
        "length of its test episodes."
    )
    if results.baselines:
        caption += " The intervals of play without training are over episodes."
    columns: Columns = {
        "Method": None,
        "Mean": number,
        "IQM": number,
        "Seeds": str,
        "Frames": short_count,
    }
    columns |= {"Seconds": number, "Note": None, "Episode frames": short_count}
    yield Heading("Scores at the end of meta-training" if results.is_meta else "Final scores")
    yield Table(f"scores-{results.env}", caption, columns, rows)
    yield from filter(None, [results.baseline_note, _PUBLISHED_NOTE * (results.env in _GAMES)])


def _row(label: str, runs: Sequence[ReportedRun], scores: np.ndarray | None) -> list[Value]:
    if scores is None:
        return [label, None, None, 0, None, None, shortfall(runs), None]
    logs = [run.log for run in runs if np.isfinite(run.score)]
    costs = [(log.tests.frames[-1], log.tests.seconds[-1], log.episode_frames) for log in logs]
    frames, seconds, length = map(mean_of_known, np.transpose(costs))
    iqm = statistics.bootstrap(statistics.interquartile_mean, [scores])
    return [
        label,
        statistics.mean(scores),
        iqm,
        len(scores),
        frames,
        seconds,
        shortfall(runs),
        length,
    ]


def info_numbers(results: EnvResults) -> Iterator[Block]:
    """What the environment put in `info` during each run's last test, and for each controller."""
    infos = [(label, [run.log.info for run in runs]) for label, runs in results.groups.items()]
    infos += [(label, [baseline.info]) for label, baseline in results.baselines.items()]
    rows: list[list[Value]] = []
    for key in dict.fromkeys(key for _, seeds in infos for info in seeds for key in info):
        name, _, kind = key.rpartition("/")
        for label, seeds in infos:
            if values := [info[key] for info in seeds if key in info]:
                rows.append([name, _KINDS.get(kind, kind), label, statistics.mean(values)])
    columns: Columns = {"Name": None, "Taken": None, "Method": None, "Mean": number}
    caption = f"Numbers in the info of {results.env}, over the last test's episodes and the seeds."
    if rows:
        yield Table(f"info-{results.env}", caption, columns, rows, len(rows) > _MOST_ROWS)


def every_run(everything: Sequence[EnvResults]) -> Table:
    headings = ("Environment", "Method", "Folder", "State", "Seed", "Score", "Frames", "Seconds")
    rows = [
        (run.env, label, run.name, run.state, run.seed, run.score, run.log.frames, run.log.seconds)
        for results in everything
        for label, runs in results.groups.items()
        for run in runs
    ]
    return Table("runs", "Every run", dict.fromkeys(headings), rows, data_only=True)


def aggregate(everything: Sequence[EnvResults], labels: Sequence[str]) -> Iterator[Block]:
    """The interquartile mean of normalised scores, for the labels that ran everywhere."""
    if len(everything) < 2:
        return
    yield Heading("Aggregate score")
    usable, scales = [], []
    normalised: dict[str, list[np.ndarray]] = {label: [] for label in labels}
    for results in everything:
        low, origin, high, best = results.scale()
        if high - low <= 1e-9 * abs(high):
            yield f"{results.env} is left out: no method ends above {origin}, so it has no scale."
            continue
        usable.append(results)
        scales.append((results.env, low, origin, high, best))
        for label, scores in results.scores.items():
            normalised[label].append((scores - low) / (high - low))
    if partial := [label for label in labels if 0 < len(normalised[label]) < len(usable)]:
        yield f"Left out for lack of a score on every environment: {listed(partial)}."
    rows, estimates = [], {}
    for label in (label for label in labels if normalised[label] and label not in partial):
        estimates[label] = statistics.bootstrap(statistics.interquartile_mean, normalised[label])
        runs = [run for results in usable for run in results.groups[label]]
        rows.append((label, estimates[label], sum(map(len, normalised[label])), shortfall(runs)))
    if not rows:
        return
    caption = (
        f"Interquartile mean (IQM) of normalised final scores on {listed(r.env for r in usable)}"
        ", with 95% stratified bootstrap intervals. On each environment 0 is random play (or, if "
        "that was not measured, the lowest first test) and 1 is the best method's mean."
    )
    yield Table(
        "aggregate", caption, {"Method": None, "IQM": fraction, "Runs": str, "Note": None}, rows
    )
    leaders = sorted(estimates, key=lambda label: -estimates[label].value)[:MOST_BARS]
    shown = styles([label for label in estimates if label in leaders], labels)
    bars = [Bar(label, estimates[label], style) for label, style in shown.items()]
    caption = "The IQM of normalised scores, with its 95% interval."
    caption += only_leaders(len(shown), len(estimates))
    yield Chart("aggregate", "", caption, [Bars("IQM of normalised scores", bars)])
    columns: Columns = {"Environment": None, "Score at 0": number, "0 is": None}
    columns |= {"Score at 1": number, "1 is the mean of": None}
    yield Table("normalisation", "The normalisation of each environment.", columns, scales)


def improvements(
    everything: Sequence[EnvResults], labels: Sequence[str], reference: str | None
) -> Iterator[Block]:
    scored = [label for label in labels if any(label in r.scores for r in everything)]
    pairs = list(combinations(scored, 2))
    caption = (
        "The chance that a run of X ends above a run of Y, averaged over the environments that "
        "both have, with 95% stratified bootstrap intervals. A tie counts half."
    )
    if len(scored) > _MOST_FOR_ALL_PAIRS:
        reference = reference if reference in scored else scored[0]
        pairs = [(label, str(reference)) for label in scored if label != reference]
        caption += f" Each method is set against {reference}; --target-from chooses another."
    rows, bars = [], []
    for x, y in pairs:
        if shared := [r for r in everything if x in r.scores and y in r.scores]:
            estimate = statistics.improvement([(r.scores[x], r.scores[y]) for r in shared])
            runs = [run for r in shared for run in (*r.groups[x], *r.groups[y])]
            rows.append((x, y, estimate, len(shared), shortfall(runs)))
            bars.append(Bar(f"{x} > {y}", estimate, 0))
    if not rows:
        return
    yield Heading("Probability of improvement")
    columns: Columns = {
        "X": None,
        "Y": None,
        "P(X > Y)": fraction,
        "Environments": str,
        "Note": None,
    }
    yield Table("improvement", caption, columns, rows)
    caption = "An interval that spans 0.5 leaves open which is better."
    caption += f" The first {MOST_BARS} pairs are shown." * (len(bars) > MOST_BARS)
    panel = Bars("Probability of improvement", bars[:MOST_BARS], 0.5, "probability")
    yield Chart("improvement", "", caption, [panel])
