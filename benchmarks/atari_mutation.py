"""How often a child acts differently from its parent, on stored screens, by the initial range.

A mutation has a deviation of 0.1 on each weight: that of `ncs`, and what 0.01 on each of 100 codes
gives in the subspace. The screens come from random play.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import save

from jaxsaerl.envs.load import load
from jaxsaerl.policies.policy import REFERENCE_STATES, Context, Policy
from jaxsaerl.rollout import reference_batch
from jaxsaerl.settings.environment import EnvSettings, PolicySettings

RANGES, PARENTS, SEED = (5.0, 1.5, 0.5, 0.15), 12, 100


def changes(game: str) -> dict[str, float]:
    policy = Policy(PolicySettings(), load(EnvSettings(env=f"atari:{game}")))
    reference, screens = np.split(reference_batch(policy.env, SEED, 2 * REFERENCE_STATES)[0], 2)

    @jax.jit
    def actions(vector: jax.Array) -> jax.Array:
        variables = policy.variables(vector, Context(None, jnp.asarray(reference)))
        return policy.network.apply(variables, screens).argmax(axis=1)

    shares = []
    for keys in jax.random.split(jax.random.key(SEED), (PARENTS, 3)):
        # Normalised layers ignore scale, so one parent stands for every range.
        parent, noise = policy.initial(keys[0], 1), jax.random.normal(keys[1], (policy.size,))
        others = [*(parent + 0.1 / bound * noise for bound in RANGES), policy.initial(keys[2], 1)]
        own = actions(parent)
        shares.append([np.mean(actions(other) != own) for other in others])
    return dict(
        zip([*map(str, RANGES), "unrelated"], np.mean(shares, axis=0).tolist(), strict=True)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    result = {game: changes(game) for game in ("BeamRider", "Bowling", "Freeway")}
    print(json.dumps(result, indent=2))
    save(parser.parse_args().save, result)
