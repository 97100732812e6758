"""Wall time to a target on Gymnasium's Pendulum, slowed to 5 ms a step. See docs/results.md.

python benchmarks/slow_simulator.py

It goes on where it stopped. Each side has a worker for each of its environments.
"""

import json
import tempfile
import time
from contextlib import suppress
from typing import Any

import gymnasium
import jax
from common import RESULTS, EnoughError, compile_timer, save

import jaxsaerl

FILE = RESULTS / "slow-simulator.json"
STEP_SECONDS, TARGET, MOST_SECONDS, SEEDS = 0.005, -600, 400, range(3)
SIDES: dict[str, dict[str, Any]] = {
    "pe-saerl": {"workers": 6, "test_every": 2400},
    "The same search alone": {"surrogate": "none", "population": 4, "step_size": 0.2}
    | {"workers": 6, "test_every": 24_000},
    "Tuned SNES": {"surrogate": "none", "search": "snes", "population": 8, "step_size": 0.3}
    | {"workers": 8, "test_every": 24_000},
}


def slow_pendulum() -> gymnasium.Env:
    def wait(reward: Any) -> Any:
        time.sleep(STEP_SECONDS)
        return reward

    return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), wait)


def measure(settings: dict[str, Any], seed: int) -> dict[str, Any]:
    """The first test at the target, or else the last. Compilation counts, and tests do not."""
    tests = []

    def watch(line: dict[str, Any]) -> None:
        if "test_return" in line:
            tests.append({key: line[key] for key in ("frames", "seconds", "test_return")})
            if line["test_return"] >= TARGET:
                raise EnoughError

    jax.clear_caches()
    run = {"env": slow_pendulum, "frames": "10M", "max_episode_frames": 200, "test_episodes": 12}
    run |= {"max_seconds": MOST_SECONDS, "callback": watch, "seed": seed, **settings}
    with tempfile.TemporaryDirectory() as out, compile_timer() as compiling:
        with suppress(EnoughError):
            jaxsaerl.train("pe-saerl", **run, out=out)
        arrived = tests[-1]["test_return"] >= TARGET
        return tests[-1] | {"compile_seconds": compiling(), "arrived": arrived}


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    runs = json.loads(FILE.read_text())["runs"] if FILE.exists() else {}
    for seed in SEEDS:
        for name, settings in SIDES.items():
            if len(runs.setdefault(name, [])) <= seed:
                runs[name].append(measure(settings, seed))
                save(FILE, {"target": TARGET, "runs": runs})
            print(name, seed, runs[name][seed], flush=True)


if __name__ == "__main__":
    main()
