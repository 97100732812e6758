"""The table of `pe-saerl-table3`, from the CSV files of its report. `record.py` writes it."""

import csv
from pathlib import Path

from cells import short_count

RESULTS = Path(__file__).parent / "results/studies"
GAMES = ("Breakout", "Asterix", "Freeway")
Lines = list[list[str]]


def _rows(study: str, table: str) -> list[dict[str, str]]:
    return list(csv.DictReader((RESULTS / study / f"{table}.csv").read_text().splitlines()))


def by_method(study: str, table: str) -> dict[str, dict[str, str]]:
    return {row["Method"]: row for row in _rows(study, table)}


def _games(study: str, table: str) -> list[dict[str, dict[str, str]]]:
    return [by_method(study, f"{table}-gymnax-{game.lower()}-minatar") for game in GAMES]


def _estimate(row: dict[str, str], key: str) -> str:
    mean, low, high = (f"{float(row[key + x]):.2f}" for x in ("", " low", " high"))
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
