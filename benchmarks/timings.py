"""The tables of what the timing scripts saved. `record.py` writes them."""

import json
import math
from pathlib import Path
from statistics import median
from typing import Any

from cells import number
from time_to_return import TASKS, fastest

RESULTS = Path(__file__).parent / "results"
Lines = list[list[str]]
_PEERS = {"rejax": "Rejax", "sbx": "SBX", "rltools": "rl-tools"}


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


def time_to_return() -> Lines:
    lines = [["Task", "Target", "Seeds", "Cache", "Ours", "Fastest peer", "Ratio"]]
    for name, runs in saved("time-to-return")["tasks"].items():
        task = TASKS[name]
        for cache in ("cold", "warm"):
            (ours, best), (theirs, peer) = (fastest(runs, cache, x) for x in (True, False))
            seeds, ends = len(runs[best]), [x[cache] for x in runs[peer].values()]
            longest = median(x["cpu"] if x["reached"] else math.inf for x in ends)
            over = "over " * (longest > theirs)
            own = f"{ours:.1f} s, `{best.split()[1]}`"
            library, algorithm = peer.split()
            other = f"{over}{theirs:.1f} s, {_PEERS[library]} {algorithm.upper()}"
            about = [task.env.removeprefix("mujoco:"), f"{task.target:,}", str(seeds)]
            ratio = f"{'under ' * bool(over)}{ours / theirs:.2f}"
            lines.append([*(about if cache == "cold" else [""] * 3), cache, own, other, ratio])
    return lines


def launches() -> Lines:
    counts, lines = saved("launches"), []
    for size, title in (("default", "Defaults"), ("wide", "4,096 at once")):
        each = (x[size] for x in counts.values())
        cells = (f"{x['launches'] / x['frames']:.3g}{'' if x['exact'] else '+'}" for x in each)
        lines.append([title, *cells])
    return [["", *(f"`{name}`" for name in counts)], *lines]
