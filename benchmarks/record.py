"""Add finished runs to a file of results, and write its table into docs/results.md.

python benchmarks/record.py [NAME DIR...]

A DIR is the folder of the study NAME, or of a single run. A run that is recorded again replaces
its row, so a long study can be recorded in parts. The trivial baselines that `report --floors`
left in a run's folder become rows too. With no NAME, it only writes the tables again, as is needed
after a timing script has saved its figures.
"""

import argparse
import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import adapting
import numpy as np
import reported
import shares
import timings
from cells import number, short_count
from run_files import Run, finished_runs

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "benchmarks/results", ROOT / "docs/results.md"
_LENGTH = {"episode_frames": "Episode frames"}
_SHARE = {"population_share": "Population's share of the frames"}
# Each table's columns beyond the score: their keys and headings.
TABLES = {
    "pe-saerl-atari": {"first": "First generation"} | _LENGTH,
    "other-atari": _LENGTH,
    "learners": {},
    "saerl-peers": _SHARE,
    "saerl-peers-paper": _LENGTH | _SHARE,
    "atari-learner": _LENGTH | _SHARE,
    "saerl-ablation": {},
    "saerl-rules": {},
    "saerl-replay": {},
    "other-tasks": {},
    "savings": {},
    "surrogates": {},
    "strategies": {},
    "baselines": {},
    "goal-search": {"before": "Before adapting", "oracle": "With the goal known"},
    "maml-bodies": {"before": "Before adapting"},
    "esnps-bodies": dict.fromkeys(adapting.COLUMNS, ""),
    "esnps-navigation": dict.fromkeys((*adapting.COLUMNS, "selected"), ""),
    "esnps-cheetah": dict.fromkeys((*adapting.COLUMNS, "selected"), ""),
}
_META_ROWS = {
    "esnps-bodies": adapting.rows_of,
    "esnps-navigation": adapting.labelled_rows_of,
    "esnps-cheetah": adapting.labelled_rows_of,
}
_KEY = ("env", "algorithm", "seed")


def rows_of(run: Run) -> Iterator[dict[str, Any]]:
    config, log = run.read("config.json"), run.log()
    settings, algorithm, last = config["settings"], run.label or config["algorithm"], log[-1]
    row = {"algorithm": algorithm, "seed": settings["seed"], "frames": last["frames"]}
    for test in run.meta_tests():
        goals = (
            f", goals {test['goal_low']:g} to {test['goal_high']:g}" if test["goal_high"] else ""
        )
        scores = {"before": test["returns"][0], "oracle": test.get("oracle_return")}
        env = f"{test['tasks']} on {test['physics']}{goals}"
        yield row | scores | {"env": env, "test_return": test["returns"][-1]}
    for name, played in run.baselines().items():
        yield played | {"env": settings["env"], "algorithm": name, "seed": "", "frames": 0}
    if "env" in settings:
        yield row | {
            "env": settings["env"],
            "test_return": last["test_return"],
            "first": log[0].get("validation_return"),
            "episode_frames": last["test_episode_frames"],
            "population_share": last.get("population_frames", np.nan) / last["frames"],
        }


def read(name: str) -> list[dict[str, Any]]:
    path = RESULTS / f"{name}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def add(name: str, places: list[Path]) -> None:
    runs = [run for place in places for run in finished_runs(place, name)]
    convert = _META_ROWS.get(name, rows_of)
    rows = [*read(name), *(row for run in runs for row in convert(run))]
    by_key = {tuple(str(row[key]) for key in _KEY): row for row in rows}
    with (RESULTS / f"{name}.csv").open("w", newline="") as file:
        columns = [*_KEY, "frames", "test_return", *TABLES[name]]
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for key in sorted(by_key, key=lambda key: (*key[:2], int(key[2] or 0))):
            row = by_key[key]
            writer.writerow({k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()})


def by_seed(name: str) -> list[list[str]]:
    groups = defaultdict(list)
    for row in read(name):
        groups[row["env"], row["algorithm"]].append(row)
    lines = [["Task", "Algorithm", "Frames", "Mean", "Each seed", *TABLES[name].values()]]
    for (env, algorithm), rows in groups.items():
        values = {
            key: np.array([float(row[key] or "nan") for row in rows])
            for key in ("frames", "test_return", *TABLES[name])
        }
        frames, scores = values.pop("frames"), values.pop("test_return")
        cells = ["", number(scores.mean()), ""]
        if frames.any():
            each = (f"{number(x)} ({row['seed']})" for x, row in zip(scores, rows, strict=True))
            cells = [short_count(frames.mean()), f"**{cells[1]}**", ", ".join(each)]
            algorithm = f"`{algorithm}`" if algorithm.islower() else algorithm
        cells += [number(x.mean()) if np.isfinite(x).all() else "" for x in values.values()]
        lines.append([f"`{env}`", algorithm, *cells])
    return lines


def peers() -> list[shares.Task]:
    """The two studies share the learners' runs."""
    return shares.tasks([*read("learners"), *read("saerl-peers")])


# The tables that are not `by_seed`, by their marks on the page.
_LAYOUTS: dict[str, Callable[[], list[list[str]]]] = {
    "saerl-peers": lambda: shares.table(peers()),
    "saerl-ablation": lambda: shares.ablation(read("saerl-ablation"), read("saerl-peers")),
    "saerl-rules": lambda: shares.ablation(read("saerl-rules"), read("saerl-peers")),
    "saerl-replay": lambda: shares.ablation(read("saerl-replay"), []),
    "savings": lambda: shares.savings(read("savings")),
    "surrogates": lambda: shares.ranked(read("surrogates")),
    "strategies": lambda: shares.strategies(read("strategies")),
    "esnps-bodies": lambda: adapting.table(read("esnps-bodies")),
    "maml-navigation": lambda: adapting.by_step(read("esnps-navigation"), "100 iterations"),
    "esnps-navigation": lambda: adapting.by_method(read("esnps-navigation"), ("Cold", "Warm")),
    "maml-cheetah": lambda: adapting.by_step(read("esnps-cheetah"), "Base"),
    "esnps-cheetah": lambda: adapting.by_method(read("esnps-cheetah"), ("Specialists",)),
    **reported.LAYOUTS,
    **timings.LAYOUTS,
}


def table(name: str) -> str:
    head, *body = _LAYOUTS[name]() if name in _LAYOUTS else by_seed(name)
    signed = ([re.sub(r"(?<![\w-])-(?=\d)", "−", cell) for cell in line] for line in body)
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *signed))


def with_tables(page: str) -> str:
    marked = r"(?s)(<!-- (?!end )([\w-]+) -->\n).*?(?=<!-- end -->)"
    return re.sub(marked, lambda match: f"{match[1]}\n{table(match[2])}\n", page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=TABLES)
    parser.add_argument("places", nargs="*", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    if arguments.name:
        add(arguments.name, arguments.places)
    PAGE.write_text(with_tables(PAGE.read_text()))
    if arguments.name in ("saerl-peers", "learners"):
        shares.draw(peers(), PAGE.parent / "figures/peers.png")
    if arguments.name == "esnps-bodies":
        adapting.draw(read(arguments.name), PAGE.parent / "figures")
