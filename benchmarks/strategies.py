"""Every offered strategy, alone, on a task with positive rewards and one with negative rewards.

python benchmarks/strategies.py

It goes on where it stopped, and prints the mean test returns before and after.
"""

from typing import Any

import numpy as np
from common import RESULTS
from curves import Curves

from jaxsaerl.settings.strategies import STRATEGIES

FRAMES = {"gymnax:CartPole-v1": 100_000, "gymnax:Pendulum-v1": 1_000_000}
SEEDS, TEST_EPISODES = range(3), 30


def returns(train: bool) -> dict[str, Any]:
    """For each strategy, [tasks, seeds, before and after]."""
    curves = Curves(RESULTS / "saving" / "strategies.jsonl", train)

    def ends(search: str, env: str) -> Any:
        settings = {"search": search, "surrogate": "none"}
        if search == "evotf-es":  # Its transformer runs once for each weight.
            settings["hidden"] = [8]
        runs = curves.get(env, settings, SEEDS, [0, FRAMES[env]], TEST_EPISODES)
        return [run["returns"] for run in runs]

    return {search: np.array([ends(search, env) for env in FRAMES]) for search in STRATEGIES}


if __name__ == "__main__":
    for search, found in returns(train=True).items():
        print(f"{search:<24}", *(f"{a:8.0f} → {b:<6.0f}" for a, b in found.mean(axis=1)))
