"""PE-SAERL's Algorithm 1, whose line numbers the comments give.

With NCS, a random embedding and the fuzzy classifier it is `pe-fcps-ncs`. With no embedding and no
surrogate it is its search alone: `ncs` or `ces`. The λ processes of lines 4 and 16 are the first
axis of every array. `run` repeats `generation` until the frames are spent (lines 3 and 17).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.embedding import Basis
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout.base import Episodes
from jaxsaerl.runtime.compilation import staged
from jaxsaerl.search.embeddings import Decoding, DecodingState, Space
from jaxsaerl.search.rl_actor import RlActor
from jaxsaerl.search.strategies import Draw, Search, SearchState, preselect, sample, select
from jaxsaerl.search.surrogates import Played, Preselection, PreselectionState

Metrics = dict[str, jax.Array]
Known = jax.Array | None


class PeSaerlState(NamedTuple):
    generation: jax.Array
    """Generations so far. In the first, a kept population plays as it is (line 2)."""
    search: SearchState
    decoding: DecodingState
    surrogate: PreselectionState
    actor: RlActor | None = None
    """Only `Guided` has one."""


class Proposal(NamedTuple):
    vectors: jax.Array
    """The policies to evaluate."""
    draw: Draw
    playing: jax.Array | None = None
    """Which of them, if not all."""


class Outcome(NamedTuple):
    returns: jax.Array
    """[members]. One that is not finite marks a member that failed, or did not play."""
    progress: jax.Array | float = 0.0
    """The share of the schedule that is gone."""
    episodes: Episodes | None = None
    context: Context | None = None

    @property
    def fitness(self) -> jax.Array:
        """The returns, with every failure last."""
        return jnp.where(jnp.isfinite(self.returns), self.returns, -jnp.inf)

    def played(self, codes: jax.Array, generation: jax.Array) -> Played:
        """As a surrogate is shown it."""
        steps = self.episodes.transitions if self.episodes else None
        return Played(codes, self.fitness, jnp.full(len(codes), generation), steps, self.context)


@dataclass(frozen=True, eq=False)
class PeSaerl:
    """It maximises returns.

    `basis` is line 6's random matrix A. All processes share one, which `Evolution.constants` draws
    anew for each phase. `known` is None except with `--surrogate oracle`, a control that gives the
    candidates' real returns in place of their scores.
    """

    search: Search
    decoding: Decoding
    surrogate: Preselection

    def generation(
        self,
        keys: tuple[jax.Array, jax.Array],
        state: PeSaerlState,
        basis: Basis | None,
        evaluate: Callable[[Proposal], Outcome],
        known: Known = None,
    ) -> tuple[PeSaerlState, Proposal, Outcome, Metrics]:
        ask, tell = self._compiled
        proposal = ask(keys[0], state, basis, known)  # Lines 5 to 9.
        outcome = evaluate(proposal)  # Line 10: real episodes.
        state, metrics = tell(keys[1], state, basis, proposal, outcome)  # Lines 11 to 15.
        return state, proposal, outcome, metrics

    def ask(
        self, key: jax.Array, state: PeSaerlState, basis: Basis | None, known: Known = None
    ) -> Proposal:
        space, first = self.space(state, basis), state.generation == 0

        def candidate(index: jax.Array) -> Draw:
            own = jax.random.fold_in(key, index)
            points, search = sample(self.search, own, state.search, first)  # Line 5.
            codes = space.codes(points)  # Line 7.
            scores = self.surrogate.score(state.surrogate, codes) if known is None else known[index]
            return Draw(points, codes, scores, search)

        # Line 8: of M candidates, each process keeps the most promising.
        chosen = preselect(candidate, self.search.choose, self.surrogate.count(state.surrogate))
        # Line 9: decode it.
        points, vectors = self.decoding.play(chosen.points, space.vectors(chosen.points), first)
        return Proposal(vectors, chosen._replace(points=points))

    def tell(
        self,
        key: jax.Array,
        state: PeSaerlState,
        basis: Basis | None,
        proposal: Proposal,
        outcome: Outcome,
    ) -> tuple[PeSaerlState, Metrics]:
        draw, number, returns = proposal.draw, state.generation, outcome.fitness
        # Lines 11 to 15: diversity, acceptance and the 1/5 rule, in jaxsaerl/ncs.py.
        search = select(self.search, key, draw, returns, number == 0, outcome.progress)
        decoding = self.decoding.observe(state.decoding, proposal.vectors, returns)
        # The surrogate learns from the real returns.
        played = outcome.played(draw.codes, number)
        surrogate, metrics = self.surrogate.observe(state.surrogate, draw.scores, played)
        after = PeSaerlState(number + 1, search, decoding, surrogate, state.actor)
        return after, metrics | self.search.metrics(state.search, search)

    def init(self, key: jax.Array, vectors: jax.Array) -> PeSaerlState:
        """Line 1: start from policies [population, size], or [1, size] for a centred search."""
        points, decoding = self.decoding.init(key, vectors)
        search = self.search.start(key, points, jnp.full(self.search.population, -jnp.inf, float))
        state = PeSaerlState(jnp.int32(0), search, decoding, PreselectionState(None, None))
        basis = jax.eval_shape(self.decoding.draw, key)
        codes = jax.eval_shape(lambda basis: self.space(state, basis).codes(points), basis)
        return state._replace(surrogate=self.surrogate.init(key, codes.shape[1]))

    def rebase(
        self, key: jax.Array, state: PeSaerlState, basis: Basis | None, reported: jax.Array
    ) -> PeSaerlState:
        """Move to a new A: recentre the search, and forget what only the old one explains."""
        if restart := self.decoding.recentre(key, state.decoding, reported):
            search = self.search.start(key, restart.points, restart.returns)
            state = state._replace(search=search, decoding=restart.decoding)
        if (surrogate := self.surrogate.surrogate) is None or self.surrogate.reads_vectors:
            return state
        # Codes from different matrices cannot be compared, so only NCS's parents carry over.
        points = restart.points if restart else state.search.population
        returns = restart.returns if restart else -state.search.fitness
        codes = self.decoding.encode(basis, points)
        parents = Played(codes, returns, -1 - jnp.arange(len(codes)))
        model = surrogate.observe(surrogate.init(key, codes.shape[1]), parents)
        return state._replace(surrogate=state.surrogate._replace(model=model))

    def space(self, state: PeSaerlState, basis: Basis | None) -> Space:
        space = self.decoding.space(basis, state.decoding)
        return space._replace(codes=space.vectors) if self.surrogate.reads_vectors else space

    def centre(self, state: PeSaerlState, basis: Basis | None) -> jax.Array:
        """The policy at the centre of a centred search."""
        return self.space(state, basis).vectors(self.search.focus(state.search)[None])[0]

    def candidates(self, key: jax.Array, state: PeSaerlState, basis: Basis | None) -> jax.Array:
        """The policies [candidates * population, size] among which `ask` will choose."""

        def candidate(index: jax.Array) -> jax.Array:
            own, first = jax.random.fold_in(key, index), state.generation == 0
            return self.space(state, basis).vectors(
                sample(self.search, own, state.search, first)[0]
            )

        vectors = jax.lax.map(candidate, jnp.arange(self.surrogate.candidates))
        return vectors.reshape(-1, vectors.shape[-1])

    @cached_property
    def _compiled(self) -> tuple[Callable, Callable]:
        return staged(self.ask, cpu_options={}), staged(self.tell)
