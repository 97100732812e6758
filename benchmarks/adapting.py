"""The tables and the figure of meta-tests. `record.py` writes them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from cells import interval, number, spread
from run_files import Run

# Each holds a list of numbers: one for each step, or the last step's for each task.
COLUMNS = ("step_episodes", "returns", "intervals", "task_returns")
FAMILIES = ("cheetah-velocity", "cheetah-direction", "ant-velocity", "ant-direction")
METHODS = {
    "maml": ("MAML", "#0072B2"),
    "psne": ("PSNE", "#009E73"),
    "esnps": ("ESNPS", "#D55E00"),
    "esnps-simple": ("Simplified ESNPS", "#CC79A7"),
    "best-specialist": ("Best specialist", "#332288"),
    "maml-long": ("Long MAML", "#56B4E9"),
    "goal-search": ("goal-search", "#E69F00"),
}
_RIVALS = ("maml", "psne", "esnps-simple", "best-specialist", "maml-long")
_PAIRS = (*(("esnps", x) for x in _RIVALS), ("esnps-simple", "psne"), ("psne", "maml"))
Test = dict[str, np.ndarray]


def rows_of(run: Run) -> Iterator[dict[str, Any]]:
    frames = run.read("summary.json")["frames"]
    seed = run.read("config.json")["settings"]["seed"]
    for test in run.meta_tests():
        test["task_returns"] = test["task_returns"][-1]
        lists = {key: " ".join(f"{x:.5g}" for x in test[key]) for key in COLUMNS}
        names = {"env": test["tasks"], "algorithm": test["method"], "seed": seed}
        scores = {
            "test_return": test["returns"][-1],
            "selected": (test.get("selected_returns") or [""])[-1],
        }
        yield names | lists | scores | {"frames": frames, "test": test["label"]}


def labelled_rows_of(run: Run) -> Iterator[dict[str, Any]]:
    """For a study that tests one method on several runs, or with several settings."""
    for row in rows_of(run):
        method = METHODS.get(row["test"].removeprefix("method="), [row["test"]])[0]
        yield row | {"algorithm": f"{run.label}: {method}"}


def _over_seeds(tests: list[Test]) -> Test:
    """`samples` are the training seeds' mean returns, or a single seed's return on each task."""
    if len(tests) == 1:
        return tests[0] | {"samples": tests[0]["task_returns"]}
    returns = np.array([test["returns"] for test in tests])
    return {
        "step_episodes": np.mean([test["step_episodes"] for test in tests], axis=0),
        "returns": returns.mean(axis=0),
        "intervals": np.array([interval(step) for step in returns.T]),
        "samples": returns[:, -1],
    }


def by_family(rows: list[dict[str, Any]]) -> dict[str, dict[str, Test]]:
    """A training seed counts once all its methods are recorded, so that differences are paired."""
    found: dict[str, dict[str, dict[str, Test]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        test = {key: np.array(row[key].split(), float) for key in COLUMNS}
        found[row["env"]][row["seed"]][row["algorithm"]] = test
    families = {}
    for name in FAMILIES:
        if seeds := [own for own in found[name].values() if own.keys() == METHODS.keys()]:
            families[name] = {x: _over_seeds([own[x] for own in seeds]) for x in METHODS}
    return families


def _estimate(values: np.ndarray) -> str:
    return f"{number(values.mean())} ± {number(interval(values))}"


def _gain(differences: np.ndarray) -> str:
    text = _estimate(differences)
    return f"**{text}**" if abs(differences.mean()) > interval(differences) else text


def table(rows: list[dict[str, Any]]) -> list[list[str]]:
    families = by_family(rows)
    lines = [["", "Episodes", *(f"`{name}`" for name in families)]]
    for method, (label, _) in METHODS.items():
        tests = [own[method] for own in families.values()]
        episodes = max(test["step_episodes"][-1] for test in tests)
        lines.append([label, f"{episodes:,.0f}", *(_estimate(x["samples"]) for x in tests)])
    for ours, rival in _PAIRS:
        gains = (x[ours]["samples"] - x[rival]["samples"] for x in families.values())
        lines.append([f"{METHODS[ours][0]} − {METHODS[rival][0]}", "", *map(_gain, gains)])
    return lines


def gains(columns: dict[str, tuple[list[dict[str, Any]], str, str]]) -> list[list[str]]:
    """Each method's paired gain over MAML. A column is a study's rows, the variant to show, and
    the variant whose MAML it is set beside. Each of those has one training seed."""
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for title, (rows, variant, base) in columns.items():
        tests = {row["algorithm"]: row for row in rows}
        maml = np.array(tests.pop(f"{base}: MAML")["task_returns"].split(), float)
        for label, row in tests.items():
            if label.startswith(f"{variant}: "):
                own = cells[label.partition(": ")[2]]
                own["Episodes"] = f"{float(row['step_episodes'].split()[-1]):,.0f}"
                own[title] = _gain(np.array(row["task_returns"].split(), float) - maml)
    head = ["Episodes", *columns]
    return [["", *head], *([name, *(own.get(x, "") for x in head)] for name, own in cells.items())]


def goal_search(rows: list[dict[str, Any]]) -> list[list[str]]:
    def returns(physics: str, key: str) -> list[list[float]]:
        envs = (f"{family} on {physics}" for family in FAMILIES)
        return [[float(row[key]) for row in rows if row["env"] == env] for env in envs]

    return [
        ["", *(f"`{name}`" for name in FAMILIES)],
        ["Before adapting", *(number(np.mean(x)) for x in returns("mujoco", "before"))],
        ["After adapting", *map(spread, returns("mujoco", "test_return"))],
        ["The same on Brax", *map(spread, returns("brax", "test_return"))],
        ["With the goal known", *(number(np.mean(x)) for x in returns("mujoco", "oracle"))],
    ]


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (name, tests) in zip(figure.subplots(1, 4), by_family(rows).items(), strict=False):
        for method, (label, colour) in METHODS.items():
            test = tests[method]
            shown = test["step_episodes"] > 0  # A log scale has no 0.
            x, mean, half = (test[key][shown] for key in ("step_episodes", "returns", "intervals"))
            axes.fill_between(x, mean - half, mean + half, color=colour, alpha=0.13, lw=0)
            axes.plot(x, mean, "o-", color=colour, label=label, markevery=[-1], markersize=4)
        axes.set_xscale("log")
        axes.set_xlabel("Episodes on the new task", size=9)
        axes.set_title(name, fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    figure.supylabel("Return on fresh rollouts", size=9)
    handles = figure.axes[0].get_lines()
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
