"""Print the tables of docs/results.md and draw its figures, from benchmarks/results/meta."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from common import RESULTS

from jaxsaerl.base.estimates import interval
from jaxsaerl.envs.tasks.locomotion import BODIES, HORIZON

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
BRAX = ("cheetah-velocity", "cheetah-direction", "ant-velocity")


def load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / "meta" / f"{name}.json").read_text())


def estimate(values: Any, digits: int = 1) -> str:
    return f"{np.mean(values):.{digits}f} ± {interval(values):.{digits}f}".replace("-", "−")


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def last(test: dict[str, Any]) -> np.ndarray:
    return np.array(test["task_returns"][-1], float)


def by_step(name: str, digits: int, label: str = "maml") -> None:
    run = load(name)
    steps = run["tests"][label]["task_returns"][:4]
    frames = f"{run['training']['frames'] / 1e6:.1f}M"
    row(name, label, frames, *(estimate(returns, digits) for returns in steps))


def behaviour(name: str) -> None:
    """Episode lengths and velocities for each half of the goals, before and after adapting."""
    test = load(name)["tests"]["maml"]
    goals, velocities = np.array(test["goals"]), np.array(test["task_measures"]["velocity"])
    upper = goals >= (1.5 if name.startswith("ant") else 1)
    cells = [
        " → ".join(f"{x:.2f}" for x in velocities[[0, 1, -1]][:, half].mean(1))
        + f" (goal {goals[half].mean():.2f})"
        for half in (~upper, upper)
    ]
    row(name, " → ".join(f"{test['episode_lengths'][k]:.0f}" for k in (0, 1, -1)), *cells)


def gain(name: str) -> None:
    """The first step's gain, and the return of a body at rest, which has v = 0 and a = 0."""
    test = load(name)["tests"]["maml"]
    before, after = np.array(test["task_returns"][:2])
    body, kind = name.split("-")
    bonus = getattr(BODIES[body], f"{kind}_bonus")
    still = HORIZON * (bonus - np.array(test["goals"]) * (kind == "velocity"))
    row(name, f"gain {estimate(after - before, 0)}", f"still {still.mean():.0f}")


def compare(name: str, digits: int, plain: str = "maml") -> None:
    """Every method that had the tasks of plain MAML against it, paired by task."""
    run = load(name)
    print(f"\n{name}: {run['training']['frames']:,} frames of training")
    for label, test in run["tests"].items():
        if test["goals"] != run["tests"][plain]["goals"]:
            continue
        row(
            label,
            estimate(last(test), digits),
            f"{test.get('selected_returns', [np.nan])[-1]:.{digits}f}",
            estimate(last(test) - last(run["tests"][plain]), digits),
            test["gradient_steps"],
            f"{test['frames'] / 1e3:.0f}k",
            f"rate {test['later_rate']}, α {np.mean(test.get('task_alphas', np.nan)):.2f}",
        )


def warm_against_cold() -> None:
    cold, warm = (load(f"navigation-{start}")["tests"] for start in ("cold", "warm"))
    for label in warm:
        row("warm − cold", label, estimate(last(warm[label]) - last(cold[label]), 2))


def draw_training() -> None:
    figure, axes = plt.subplots(1, len(BRAX), figsize=(8.4, 2.7), layout="constrained")
    for axis, name in zip(axes, BRAX, strict=True):
        curves = load(name)["training"]["curves"]
        frames = np.array(curves["frames"]) / 1e6
        axis.plot(frames, curves["return_before"], color="0.65", label="before adapting")
        axis.plot(frames, curves["return_mean"], color="C0", label="after one step")
        axis.set(title=name, xlabel="million frames")
    axes[0].set_ylabel("return on training tasks")
    axes[1].legend(frameon=False)
    figure.savefig(FIGURES / "meta-brax-training.png", dpi=110)


def main() -> None:
    for label in ("maml", "maml-halved"):
        for seed in range(3):
            by_step(f"navigation-{seed}", 1, label)
    for name in ("cheetah-mujoco", *BRAX):
        by_step(name, 0)
    by_step("cheetah-mujoco", 0, "maml-on-brax")
    by_step("ant-velocity", 0, "maml-on-mujoco")
    for name in BRAX:
        gain(name)
        behaviour(name)
    for name, digits in (("navigation-cold", 2), ("navigation-warm", 2), ("cheetah-warm", 0)):
        compare(name, digits)
    compare("cheetah-mujoco", 0, "maml-short")
    warm_against_cold()
    draw_training()


if __name__ == "__main__":
    main()
