"""Any evosax strategy as a generation's `Search`, kept safe from ties and failures."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.base.arrays import where
from jaxsaerl.search import recipes
from jaxsaerl.search.base import Draw, beats, mix
from jaxsaerl.settings.strategies import STEIN_GROUPS, STRATEGIES

# Fields in which `ask` leaves something for each member.
_MEMBER_FIELDS = ("z", "y", "pert", "pert_accum", "velocity")


class BridgeState(NamedTuple):
    strategy: Any
    worst: jax.Array
    """The lowest return so far. A failure counts as less."""


def _select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


class Bridge:
    def __init__(
        self,
        name: str,
        population: int,
        size: int,
        *,
        step_size: float,
        step_size_range: float,
        learning_rate: float,
        preselected: bool,
    ) -> None:
        self._name, self._strategy, self._size = name, STRATEGIES[name], size
        self.population, self.centred = population, self._strategy.centred
        self._algorithm, self._params = recipes.build(
            name, population, size, step_size, learning_rate, preselected
        )
        self._range = step_size_range

    def _init(self, key: jax.Array, points: jax.Array, fitness: jax.Array) -> Any:
        if not self.centred:
            return self._algorithm.init(key, points, fitness, self._params)
        stein = hasattr(self._algorithm, "num_populations")
        mean = jnp.tile(points[:1], (STEIN_GROUPS, 1)) if stein else points[0]
        return self._algorithm.init(key, mean, self._params)

    @cached_property
    def _template(self) -> Any:
        """evosax's state changes its types in the first generation, which a loop cannot bear."""

        def generation(key: jax.Array) -> Any:
            fitness = jnp.zeros(self.population)
            state = self._init(key, jnp.zeros((self.population, self._size)), fitness)
            points, state = self._algorithm.ask(key, state, self._params)
            return self._algorithm.tell(key, points, fitness, state, self._params)[0]

        return jax.eval_shape(generation, jax.random.key(0))

    def _settled(self, strategy: Any) -> Any:
        def settle(leaf: Any, like: Any) -> jax.Array:
            return jnp.broadcast_to(jnp.asarray(leaf, like.dtype), like.shape)

        return jax.tree.map(settle, strategy, self._template)

    @staticmethod
    def _fitness(returns: jax.Array, worst: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What evosax minimises, all finite, and the new `worst`."""
        finite = jnp.isfinite(returns)
        worst = jnp.minimum(worst, jnp.min(returns, where=finite, initial=jnp.inf))
        failure = jnp.where(jnp.isfinite(worst), worst - 1 - jnp.abs(worst) / 100, -1e9)
        return -jnp.where(finite, returns, failure), worst

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> BridgeState:
        fitness, worst = self._fitness(returns, jnp.array(jnp.inf, float))
        return BridgeState(self._settled(self._init(key, points, fitness)), worst)

    def ask(self, key: jax.Array, state: BridgeState) -> tuple[jax.Array, BridgeState]:
        points, strategy = self._algorithm.ask(key, state.strategy, self._params)
        return points, state._replace(strategy=self._settled(strategy))

    def choose(self, held: Draw, new: Draw) -> Draw:
        """Never breaks a mirrored pair, so that the mean of the noise stays exactly 0.

        A pair is worth the gap between its two scores, which is what a gradient learns from it.
        """
        if self._strategy.choice == "whole":
            return _select(beats(new.scores.mean(), held.scores.mean()), new, held)
        if self._strategy.choice == "pair":
            gaps = (jnp.abs(jnp.subtract(*jnp.split(draw.scores, 2))) for draw in (new, held))
            taken = jnp.tile(beats(*gaps), 2)
        else:
            taken = beats(new.scores, held.scores)
        strategy = held.search.strategy
        names = [name for name in _MEMBER_FIELDS if hasattr(strategy, name)]
        names += ["std"] * (self._name == "samr-ga")
        kept = {
            n: where(taken, getattr(new.search.strategy, n), getattr(strategy, n)) for n in names
        }
        search = held.search._replace(strategy=strategy.replace(**kept))
        return mix(taken, new, held)._replace(search=search)

    def tell(
        self,
        key: jax.Array,
        points: jax.Array,
        returns: jax.Array,
        state: BridgeState,
        progress: Any,
    ) -> BridgeState:
        fitness, worst = self._fitness(returns, state.worst)
        before = state.strategy
        after = self._settled(self._algorithm.tell(key, points, fitness, before, self._params)[0])
        after = self._bounded(key, after)
        # Ties would only shrink a distribution. A population may drift across a plateau.
        informed = fitness.min() < fitness.max() if self.centred else jnp.isfinite(returns).any()
        moving = [after.mean if self.centred else after.population, getattr(after, "std", 0.0)]
        finite = jnp.array([jnp.isfinite(part).all() for part in moving]).all()
        if self._name == "persistent-es":  # Its unroll has ended either way.
            before = before.replace(pert_accum=after.pert_accum)
        return BridgeState(_select(informed & finite, after, before), worst)

    def _bounded(self, key: jax.Array, strategy: Any) -> Any:
        """Noisy returns make adaptive step sizes collapse or run away."""
        if self._name == "diffusion-evolution":  # Its schedule is finite, so it starts again.
            steps = len(self._params.alphas) - 1
            return strategy.replace(generation_counter=strategy.generation_counter % steps)
        if not hasattr(strategy, "std"):
            return strategy
        blank = jnp.zeros((self.population, self._size))
        first = self._settled(self._init(key, blank, blank[:, 0])).std
        return strategy.replace(
            std=jnp.clip(strategy.std, first / self._range, first * self._range)
        )

    def focus(self, state: BridgeState) -> jax.Array:
        if self.centred:
            return state.strategy.mean.reshape(-1, self._size)[0]
        return state.strategy.best_solution

    def kept(self, state: BridgeState) -> jax.Array:
        return state.strategy.population

    def inject(self, state: BridgeState, point: jax.Array) -> BridgeState:
        strategy = state.strategy
        means = strategy.mean.reshape(-1, self._size)
        moved = {"mean": (means - means[:1] + point[None]).reshape(strategy.mean.shape)}
        if hasattr(strategy, "best_solution_shaped"):  # Or the next `tell` would return to it.
            moved["best_solution_shaped"] = moved["mean"]
        return state._replace(strategy=strategy.replace(**moved))

    def metrics(self, before: BridgeState, after: BridgeState) -> dict[str, jax.Array]:
        std = getattr(before.strategy, "std", None)
        return {} if std is None else {"step_size": std.mean()}
