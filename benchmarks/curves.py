"""Test returns against frames, for many runs, kept in one file as they arrive."""

import json
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import filelock
import jax

from jaxsaerl.base.files import plain
from jaxsaerl.runs.job import prepare
from jaxsaerl.runtime.blocks import Limit


def marks(budget: int, octaves: int = 8, each: int = 2) -> list[int]:
    """Frames at which to test: 0, and then `each` in every doubling up to the budget."""
    return [0, *(round(budget / 2 ** (n / each)) for n in range(each * octaves, -1, -1))]


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def curve(driver: Any, tests: Sequence[int]) -> dict[str, list[float]]:
    """Train as `jaxsaerl train` does, and test with the generation that reaches each mark.

    An oracle's own episodes are left out of the frames, to show what a perfect surrogate would do.
    Seconds are the process's own: on one core, those of the clock when nothing else runs.
    """
    result: dict[str, list[float]] = {"frames": [], "returns": [], "seconds": [], "trust": []}
    with closing(driver):
        jax.block_until_ready(driver.advance(driver.init(), 0, Limit(1, 1)))  # Compiles.
        state, step, frames, seconds = driver.init(), 0, 0, 0.0
        for mark in tests:
            if frames >= mark > 0:
                continue
            started, trusts = time.process_time(), []
            while frames < mark:
                limit = Limit(2**30, mark - frames)
                state, records = jax.block_until_ready(driver.advance(state, step, limit))
                step += len(records)
                frames += sum(r.frames - int(r.metrics.get("oracle_frames", 0)) for r in records)
                trusts += [float(r.metrics.get("trust", 0)) for r in records]
            seconds += time.process_time() - started
            result["frames"].append(frames)
            result["returns"].append(_rounded(driver.test(state)["test_return"]))
            result["seconds"].append(round(seconds, 2))
            result["trust"].append(round(sum(trusts) / max(len(trusts), 1), 2))
    return result


class Curves:
    """A JSON-lines file of curves. Asking for one that it lacks trains it, if it may.

    A curve is found by the settings that were given: after changing a default, delete the file.
    """

    def __init__(self, path: Path, train: bool) -> None:
        self.path, self._train = path, train
        lines = path.read_text().splitlines() if path.exists() else []
        self._curves = [json.loads(line) for line in lines]

    def beside(self, name: str) -> "Curves":
        return Curves(self.path.with_stem(name), self._train)

    def find(self, **wanted: Any) -> list[dict[str, Any]]:
        return [c for c in self._curves if all(c[k] == v for k, v in wanted.items())]

    def get(
        self,
        env: str,
        settings: dict[str, Any],
        seeds: Iterable[int],
        tests: Sequence[int],
        test_episodes: int,
    ) -> list[dict[str, Any]]:
        driver, found = None, []
        for seed in seeds:
            name = {"env": env, "settings": settings, "seed": seed, "budget": tests[-1]}
            if not self.find(**name):
                if not self._train:
                    raise LookupError(f"{self.path} lacks {name}.")
                run = {"env": env, "frames": tests[-1], "test_episodes": test_episodes}
                run |= {"threads": 1, **settings}
                driver = driver or prepare(run.pop("algorithm", "pe-saerl"), run).driver
                line = plain(name | curve(driver.for_seed(seed), tests))
                print(*name.values(), line["returns"][-1], f"{line['seconds'][-1]} s", flush=True)
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(f"{self.path}.lock"), self.path.open("a") as file:
                    file.write(json.dumps(line, separators=(",", ":")) + "\n")
                self._curves.append(line)
            found += self.find(**name)[:1]
        if driver:
            jax.clear_caches()
        return found
