"""Add finished runs to a file of results, and write the tables of docs/results.md.

python benchmarks/record.py [NAME DIR...]

A DIR is the folder of the study NAME, or of a single run. A run that is recorded again replaces
its row, so a long study can be recorded in parts. The trivial baselines that `report --floors`
left in a run's folder become rows too. With no NAME, it only writes the tables and figures again,
as is needed after a timing script has saved. Numbers in the page's sentences are updated by hand.
"""

import argparse
import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import adapting
import numpy as np
import paper
import shares
import timings
from run_files import Run, finished_runs

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "benchmarks/results", ROOT / "docs/results.md"
_LENGTH, _SHARE, _META = "episode_frames", "population_share", (*adapting.COLUMNS, "selected")
# Each file's columns beyond the score.
FILES = {
    "pe-saerl-atari-overnight": (_LENGTH, "curve"),
    "pe-saerl-table3-overnight": (_LENGTH, "curve"),
    "pe-fcps-ncs-25M": (_LENGTH,),
    "other-atari": (_LENGTH,),
    "saerl-peers": (_SHARE,),
    "saerl-peers-paper": (_LENGTH, _SHARE),
    "saerl-ablation": (),
    "savings": (),
    "surrogates": (),
    "strategies": (),
    "baselines": (),
    "goal-search": ("before", "oracle"),
    "maml-bodies": ("before",),
    "esnps-bodies": adapting.COLUMNS,
    "esnps-navigation": _META,
    "esnps-cheetah": _META,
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
            "episode_frames": last["test_episode_frames"],
            "curve": paper.curve(log),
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
        columns = [*_KEY, "frames", "test_return", *FILES[name]]
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for key in sorted(by_key, key=lambda key: (*key[:2], int(key[2] or 0))):
            row = by_key[key]
            writer.writerow({k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()})


def _atari() -> list[list[str]]:
    rows = read("saerl-peers-paper")
    return shares.grid(rows, {x: x.removeprefix("atari:") for x in sorted(x["env"] for x in rows)})


def _table3() -> list[dict[str, Any]]:
    """The trivial baselines are those of saerl's study, unless this one has played its own."""
    trivial = (x for x in read("saerl-peers-paper") if not x["seed"])
    cells = paper.by_cell([*trivial, *read("pe-saerl-table3-overnight")])
    return [cells[key] for key in sorted(cells)]


def _esnps_gains() -> list[list[str]]:
    navigation, cheetah = read("esnps-navigation"), read("esnps-cheetah")
    return adapting.gains(
        {
            "Navigation, cold": (navigation, "Cold", "Cold"),
            "Navigation, warm": (navigation, "Warm", "Cold"),
            "Cheetah direction, warm": (cheetah, "Specialists", "Specialists"),
        }
    )


# By their marks on the page.
_LAYOUTS: dict[str, Callable[[], list[list[str]]]] = {
    "saerl-peers": lambda: shares.table(read("saerl-peers")),
    "saerl-ablation": lambda: shares.ablation(read("saerl-ablation"), read("saerl-peers")),
    "atari": _atari,
    "table3": lambda: paper.table3(_table3(), read("pe-fcps-ncs-25M")),
    "figure3": lambda: paper.figure3(read("pe-saerl-table3-overnight")),
    "worth": lambda: paper.worth(read("pe-saerl-atari-overnight")),
    "preselection": lambda: paper.preselection(timings.saved("preselection")),
    "savings": lambda: shares.savings(read("savings")),
    "goal-search": lambda: adapting.goal_search(read("goal-search")),
    "esnps-gains": _esnps_gains,
    "esnps-bodies": lambda: adapting.table(read("esnps-bodies")),
    "plain-loop": timings.plain_loop,
    "time-to-return": timings.time_to_return,
    "launches": timings.launches,
    "atari-speed": timings.atari_speed,
}


def _goal_search() -> list[dict[str, Any]]:
    columns = {"Before adapting": "before", "After adapting": "test_return", "Goal known": "oracle"}
    return [
        {"env": family, "algorithm": label, "test_return": row[key]}
        for family in adapting.FAMILIES
        for row in read("goal-search")
        for label, key in columns.items()
        if row["env"] == f"{family} on mujoco"
    ]


# The figures of the algorithms' pages, by their files' names.
_FIGURES: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "pe-saerl-table3-overnight": _table3,
    "savings": lambda: read("savings"),
    "goal-search": _goal_search,
}


def table(name: str) -> str:
    head, *body = _LAYOUTS[name]()
    signed = ([re.sub(r"(?<![\w-])-(?=\d)", "−", cell) for cell in line] for line in body)
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *signed))


def with_tables(page: str) -> str:
    """Write the table under each mark. Its last rows, of published figures, stay as they are."""
    marked = r"(<!-- ([\w-]+) -->\n)(?:\|(?! Published).*\n)*"
    return re.sub(marked, lambda match: match[1] + table(match[2]), page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=FILES)
    parser.add_argument("places", nargs="*", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    if arguments.name:
        add(arguments.name, arguments.places)
    PAGE.write_text(with_tables(PAGE.read_text()))
    if arguments.name == "saerl-peers":
        shares.draw(read(arguments.name), PAGE.parent / "figures/peers.png")
    if arguments.name == "esnps-bodies":
        adapting.draw(read(arguments.name), PAGE.parent / "figures/bodies-episodes.png")
    for name, rows in _FIGURES.items():
        if arguments.name in (name, None):
            shares.draw_seeds(rows(), PAGE.parent / f"figures/{name}.png")
