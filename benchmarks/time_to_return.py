"""Seconds on one core from the start of a process to a good policy, beside Rejax, SBX and rl-tools.

The peers get an environment of their own, with our version of JAX. rl-tools needs a C++ compiler.

    python -m venv /tmp/peers
    /tmp/peers/bin/pip install jax==0.10.2 "gymnax>=1.1" rejax sbx-rl "rltools[mkl]" \\
        "gymnasium[mujoco]"
    python benchmarks/time_to_return.py /tmp/peers/bin/python --tasks pendulum cartpole

All take turns, each first with an empty compilation cache and then with the one that this left.
A run ends at its first check that reaches the target, and the checks are not counted. It is given
up once it has taken three times as long as the fastest, since only the fastest are compared.
Repeat the command to go on, and delete the file to begin again.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import contenders
from common import RESULTS, save

_PATIENCE = 3
_CACHES = ("cold", "warm")


class Task(NamedTuple):
    env: str
    target: float
    episodes: int
    entries: dict[str, tuple[int, int, dict[str, Any]]]
    """By library and algorithm: the budget, the frames between checks, and the settings.
    Ours come first, with their defaults."""


def _rejax_ppo(
    envs: int, steps: int, epochs: int, minibatches: int, activation: str, **more: Any
) -> dict[str, Any]:
    sizes = {"num_envs": envs, "num_steps": steps, "num_epochs": epochs}
    return (
        sizes | {"num_minibatches": minibatches, "agent_kwargs": {"activation": activation}} | more
    )


# On Pendulum and CartPole, Rejax has the settings of its own repository, and rl-tools its defaults,
# which are for Pendulum. The rest are usual ones for their tasks, with updates in groups if that is
# faster. rl-tools takes no discrete actions from Python, and Rejax cannot play MuJoCo itself.
_REJAX_PENDULUM = {"num_envs": 1, "buffer_size": 10_000, "normalize_observations": True}
_REJAX_SAC = {"fill_buffer": 256, "batch_size": 256, "learning_rate": 0.01, "polyak": 0.98}
_REJAX_TD3 = {"fill_buffer": 1000, "batch_size": 100, "learning_rate": 1e-3, "polyak": 0.95}
_REJAX_TD3 |= {"max_grad_norm": 100, "exploration_noise": 0.3}
_REJAX_DQN = {"num_envs": 16, "buffer_size": 100_000, "fill_buffer": 5000, "batch_size": 64}
_REJAX_DQN |= {"num_epochs": 2, "learning_rate": 1e-3, "exploration_fraction": 0.1}
_REJAX_DQN |= {"agent": "DuelingQNetwork", "eps_end": 0.02, "polyak": 0.99}
_SBX_SAC = {"learning_rate": 1e-3, "train_freq": 8, "gradient_steps": 8, "batch_size": 128}
_SBX_PPO = {"n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "learning_rate": 1e-3}
_SBX_PPO |= {"gamma": 0.98, "gae_lambda": 0.8}
_RLTOOLS_SAC = {"N_WARMUP_STEPS": 5000, "ACTOR_TRAINING_INTERVAL": 2}
_RLTOOLS_SAC |= {"ACTOR_HIDDEN_DIM": 128, "CRITIC_HIDDEN_DIM": 128}
_RLTOOLS_SAC |= {"ACTOR_BATCH_SIZE": 128, "CRITIC_BATCH_SIZE": 128}
_PENDULUM = {
    "ours saerl": (10_000, 500, {}),
    "ours sac": (10_000, 500, {}),
    "ours ppo": (500_000, 10_000, {}),
    "rejax ppo": (
        500_000,
        10_000,
        _rejax_ppo(100, 100, 10, 10, "swish", learning_rate=1e-3, max_grad_norm=10, gamma=0.995)
        | {"ent_coef": 0.0, "normalize_observations": True},
    ),
    "rejax sac": (20_000, 500, _REJAX_PENDULUM | _REJAX_SAC),
    "rejax td3": (20_000, 500, _REJAX_PENDULUM | _REJAX_TD3),
    "rltools SAC": (20_000, 500, {}),
    "sbx SAC": (20_000, 500, _SBX_SAC | {"policy_kwargs": {"net_arch": [64, 64]}}),
}
_CARTPOLE = {
    "ours saerl": (50_000, 2000, {}),
    "ours ppo": (200_000, 2000, {}),
    "ours ncs": (500_000, 2000, {}),
    "rejax ppo": (
        200_000,
        2000,
        _rejax_ppo(5, 100, 5, 5, "tanh", learning_rate=7.5e-4, max_grad_norm=0.5),
    ),
    "sbx PPO": (200_000, 2000, _SBX_PPO),
}
_BREAKOUT = {
    "ours saerl": (500_000, 10_000, {}),
    "ours dqn": (500_000, 10_000, {}),
    "ours ppo": (5_000_000, 100_000, {}),
    "rejax ppo": (
        10_000_000,
        100_000,
        _rejax_ppo(64, 128, 4, 8, "relu", learning_rate=1e-3, max_grad_norm=0.5),
    ),
    "rejax dqn": (2_000_000, 20_000, _REJAX_DQN),
}
_CHEETAH = {
    "ours saerl": (100_000, 2500, {}),
    "ours sac": (100_000, 2500, {}),
    "rltools SAC": (300_000, 2500, _RLTOOLS_SAC),
    "sbx SAC": (300_000, 2500, _SBX_SAC | {"learning_starts": 5000, "policy_delay": 2}),
}
TASKS = {
    "pendulum": Task("Pendulum-v1", -200, 30, _PENDULUM),
    "cartpole": Task("CartPole-v1", 475, 30, _CARTPOLE),
    "breakout": Task("Breakout-MinAtar", 15, 30, _BREAKOUT),
    "cheetah": Task("mujoco:HalfCheetah-v4", 5000, 5, _CHEETAH),
}
Runs = dict[str, dict[str, Any]]
"""One task's, by entry and seed, and then by cache."""


def _is_ours(entry: str) -> bool:
    return entry.startswith("ours")


def timed(python: str, task: Task, entry: str, seed: int, most: float, cache: str) -> Any:
    frames, check_every, settings = task.entries[entry]
    run = contenders.Run(
        *entry.split(), task.env, frames, check_every, task.episodes, seed, settings
    )
    variables = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    variables |= {"TMPDIR": cache, "JAX_COMPILATION_CACHE_DIR": cache, "JAX_PLATFORMS": "cpu"}
    variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    order = json.dumps([run, task.target, most, time.time()])
    command = [sys.executable if _is_ours(entry) else python, contenders.__file__, order]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stderr}\n{entry} failed.")
    return json.loads(done.stdout.splitlines()[-1])


def allowed_seconds(runs: Runs, entry: str, seed: int, cache: str) -> float:
    """One of ours is given up only for another of ours, so that we always have a time."""
    rivals = (x for name, x in runs.items() if _is_ours(name) or not _is_ours(entry))
    others = [seeds[str(seed)][cache] for seeds in rivals if str(seed) in seeds]
    return _PATIENCE * min((x["cpu"] for x in others if x["reached"]), default=math.inf)


def fastest(runs: Runs, cache: str, ours: bool) -> tuple[float, str]:
    """One side's lowest median of CPU seconds. A run that fell short counts against us: a peer's as
    if it had arrived when it ended, and ours as if it never would."""

    def seconds(run: dict[str, Any]) -> float:
        return run["cpu"] if run["reached"] or not ours else math.inf

    side = {name: seeds.values() for name, seeds in runs.items() if _is_ours(name) == ours}
    medians = ((median(seconds(x[cache]) for x in own), name) for name, own in side.items())
    return min(medians, default=(math.nan, "none"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter that has the peers")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--only", nargs="+", default=[""], help='such as rejax or "ours sac"')
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--most-seconds", type=float, default=math.inf, help="for any one run")
    parser.add_argument("--save", type=Path, default=RESULTS / "time-to-return.json")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    results = json.loads(args.save.read_bytes())["tasks"] if args.save.exists() else {}
    for name in args.tasks:
        task, runs = TASKS[name], results.setdefault(name, {})
        for seed, entry in product(args.seeds, task.entries):
            if str(seed) in runs.get(entry, ()) or not entry.startswith(tuple(args.only)):
                continue
            with tempfile.TemporaryDirectory() as folder:
                pair = {}
                for cache in _CACHES:
                    most = min(allowed_seconds(runs, entry, seed, cache), args.most_seconds)
                    pair[cache] = timed(args.python, task, entry, seed, most, folder)
                    print(name, entry, seed, cache, pair[cache], file=sys.stderr)
            runs.setdefault(entry, {})[str(seed)] = pair
            save(args.save, {"tasks": results})
        for cache in _CACHES:
            (ours, best), (theirs, peer) = (fastest(runs, cache, x) for x in (True, False))
            print(
                f"{name}, {cache}: {best} {ours:.1f} s, {peer} {theirs:.1f} s: {ours / theirs:.2f}"
            )


if __name__ == "__main__":
    main()
