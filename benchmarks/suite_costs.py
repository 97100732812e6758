"""The parts of suite.py that time jaxsaerl against itself, and against bare EnvPool."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import atari_speed
import jax
import numpy as np
import psutil
from common import timed_run

import jaxsaerl

ROUNDS = 9
# Pendulum's episodes all last 200 steps, so that frames fix the work.
PLAIN = {"env": "Pendulum-v1", "surrogate": "none"}
POPULATION, FRAMES = 64, 64 * 200 * 100


def scaling() -> dict[str, Any]:
    """The time of a run with ten times as much of one thing, over that of the base run."""

    def seconds(repeats: int = 1, **changes: Any) -> float:
        settings = PLAIN | {"population": POPULATION, "frames": FRAMES} | changes
        return np.median([run["seconds"] for run in timed_run("pe-saerl", repeats, **settings)])

    def watch(line: dict[str, Any]) -> None:
        if line["step"] % 50 == 0:
            resident.append(psutil.Process().memory_info().rss / 1e9)

    resident: list[float] = []
    base = seconds(ROUNDS)
    larger = {
        "frames": seconds(frames=10 * FRAMES, callback=watch, checkpoint_seconds=1),
        "population": seconds(population=10 * POPULATION, frames=10 * FRAMES),
        "seeds_in_turn": seconds(seeds="0-9", seeds_at_once=1),
        "seeds_at_once": seconds(seeds="0-9", seeds_at_once=10),
        "weights": seconds(hidden=[108, 108]),
    }
    return {
        "base_seconds": base,
        "frames_per_second": FRAMES / base,
        "ten_times": {name: value / base for name, value in larger.items()},
        "gigabytes_after_a_tenth_and_all_of_the_frames": [resident[1], resident[-1]],
    }


def maml() -> dict[str, Any]:
    (run,) = timed_run("maml", tasks="navigation", iterations=8, meta_batch=20)
    return {"navigation_iteration_seconds": run["seconds"] / run["steps"]}


def agreement() -> dict[str, Any]:
    """The largest relative gap in the first steps' returns, between the device and the CPU."""
    if jax.default_backend() == "cpu":
        return {"skipped": "the CPU is the only device"}
    runs = {
        "returns": partial(jaxsaerl.train, "pe-saerl", **PLAIN, population=16, frames=3 * 16 * 200),
        "critic_loss": partial(
            jaxsaerl.train, "dqn", env="CartPole-v1", frames=1, critic_updates=0.01
        ),
        "return_mean": partial(jaxsaerl.meta_train, "maml", "navigation", 2, meta_batch=4),
    }

    def logged(key: str, device: str | None) -> np.ndarray:
        with tempfile.TemporaryDirectory() as out:
            runs[key](out=out, device=device)
            lines = Path(out, "metrics.jsonl").read_text().splitlines()
        return np.array([json.loads(line)[key] for line in lines])

    gaps = (float(np.abs(logged(key, None) / logged(key, "cpu") - 1).max()) for key in runs)
    return dict(zip(("evolution", "dqn", "maml"), gaps, strict=True))


def atari() -> dict[str, Any]:
    """Episodes are cut at 2,000 frames, so that the part is short."""
    return atari_speed.measure(
        "Freeway", 3, peer_seconds=2, max_episode_frames=2000, episodes=3, validation_episodes=0
    )


def learners() -> dict[str, Any]:
    """Frames a second of sac and dqn, alone and with many seeds or environments."""

    def rate(algorithm: str, env: str, frames: int, count: int = 1, **more: Any) -> float:
        more |= {"seeds": range(count), "seeds_at_once": count, "random_frames": 0}
        (run,) = timed_run(algorithm, env=env, frames=frames, **more)
        return count * frames / run["seconds"]

    scale = 1 if jax.default_backend() == "cpu" else 4
    return {
        "sac_pendulum": rate("sac", "Pendulum-v1", 2000 * scale),
        "dqn_breakout": rate("dqn", "Breakout-MinAtar", 20_000 * scale),
        "dqn_breakout_8_seeds": rate("dqn", "Breakout-MinAtar", 4000 * scale**2, count=8),
        "sac_pendulum_4096_envs": rate("sac", "Pendulum-v1", 4096 * scale**4, num_envs=4096),
    }
