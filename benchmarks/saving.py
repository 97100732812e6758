"""Frames that `pe-saerl` saves against a tuned evosax strategy. See docs/results.md.

python benchmarks/saving.py peer small-peer saerl [--tasks NAME...]
python benchmarks/saving.py other-inputs --tasks Pendulum Swimmer

Each stage goes on where it stopped. `saving_report.py` prints the tables.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import RESULTS
from curves import Curves, marks


class Task(NamedTuple):
    env: str
    budget: int
    test_episodes: int
    tuning_seeds: tuple[int, ...]
    """Of the whole grid. The finalists get one more."""


TASKS = {
    "Pendulum": Task("gymnax:Pendulum-v1", 2_000_000, 100, (1000, 1001)),
    "Swimmer": Task("gymnax:Swimmer-misc", 2_000_000, 100, (1000, 1001)),
    "MountainCar": Task("gymnax:MountainCarContinuous-v0", 1_000_000, 30, (1000, 1001)),
    "Breakout": Task("gymnax:Breakout-MinAtar", 500_000, 100, (1000,)),
    "Asterix": Task("gymnax:Asterix-MinAtar", 500_000, 100, (1000,)),
    "Hopper": Task("mujoco:Hopper-v4", 300_000, 5, (1000,)),
}
SEEDS = range(5)
GRID = [
    {"surrogate": "none", "search": search, "population": population, "step_size": step_size}
    for search in ("open-es", "snes", "sep-cma-es")
    for population in (8, 32)
    for step_size in (0.03, 0.1, 0.3)
]
# With other inputs, each strategy is tried at the step size that the grid chose.
OTHER_INPUTS = {"gymnax:Pendulum-v1": 0.3, "gymnax:Swimmer-misc": 0.03}
_FINALISTS = 3
# On the slow tasks the whole grid runs for this share of the budget.
_SCREEN = 1 / 3


def _merit(
    curves: Curves, task: Task, settings: dict[str, Any], seeds: tuple[int, ...], budget: int
) -> float:
    """The mean of the last two tests, on seeds that no reported run uses."""
    runs = curves.get(task.env, settings, seeds, marks(budget)[-2:], task.test_episodes)
    return float(np.mean([run["returns"][-2:] for run in runs]))


def _outward(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """A step beyond each edge of the grid that `settings` lie on, but for larger populations."""
    beyond = {"step_size": {0.03: 0.01, 0.3: 1.0}, "population": {8: 4}}
    return [settings | {k: to[settings[k]]} for k, to in beyond.items() if settings[k] in to]


def _best(curves: Curves, task: Task, grid: list[dict[str, Any]]) -> dict[str, Any]:
    seeds = task.tuning_seeds
    screen = task.budget if len(seeds) > 1 else round(_SCREEN * task.budget)
    ranked = sorted(grid, key=lambda settings: -_merit(curves, task, settings, seeds, screen))
    seeds = (*seeds, 1002) if screen == task.budget else (1002,)
    merit = partial(_merit, curves, task, seeds=seeds, budget=task.budget)
    best = max(ranked[:_FINALISTS], key=merit)
    return max([best, *_outward(best)], key=merit)


def tuned_peer(curves: Curves, task: Task) -> dict[str, Any]:
    return _best(curves, task, GRID)


def measure(curves: Curves, task: Task, settings: dict[str, Any]) -> list[dict[str, Any]]:
    return curves.get(task.env, settings, SEEDS, marks(task.budget), task.test_episodes)


def peer(curves: Curves, task: Task) -> list[dict[str, Any]]:
    return measure(curves, task, tuned_peer(curves, task))


def small_peer(curves: Curves, task: Task) -> list[dict[str, Any]]:
    """Tuning rewards the final return, but a smaller population may reach the target sooner."""
    settings = tuned_peer(curves, task)
    return measure(curves, task, settings | {"population": min(settings["population"], 8)})


def other_inputs(curves: Curves, task: Task) -> list[dict[str, Any]]:
    """A check that `pe-saerl`'s treatment of observations does not hold the peer back."""
    uncompressed = {"compress_observations": False}
    grid = [
        settings | inputs
        for inputs in (uncompressed, uncompressed | {"normalise_observations": False})
        for settings in GRID
        if (settings["population"], settings["step_size"]) == (32, OTHER_INPUTS[task.env])
    ]
    return measure(curves, task, _best(curves, task, grid))


def saerl(curves: Curves, task: Task) -> list[dict[str, Any]]:
    return measure(curves, task, {})


def open_curves(folder: Path, name: str, train: bool = True) -> Curves:
    return Curves(folder / f"{name.lower()}.jsonl", train)


def main(stages: dict[str, Callable[[Curves, Task], Any]], description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--results", type=Path, default=RESULTS / "saving")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        for stage in arguments.stages:
            stages[stage](open_curves(arguments.results, name), TASKS[name])


if __name__ == "__main__":
    main(
        {"peer": peer, "small-peer": small_peer, "saerl": saerl, "other-inputs": other_inputs},
        __doc__,
    )
