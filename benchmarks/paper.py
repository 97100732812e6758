"""PE-SAERL's Table 3, its Figure 3 and its surrogate's worth. `record.py` writes them."""

from typing import Any

import numpy as np
from cells import CONSTANT, RANDOM, interval, number, short_count, spread

Rows = list[dict[str, Any]]
GAMES = ("Alien", "BeamRider", "Bowling", "DoubleDunk", "Freeway")
# The paper's Table 3: means of three runs, of 40M frames for A3C and PPO and 100M for the others.
PUBLISHED = {
    "A3C": (766.0, 633.8, 0.0, -2.0, 0.0),
    "PPO": (638.2, 600.8, 23.4, -3.1, 14.8),
    "CES": (561.8, 433.1, 25.0, -3.7, 14.2),
    "NCS": (1043.4, 703.8, 64.53, -1.3, 16.7),
    "PE-FCPS-NCS": (825.68, 724.8, 92.87, -0.6, 22.69),
}
# A policy stalls if its games last so many times as long as those of random play.
_STALLING = 3
_LONGER, _WITH, _WITHOUT = "The same at 25M", "PE-FCPS-NCS", "No surrogate"


def curve(log: Rows) -> str:
    """A run's tests, each as frames:seconds:return."""
    tests = (line for line in log if "test_return" in line)
    return " ".join(f"{x['frames']}:{x['seconds']:.0f}:{x['test_return']:.2f}" for x in tests)


def by_cell(rows: Rows) -> dict[tuple[str, str], dict[str, Any]]:
    """The last row of each method and game."""
    return {(row["algorithm"], row["env"].removeprefix("atari:")): row for row in rows}


def table3(rows: Rows, longer: Rows) -> list[list[str]]:
    """Each score, with † if it stalls, and then the paper's in brackets. `longer` are the runs of
    PE-FCPS-NCS that went on."""
    cells = by_cell([*rows, *(row | {"algorithm": _LONGER} for row in longer)])

    def ours(method: str, game: str) -> str:
        if (row := cells.get((method, game))) is None:
            return "Not run"
        usual = float(cells[RANDOM, game]["episode_frames"])
        stalls = float(row["episode_frames"]) > _STALLING * usual
        return number(float(row["test_return"])) + "†" * stalls

    lines = [[method, *(ours(method, game) for game in GAMES)] for method in (RANDOM, CONSTANT)]
    for method, theirs in PUBLISHED.items():
        pairs = zip(GAMES, theirs, strict=True)
        lines.append([method, *(f"{ours(method, game)} ({number(x)})" for game, x in pairs)])
    went_on = (ours(_LONGER, game) if (_LONGER, game) in cells else "" for game in GAMES)
    return [["", *GAMES], *lines, [_LONGER, *went_on]]


def _tests(row: dict[str, Any]) -> np.ndarray:
    """The frames, seconds and returns of its `curve`."""
    return np.array([x.split(":") for x in row["curve"].split()], float).T


def _arrival(row: dict[str, Any], target: float) -> str:
    """At the first test from which the run stays at the target."""
    frames, seconds, returns = _tests(row)
    first = max(np.flatnonzero(returns < target), default=-1) + 1
    if first == len(returns):
        return "Never"
    return f"{short_count(round(frames[first], -5))}, {seconds[first] / 60:.0f} min"


def figure3(rows: Rows) -> list[list[str]]:
    """The frames and time to NCS's final score, on the games where both methods have a curve."""
    cells, methods = by_cell(rows), ("NCS", "PE-FCPS-NCS")
    lines = [["", "NCS's final score", *methods]]
    for game in GAMES:
        runs = [cells.get((method, game), {"curve": ""}) for method in methods]
        if all(" " in run["curve"] for run in runs):
            target = _tests(runs[0])[2, -1]
            lines.append([game, number(target), *(_arrival(run, target) for run in runs)])
    return lines


def worth(rows: Rows) -> list[list[str]]:
    """The middle and last tests with and without the surrogate. The difference is paired, because
    a seed gives both runs the same first policies."""
    runs = {(row["algorithm"], row["seed"]): _tests(row) for row in rows}
    seeds = [seed for name, seed in runs if name == _WITHOUT and (_WITH, seed) in runs]
    own, plain = (np.array([runs[name, x] for x in seeds]) for name in (_WITH, _WITHOUT))
    lines = [["Frames", _WITH, _WITHOUT, "Difference"]]
    for test in (own.shape[2] // 2, -1):
        a, b, frames = own[:, 2, test], plain[:, 2, test], round(own[:, 0, test].mean(), -6)
        difference = f"{number((a - b).mean())} ± {number(interval(a - b))}"
        lines.append([short_count(frames), spread(a), spread(b), difference])
    return lines


def preselection(variants: dict[str, Rows]) -> list[list[str]]:
    """What `preselection.py` saved."""
    return [["", "Exact returns", "Noisy returns"]] + [
        [name, *(f"{x['rise']:.1f} ± {x['interval']:.1f}" for x in noises)]
        for name, noises in variants.items()
    ]
