"""Evolution strategies around one mean: Canonical ES, Open-ES, and evosax's by name.

A member is mean + step_size · ε. The functions maximise returns, and a return that is not finite
ranks last. Only ranks count, so the returns' unit and offset do not.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from evosax.algorithms import algorithms
from evosax.core.fitness_shaping import weights_fitness_shaping_fn
from jax.scipy.stats import rankdata
from jax.typing import ArrayLike

from jaxsaerl.base.arrays import split
from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.settings.search import STEIN_GROUPS, STRATEGIES

__all__ = ["canonical_step", "log_weights", "open_es_gradient", "strategy"]

Combine = Callable[[jax.Array, jax.Array], jax.Array]

# Their step along a natural gradient is 1 by derivation, not a rate to tune.
_NATURAL = ("snes", "xnes", "des", "simple-es")
# Their standard deviation is that of the whole vector's length.
_BY_LENGTH = ("guided-es", "asebo")
_DIFFUSION_GENERATIONS = 128


def _weighted_sum(noise: jax.Array, weights: jax.Array) -> jax.Array:
    return weights @ noise


def _failures_last(returns: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(returns), returns, -jnp.inf)


def log_weights(parents: int) -> jax.Array:
    """Canonical ES's weights [μ]: w(i) ∝ ln(μ + 1/2) − ln i for the i-th best, summing to 1.

    >>> [round(weight, 2) for weight in js.es.log_weights(2).tolist()]
    [0.8, 0.2]
    """
    chex.assert_scalar_positive(parents)
    weights = math.log(parents + 0.5) - jnp.log(jnp.arange(1, parents + 1))
    return weights / weights.sum()


def canonical_step(
    mean: jax.Array,
    noise: jax.Array,
    returns: jax.Array,
    step_size: ArrayLike,
    parents: int,
    combine: Combine = _weighted_sum,
) -> jax.Array:
    """Canonical ES (Chrabaszcz et al. 2018): mean + step_size · Σ w(i) ε(i), over the best μ.

    `mean` is [n], `noise` [λ, n] and `returns` [λ]. Unlike in the paper, a failed member has no
    weight, and returns that all tie leave the mean. To save memory, `noise` may be the members'
    keys, if `combine(keys, weights)` draws their weighted sum.

    >>> noise, returns = jnp.array([[1.0], [-1.0], [4.0]]), jnp.array([3.0, 9.0, 0.0])
    >>> js.es.canonical_step(jnp.ones(1), noise, returns, step_size=0.5, parents=1).tolist()
    [0.5]
    """
    chex.assert_rank([mean, noise, returns], [1, 2, 1])
    chex.assert_equal_shape_prefix([noise, returns], 1)
    returns = _failures_last(returns)
    # Members are alike, so a tie that goes to the earlier one is broken at random.
    top, best = jax.lax.top_k(returns, parents)
    counts = jnp.isfinite(top) & (returns.min() < returns.max())
    step = combine(jnp.asarray(noise)[best], jnp.where(counts, log_weights(parents), 0))
    return mean + step_size * step


def open_es_gradient(
    noise: jax.Array, returns: jax.Array, step_size: ArrayLike, combine: Combine = _weighted_sum
) -> jax.Array:
    """Open-ES (Salimans et al. 2017): Σ u(i) ε(i) / (λ · step_size), with ranks u within ±1/2.

    `noise` is [λ, n], `returns` [λ] and the result [n]. `combine` is as in `canonical_step`.

    >>> js.es.open_es_gradient(jnp.array([[1.0], [-1.0]]), jnp.array([9.0, 3.0]), 0.5).tolist()
    [1.0]
    """
    chex.assert_rank([noise, returns], [2, 1])
    chex.assert_equal_shape_prefix([noise, returns], 1)
    ranks = (rankdata(_failures_last(returns)) - 1) / (len(returns) - 1) - 0.5
    return combine(noise, ranks / (len(returns) * step_size))


def noise_keys(key: jax.Array, population: int, mirrored: bool) -> jax.Array:
    """Members [population, 3] whose noise is drawn again whenever it is needed.

    Each is a key's data, and 1 if its noise is mirrored, as the second half's may be.
    """
    numbers = jnp.arange(population, dtype=jnp.uint32)
    signs, numbers = jnp.divmod(numbers, population // 2 if mirrored else population)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
    return jnp.column_stack([jax.random.key_data(keys), signs])


def _draw(member: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    return jax.random.normal(jax.random.wrap_key_data(member[:2]), (size,)), 1.0 - 2 * member[2]


@dataclass(frozen=True)
class FullNoise:
    """N(0, 1) for every weight."""

    size: int

    def vector(self, member: jax.Array) -> jax.Array:
        values, sign = _draw(member, self.size)
        return sign * values

    def combine(self, members: jax.Array, weights: jax.Array) -> jax.Array:
        """Σ weight · noise, with one noise in memory at a time."""

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            return total + weights[index] * self.vector(members[index])

        return jax.lax.fori_loop(0, len(members), add, jnp.zeros(self.size))


@dataclass(frozen=True, eq=False)
class LowRankNoise:
    """A Bᵀ / √rank for each kernel, as in EGGROLL, and N(0, 1) for other weights.

    Every entry has a variance of 1, and a generation's sum has a far higher rank than one member.
    """

    shapes: Mapping[str, tuple[int, ...]]
    rank: int

    @property
    def _drawn(self) -> dict[tuple[str, int], tuple[int, ...]]:
        drawn = {}
        for name, shape in self.shapes.items():
            factors = [(*shape[:-1], self.rank), (self.rank, shape[-1])]
            for index, part in enumerate(factors if len(shape) > 1 else [shape]):
                drawn[name, index] = part
        return drawn

    @property
    def values(self) -> int:
        """That one member draws."""
        return sum(math.prod(shape) for shape in self._drawn.values())

    def factors(self, member: jax.Array) -> dict[str, Any]:
        """By name: a kernel's pair (A [..., rank], Bᵀ [rank, out]), or another array's noise."""
        values, sign = _draw(member, self.values)
        parts = split(values, self._drawn)
        return {
            name: (parts[name, 0], sign / math.sqrt(self.rank) * parts[name, 1])
            if len(shape) > 1
            else sign * parts[name, 0]
            for name, shape in self.shapes.items()
        }

    def combine(self, members: jax.Array, weights: jax.Array) -> jax.Array:
        """Σ weight · noise, as one product for each kernel."""
        factors = jax.vmap(self.factors)(members)
        sums = (
            jnp.einsum("m,m...r,mro->...o", weights, *part)
            if isinstance(part, tuple)
            else weights @ part
            for part in (factors[name] for name in self.shapes)
        )
        return jnp.concatenate([part.ravel() for part in sums])


def _shared_weights(population: Any, fitness: jax.Array, state: Any, params: Any) -> jax.Array:
    """Rank weights, which tied members share equally.

    evosax gives them all the weight of their middle rank. The weights then lose their sum, which
    drags the mean and shrinks the step size.
    """
    ordered = jnp.sort(fitness)
    first, end = (jnp.searchsorted(ordered, fitness, side=side) for side in ("left", "right"))
    totals = jnp.concatenate([jnp.zeros(1), jnp.cumsum(params.weights)])
    return (totals[end] - totals[first]) / (end - first)


def strategy(
    name: str,
    population: int,
    size: int,
    step_size: float,
    learning_rate: float = 0.01,
    preselected: bool = False,
    optimizer: optax.GradientTransformation | None = None,
) -> tuple[Any, Any]:
    """An evosax algorithm and its parameters, for points [size], by its name in `--search`.

    All take `step_size` as one coordinate's first deviation, and tied members share their weights.
    It minimises, as evosax does. Say if a surrogate has `preselected` its members. `Optimiser` adds
    the guards against failures and plateaus. A strategy that estimates a gradient follows it with
    Adam at `learning_rate`, or with your `optimizer`.

    >>> snes, params = js.es.strategy("snes", population=8, size=3, step_size=0.5)
    >>> state = snes.init(jax.random.key(0), jnp.zeros(3), params)
    >>> snes.ask(jax.random.key(1), state, params)[0].shape, state.std.tolist()
    ((8, 3), [0.5, 0.5, 0.5])
    """
    chex.assert_scalar_positive(size)
    if name not in STRATEGIES:
        raise unknown("strategy", name, STRATEGIES)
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
    if name not in _NATURAL and "optimizer" in takes:
        offered["optimizer"] = optimizer or optax.adam(learning_rate)
    elif optimizer:
        raise InputError(f"{name} has an update of its own. Leave out the optimizer.")
    # CR-FM-NES ranks the weights again, so they must stay as it expects.
    if takes["fitness_shaping_fn"].default is weights_fitness_shaping_fn and name != "cr-fm-nes":
        offered["fitness_shaping_fn"] = _shared_weights
    algorithm = kind(**{key: value for key, value in offered.items() if key in takes})
    params = algorithm.default_params
    values: dict[str, Any] = {
        # xNES starts both its scale and its shape matrix at this, and multiplies them.
        "std_init": step_size**0.5 if name == "xnes" else step_size,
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
