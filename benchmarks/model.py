"""`pe-saerl --surrogate model` on five small tasks, and on Pendulum beside three other methods.

python benchmarks/model.py [METHOD...]

It adds the runs that results/model.csv lacks, and draws docs/figures/model.png. Nothing sleeps:
the time on a slow simulator is the measured CPU time, and 10 ms for each frame. Tests count in
neither. Each seed compiles for itself. The figure has the seeds' median and range.
"""

import csv
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import jax
import numpy as np
from common import RESULTS
from matplotlib.figure import Figure

import jaxsaerl

FILE, FIGURE = RESULTS / "model.csv", RESULTS.parents[1] / "docs/figures/model.png"
COLUMNS = ("env", "method", "seed", "frames", "cpu_seconds", "test_return")
FRAME_SECONDS, DRAWN, TARGET = 0.01, "Pendulum-v1", -200
METHODS = {
    "model": partial(jaxsaerl.algorithms.pe_saerl, surrogate="model"),
    "critic": jaxsaerl.algorithms.pe_saerl,
    "none": partial(jaxsaerl.algorithms.pe_saerl, surrogate="none"),
    "sac": jaxsaerl.algorithms.sac,
}
# The frames and the seeds. Plain evolution gets the same, except where its curve is drawn.
TASKS = {
    DRAWN: (3000, 5),
    "MountainCarContinuous-v0": (5000, 5),
    "envpool:CartpoleSwingup-v1": (20_000, 5),
    "mujoco:Hopper-v4": (20_000, 3),
    "CartPole-v1": (3000, 3),
}
DRAWN_FRAMES = {"model": 3000, "critic": 200_000, "none": 3_000_000, "sac": 15_000}
# A curve is tested whenever its frames have grown by this factor.
_GROWTH = 1.3
# The defaults were tuned with lower ones.
_FIRST_SEED = 1000


def tests(algorithm: Any, seed: int, curve: bool) -> Iterator[tuple[int, float, float]]:
    """The frames, CPU seconds and mean return of each test."""
    budget, key = algorithm.config.frames, jax.random.key(seed)
    started, due = time.process_time(), 0 if curve else budget
    state = jax.block_until_ready(algorithm.init(key))
    seconds = time.process_time() - started
    while state.frames < budget:
        started = time.process_time()
        state = jax.block_until_ready(algorithm.step(state)[0])
        seconds, frames = seconds + time.process_time() - started, int(state.frames)
        if frames >= due:
            yield frames, seconds, float(algorithm.evaluate(state, key).mean())
            due = min(frames * _GROWTH, budget)


def measure(env: str, method: str) -> Iterator[list[Any]]:
    (frames, seeds), drawn = TASKS[env], env == DRAWN
    for seed in range(_FIRST_SEED, _FIRST_SEED + seeds):
        jax.clear_caches()
        made = METHODS[method](env, frames=DRAWN_FRAMES[method] if drawn else frames)
        with closing(made):
            for played, seconds, score in tests(made, seed, drawn):
                yield [env, method, seed, played, round(seconds, 1), round(score, 1)]


def read() -> list[dict[str, str]]:
    return list(csv.DictReader(FILE.read_text().splitlines()))


def draw() -> None:
    curves: dict[str, Any] = defaultdict(lambda: defaultdict(list))
    for row in (row for row in read() if row["env"] == DRAWN):
        curves[row["method"]][row["seed"]].append([float(row[name]) for name in COLUMNS[3:]])
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for method in (method for method in METHODS if method in curves):
        # Pendulum's episodes all have one length, so all seeds are tested at the same frames.
        frames, seconds, returns = np.transpose([*curves[method].values()])
        label = method if method == "sac" else f"pe-saerl --surrogate {method}"
        for axes, spent in ((left, frames), (right, seconds + FRAME_SECONDS * frames)):
            x = np.median(spent, axis=1)
            axes.plot(x, np.median(returns, axis=1), label=label)
            axes.fill_between(x, returns.min(axis=1), returns.max(axis=1), alpha=0.2, linewidth=0)
    for axes, label in ((left, "Frames"), (right, "Seconds, at 10 ms a frame")):
        axes.set(xscale="log", xlabel=label)
        axes.axhline(TARGET, color="grey", linestyle=":")
    left.set_ylabel(f"Test return on {DRAWN}")
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(FIGURE, dpi=110)


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    if not FILE.exists():
        FILE.write_text(",".join(COLUMNS) + "\n")
    done = {(row["env"], row["method"]) for row in read()}
    for method in sys.argv[1:] or METHODS:
        for env in TASKS if method in ("model", "none") else [DRAWN]:
            if (env, method) not in done:
                rows = list(measure(env, method))
                with FILE.open("a") as file:
                    csv.writer(file, lineterminator="\n").writerows(rows)
    draw()


if __name__ == "__main__":
    main()
