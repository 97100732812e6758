"""The tables and the figures of meta-tests. `record.py` writes them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from cells import interval, number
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
_RIVALS = ("maml", "psne", "best-specialist", "maml-long")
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


def by_family(rows: list[dict[str, Any]]) -> dict[str, dict[str, Test]]:
    """Those for which every method is recorded."""
    found: dict[str, dict[str, Test]] = defaultdict(dict)
    for row in rows:
        found[row["env"]][row["algorithm"]] = {k: np.array(row[k].split(), float) for k in COLUMNS}
    return {name: found[name] for name in FAMILIES if found[name].keys() == METHODS.keys()}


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
        lines.append([label, f"{episodes:,.0f}", *(_estimate(x["task_returns"]) for x in tests)])
    for ours, rival in (*(("esnps", x) for x in _RIVALS), ("esnps-simple", "psne")):
        gains = (x[ours]["task_returns"] - x[rival]["task_returns"] for x in families.values())
        lines.append([f"{METHODS[ours][0]} − {METHODS[rival][0]}", "", *map(_gain, gains)])
    return lines


def _mean_by_label(rows: list[dict[str, Any]]) -> dict[str, Test]:
    """Over training seeds, which share their held-out tasks."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["algorithm"]].append(row)
    return {
        label: {
            key: np.mean([np.array(row[key].split(), float) for row in own], axis=0)
            for key in (*COLUMNS, "selected")
        }
        for label, own in groups.items()
    }


def by_step(rows: list[dict[str, Any]], training: str) -> list[list[str]]:
    """The tests of one variant, after each gradient step."""
    tests = _mean_by_label([row for row in rows if row["algorithm"].startswith(f"{training}: ")])
    count = len(next(iter(tests.values()))["returns"])
    lines = [["Gradient steps", *map(str, range(count))]]
    for label, test in tests.items():
        steps = zip(test["returns"], test["intervals"], strict=True)
        lines.append([label.partition(": ")[2], *(f"{number(x)} ± {number(y)}" for x, y in steps)])
    return lines


def by_method(rows: list[dict[str, Any]], trainings: tuple[str, ...]) -> list[list[str]]:
    """The tests of these variants, beside the first one's MAML on the same tasks."""
    tests = _mean_by_label([x for x in rows if x["algorithm"].partition(": ")[0] in trainings])
    maml = tests.pop(f"{trainings[0]}: MAML")
    lines = [["", "Episodes", "Fresh rollouts", "As selected", "Gain over MAML"]]
    for label, test in {"MAML": maml, **tests}.items():
        returns = test["task_returns"]
        lines.append(
            [
                label if len(trainings) > 1 else label.rpartition(": ")[2],
                f"{test['step_episodes'][-1]:,.0f}",
                _estimate(returns),
                "".join(map(number, test["selected"])),
                "" if test is maml else _gain(returns - maml["task_returns"]),
            ]
        )
    return lines


def _draw(families: dict[str, dict[str, Test]], by_episodes: bool, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (name, tests) in zip(figure.subplots(1, 4), families.items(), strict=False):
        for method, (label, colour) in METHODS.items():
            test = tests[method]
            x = test["step_episodes"] if by_episodes else np.arange(len(test["returns"]))
            shown = x > 0 if by_episodes else slice(None)  # A log scale has no 0.
            x, mean, half = x[shown], test["returns"][shown], test["intervals"][shown]
            if method == "maml-long" and not by_episodes:
                axes.axhline(mean[-1], color=colour, ls="--", label=f"{label}, at its end")
            elif method != "goal-search" or by_episodes:  # It takes no gradient steps.
                axes.fill_between(x, mean - half, mean + half, color=colour, alpha=0.13, lw=0)
                axes.plot(x, mean, "o-", color=colour, label=label, markevery=[-1], markersize=4)
        axes.set_xscale("log" if by_episodes else "linear")
        axes.set_xlabel("Episodes on the new task" if by_episodes else "Adaptation step", size=9)
        axes.set_title(name, fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    figure.supylabel("Return on fresh rollouts", size=9)
    handles = figure.axes[0].get_lines()
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def draw(rows: list[dict[str, Any]], folder: Path) -> None:
    _draw(by_family(rows), False, folder / "bodies-steps.png")
    _draw(by_family(rows), True, folder / "bodies-episodes.png")
