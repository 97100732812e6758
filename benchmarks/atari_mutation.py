"""How often a child acts differently from its parent, on stored screens, by the initial range.

A mutation has a deviation of 0.1 on each weight: that of `ncs`, and what 0.01 on each of 100 codes
gives in the subspace. The screens come from random play.
"""

import argparse
import json
from pathlib import Path

import envpool
import jax
import numpy as np
from common import save
from jax.flatten_util import ravel_pytree
from networks import nature_cnn

RANGES, PARENTS, SEED = (5.0, 1.5, 0.5, 0.15), 12, 100
# As in the reference batch of a run.
SCREENS, EPISODES, STEPS = 128, 4, 512


def random_play(game: str, count: int) -> tuple[np.ndarray, int]:
    """So many screens, and the number of the game's actions."""
    pool = envpool.make_gymnasium(f"{game}-v5", num_envs=EPISODES, seed=SEED)
    random, choices = np.random.default_rng(SEED), int(pool.action_space.n)
    pool.reset()
    seen = [pool.step(actions)[0] for actions in random.integers(choices, size=(STEPS, EPISODES))]
    return random.choice(np.concatenate(seen), count, replace=False), choices


def changes(game: str) -> dict[str, float]:
    seen, choices = random_play(game, 2 * SCREENS)
    network, (reference, screens) = nature_cnn(choices), np.split(seen, 2)
    like, unravel = ravel_pytree(jax.jit(network.init)(jax.random.key(0), screens[:1])["params"])

    @jax.jit
    def actions(vector: jax.Array) -> jax.Array:
        params = {"params": unravel(vector)}
        _, statistics = network.apply(params, reference, calibrate=True, mutable=["batch_stats"])
        return network.apply(params | statistics, screens).argmax(axis=1)

    shares = []
    for keys in jax.random.split(jax.random.key(SEED), (PARENTS, 3)):
        # Normalised layers ignore scale, so one parent stands for every range.
        parent, unrelated = (jax.random.uniform(key, like.shape, minval=-1) for key in keys[::2])
        noise = jax.random.normal(keys[1], like.shape)
        others = [*(parent + 0.1 / bound * noise for bound in RANGES), unrelated]
        own = actions(parent)
        shares.append([np.mean(actions(other) != own) for other in others])
    return dict(
        zip([*map(str, RANGES), "unrelated"], np.mean(shares, axis=0).tolist(), strict=True)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    path = parser.parse_args().save
    result = {game: changes(game) for game in ("BeamRider", "Bowling", "Freeway")}
    print(json.dumps(result, indent=2))
    save(path, result)
