"""Negatively Correlated Search as an evosax algorithm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from evosax.algorithms.base import metrics_fn as evosax_metrics
from evosax.algorithms.population_based import base
from flax import struct

from jaxsaerl.base.errors import InputError
from jaxsaerl.search.acceptance import Standing, accepts_normalised, accepts_raw, one_fifth_rule
from jaxsaerl.search.diversity import diversity
from jaxsaerl.settings.fields import check
from jaxsaerl.settings.search import AcceptanceName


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
class Params(base.Params):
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


def _reflect(points: jax.Array, lower: float, upper: float) -> jax.Array:
    """Mirror at the bounds. Clipping alone would let diversity pile processes into corners."""
    return jnp.clip(2 * jnp.clip(points, lower, upper) - points, lower, upper)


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
        >>> import jax, jax.numpy as jnp
        >>> sphere = lambda population: jnp.sum(population**2, axis=1)
        >>> ncs = NCS(population_size=6, solution=jnp.zeros(2))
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
    def _default_params(self) -> Params:
        return Params()

    def init(self, key: jax.Array, population: Any, fitness: jax.Array, params: Params) -> NcsState:
        """Start one process at each member of an evaluated population."""
        return super().init(key, population, _failures_last(fitness), params)

    def tell(
        self, key: jax.Array, population: Any, fitness: jax.Array, state: NcsState, params: Params
    ) -> tuple[NcsState, Any]:
        """Judge each child against its parent, and adapt the step sizes."""
        return super().tell(key, population, _failures_last(fitness), state, params)

    def get_best_solution(self, state: NcsState) -> Any:
        """The best solution so far, which its process may have left for diversity's sake."""
        return self._unravel_solution(state.best_solution)

    def _init(self, key: jax.Array, params: Params) -> NcsState:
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

    def _ask(self, key: jax.Array, state: NcsState, params: Params) -> tuple[jax.Array, NcsState]:
        noise = jax.random.normal(key, state.population.shape, state.population.dtype)
        children = state.population + state.std[:, None] * noise
        return _reflect(children, params.lower, params.upper), state

    def _accepts(
        self, key: jax.Array, child: Standing, parent: Standing, state: NcsState, params: Params
    ) -> jax.Array:
        weight = params.diversity_weight
        if self.acceptance == "raw":
            return accepts_raw(child, parent, weight)
        threshold: Any = 1.0
        if self.acceptance == "ratio":
            left = jnp.maximum(1 - state.generation_counter / params.num_generations, 0)
            threshold += params.threshold_std * left * jax.random.normal(key, state.std.shape)
        return accepts_normalised(child, parent, state.best_fitness, weight, threshold)

    def _tell(
        self,
        key: jax.Array,
        children: jax.Array,
        fitness: jax.Array,
        state: NcsState,
        params: Params,
    ) -> NcsState:
        parents, std = state.population, state.std
        child = Standing(fitness, diversity(children, parents, std))
        parent = Standing(state.fitness, diversity(parents, parents, std))
        accepted = self._accepts(key, child, parent, state, params)
        accepted = (accepted | jnp.isinf(parent.fitness)) & jnp.isfinite(fitness)

        successes = state.successes + accepted
        epoch_over = (state.generation_counter + 1) % params.epoch == 0
        adapted = one_fifth_rule(std, successes, params.epoch, params.std_rate)
        return state.replace(
            population=jnp.where(accepted[:, None], children, parents),
            fitness=jnp.where(accepted, fitness, state.fitness),
            std=jnp.where(epoch_over, jnp.clip(adapted, params.std_min, params.std_max), std),
            successes=jnp.where(epoch_over, 0, successes),
            accepted=accepted,
            diversity=parent.diversity,
        )
