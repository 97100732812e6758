"""The part of suite.py that times inference with low-rank noise.

No public call plays a population without its emulator, so this reaches inside the package.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from common import cores

from jaxsaerl import es
from jaxsaerl.envs.load import load
from jaxsaerl.policies.perturbed import LowRank, Perturbed
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout.base import Team
from jaxsaerl.runtime import compilation
from jaxsaerl.settings.environment import EnvSettings, PolicySettings

MEMBERS, ROUNDS, STEPS = 256, 9, 8


def measure() -> dict[str, Any]:
    """One step of Nature CNN inference for 256 members, each on a screen of its own."""
    policy = Policy(PolicySettings(virtual_batch_norm=False), load(EnvSettings(env="atari:Pong")))
    context = policy.blank_context(), policy.initial(jax.random.key(0), 0)
    members = es.noise_keys(jax.random.key(1), MEMBERS, mirrored=True)
    screens = jax.random.bits(jax.random.key(2), (MEMBERS, *policy.env.observation_shape), "uint8")
    full = Perturbed(policy, es.FullNoise(policy.size), 0.01)

    def as_a_team(actor: Any) -> Any:
        team = jax.jit(partial(Team.of, actor))(members, context)
        return partial(compilation.jit(lambda team, x: team.act(actor, x, 0)), team, screens)

    def one_by_one() -> Any:
        prepare, act = jax.jit(full.prepare), compilation.jit(full.act, compilation.ONE_CORE)
        threads = ThreadPoolExecutor(cores())
        pairs = [(prepare(m, context), x[None]) for m, x in zip(members, screens, strict=True)]
        return lambda: list(threads.map(lambda pair: np.asarray(act(*pair, 0)), pairs))

    sides = {
        "low_rank": as_a_team(LowRank(policy, es.LowRankNoise(policy.shapes, 1), 0.01)),
        # As training plays them: on a CPU one by one, a thread a core, which is faster there.
        "separate": one_by_one() if policy.alone else as_a_team(full),
    }
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS + 1):
        for name, step in sides.items():
            started = time.perf_counter()
            for _ in range(STEPS):  # One after another, as in an episode.
                jax.block_until_ready(step())
            times[name].append((time.perf_counter() - started) / STEPS)
    result = {f"{name}_seconds": np.median(spans[1:]) for name, spans in times.items()}
    return result | {"speedup": result["separate_seconds"] / result["low_rank_seconds"]}
