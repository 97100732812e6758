"""The tables of built-in studies, from the CSV files of their reports. `record.py` writes them."""

import csv
from functools import partial
from pathlib import Path

from cells import number, short_count

RESULTS = Path(__file__).parent / "results/studies"
GAMES = ("Breakout", "Asterix", "Freeway")
Lines = list[list[str]]


def _rows(study: str, table: str) -> list[dict[str, str]]:
    return list(csv.DictReader((RESULTS / study / f"{table}.csv").read_text().splitlines()))


def by_method(study: str, table: str) -> dict[str, dict[str, str]]:
    return {row["Method"]: row for row in _rows(study, table)}


def _games(study: str, table: str) -> list[dict[str, dict[str, str]]]:
    return [by_method(study, f"{table}-gymnax-{game.lower()}-minatar") for game in GAMES]


def _estimate(row: dict[str, str], key: str, decimals: int = 2) -> str:
    mean, low, high = (f"{float(row[key + x]):.{decimals}f}" for x in ("", " low", " high"))
    return f"{mean} [{low}, {high}]"


def final_scores() -> Lines:
    games, aggregate = (
        _games("pe-saerl-table3", "scores"),
        by_method("pe-saerl-table3", "aggregate"),
    )
    lines = [["Method", "Frames", *GAMES, "Aggregate"]]
    for method, row in games[0].items():
        scores = [_estimate(game[method], "Mean") for game in games]
        if method in aggregate:
            frames = short_count(round(float(row["Frames"]), -4))
            lines.append([method, frames, *scores, _estimate(aggregate[method], "IQM")])
        else:
            lines.append([method, "", *scores, ""])
    return lines


def time_to_a_score() -> Lines:
    def cell(row: dict[str, str]) -> str:
        time = "" if row["Seconds"] == "inf" else f", {number(float(row['Seconds']))} s"
        return f"{row['Arrived']} of {row['Seeds']}{time}"

    games = _games("pe-saerl-figure3", "target")
    return [["", *GAMES], *([name, *(cell(game[name]) for game in games)] for name in games[0])]


def aggregates(study: str) -> Lines:
    rows = by_method(study, "aggregate").items()
    return [["Run", "Aggregate"], *([f"`{name}`", _estimate(row, "IQM")] for name, row in rows)]


def four_steps() -> Lines:
    lines = [["Method", "Scored on", "After 4 steps", "Gradient steps in all"]]
    for row in _rows("esnps-figure2", "adaptation-cheetah-direction"):
        score = _estimate(row, "Step 4", decimals=0)
        lines.append(
            [
                row["Method"],
                row["Return"].replace("as selected", "those that chose it"),
                score,
                row["Gradient steps"],
            ]
        )
    return lines


LAYOUTS = {
    "esnps-figure2": four_steps,
    "pe-saerl-table3": final_scores,
    "pe-saerl-figure3": time_to_a_score,
    **{name: partial(aggregates, name) for name in ("pe-saerl-figure4", "pe-saerl-ablation")},
}
