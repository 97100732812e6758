"""Negatively correlated search (Tang, Yang and Yao 2016): its equations, and an evosax algorithm.

Each of P processes is a Gaussian N(parent, std² I) in n dimensions, with one child a generation.
The functions maximise returns. Line numbers are those of PE-SAERL's Algorithm 1.
"""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from evosax.algorithms.base import metrics_fn as evosax_metrics
from evosax.algorithms.population_based import base
from flax import struct

from jaxsaerl.base.errors import InputError
from jaxsaerl.runtime.loops import map_rows
from jaxsaerl.settings.fields import check
from jaxsaerl.settings.search import AcceptanceName

__all__ = ["acceptance", "bhattacharyya", "diversity", "mutate", "one_fifth_rule", "raw_acceptance"]

Scalar = float | jax.Array


def mutate(
    key: jax.Array,
    parents: jax.Array,
    stds: jax.Array,
    lower: Scalar = -jnp.inf,
    upper: Scalar = jnp.inf,
) -> jax.Array:
    """Line 5: a child x′ = x + std · N(0, I) of each of `parents` [P, n], with `stds` [P].

    A child beyond the bounds is mirrored back, as in the NCS authors' code. Clipping would let
    diversity pile the processes into corners.

    >>> children = js.ncs.mutate(jax.random.key(0), jnp.zeros((6, 100)), jnp.ones(6), -2.0, 2.0)
    >>> children.shape, bool(abs(children).max() < 2)
    ((6, 100), True)
    """
    chex.assert_rank(parents, 2)
    chex.assert_shape(stds, (len(parents),))
    children = parents + stds[:, None] * jax.random.normal(key, parents.shape, parents.dtype)
    return jnp.clip(2 * jnp.clip(children, lower, upper) - children, lower, upper)


def bhattacharyya(mean_a: jax.Array, std_a: Scalar, mean_b: jax.Array, std_b: Scalar) -> jax.Array:
    """The distance between N(a, s² I) and N(b, t² I), for means [n] and scalar deviations.

    |a − b|² / (4 (s² + t²)) + (n / 2) ln((s² + t²) / (2 s t)).

    >>> float(js.ncs.bhattacharyya(jnp.array([0.0, 0.0]), 1.0, jnp.array([0.0, 4.0]), 1.0))
    2.0
    """
    chex.assert_rank([mean_a, std_a, mean_b, std_b], [1, 0, 1, 0])
    chex.assert_equal_shape([mean_a, mean_b])
    apart = jnp.sum((mean_a - mean_b) ** 2) / (4 * (std_a**2 + std_b**2))
    # `log1p`, because n in the millions magnifies the logarithm's rounding.
    return apart + len(mean_a) / 2 * jnp.log1p((std_a - std_b) ** 2 / (2 * std_a * std_b))


def diversity(means: jax.Array, parents: jax.Array, stds: jax.Array) -> jax.Array:
    """Line 11: the least `bhattacharyya` distance from `means[i]` to another process's parent.

    `means` are the children or the parents themselves, [P, n]. A child has its parent's deviation,
    so `stds` and the result are [P].

    >>> parents = jnp.array([[0.0], [4.0], [12.0]])
    >>> js.ncs.diversity(parents, parents, jnp.ones(3)).tolist()
    [2.0, 2.0, 8.0]
    """
    chex.assert_equal_shape([means, parents])
    chex.assert_shape(stds, (len(parents),))

    def least(own: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        index, mean, std = own
        distances = jax.vmap(bhattacharyya, (None, None, 0, 0))(mean, std, parents, stds)
        return jnp.nanmin(distances.at[index].set(jnp.inf))

    # A [P, P, n] array would not fit.
    return map_rows(least, (jnp.arange(len(means)), means, stds), parents.size)


def _share(child: jax.Array, parent: jax.Array) -> jax.Array:
    total = child + parent
    return jnp.where(total > 0, child / jnp.where(total > 0, total, 1), 0.5)


def _unless_failed(accepted: jax.Array, child: jax.Array, parent: jax.Array) -> jax.Array:
    return (accepted | ~jnp.isfinite(parent)) & jnp.isfinite(child)


def acceptance(
    child_returns: jax.Array,
    parent_returns: jax.Array,
    child_diversity: jax.Array,
    parent_diversity: jax.Array,
    best_return: Scalar,
    weight: Scalar = 1.0,
    threshold: Scalar = 1.0,
) -> jax.Array:
    """Line 12 on normalised terms: a child replaces its parent if F < t (½ + φ (C − ½)).

    F is the child's share of their two gaps to the `best_return` so far, which includes the
    children's. C is its share of their two diversities, and a share of 0 in 0 is ½. The arrays and
    the result are [P]. At the `weight` φ = 1 this is the NCS authors' F / C < t, whose `threshold`
    t is 1 + 0.1 (1 − progress) N(0, 1). A return that is not finite always loses.

    >>> children, parents = jnp.array([7.0, 7.0]), jnp.array([8.0, 8.0])  # F = 3/5
    >>> js.ncs.acceptance(children, parents, jnp.array([1.0, 2.0]), jnp.ones(2), 10.0).tolist()
    [False, True]
    """
    chex.assert_equal_shape([child_returns, parent_returns, child_diversity, parent_diversity])
    chex.assert_rank(best_return, 0)
    gap = _share(best_return - child_returns, best_return - parent_returns)
    bar = threshold * (0.5 + weight * (_share(child_diversity, parent_diversity) - 0.5))
    return _unless_failed(gap < bar, child_returns, parent_returns)


def raw_acceptance(
    child_returns: jax.Array,
    parent_returns: jax.Array,
    child_diversity: jax.Array,
    parent_diversity: jax.Array,
    weight: Scalar = 1.0,
) -> jax.Array:
    """Line 12 as printed: f′ + φ d′ > f + φ d, for arrays [P].

    It depends on the returns' unit, and in many dimensions diversity drowns them.

    >>> children, parents = jnp.array([7.0, 7.0]), jnp.array([8.0, 8.0])
    >>> js.ncs.raw_acceptance(children, parents, jnp.array([1.5, 2.5]), jnp.ones(2)).tolist()
    [False, True]
    """
    chex.assert_equal_shape([child_returns, parent_returns, child_diversity, parent_diversity])
    gains = weight * (child_diversity - parent_diversity) > parent_returns - child_returns
    return _unless_failed(gains, child_returns, parent_returns)


def one_fifth_rule(
    stds: jax.Array, successes: jax.Array, epoch: Scalar = 5, rate: Scalar = 1.2
) -> jax.Array:
    """Line 15: std · r above one success in five over the `epoch`, and std / r below it.

    `stds` and `successes` are [P]. Bound the result: on a plateau of ties it runs away.

    >>> js.ncs.one_fifth_rule(jnp.ones(3), jnp.array([0, 1, 2]), epoch=5, rate=2.0).tolist()
    [0.5, 1.0, 2.0]
    """
    chex.assert_equal_shape([stds, successes])
    grown = jnp.where(5 * successes > epoch, stds * rate, stds)
    return jnp.where(5 * successes < epoch, stds / rate, grown)


@struct.dataclass
class NcsState(base.State):
    """evosax's `population` [processes, n] holds the parents. The rest are [processes]."""

    std: jax.Array
    successes: jax.Array
    """Children accepted so far in this epoch."""
    accepted: jax.Array
    """Whether the last child was."""
    diversity: jax.Array
    """The parent's, when its last child was judged."""


@struct.dataclass
class NcsParams(base.Params):
    std_init: float = 1.0
    std_min: float = 1e-8
    std_max: float = 1e3
    """Without a bound, the step size runs away on a plateau of ties."""
    std_rate: float = 1.2
    epoch: int = 5
    diversity_weight: float = 1.0
    threshold_std: float = 0.1
    """The "ratio" rule's threshold is 1 + threshold_std · (1 − t / num_generations) · N(0, 1)."""
    num_generations: float = float("inf")
    lower: float = -float("inf")
    upper: float = float("inf")
    """A child is mirrored back into [lower, upper]."""


def _failures_last(fitness: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(fitness), fitness, jnp.inf).astype(float)


class NCS(base.PopulationBasedAlgorithm):
    """Parallel (1+1) searches that are rewarded for keeping apart (Tang, Yang and Yao 2016).

    It minimises, as evosax does. A solution whose fitness is NaN or infinite is never accepted.

    Args:
        population_size: The number of search processes, at least 2.
        solution: A pytree with the shapes of one solution.
        acceptance: "ratio" (the rule in the NCS authors' code), "weighted" (PE-SAERL's rule on
            the same normalised terms) or "raw" (that rule as printed).
        metrics_fn: As in evosax.

    Example:
        >>> sphere = lambda population: jnp.sum(population**2, axis=1)
        >>> ncs = js.NCS(population_size=6, solution=jnp.zeros(2))
        >>> params, key = ncs.default_params, jax.random.key(0)
        >>> population = jax.random.normal(key, (6, 2))
        >>> state = ncs.init(key, population, sphere(population), params)
        >>> for generation in range(300):
        ...     key, ask_key, tell_key = jax.random.split(key, 3)
        ...     population, state = ncs.ask(ask_key, state, params)
        ...     state, _ = ncs.tell(tell_key, population, sphere(population), state, params)
        >>> bool(state.best_fitness < 0.01)
        True
    """

    def __init__(
        self,
        population_size: int,
        solution: Any,
        *,
        acceptance: AcceptanceName = "ratio",
        metrics_fn: Callable = evosax_metrics,
    ) -> None:
        if population_size < 2:
            raise InputError(f"NCS needs a population of at least 2, not {population_size}.")
        self.acceptance = check("acceptance", AcceptanceName, acceptance)
        super().__init__(population_size, solution, metrics_fn=metrics_fn)

    @property
    def _default_params(self) -> NcsParams:
        return NcsParams()

    def init(
        self, key: jax.Array, population: Any, fitness: jax.Array, params: NcsParams
    ) -> NcsState:
        """Start one process at each member of an evaluated population."""
        return super().init(key, population, _failures_last(fitness), params)

    def tell(
        self,
        key: jax.Array,
        population: Any,
        fitness: jax.Array,
        state: NcsState,
        params: NcsParams,
    ) -> tuple[NcsState, Any]:
        """Judge each child against its parent, and adapt the step sizes."""
        return super().tell(key, population, _failures_last(fitness), state, params)

    def get_best_solution(self, state: NcsState) -> Any:
        """The best solution so far, which its process may have left for diversity's sake."""
        return self._unravel_solution(state.best_solution)

    def _init(self, key: jax.Array, params: NcsParams) -> NcsState:
        size, dtype = self.population_size, self.solution_flat.dtype
        return NcsState(  # type: ignore[call-arg]
            population=jnp.zeros((size, self.num_dims), dtype),
            fitness=jnp.full(size, jnp.inf, float),
            best_solution=jnp.zeros(self.num_dims, dtype),
            best_fitness=jnp.array(jnp.inf, float),
            generation_counter=jnp.int32(0),
            std=jnp.full(size, params.std_init, dtype),
            successes=jnp.zeros(size, jnp.int32),
            accepted=jnp.zeros(size, bool),
            diversity=jnp.zeros(size, dtype),
        )

    def _ask(
        self, key: jax.Array, state: NcsState, params: NcsParams
    ) -> tuple[jax.Array, NcsState]:
        return mutate(key, state.population, state.std, params.lower, params.upper), state

    def _tell(
        self,
        key: jax.Array,
        children: jax.Array,
        fitness: jax.Array,
        state: NcsState,
        params: NcsParams,
    ) -> NcsState:
        parents, std, weight = state.population, state.std, params.diversity_weight
        apart = diversity(parents, parents, std)
        terms = -fitness, -state.fitness, diversity(children, parents, std), apart
        if self.acceptance == "raw":
            accepted = raw_acceptance(*terms, weight)
        else:
            left = jnp.maximum(1 - state.generation_counter / params.num_generations, 0)
            noise = params.threshold_std * left * jax.random.normal(key, std.shape)
            threshold = 1 + noise if self.acceptance == "ratio" else 1.0
            accepted = acceptance(*terms, -state.best_fitness, weight, threshold)

        successes = state.successes + accepted
        epoch_over = (state.generation_counter + 1) % params.epoch == 0
        adapted = one_fifth_rule(std, successes, params.epoch, params.std_rate)
        return state.replace(
            population=jnp.where(accepted[:, None], children, parents),
            fitness=jnp.where(accepted, fitness, state.fitness),
            std=jnp.where(epoch_over, jnp.clip(adapted, params.std_min, params.std_max), std),
            successes=jnp.where(epoch_over, 0, successes),
            accepted=accepted,
            diversity=apart,
        )
