"""The table and the figure of `pe-saerl-table3`, from its report. `record.py` writes them."""

import csv
from pathlib import Path

from cells import CONSTANT, RANDOM, short_count

RESULTS = Path(__file__).parent / "results/studies"
GAMES = ("Breakout", "Asterix", "Freeway")
Lines = list[list[str]]


def _rows(study: str, table: str) -> list[dict[str, str]]:
    return list(csv.DictReader((RESULTS / study / f"{table}.csv").read_text().splitlines()))


def by_method(study: str, table: str) -> dict[str, dict[str, str]]:
    return {row["Method"]: row for row in _rows(study, table)}


def _estimate(row: dict[str, str], key: str) -> str:
    mean, low, high = (f"{float(row[key + x]):.2f}" for x in ("", " low", " high"))
    return f"{mean} [{low}, {high}]"


def final_scores() -> Lines:
    aggregate = by_method("pe-saerl-table3", "aggregate")
    lines = [["Method", "Frames", "Breakout", "Aggregate"]]
    for method, row in by_method("pe-saerl-table3", "scores-gymnax-breakout-minatar").items():
        if method in aggregate:
            frames = short_count(round(float(row["Frames"]), -4))
            lines.append(
                [method, frames, _estimate(row, "Mean"), _estimate(aggregate[method], "IQM")]
            )
    return lines


def seeds() -> list[dict[str, str]]:
    """Each run and the trivial baselines, in the columns of `record.py`'s files."""
    rows = [(x["Environment"], x["Method"], x["Score"]) for x in _rows("pe-saerl-table3", "runs")]
    for game in GAMES:
        scores = by_method("pe-saerl-table3", f"scores-gymnax-{game.lower()}-minatar")
        rows += [(f"gymnax:{game}-MinAtar", x, scores[x]["Mean"]) for x in (RANDOM, CONSTANT)]
    return [dict(zip(("env", "algorithm", "test_return"), row, strict=True)) for row in rows]
