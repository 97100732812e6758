"""The same assemblies as pure `ask` and `tell`, for any objective."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxsaerl.algorithms.assembly import assemble, try_own_parts
from jaxsaerl.algorithms.generation import Outcome, PeSaerlState, Proposal
from jaxsaerl.base.arrays import where
from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.embedding import Basis
from jaxsaerl.settings import own
from jaxsaerl.settings.algorithms import ALGORITHMS
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.fields import check, refuse_unknown
from jaxsaerl.settings.parts import Parts
from jaxsaerl.settings.search import EmbeddingSettings, SearchSettings, SurrogateSettings

_GROUPS = (SearchSettings, EmbeddingSettings, SurrogateSettings)
_PRESETS = {
    name: x.config.preset for name, x in ALGORITHMS.items() if issubclass(x.config, SearchSettings)
}
# What pe-saerl means where there are no episodes for a critic to learn from.
_WITHOUT_EPISODES = {"surrogate": "gaussian-process"}


class OptimiserState(NamedTuple):
    search: PeSaerlState
    basis: Basis | None
    proposal: Proposal
    """The last that `ask` made."""
    best: jax.Array
    best_value: jax.Array


class Optimiser:
    """A search with an embedding and a surrogate, which maximises whatever you evaluate.

    Its methods are pure, and work under `jit`, `scan` and `vmap`.

    Args:
        algorithm: "pe-saerl" (here Open-ES with a Gaussian process), "pe-fcps-ncs", "ncs" or "ces".
        start: The first solution: an array, or a pytree of them.
        generations: The length of NCS's schedule. By default it never runs down.
        **settings: The options of `jaxsaerl train` for the search, the embedding and the surrogate.
    """

    def __init__(
        self, algorithm: str, start: Any, *, generations: int | None = None, **settings: Any
    ) -> None:
        if algorithm not in _PRESETS:
            raise unknown("algorithm", algorithm, _PRESETS)
        refuse_unknown(settings, *_GROUPS)
        values = {**_WITHOUT_EPISODES, **_PRESETS[algorithm], **own.adopt(settings)}
        start = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), start)
        self._start, self._unravel = ravel_pytree(start)
        self._generations = check("generations", int | None, generations) or float("inf")
        size, like = len(self._start), PolicySettings(network="mlp")
        parts = Parts.pick(values).resolved(like, size)
        if parts.embedding.embedding == "behaviour" and "embedding" not in values:
            kind = "random" if parts.embedding.decoding else "none"
            parts = Parts.pick(values | {"embedding": kind}).resolved(like, size)
        chosen = (parts.surrogate.surrogate, parts.embedding.embedding)
        if parts.search.rank or {"critic", "model", "oracle", "behaviour"}.intersection(chosen):
            raise InputError(
                "the critic, the model, the oracle, the behaviour embedding and rank need policies "
                "that play. Use gaussian-process or fuzzy, or `jaxsaerl.train`."
            )
        if not size:
            raise InputError("start holds no numbers. Give a first solution.")
        self._saerl, self._parts = assemble(parts, size), parts
        try_own_parts(parts, self._saerl.surrogate, size)

    def init(self, key: jax.Array) -> OptimiserState:
        """A kept population starts spread around `start`, by `initial_range` or the step size."""
        (spread_key, basis_key, key), search = jax.random.split(key, 3), self._parts.search
        shape = (
            1 if self._saerl.search.centred else self._saerl.search.population,
            len(self._start),
        )
        spread = jax.random.uniform(spread_key, shape, minval=-1).at[0].set(0)
        vectors = self._start[None] + (search.initial_range or search.step_size or 0) * spread
        state, basis = self._saerl.init(key, vectors), self._saerl.decoding.draw(basis_key)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(self._saerl.ask, key, state, basis))
        return OptimiserState(state, basis, blank, self._start, jnp.array(-jnp.inf, float))

    def ask(self, key: jax.Array, state: OptimiserState) -> tuple[Any, OptimiserState]:
        """Solutions to evaluate, stacked along a first axis, and the state to `tell` about them.

        With `surrogate_generations`, the last two may be NaN: give any value for those.
        """
        (basis_key, rebase_key, key), saerl = jax.random.split(key, 3), self._saerl
        if phase := saerl.decoding.phase:

            def rebased() -> OptimiserState:
                basis = saerl.decoding.draw(basis_key)
                focus = (
                    saerl.centre(state.search, state.basis) if saerl.search.centred else state.best
                )
                return state._replace(
                    search=saerl.rebase(rebase_key, state.search, basis, focus), basis=basis
                )

            told = state.search.generation
            state = jax.lax.cond((told > 1) & ((told - 1) % phase == 0), rebased, lambda: state)
        proposal = saerl.ask(key, state.search, state.basis)
        if proposal.playing is not None:
            proposal = proposal._replace(vectors=where(proposal.playing, proposal.vectors, jnp.nan))
        return jax.vmap(self._unravel)(proposal.vectors), state._replace(proposal=proposal)

    def tell(
        self, key: jax.Array, state: OptimiserState, values: Any
    ) -> tuple[OptimiserState, dict[str, jax.Array]]:
        """Learn from each solution's value: higher is better, and NaN is a failure.

        Returns the state and the generation's metrics, with `best_value`.
        """
        vectors, values = state.proposal.vectors, jnp.asarray(values, float)
        if values.shape != (len(vectors),):
            raise InputError(f"tell needs {len(vectors)} values, not the shape {values.shape}.")
        values = jnp.where(jnp.isfinite(values) & jnp.isfinite(vectors[:, 0]), values, -jnp.inf)
        outcome = Outcome(values, state.search.generation / self._generations)
        search, metrics = self._saerl.tell(key, state.search, state.basis, state.proposal, outcome)
        best = jnp.where(values.max() > state.best_value, vectors[values.argmax()], state.best)
        best_value = jnp.maximum(values.max(), state.best_value)
        after = state._replace(search=search, best=best, best_value=best_value)
        return after, metrics | {"best_value": best_value}

    def best(self, state: OptimiserState) -> Any:
        """The best solution that has been evaluated."""
        return self._unravel(state.best)
