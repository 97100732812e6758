"""NCS, Canonical ES and evosax's strategies behind the one interface that a generation needs.

A search maximises returns over points [population, n].
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from jaxsaerl import es
from jaxsaerl.base.arrays import where
from jaxsaerl.ncs import NCS, NcsState
from jaxsaerl.runtime import loops
from jaxsaerl.settings.search import STEIN_GROUPS, STRATEGIES

# Fields in which an evosax strategy's `ask` leaves something for each member.
_MEMBER_FIELDS = ("z", "y", "pert", "pert_accum", "velocity")

SearchState = Any
"""Each search has its own: `NcsState`, `KeyedState` or `BridgeState`."""


class Draw(NamedTuple):
    """One population that the search proposed."""

    points: jax.Array
    codes: jax.Array
    scores: jax.Array
    search: SearchState
    """The state after asking, which may remember the noise."""


class Search(Protocol):
    @property
    def population(self) -> int: ...

    @property
    def centred(self) -> bool:
        """Whether it samples around one centre, instead of keeping a population."""

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> SearchState:
        """The state at these points, or centred on the first. A return of -inf is not known."""

    def ask(self, key: jax.Array, state: SearchState) -> tuple[jax.Array, SearchState]: ...

    def choose(self, held: Draw, new: Draw) -> Draw:
        """The more promising parts of two draws, joined so that `tell` can take them."""

    def tell(
        self,
        key: jax.Array,
        points: jax.Array,
        returns: jax.Array,
        state: SearchState,
        progress: Any,
    ) -> SearchState:
        """A failed member's return is -inf. `progress` is the share of the schedule gone."""

    def focus(self, state: SearchState) -> jax.Array:
        """The centre, or the best point so far."""

    def kept(self, state: SearchState) -> jax.Array:
        """The kept population of a search that is not centred."""

    def inject(self, state: SearchState, point: jax.Array) -> SearchState:
        """Take in a policy from outside: put a centred search's centre at `point`."""

    def metrics(self, before: SearchState, after: SearchState) -> dict[str, jax.Array]: ...


def sample(
    search: Search, key: jax.Array, state: SearchState, first: jax.Array
) -> tuple[jax.Array, SearchState]:
    """`ask`, but in the `first` generation a kept population plays as it is."""
    points, asked = search.ask(key, state)
    return (points if search.centred else jnp.where(first, search.kept(state), points)), asked


def select(
    search: Search, key: jax.Array, draw: Draw, returns: jax.Array, first: jax.Array, progress: Any
) -> SearchState:
    """`tell`, but the `first` generation of a kept population only gives it its returns."""
    told = (key, draw.points[: search.population], returns[: search.population])
    state = search.tell(*told, draw.search, progress)
    if search.centred:
        return state
    return jax.lax.cond(first, lambda: search.start(*told), lambda: state)


def beats(new: jax.Array, held: jax.Array) -> jax.Array:
    """A tie keeps the earlier draw, which is a choice at random because draws are alike."""
    return (new > held) | jnp.isnan(held)


def _mix(taken: jax.Array, new: Draw, held: Draw) -> Draw:
    """`new`'s members where `taken` [population], with `held`'s state."""
    points, codes, scores = (where(taken, *pair) for pair in zip(new[:3], held[:3], strict=True))
    return Draw(points, codes, scores, held.search)


def keep_better(held: Draw, new: Draw) -> Draw:
    """The `choose` of a search whose members do not depend on one another."""
    return _mix(beats(new.scores, held.scores), new, held)


def preselect(
    draw: Callable[[Any], Draw], choose: Callable[[Draw, Draw], Draw], count: Any | None
) -> Draw:
    """Fold `draw(0)` to `draw(count - 1)` with a search's `choose`. None means the first alone.

    Only the best so far is held, so memory does not grow with `count`.
    """
    first = draw(0)
    if count is None:
        return first
    return jax.lax.fori_loop(1, count, lambda index, held: choose(held, draw(index)), first)


@dataclass(frozen=True, eq=False)
class NcsSearch:
    algorithm: NCS
    params: Any
    centred, choose = False, staticmethod(keep_better)

    @property
    def population(self) -> int:
        return self.algorithm.population_size

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> NcsState:
        return self.algorithm.init(key, points, -returns, self.params)  # evosax minimises.

    def ask(self, key: jax.Array, state: NcsState) -> tuple[jax.Array, NcsState]:
        return self.algorithm.ask(key, state, self.params)

    def tell(
        self, key: jax.Array, points: jax.Array, returns: jax.Array, state: NcsState, progress: Any
    ) -> NcsState:
        noise = self.params.threshold_std * jnp.maximum(1 - progress, 0)
        params = self.params.replace(threshold_std=noise)
        return self.algorithm.tell(key, points, -returns, state, params)[0]

    def focus(self, state: NcsState) -> jax.Array:
        return state.best_solution

    def kept(self, state: NcsState) -> jax.Array:
        return state.population

    def inject(self, state: NcsState, point: jax.Array) -> NcsState:
        raise TypeError("NCS has no centre.")

    def metrics(self, before: NcsState, after: NcsState) -> dict[str, jax.Array]:
        judged = after.generation_counter > 0
        return {
            "step_sizes": before.std,
            "diversity": jnp.where(judged, after.diversity.mean(), jnp.nan),
            "acceptance_rate": jnp.where(judged, after.accepted.mean(), jnp.nan),
        }


class KeyedState(NamedTuple):
    mean: jax.Array
    optimiser: optax.OptState | None


@dataclass(frozen=True, eq=False)
class KeyedSearch:
    """A `Search` around one mean, with a fixed step size.

    With `parents` it is Canonical ES (Chrabaszcz et al. 2018). Without, it is Open-ES: mirrored
    noise, centred ranks and Adam.
    """

    population: int
    noise: Any
    step_size: float
    learning_rate: float
    parents: int | None
    keyed: bool
    """Whether `ask` gives `es.noise_keys`. Otherwise it gives points, as a surrogate needs."""
    centred, choose = True, staticmethod(keep_better)

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> KeyedState:
        return KeyedState(
            points[0], None if self.parents else optax.scale_by_adam().init(points[0])
        )

    def ask(self, key: jax.Array, state: KeyedState) -> tuple[jax.Array, KeyedState]:
        members = es.noise_keys(key, self.population, mirrored=not self.parents)
        if self.keyed:
            return members, state
        return state.mean[None] + self.step_size * jax.vmap(self.noise.vector)(members), state

    def tell(
        self,
        key: jax.Array,
        points: jax.Array,
        returns: jax.Array,
        state: KeyedState,
        progress: Any,
    ) -> KeyedState:
        (mean, optimiser), size = state, self.step_size
        noise = points if self.keyed else (points - mean[None]) / size
        how = {"combine": self.noise.combine} if self.keyed else {}
        if self.parents:
            mean = es.canonical_step(mean, noise, returns, size, self.parents, **how)
            return KeyedState(mean, None)
        gradient = es.open_es_gradient(noise, returns, size, **how)
        step, optimiser = optax.scale_by_adam().update(gradient, optimiser)
        after = KeyedState(mean + self.learning_rate * step, optimiser)
        return loops.choose(returns.min() < returns.max(), after, state)

    def focus(self, state: KeyedState) -> jax.Array:
        return state.mean

    def inject(self, state: KeyedState, point: jax.Array) -> KeyedState:
        return state._replace(mean=point)

    def metrics(self, before: KeyedState, after: KeyedState) -> dict[str, jax.Array]:
        return {}


class BridgeState(NamedTuple):
    strategy: Any
    worst: jax.Array
    """The lowest return so far. A failure counts as less."""
    unit: jax.Array
    """Of the fitness that evosax sees, which some strategies compare with constants. It is a power
    of two near the first spread of the returns, or 0 while all have been 0."""


class Bridge:
    """Any evosax strategy, kept safe from ties, failures and the returns' unit."""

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
        optimizer: Any = None,
    ) -> None:
        self._name, self._strategy, self._size = name, STRATEGIES[name], size
        self.population, self.centred = population, self._strategy.centred
        self._algorithm, self._params = es.strategy(
            name, population, size, step_size, learning_rate, preselected, optimizer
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
    def _fitness(returns: jax.Array, state: BridgeState) -> tuple[jax.Array, BridgeState]:
        """What evosax minimises, all finite, and the state that has seen these returns."""
        finite = jnp.isfinite(returns)
        low, high = (f(jnp.where(finite, returns, jnp.nan)) for f in (jnp.nanmin, jnp.nanmax))
        spread = jnp.where(low < high, high - low, jnp.abs(low))
        near = jnp.where(spread > 0, jnp.ldexp(1.0, jnp.frexp(spread)[1] - 1), 0)
        worst, unit = jnp.fmin(state.worst, low), jnp.where(state.unit > 0, state.unit, near)
        scale = jnp.where(unit > 0, unit, 1)
        failure = jnp.where(jnp.isfinite(worst), worst - scale - jnp.abs(worst) / 100, -1e9)
        return -jnp.where(finite, returns, failure) / scale, state._replace(worst=worst, unit=unit)

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> BridgeState:
        blank = BridgeState(None, jnp.array(jnp.inf, float), jnp.zeros(()))
        fitness, state = self._fitness(returns, blank)
        return state._replace(strategy=self._settled(self._init(key, points, fitness)))

    def ask(self, key: jax.Array, state: BridgeState) -> tuple[jax.Array, BridgeState]:
        points, strategy = self._algorithm.ask(key, state.strategy, self._params)
        return points, state._replace(strategy=self._settled(strategy))

    def choose(self, held: Draw, new: Draw) -> Draw:
        """Never breaks a mirrored pair, so that the mean of the noise stays exactly 0.

        A pair is worth the gap between its two scores, which is what a gradient learns from it.
        """
        if self._strategy.choice == "whole":
            return loops.choose(beats(new.scores.mean(), held.scores.mean()), new, held)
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
        return _mix(taken, new, held)._replace(search=search)

    def tell(
        self,
        key: jax.Array,
        points: jax.Array,
        returns: jax.Array,
        state: BridgeState,
        progress: Any,
    ) -> BridgeState:
        fitness, state = self._fitness(returns, state)
        before = state.strategy
        after = self._settled(self._algorithm.tell(key, points, fitness, before, self._params)[0])
        after = self._bounded(key, after)
        # Ties would only shrink a distribution. A population may drift across a plateau.
        informed = fitness.min() < fitness.max() if self.centred else jnp.isfinite(returns).any()
        moving = [after.mean if self.centred else after.population, getattr(after, "std", 0.0)]
        finite = jnp.array([jnp.isfinite(part).all() for part in moving]).all()
        if self._name == "persistent-es":  # Its unroll has ended either way.
            before = before.replace(pert_accum=after.pert_accum)
        return state._replace(strategy=loops.choose(informed & finite, after, before))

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
