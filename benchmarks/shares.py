"""The tables and the figure that set an algorithm beside its peers and its own variants."""

from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cells import CONSTANT, RANDOM, number, short_count, spread

TASKS = {
    "mujoco:HalfCheetah-v4": "HalfCheetah",
    "mujoco:Hopper-v4": "Hopper",
    "mujoco:Walker2d-v4": "Walker2d",
    "mujoco:Ant-v4": "Ant",
    "gymnax:Breakout-MinAtar": "Breakout",
    "gymnax:Asterix-MinAtar": "Asterix",
    "mujoco:Swimmer-v4": "Swimmer",
    "mujoco:Hopper-v4(delay_reward=True)": "Hopper, paid at the end",
    "gymnax:MountainCarContinuous-v0": "MountainCar",
}
SIDES = ("saerl", "Its learner", "evosax")
_SIDE_OF = {"saerl": 0, "sac": 1, "dqn": 1, "evosax": 2}


class Task(NamedTuple):
    name: str
    random: float
    returns: list[np.ndarray]
    """For each side, its seeds'."""
    population_share: float

    @property
    def shares(self) -> np.ndarray:
        """Each side's gain over random play, as a share of the better peer's."""
        gains = np.array([own.mean() for own in self.returns]) - self.random
        return gains / gains[1:].max()

    def clearly_above(self, peer: int) -> bool:
        return bool(self.returns[0].min() > self.returns[peer].max())


def tasks(rows: list[dict[str, Any]]) -> list[Task]:
    """Those for which every side and random play are recorded."""
    groups: dict[tuple[str, Any], dict[str, Any]] = defaultdict(dict)
    for row in rows:
        side = _SIDE_OF.get(row["algorithm"], row["algorithm"])
        groups[row["env"], side][row["seed"]] = row

    def column(env: str, side: Any, key: str = "test_return") -> np.ndarray:
        return np.array([float(row[key]) for row in groups[env, side].values()])

    return [
        Task(
            name,
            column(env, RANDOM).item(),
            [column(env, side) for side in range(len(SIDES))],
            column(env, 0, "population_share").mean(),
        )
        for env, name in TASKS.items()
        if all(groups[env, side] for side in (RANDOM, *range(len(SIDES))))
    ]


def table(found: list[Task]) -> list[list[str]]:
    lines = [["Task", RANDOM, "`saerl`", *SIDES[1:], "Share", "Population's frames"]]
    for task in found:
        cells = map(spread, task.returns)
        shares = f"**{task.shares[0]:.2f}**", f"{task.population_share:.0%}"
        lines.append([task.name, number(task.random), *cells, *shares])
    shares = np.array([task.shares for task in found])
    for name, counted in (("Mean share", shares), ("With none above 1", np.minimum(shares, 1))):
        lines.append([name, "", *(f"**{x:.2f}**" for x in counted.mean(axis=0)), "", ""])
    wins = (f"{sum(task.clearly_above(peer) for task in found)} of {len(found)}" for peer in (1, 2))
    return [*lines, ["Its best seed is below `saerl`'s worst", "", "", *wins, "", ""]]


def grid(rows: list[dict[str, Any]], titles: dict[str, str]) -> list[list[str]]:
    """A line for each algorithm, and a column for each environment in `titles` that has runs."""
    returns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["env"] in titles:
            returns[row["algorithm"]][row["env"]].append(float(row["test_return"]))
    envs = [env for env in titles if any(env in own for own in returns.values())]
    return [["", *map(titles.get, envs)]] + [
        [f"`{name}`" if name.islower() else name, *(spread(own[env]) for env in envs)]
        for name, own in returns.items()
    ]


def ablation(variants: list[dict[str, Any]], peers: list[dict[str, Any]]) -> list[list[str]]:
    """Each variant beside the runs with the defaults that have the same task and seed."""
    played = {(row["env"], row["seed"]) for row in variants}
    defaults = [
        row | {"algorithm": "The defaults"}
        for row in peers
        if row["algorithm"] == "saerl" and (row["env"], row["seed"]) in played
    ]
    return grid([*defaults, *sorted(variants, key=itemgetter("algorithm"))], TASKS)


def savings(rows: list[dict[str, Any]]) -> list[list[str]]:
    """`pe-saerl` beside evosax, which has ten times its frames."""
    groups: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        groups[row["env"]][row["algorithm"]].append(row)
    lines = [["Task", RANDOM, CONSTANT, "Frames", "`pe-saerl`", "Frames", "evosax"]]
    for env, sides in groups.items():
        trivial = (number(float(sides[name][0]["test_return"])) for name in (RANDOM, CONSTANT))
        lines.append([env.partition(":")[2], *trivial])
        for own in (sides["pe-saerl"], sides["evosax"]):
            frames, returns = np.array([(x["frames"], x["test_return"]) for x in own], float).T
            lines[-1] += [short_count(frames.mean()), spread(returns)]
    return lines


def draw(found: list[Task], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4, 4.2), layout="constrained")
    for axes, task in zip(figure.subplots(3, 3, sharey=True).flat, found, strict=False):
        gains = [own.mean() - task.random for own in task.returns]
        axes.barh(SIDES, gains, left=task.random, color=("#e69f00", "#56b4e9", "0.7"))
        for side, own in enumerate(task.returns):
            axes.plot(own, np.full(len(own), side), "k.", markersize=4, clip_on=False)
        axes.set_title(task.name, fontsize=10, loc="left")
        axes.set_ylim(len(SIDES) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    figure.supxlabel(
        "Test return. Bars go from random play to the mean, and dots are seeds.", size=9
    )
    figure.savefig(path, dpi=110)


def draw_seeds(rows: list[dict[str, Any]], path: Path) -> None:
    """A panel for each environment, with a line for each algorithm."""
    from matplotlib.figure import Figure

    returns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        returns[row["env"]][row["algorithm"]].append(float(row["test_return"]))
    names = list(dict.fromkeys(row["algorithm"] for row in rows))
    names.sort(key=lambda name: name in (RANDOM, CONSTANT))
    shape = (1, len(returns)) if len(returns) <= 4 else (-(-len(returns) // 3), 3)
    figure = Figure(figsize=(8.4, shape[0] * (0.8 + 0.22 * len(names))), layout="constrained")
    panels = figure.subplots(*shape, sharey=True, squeeze=False).flat
    for axes, (env, own) in zip(panels, returns.items(), strict=False):
        for name, seeds in own.items():
            line, colour = names.index(name), "0.6" if name in (RANDOM, CONSTANT) else "#e69f00"
            axes.plot(np.mean(seeds), line, "D", color=colour, markersize=8)
            axes.plot(seeds, np.full(len(seeds), line), "k.", markersize=4 * (len(seeds) > 1))
        axes.set_title(env.rpartition(":")[2], fontsize=10, loc="left")
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.grid(axis="y", color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    figure.supxlabel("Test return. Diamonds are means, and dots are seeds.", size=9)
    figure.savefig(path, dpi=110)
