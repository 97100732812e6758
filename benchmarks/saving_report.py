"""The tables and the figure of docs/results.md, from recorded curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import parts
import saving
from common import RESULTS

from jaxsaerl.base.estimates import interval

FIGURES = Path(__file__).parent.parent / "docs" / "figures"
Runs = Sequence[dict[str, Any]]
_RESAMPLES = 4000
# A round allowance, in seconds, for compiling the critic in a first run.
_MORE_COMPILING = 20


def column(runs: Runs, key: str, index: int) -> np.ndarray:
    return np.array([run[key][index] for run in runs], float)


def target_of(reference: Runs, last: int = -1) -> float:
    start, final = (column(reference, "returns", i).mean() for i in (0, last))
    return start + 0.9 * (final - start)


def learns(runs: Runs) -> bool:
    gains = column(runs, "returns", -1) - column(runs, "returns", 0)
    return bool(gains.mean() > interval(gains))


def arrivals(runs: Runs, target: float, key: str = "frames") -> np.ndarray:
    """For each seed, `key` at the first test after training began from which no later one falls
    below `target`. Infinite for a seed that ends below it."""
    found = []
    for run in runs:
        stays = np.logical_and.accumulate(np.array(run["returns"][:0:-1], float) >= target).sum()
        found.append(run[key][-stays] if stays else np.inf)
    return np.array(found, float)


def capped(runs: Runs, target: float, key: str = "frames") -> np.ndarray:
    """A reference's seed that never arrives counts as its whole budget, which flatters it."""
    return np.minimum(arrivals(runs, target, key), column(runs, key, -1))


class Saving(NamedTuple):
    ratio: float
    low: float
    high: float

    @classmethod
    def of(cls, reference: np.ndarray, ours: np.ndarray) -> "Saving":
        """The ratio of medians, and its 95% interval from resampling each side's seeds."""
        random = np.random.default_rng(0)
        a, b = (
            np.median(random.choice(x, (_RESAMPLES, len(x))), axis=1) for x in (reference, ours)
        )
        with np.errstate(invalid="ignore"):  # Where neither side arrives there is no ratio.
            bounds = np.nanpercentile(a / b, [2.5, 97.5], method="nearest")
        return cls(np.median(reference) / np.median(ours), *bounds)

    def __str__(self) -> str:
        ratio, low, high = (f"{x:.0f}" if x >= 10 else f"{x:.1f}" for x in self)
        high = high.replace("inf", "never")
        return f"{ratio} ({low} to {high})"


def estimate(values: np.ndarray) -> str:
    digits = 0 if np.abs(values).mean() >= 100 else 1 if np.abs(values).mean() >= 10 else 2
    return f"{values.mean():.{digits}f} ± {interval(values):.{digits}f}".replace("-", "−")


def final(runs: Runs) -> str:
    return estimate(column(runs, "returns", -1))


def reached(runs: Runs, target: float) -> str:
    frames = arrivals(runs, target)
    median = f"{np.median(frames) / 1000:,.0f}k" if np.isfinite(np.median(frames)) else "never"
    return f"{median} ({np.isfinite(frames).sum()} of {len(frames)})"


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def recorded(name: str) -> tuple[Any, saving.Task]:
    return saving.open_curves(RESULTS / "saving", name, train=False), saving.TASKS[name]


def savings(name: str, peer: Runs, ours: Runs, small: Runs) -> float:
    """Print a task's row of each table, and return its saving: NaN if the peer does not learn."""
    target, settings = target_of(peer), list(peer[0]["settings"].values())[1:]
    row(name, settings, estimate(column(peer, "returns", 0)), final(peer), final(ours))
    if not learns(peer):
        return np.nan
    peer = min(peer, small, key=lambda runs: np.median(capped(runs, target)))
    ratio = Saving.of(capped(peer, target), arrivals(ours, target))
    frames, seconds = (
        np.median([capped(peer, target, key), arrivals(ours, target, key)], axis=1)
        for key in ("frames", "seconds")
    )
    population = f"population {peer[0]['settings']['population']}"
    row(name, f"{target:.4g}", population, reached(peer, target), reached(ours, target), ratio)
    # Beyond this extra cost of a step, the frames saved outweigh the critic's own time.
    even = [
        f"{max(1e6 * (seconds[1] + more - seconds[0]) / (frames[0] - frames[1]), 0):.0f} µs"
        for more in (0, _MORE_COMPILING)
    ]
    row(name, *(f"{x:.1f} s" for x in seconds), *(even if ratio.ratio > 1 else ["never"]))
    return ratio.ratio


def plot(results: dict[str, tuple[Runs, Runs]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for axes, (name, sides) in zip(figure.subplots(2, 3).flat, results.items(), strict=True):
        for runs, label, colour in zip(
            sides, ("tuned evosax", "pe-saerl"), ("C0", "C1"), strict=True
        ):
            for seed, run in enumerate(runs):
                points = run["frames"][1:], run["returns"][1:]
                axes.plot(*points, color=colour, lw=1, alpha=0.7, label=None if seed else label)
        axes.axhline(target_of(sides[0]), color="black", ls="--", lw=1, label="target")
        axes.set(xscale="log", title=name)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.supxlabel("training frames")
    figure.supylabel("test return")
    figure.savefig(FIGURES / "savings.png", dpi=90)


def screen() -> None:
    for name in saving.TASKS:
        curves, task = recorded(name)
        if task.env in parts.SCREEN_FRAMES:
            for label, runs in parts.screen(curves, task).items():
                row(name, label, estimate(np.array([np.mean(run["returns"][1:]) for run in runs])))


def table() -> None:
    rows = parts.table(*recorded("Pendulum"))
    target = target_of(rows[0])
    for settings, runs in zip(parts.TABLE, rows, strict=True):
        row(settings, final(runs), reached(runs, target))


def first_arrivals(runs: Runs, target: float) -> np.ndarray:
    """For each seed, the frames of the first test after training began that reaches `target`."""
    tests = (zip(run["frames"][1:], run["returns"][1:], strict=True) for run in runs)
    return np.array([next((x for x, y in own if y >= target), np.inf) for own in tests], float)


def spoiled() -> None:
    for name in ("Pendulum", "Swimmer"):
        for search, results in parts.spoiled(*recorded(name)).items():
            plain = results["plain"]
            target = target_of(plain, -1 - parts.TESTS_AN_OCTAVE)
            for label, runs in results.items():
                delays = [
                    Saving.of(arrive(runs, target), arrive(plain, target))
                    for arrive in (first_arrivals, arrivals)
                ]
                trust = f"{column(runs, 'trust', -1).mean():.2f}"
                row(name, search, label, final(runs), reached(runs, target), *delays, trust)


def main() -> None:
    results = {n: (saving.peer(*recorded(n)), saving.saerl(*recorded(n))) for n in saving.TASKS}
    ratios = {n: savings(n, *results[n], saving.small_peer(*recorded(n))) for n in results}
    print(f"median saving: {np.nanmedian(list(ratios.values())):.1f}")
    plot(results)
    for name, task in saving.TASKS.items():
        if task.env in saving.OTHER_INPUTS:
            other = saving.other_inputs(*recorded(name))
            ratios[name] = np.fmin(ratios[name], savings(name, other, results[name][1], other))
    print(f"with peers on other inputs: {np.nanmedian(list(ratios.values())):.1f}")
    screen()
    table()
    spoiled()


if __name__ == "__main__":
    main()
