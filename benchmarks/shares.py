"""The tables and the figure that set an algorithm beside its peers and its own variants."""

from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from cells import CONSTANT, RANDOM, number, short_count, spread

_BODIES = ("HalfCheetah", "Hopper", "Walker2d", "Ant")
_CONTROL = ("CheetahRun", "WalkerRun", "FingerSpin", "QuadrupedWalk")
_CONTROL += ("CartpoleSwingupSparse", "PendulumSwingup")
TASKS = {f"mujoco:{name}-v4": name for name in _BODIES}
TASKS |= {f"envpool:{name}-v1": name for name in _CONTROL}
TASKS |= {f"mujoco:{x}-v4(delay_reward=True)": f"{x}, paid at the end" for x in _BODIES[:3]}
TASKS |= {
    "mujoco:Swimmer-v4": "Swimmer",
    "gymnax:MountainCarContinuous-v0": "MountainCarContinuous",
    "gymnax:Pendulum-v1": "Pendulum",
    "gymnax:Breakout-MinAtar": "MinAtar Breakout",
    "gymnax:Asterix-MinAtar": "MinAtar Asterix",
}
# At 100k frames, from their authors' result files.
PUBLISHED = {
    "SAC": dict(zip(_BODIES, (6156, 1104, 690, 747), strict=True)),
    "CrossQ": dict(zip(_BODIES, (8112, 2764, 3914, 2299), strict=True)),
    "SimbaV2": dict(zip(_BODIES, (7505, 2927, 4488, 3942), strict=True))
    | dict(zip(_CONTROL, (642, 680, 727, 804, 60, 245), strict=True)),
    "TD-MPC2": dict(zip(_CONTROL, (519, 723, 948, 487, 0, 724), strict=True)),
    "BRO": dict(zip(_CONTROL, (531, 672, 979, 810, 797, 819), strict=True)),
}


def _column(rows: list[dict[str, Any]], env: str, name: str, key: str = "test_return") -> Any:
    return np.array([float(x[key]) for x in rows if (x["env"], x["algorithm"]) == (env, name)])


def table(rows: list[dict[str, Any]]) -> list[list[str]]:
    """`saerl` on each task that it has played, beside evosax and published returns."""
    lines = [["Task", "Frames", "`saerl`", "Population's frames", "evosax", *PUBLISHED]]
    for env, name in TASKS.items():
        if len(own := _column(rows, env, "saerl")):
            frames, share = (_column(rows, env, "saerl", x) for x in ("frames", "population_share"))
            peer = _column(rows, env, "evosax")
            lines.append([name, short_count(frames.mean()), spread(own), f"{share.mean():.0%}"])
            lines[-1].append(number(peer.mean()) if len(peer) else "")
            lines[-1] += [f"{x[name]:,}" if name in x else "" for x in PUBLISHED.values()]
    return lines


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


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    """`saerl` beside the published methods, on the tasks that they share."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    for axes, (env, name) in zip(figure.subplots(2, 5).flat, TASKS.items(), strict=False):
        own = _column(rows, env, "saerl")
        means = {"saerl": own.mean()} | {k: x[name] for k, x in PUBLISHED.items() if name in x}
        axes.barh([*means], [*means.values()], color=["#e69f00", *["0.7"] * (len(means) - 1)])
        axes.plot(own, np.zeros(len(own)), "k.", markersize=4)
        axes.set_title(name, fontsize=9, loc="right")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    figure.supxlabel("Test return at 100k frames. Dots are seeds, and grey is published.", size=9)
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
    panels = figure.subplots(*shape, sharey=True, squeeze=False).ravel()
    for spare in panels[len(returns) :]:
        spare.remove()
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
    several = len(rows) > sum(map(len, returns.values()))
    figure.supxlabel("Test return" + ". Diamonds are means, and dots are seeds." * several, size=9)
    figure.savefig(path, dpi=110)
