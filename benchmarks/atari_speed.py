"""Training frames/s of pe-fcps-ncs or saerl beside bare EnvPool and a plain jit(vmap(apply)) loop.

The real training loop runs. The two peers are timed between its
generations, in the place of tests, so all three meet the same drift in the machine's speed.
The first generation, which builds the pools, is left out; the embedding's matrix is drawn once
a phase, and is charged at that rate. A generation of saerl is one turn, of either side.
Run it while nothing else runs.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import envpool
import jax
import numpy as np
from common import save

from jaxsaerl.policies.policy import Policy
from jaxsaerl.runs import loop
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.job import prepare
from jaxsaerl.runtime import compilation
from jaxsaerl.runtime.memory import usable_cores
from jaxsaerl.settings.environment import PolicySettings


class Peers:
    """One pool with as many environments and threads as training has, stepped in two plain ways."""

    def __init__(self, game: str, policy: Policy, members: int, episodes: int) -> None:
        self.envs, self.rates = members * episodes, defaultdict(list)
        threads = min(usable_cores(), self.envs)
        self.pool = envpool.make_gymnasium(f"{game}-v5", num_envs=self.envs, num_threads=threads)
        self.observations = self.pool.reset()[0]
        network = Policy(PolicySettings(), policy.env).network
        keys = jax.random.split(jax.random.key(0), members)
        variables = jax.jit(jax.vmap(network.init, (0, None)))(keys, self.observations[:1])
        apply = jax.jit(lambda *inputs: jax.vmap(network.apply)(*inputs).argmax(axis=-1).ravel())
        random = np.random.default_rng(0)
        self.actors = {
            "bare": lambda _: random.integers(self.pool.action_space.n, size=self.envs),
            "plain": lambda o: np.asarray(apply(variables, o.reshape(members, -1, *o.shape[1:]))),
        }
        self.actors["plain"](self.observations)

    def measure(self, name: str, seconds: float) -> None:
        started, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            self.observations = self.pool.step(self.actors[name](self.observations))[0]
            steps += 1
        self.rates[name].append(4 * self.envs * steps / elapsed)


class EnoughError(Exception):
    """The generations that were asked for have been logged."""


def measure(
    game: str, generations: int, peer_seconds: float, name: str = "pe-fcps-ncs", **more: Any
) -> dict[str, Any]:
    job = prepare(name, {"env": f"atari:{game}", "frames": "100M", "test_every": 1, **more})
    driver: Any = job.driver
    settings, algorithm = job.settings, driver.algorithm
    learns = name == "saerl"
    shape = (1, settings["num_envs"]) if learns else (settings["population"], settings["episodes"])
    peers = Peers(game, algorithm.policy, *shape)
    lines: list[dict[str, Any]] = []

    def measure_peers(_: Any) -> dict[str, float]:
        peers.measure("plain", peer_seconds / 4)
        peers.measure("bare", peer_seconds)
        return {"test_return": 0.0}

    def listen(line: dict[str, Any]) -> None:
        lines.append(line)
        if line["step"] > generations:
            raise EnoughError

    driver.test = measure_peers
    with tempfile.TemporaryDirectory() as path, suppress(EnoughError):
        loop.run(loop.Run(driver, RunFolder(path), loop.Plan.of(settings), [listen]))
    started, matrix = time.perf_counter(), 0.0
    if not learns:
        jax.block_until_ready(algorithm.constants(driver.collector.seed, 1))
        matrix = (time.perf_counter() - started) * generations / settings["phase"]
    frames = lines[-1]["frames"] - lines[0]["frames"]
    rates = {name: float(np.mean(values)) for name, values in peers.rates.items()}
    rates["training"] = frames / (lines[-1]["seconds"] - lines[0]["seconds"] + matrix)
    return {
        "generations": generations,
        "frames_per_second": rates,
        "bare_range": [min(peers.rates["bare"]), max(peers.rates["bare"])],
        "of_bare": {name: rate / rates["bare"] for name, rate in rates.items()},
        "validation_share": 1 - sum(sum(line["member_frames"]) for line in lines[1:]) / frames,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["Alien", "BeamRider", "Bowling", "Freeway"])
    parser.add_argument("--algorithm", choices=["pe-fcps-ncs", "saerl"], default="pe-fcps-ncs")
    parser.add_argument("--generations", type=int, default=3)
    parser.add_argument("--peer-seconds", type=float, default=2.0)
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--validation-episodes", type=int)
    parser.add_argument("--save", type=Path)
    args, results = parser.parse_args(), {}
    compilation.enable_cache()
    for game in args.games:
        results[game] = measure(
            game,
            args.generations,
            args.peer_seconds,
            args.algorithm,
            episodes=args.episodes,
            validation_episodes=args.validation_episodes,
        )
        print(game, json.dumps(results[game], indent=2), flush=True)
        save(args.save, results)


if __name__ == "__main__":
    main()
