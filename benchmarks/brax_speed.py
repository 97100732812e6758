"""Steps a second of meta-training's rollouts, beside their physics alone and Brax's own step.

No public call plays those rollouts without learning from them, so this reaches inside the package.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import save

from jaxsaerl.envs.locomotion import BODIES, HORIZON, built_in_family
from jaxsaerl.envs.physics import brax_environment, physics
from jaxsaerl.policies.network import GaussianPolicy
from jaxsaerl.rollout.tasks import TaskCollector
from jaxsaerl.runtime.compilation import jit
from jaxsaerl.settings.meta import TaskSettings

TASKS, ROLLOUTS = 10, 20  # what a CPU plays at once by default
ROUNDS = 2
ACTION_STD = 0.3  # at which the ant mostly stays up, so that both sides do the same physics


def bare(body: str, stock: bool) -> Callable[[], int]:
    """Physics alone in one scan, on random actions: Brax's own step, or the one training uses."""
    env, episodes = brax_environment(BODIES[body], "generalized"), TASKS * ROLLOUTS
    start, step = map(jax.vmap, (env.pipeline_init, env.pipeline_step) if stock else physics(env))

    def run(actions: jax.Array) -> jax.Array:
        q = jnp.tile(env.sys.init_q, (episodes, 1))
        first = start(q, jnp.zeros((episodes, env.sys.qd_size())))
        last, _ = jax.lax.scan(lambda state, action: (step(state, action), None), first, actions)
        return last.q

    noise = jax.random.normal(jax.random.key(0), (HORIZON, episodes, env.sys.act_size()))
    compiled = jit(run)
    return lambda: len(compiled(ACTION_STD * noise).block_until_ready()) * HORIZON


def with_policy(body: str) -> Callable[[], int]:
    """Rollouts as training plays them, with a policy for each task. Only live steps count."""
    tasks = TaskSettings(tasks=f"{body}-direction").resolve()
    family = built_in_family(replace(tasks, substeps=None))  # As many as Brax's own step takes.
    network = GaussianPolicy(family.simulator.action_size)
    params = network.initial(jax.random.key(0), family.observation_size)
    params["mean"] = jax.tree.map(partial(jnp.multiply, 0.01), params["mean"])
    params["log_std"] += jnp.log(ACTION_STD)
    play = TaskCollector(family, network.distribution, ROLLOUTS, TASKS).episodes
    batch = jax.tree.map(lambda x: jnp.stack([x] * TASKS), params), jnp.zeros(TASKS)
    return lambda: int(play(*batch, jax.random.split(jax.random.key(1), TASKS))[1].frames.sum())


def measure() -> dict[str, Any]:
    """Steps for each second of CPU time, taking turns. The first round compiles and is left out."""
    result = {}
    for body in BODIES:
        sides = {"stock": bare(body, True), "bare": bare(body, False), "policy": with_policy(body)}
        rounds = []
        for _ in range(ROUNDS + 1):
            rounds.append([_rate(run) for run in sides.values()])
        rates = dict(zip(sides, np.median(rounds[1:], axis=0), strict=True))
        result[body] = {f"{name}_steps_per_second": rate for name, rate in rates.items()}
        result[body] |= {f"ratio_to_{x}": rates["policy"] / rates[x] for x in ("stock", "bare")}
    return result


def _rate(run: Callable[[], int]) -> float:
    start = time.process_time()
    return run() / (time.process_time() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    path = parser.parse_args().save
    print(json.dumps(result := measure(), indent=2))
    save(path, result)
