"""NCS with and without its diversity, on multimodal functions."""

from collections.abc import Callable
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import RESULTS, save
from scipy import stats

import jaxsaerl

PROCESSES, SEEDS = 10, 100


def rastrigin(x: jax.Array) -> jax.Array:
    return jnp.sum(x**2 + 10 * (1 - jnp.cos(2 * jnp.pi * x)), axis=-1)


def ackley(x: jax.Array) -> jax.Array:
    near = -20 * jnp.exp(-0.2 * jnp.sqrt(jnp.mean(x**2, axis=-1)))
    return near - jnp.exp(jnp.mean(jnp.cos(2 * jnp.pi * x), axis=-1)) + 20 + jnp.e


def schwefel(x: jax.Array) -> jax.Array:
    return jnp.sum(418.9829 - x * jnp.sin(jnp.sqrt(jnp.abs(x))), axis=-1)


FUNCTIONS = ((rastrigin, 5.12), (ackley, 32.0), (schwefel, 500.0))


def minimise(function: Callable, bound: float, size: int, weight: float, key: jax.Array) -> Any:
    """The best value that NCS finds with its authors' settings for such functions."""
    ncs, generations = jaxsaerl.NCS(PROCESSES, jnp.zeros(size)), 10_000 * size // PROCESSES
    params = ncs.default_params.replace(
        std_init=2 * bound / PROCESSES,
        std_max=bound,
        std_rate=1 / 0.99,
        epoch=PROCESSES,
        lower=-bound,
        upper=bound,
        diversity_weight=weight,
        num_generations=generations,
    )

    def generation(state: Any, keys: jax.Array) -> tuple[Any, None]:
        children, state = ncs.ask(keys[0], state, params)
        return ncs.tell(keys[1], children, function(children), state, params)[0], None

    start_key, key = jax.random.split(key)
    start = jax.random.uniform(start_key, (PROCESSES, size), minval=-bound, maxval=bound)
    state = ncs.init(start_key, start, function(start), params)
    return jax.lax.scan(generation, state, jax.random.split(key, (generations, 2)))[0].best_fitness


def diversity() -> dict[str, Any]:
    """The same seeds with and without diversity, and the 95% interval of the difference."""
    keys, results = jax.random.split(jax.random.key(0), SEEDS), {}
    search = jax.jit(jax.vmap(minimise, (None, None, None, None, 0)), static_argnums=(0, 2))
    for (function, bound), size in product(FUNCTIONS, (2, 3, 10)):
        on, off = (np.asarray(search(function, bound, size, w, keys), float) for w in (1.0, 0.0))
        results[f"{function.__name__} in {size}"] = {
            "mean_with": float(on.mean()),
            "mean_without": float(off.mean()),
            "difference": [float(end) for end in stats.ttest_rel(on, off).confidence_interval()],
        }
    return results


if __name__ == "__main__":
    results = diversity()
    for name, row in results.items():
        print(name, row)
    save(RESULTS / "diversity.json", results)
