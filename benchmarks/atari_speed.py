"""Training frames/s of pe-fcps-ncs beside bare EnvPool and a plain jit(vmap(apply)) loop.

The real training loop runs with default settings. The two peers are timed between its
generations, in the place of tests, so all three meet the same drift in the machine's speed.
The first generation, which builds the pools, is left out; the embedding's matrix is drawn once
in 30 generations, and is charged at that rate. Run it while nothing else runs.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import envpool
import jax
import numpy as np
from common import save
from jaxsaerl.runs.evolution import prepare

from jaxsaerl.envs.load import load
from jaxsaerl.policies.policy import Policy
from jaxsaerl.runs import loop
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runtime.memory import usable_cores
from jaxsaerl.settings.environment import EnvSettings, PolicySettings


class Peers:
    """One pool with as many games and threads as training has, stepped in two plain ways."""

    def __init__(self, game: str, members: int, episodes: int) -> None:
        self.games, self.rates = members * episodes, defaultdict(list)
        self.pool = envpool.make_gymnasium(
            f"{game}-v5", num_envs=self.games, num_threads=usable_cores()
        )
        self.observations = self.pool.reset()[0]
        network = Policy(PolicySettings(), load(EnvSettings(env=f"atari:{game}"))).network
        keys = jax.random.split(jax.random.key(0), members)
        variables = jax.jit(jax.vmap(network.init, (0, None)))(keys, self.observations[:1])
        apply = jax.jit(lambda *inputs: jax.vmap(network.apply)(*inputs).argmax(axis=-1).ravel())
        random = np.random.default_rng(0)
        self.actors = {
            "bare": lambda _: random.integers(self.pool.action_space.n, size=self.games),
            "plain": lambda o: np.asarray(apply(variables, o.reshape(members, -1, *o.shape[1:]))),
        }
        self.actors["plain"](self.observations)

    def measure(self, name: str, seconds: float) -> None:
        started, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            self.observations = self.pool.step(self.actors[name](self.observations))[0]
            steps += 1
        self.rates[name].append(4 * self.games * steps / elapsed)


def timed(function: Callable, spans: list[float]) -> Callable:
    def call(*args: Any) -> Any:
        started = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        spans.append(time.perf_counter() - started)
        return result

    return call


class EnoughError(Exception):
    """The generations that were asked for have been logged."""


def measure(game: str, generations: int, peer_seconds: float, **more: Any) -> dict[str, Any]:
    settings = {"env": f"atari:{game}", "frames": "100M", "test_every": 1, **more}
    job = prepare("pe-fcps-ncs", settings)
    trainer: Any = job.trainer
    peers = Peers(game, job.settings["population"], job.settings["episodes"])
    spans: dict[str, list[float]] = defaultdict(list)
    advance = trainer.advance

    def advance_or_stop(state: Any, step: int, limit: Any) -> Any:
        if step > generations:
            trainer._bases.clear()
            trainer._basis(1)
            raise EnoughError
        return advance(state, step, limit)

    def measure_peers(_: Any) -> float:
        peers.measure("plain", peer_seconds / 3)
        peers.measure("bare", peer_seconds)
        return 0.0

    trainer.advance, trainer.test = advance_or_stop, measure_peers
    player = trainer.players["train"]
    player.play = timed(player.play, spans["play"])
    for name in ("ask", "tell", "draw"):
        setattr(trainer, f"_{name}", timed(getattr(trainer, f"_{name}"), spans[name]))
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(path)
        try:
            loop.run(loop.Run(trainer, folder, loop.Plan.of(job.settings)))
        except EnoughError:
            first, *_, last = map(json.loads, folder.metrics.read_text().splitlines())

    matrix = spans["draw"][-1] * generations / job.settings["phase"]
    seconds = last["seconds"] - first["seconds"] + matrix
    search = sum(spans["ask"][1:]) + sum(spans["tell"][1:]) + matrix
    playing = sum(spans["play"][1:])
    rates = {name: float(np.mean(values)) for name, values in peers.rates.items()}
    rates["training"] = (last["frames"] - first["frames"]) / seconds
    emulation = rates["training"] / rates["bare"]
    return {
        "generations": generations,
        "frames_per_second": rates,
        "bare_range": [min(peers.rates["bare"]), max(peers.rates["bare"])],
        "of_bare": {name: rate / rates["bare"] for name, rate in rates.items()},
        "time_shares": {
            "emulation, at the bare rate": emulation,
            "inference, calibration and waiting": playing / seconds - emulation,
            "embedding, surrogate and NCS": search / seconds,
            "checkpoints and log": 1 - (playing + search) / seconds,
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["Freeway", "Alien"])
    parser.add_argument("--generations", type=int, default=5)
    parser.add_argument("--peer-seconds", type=float, default=3.0)
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    results = {game: measure(game, args.generations, args.peer_seconds) for game in args.games}
    for game, result in results.items():
        print(game)
        for name, rate in result["frames_per_second"].items():
            print(f"  {name:<10}{rate:8,.0f} frames/s  {result['of_bare'][name]:.3f} of bare")
        for name, share in result["time_shares"].items():
            print(f"  {share:6.1%}  {name}")
    save(args.save, results)


if __name__ == "__main__":
    main()
