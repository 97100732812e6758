"""The tables of what the timing scripts saved. `record.py` writes them."""

import json
from pathlib import Path
from typing import Any

from cells import number

RESULTS = Path(__file__).parent / "results"
Lines = list[list[str]]


def saved(name: str) -> dict[str, Any]:
    found = json.loads((RESULTS / f"{name}.json").read_bytes())
    return {key: value for key, value in found.items() if key != "machine"}


def plain_loop() -> Lines:
    lines = [["Task", "Population", "Generations", "The plain loop", "Ours", "Speed-up"]]
    for task, row in saved("suite")["evosax"].items():
        if isinstance(row, dict):
            counts = (f"{row[key]:,}" for key in ("population", "generations"))
            times = (f"{row[key]:.2f} s" for key in ("plain_seconds", "our_seconds"))
            lines.append([task, *counts, *times, number(row["speedup"])])
    return lines


def atari_speed() -> Lines:
    games = saved("atari-speed")
    sides = {"bare": "Bare EnvPool", "plain": "The plain loop", "training": "`pe-fcps-ncs`"}
    lines = [["", *games]]
    for key, side in sides.items():
        lines.append([side, *(f"{x['frames_per_second'][key]:,.0f}" for x in games.values())])
    shares = (f"**{x['of_bare']['training']:.2f}**" for x in games.values())
    return [*lines, ["Its share of bare", *shares]]
