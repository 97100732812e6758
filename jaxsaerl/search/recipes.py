"""How each of evosax's strategies is given a step size and a learning rate."""

import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from evosax.algorithms import algorithms
from evosax.core.fitness_shaping import weights_fitness_shaping_fn

from jaxsaerl.settings.strategies import STEIN_GROUPS, STRATEGIES

# Their step along a natural gradient is 1 by derivation, not a rate to tune.
_NATURAL = ("snes", "xnes", "des", "simple-es")
# Their standard deviation is that of the whole vector's length.
_BY_LENGTH = ("guided-es", "asebo")
_DIFFUSION_GENERATIONS = 128


def shared_weights(population: Any, fitness: jax.Array, state: Any, params: Any) -> jax.Array:
    """Rank weights, which tied members share equally.

    evosax gives them all the weight of their middle rank. The weights then lose their sum, which
    drags the mean and shrinks the step size.
    """
    ordered = jnp.sort(fitness)
    first, end = (jnp.searchsorted(ordered, fitness, side=side) for side in ("left", "right"))
    totals = jnp.concatenate([jnp.zeros(1), jnp.cumsum(params.weights)])
    return (totals[end] - totals[first]) / (end - first)


def build(
    name: str, population: int, size: int, step_size: float, learning_rate: float, preselected: bool
) -> tuple[Any, Any]:
    """The evosax algorithm and its parameters, for points of `size` dimensions."""
    kind = algorithms[STRATEGIES[name].evosax]
    takes = inspect.signature(kind).parameters
    std = step_size * math.sqrt(size) if name in _BY_LENGTH else step_size
    offered = {
        "population_size": population // STEIN_GROUPS if "num_populations" in takes else population,
        "num_populations": STEIN_GROUPS,
        "solution": jnp.zeros(size),
        "std_schedule": optax.constant_schedule(std),
        "sampling_fn": lambda key: 3 * step_size * jax.random.normal(key, (size,)),
        "num_latent_dims": 2,
        "num_generations": _DIFFUSION_GENERATIONS,
    }
    if name not in _NATURAL:
        offered["optimizer"] = optax.adam(learning_rate)
    # CR-FM-NES ranks the weights again, so they must stay as it expects.
    if takes["fitness_shaping_fn"].default is weights_fitness_shaping_fn and name != "cr-fm-nes":
        offered["fitness_shaping_fn"] = shared_weights
    algorithm = kind(**{key: value for key, value in offered.items() if key in takes})
    params = algorithm.default_params
    values: dict[str, Any] = {
        # xNES starts both its scale and its shape matrix at this, and multiplies them.
        "std_init": math.sqrt(step_size) if name == "xnes" else step_size,
        "radius_max": 2 * step_size,
        "radius_min": step_size / 100,
    }
    if name in ("persistent-es", "noise-reuse-es"):
        values |= {"T": 1, "K": 1}  # An episode is one whole unroll.
    if preselected and name in ("snes", "xnes"):
        # Weights that sum to 0 would cancel what all the chosen members have in common.
        values["weights"] = params.weights + 1 / population
    if name == "lm-ma-es":  # Its rates assume far more dimensions than members.
        values["c_c"] = jnp.minimum(params.c_c, 1)
    if name == "sv-cma-es":  # The distributions repel each other on the scale of their samples.
        values |= {"kernel_std": step_size * math.sqrt(size), "alpha": step_size**2}
    return algorithm, params.replace(**{k: v for k, v in values.items() if hasattr(params, k)})
