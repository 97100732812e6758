"""The tables of what the timing and diagnosis scripts saved. `record.py` writes them."""

import json
from pathlib import Path
from typing import Any

from cells import number, short_count

RESULTS = Path(__file__).parent / "results"
Lines = list[list[str]]


def saved(name: str) -> dict[str, Any]:
    found = json.loads((RESULTS / f"{name}.json").read_bytes())
    return {key: value for key, value in found.items() if key != "machine"}


def mutation() -> Lines:
    games = saved("atari-mutation")
    *ranges, _ = next(iter(games.values()))
    head = ["Initial range", *(f"±{float(x):g}" for x in ranges), "An unrelated policy"]
    return [head, *([game, *(f"{x:.0%}" for x in own.values())] for game, own in games.items())]


def diversity() -> Lines:
    lines = [["Function, and its dimensions", "With", "Without", "Difference, 95% interval"]]
    for name, row in saved("diversity").items():
        means = (f"{row[key]:.3g}" for key in ("mean_with", "mean_without"))
        lines.append([name.capitalize(), *means, "{:.3g} to {:.3g}".format(*row["difference"])])
    return lines


def _bound(run: dict[str, Any], spent: str) -> str:
    return spent if run["arrived"] else f"over {spent}"


def slow_simulator() -> Lines:
    lines = [["", "Seed 0", "1", "2", "Frames, median"]]
    for name, runs in saved("slow-simulator")["runs"].items():
        times = (_bound(x, f"{x['seconds'] + x['compile_seconds']:.0f} s") for x in runs)
        median = sorted(runs, key=lambda x: (not x["arrived"], x["frames"]))[len(runs) // 2]
        lines.append([name, *times, _bound(median, short_count(median["frames"]))])
    return lines


def plain_loop() -> Lines:
    lines = [["Task", "Population", "Generations", "The plain loop", "Ours", "Speed-up"]]
    for task, row in saved("suite")["evosax"].items():
        if isinstance(row, dict):
            counts = (f"{row[key]:,}" for key in ("population", "generations"))
            times = (f"{row[key]:.2f} s" for key in ("plain_seconds", "our_seconds"))
            lines.append([task, *counts, *times, number(row["speedup"])])
    return lines


def scaling() -> Lines:
    costs = saved("suite")["scaling"]["ten_times"]
    return [
        ["Ten times the", *(name.replace("_", " ").capitalize() for name in costs)],
        ["Costs this many times the time", *(f"{x:.1f}" for x in costs.values())],
    ]


def _beside_bare(name: str, **headings: str) -> Lines:
    """`headings` name the rates that follow bare EnvPool's, by their keys in the file."""
    lines = [["Frames a second", "Bare EnvPool", *headings.values(), "Its share of bare"]]
    for game, row in saved(name).items():
        rates = (f"{row['frames_per_second'][x]:,.0f}" for x in ("bare", *headings))
        lines.append([game, *rates, f"**{row['of_bare']['training']:.2f}**"])
    return lines


def atari_speed() -> Lines:
    return _beside_bare("atari-speed", plain="The plain loop", training="Training")


def atari_speed_saerl() -> Lines:
    return _beside_bare("atari-speed-saerl", training="`saerl`")


def brax_rollouts() -> Lines:
    lines = [
        ["Body", "JAX", "Brax", "Physics", "Rollouts", "Rollouts / Brax", "Rollouts / physics"]
    ]
    for version in ("0.10", "0.11"):
        for body, row in saved(f"meta/speed-brax-jax{version}").items():
            rates = (row[f"{side}_steps_per_second"] for side in ("stock", "bare", "policy"))
            ratios = f"**{row['ratio_to_stock']:.1f}**", f"{row['ratio_to_bare']:.2f}"
            lines.append([body.title(), version, *(f"{round(x, -2):,.0f}" for x in rates), *ratios])
    return lines


LAYOUTS = {
    layout.__name__.replace("_", "-"): layout
    for layout in (
        mutation,
        diversity,
        slow_simulator,
        plain_loop,
        scaling,
        atari_speed,
        atari_speed_saerl,
        brax_rollouts,
    )
}
