"""Training frames/s of pe-fcps-ncs or saerl beside bare EnvPool and a plain jit(vmap(apply)) loop.

The two peers are timed between the generations of a real run, so all three meet the same drift in
the machine's speed.
The first generation, which builds the pools, is left out; the embedding's matrix is drawn once
a phase, and is charged at that rate. A generation of saerl is one logged step.
Run it while nothing else runs.
"""

import argparse
import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import envpool
import jax
import numpy as np
from common import cores, save, timed_steps
from networks import nature_cnn

import jaxsaerl


class Peers:
    """One pool with as many environments and threads as training has, stepped in two plain ways."""

    def __init__(self, game: str, members: int, episodes: int) -> None:
        self.envs, self.rates = members * episodes, defaultdict(list)
        threads = min(cores(), self.envs)
        self.pool = envpool.make_gymnasium(f"{game}-v5", num_envs=self.envs, num_threads=threads)
        self.observations = self.pool.reset()[0]
        network = nature_cnn(int(self.pool.action_space.n))
        keys = jax.random.split(jax.random.key(0), members)
        variables = jax.jit(jax.vmap(network.init, (0, None)))(keys, self.observations[:1])
        self.weights = sum(x[0].size for x in jax.tree.leaves(variables["params"]))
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


def matrix_seconds(weights: int, code_size: int) -> float:
    """Of one draw of the embedding's matrix, once that is compiled."""
    draw = jax.jit(lambda key: jaxsaerl.embedding.random(key, weights, code_size, encodes=False))
    compiled, started = draw.lower(key := jax.random.key(0)).compile(), time.perf_counter()
    jax.block_until_ready(compiled(key))
    return time.perf_counter() - started


def measure(
    game: str, generations: int, peer_seconds: float, name: str = "pe-fcps-ncs", **more: Any
) -> dict[str, Any]:
    peers, settings, learns = None, {}, name == "saerl"

    def measure_peers(resolved: dict[str, Any]) -> None:
        nonlocal peers, settings
        if peers is None:
            settings = resolved
            if learns:
                peers = Peers(game, 1, settings["num_envs"])
            else:
                peers = Peers(game, settings["population"], settings["episodes"])
        peers.measure("plain", peer_seconds / 4)
        peers.measure("bare", peer_seconds)

    run = {"env": f"atari:{game}", "frames": "100M", "threads": cores(), **more}
    lines = timed_steps(name, generations, measure_peers, **run)
    frames, seconds = (sum(line["spent"][key] for line in lines) for key in ("frames", "seconds"))
    if not learns:
        draws = generations / settings["phase"]
        seconds += draws * matrix_seconds(peers.weights, settings["code_size"])
    rates = {name: float(np.mean(values)) for name, values in peers.rates.items()}
    rates["training"] = frames / seconds
    return {
        "generations": generations,
        "frames_per_second": rates,
        "bare_range": [min(peers.rates["bare"]), max(peers.rates["bare"])],
        "of_bare": {name: rate / rates["bare"] for name, rate in rates.items()},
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
