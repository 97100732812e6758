"""What pre-selection is worth to NCS on a sphere, which is as smooth as an objective can be.

The search has PE-FCPS-NCS's sizes but no embedding, so its archive never restarts.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cells import interval
from common import RESULTS, save

import jaxsaerl

SIZE, PROCESSES, GENERATIONS, SEEDS = 100, 6, 100, 64
# The deviation of a return's noise.
NOISES = (0.0, 1.0)


def sphere(x: jax.Array) -> jax.Array:
    """At 0, a mutation of size 0.01 changes it with a deviation of 1."""
    return -100 * jnp.sum((x - 0.05) ** 2, axis=-1)


class Perfect:
    def init(self, key: jax.Array, code_size: int) -> None:
        return None

    def observe(self, state: None, played: Any) -> None:
        return None

    def score(self, state: None, codes: jax.Array) -> jax.Array:
        return sphere(codes)


class FuzzyByProcess:
    """Each process has its own archive, and the better half of that is promising."""

    def init(self, key: jax.Array, code_size: int) -> Any:
        return jnp.zeros((32, PROCESSES, code_size)), jnp.full((32, PROCESSES), jnp.nan)

    def observe(self, state: Any, played: Any) -> Any:
        pairs = zip(state, (played.codes, played.returns), strict=True)
        return tuple(jnp.concatenate([old[1:], new[None]]) for old, new in pairs)

    def score(self, state: Any, codes: jax.Array) -> jax.Array:
        return jax.vmap(jaxsaerl.surrogate.fuzzy_scores, (0, 1, 1, None))(codes, *state, 10)


_FUZZY = {"surrogate": "fuzzy", "candidates": 3}
VARIANTS: dict[str, dict[str, Any]] = {
    "No surrogate": {},
    "Fuzzy, the default": _FUZZY,
    "30 neighbours": _FUZZY | {"neighbours": 30},
    "An archive of 24": _FUZZY | {"archive_size": 24},
    "10 candidates": _FUZZY | {"candidates": 10},
    "Labels by process": _FUZZY | {"surrogate": FuzzyByProcess()},
    "Gaussian process": _FUZZY | {"surrogate": "gaussian-process"},
    "True values": _FUZZY | {"surrogate": Perfect()},
}


def search(optimiser: jaxsaerl.Optimiser, noise: jax.Array, key: jax.Array) -> Any:
    """The true rise from the first population to the best-looking solution, and the surrogate's
    mean rank correlation."""

    def generation(state: Any, keys: jax.Array) -> tuple[Any, Any]:
        solutions, state = optimiser.ask(keys[0], state)
        values = sphere(solutions)
        returns = values + noise * jax.random.normal(keys[1], values.shape)
        state, metrics = optimiser.tell(keys[2], state, returns)
        return state, (values.mean(), metrics["surrogate_correlation"])

    start_key, key = jax.random.split(key)
    keys = jax.random.split(key, (GENERATIONS, 3))
    state, (means, correlations) = jax.lax.scan(generation, optimiser.init(start_key), keys)
    return sphere(optimiser.best(state)) - means[0], jnp.nan_to_num(jnp.nanmean(correlations))


def preselection() -> dict[str, Any]:
    """For each of `NOISES`: the mean rise, its 95% interval, and the rank correlation."""
    keys, results = jax.random.split(jax.random.key(1), SEEDS), {}
    seeds = jax.jit(jax.vmap(search, (None, None, 0)), static_argnums=0)
    common: dict[str, Any] = {"generations": GENERATIONS, "step_size": 0.01, "initial_range": 0.02}
    for name, settings in VARIANTS.items():
        optimiser = jaxsaerl.Optimiser("ncs", jnp.zeros(SIZE), **common, **settings)
        runs = (np.array(seeds(optimiser, noise, keys), float) for noise in NOISES)
        results[name] = [
            {"rise": rises.mean(), "interval": interval(rises), "correlation": correlations.mean()}
            for rises, correlations in runs
        ]
        print(name, results[name], flush=True)
    return results


if __name__ == "__main__":
    save(RESULTS / "preselection.json", preselection())
