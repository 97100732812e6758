"""One generation of PE-SAERL, as pure `ask` and `tell`. Line numbers are Algorithm 1's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.embedding.decoding import Decoding
from jaxsaerl.search import ncs
from jaxsaerl.surrogate.base import Candidates, Surrogate, preselect, rank_correlation


class State(NamedTuple):
    generation: jax.Array
    """Generations told so far. Generation 0 evaluates the initial policies (line 2)."""
    search: ncs.State
    decoding: Any
    surrogate: Any


class Proposal(NamedTuple):
    """What `ask` chose. Each field leads with [population]."""

    vectors: jax.Array
    """The policies to evaluate."""
    candidates: Candidates


@dataclass(frozen=True, eq=False)
class Saerl:
    """A search, a decoding and a surrogate, assembled. It maximises returns.

    The caller draws the `basis` (line 6) anew whenever `phase_of` changes and then calls
    `rebase`. It evaluates the proposal between `ask` and `tell` (line 10).
    """

    search: ncs.NCS
    params: Any
    decoding: Decoding
    surrogate: Surrogate | None
    candidates: int

    def phase_of(self, generation: int) -> tuple[int, int | None]:
        """The number of this generation's basis, and the first generation of the next one."""
        if self.decoding.phase is None:
            return 0, None
        number = max(generation - 1, 0) // self.decoding.phase
        return number, (number + 1) * self.decoding.phase + 1

    def init(self, key: jax.Array, vectors: jax.Array) -> State:
        """Line 1: start from policies [population, size] that have not played yet."""
        points, decoding = self.decoding.init(vectors)
        search = self._start_search(key, points, jnp.full(len(points), jnp.nan))
        surrogate = None
        if self.surrogate:
            basis = jax.eval_shape(self.decoding.draw, key)
            codes = jax.eval_shape(self.decoding.encode, basis, points)
            surrogate = self.surrogate.init(codes.shape[1])
        return State(jnp.int32(0), search, decoding, surrogate)

    def ask(self, key: jax.Array, state: State, basis: Any) -> Proposal:
        """Lines 5 to 9: one policy for each process to evaluate."""

        def sample(key: jax.Array) -> Candidates:
            points, _ = self.search.ask(key, state.search, self.params)  # Line 5.
            points = jnp.where(state.generation == 0, state.search.population, points)
            codes = self.decoding.encode(basis, points)  # Line 7.
            if self.surrogate is None:
                return Candidates(points, codes, jnp.zeros(len(points)))
            return Candidates(points, codes, self.surrogate.score(state.surrogate, codes))

        chosen = preselect(key, sample, self.candidates if self.surrogate else 1)  # Line 8.
        vectors = self.decoding.decode(basis, state.decoding, *chosen[:2])  # Line 9.
        if self.decoding.overwrites:  # Line 2 plays the initial policies, not their decodings.
            vectors = jnp.where(state.generation == 0, chosen.points, vectors)
            chosen = chosen._replace(points=vectors)
        return Proposal(vectors, chosen)

    def tell(
        self, key: jax.Array, state: State, proposal: Proposal, returns: jax.Array, progress: Any
    ) -> tuple[State, dict[str, jax.Array]]:
        """Lines 11 to 15, given `returns` [population] and the share of the schedule that is gone.

        A return that is not finite marks a member that failed.
        """
        points, codes, scores = proposal.candidates
        returns = jnp.where(jnp.isfinite(returns), returns, -jnp.inf)
        first = state.generation == 0
        noise = self.params.threshold_std * jnp.maximum(1 - progress, 0)
        params = self.params.replace(threshold_std=noise)
        search = jax.lax.cond(
            first,
            lambda: self._start_search(key, points, returns),
            lambda: self.search.tell(key, points, -returns, state.search, params)[0],
        )
        decoding = self.decoding.observe(state.decoding, proposal.vectors, returns)
        surrogate = self.surrogate and self.surrogate.observe(state.surrogate, codes, returns)
        metrics = {
            "step_sizes": state.search.std,
            "diversity": jnp.where(first, jnp.nan, search.diversity.mean()),
            "acceptance_rate": jnp.where(first, jnp.nan, search.accepted.mean()),
            "surrogate_correlation": rank_correlation(scores, returns),
        }
        return State(state.generation + 1, search, decoding, surrogate), metrics

    def _start_search(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> ncs.State:
        return self.search.init(key, points, -returns, self.params)  # evosax minimises.

    def rebase(self, key: jax.Array, state: State, basis: Any) -> State:
        """Move to a new basis: recentre the search, and restart the surrogate from the parents."""
        if recentred := self.decoding.recentre(state.decoding):
            decoding, points, returns = recentred
            search = self._start_search(key, points, returns)
            state = state._replace(search=search, decoding=decoding)
        if self.surrogate is None:
            return state
        # Codes from different matrices cannot be compared.
        codes = self.decoding.encode(basis, state.search.population)
        empty = self.surrogate.init(codes.shape[1])
        return state._replace(surrogate=self.surrogate.observe(empty, codes, -state.search.fitness))
