"""One generation of PE-SAERL, as pure `ask` and `tell`. Line numbers are Algorithm 1's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.embedding.decoding import Decoding
from jaxsaerl.evolution.adviser import Adviser, Space
from jaxsaerl.evolution.scout import Scout
from jaxsaerl.search.base import Draw, Search
from jaxsaerl.search.preselection import preselect
from jaxsaerl.surrogate.base import Played, rank_correlation
from jaxsaerl.surrogate.trust import Record
from jaxsaerl.knobs import K


class State(NamedTuple):
    generation: jax.Array
    """Generations told so far. A kept population first plays as it is (line 2)."""
    search: Any
    decoding: Any
    surrogate: Any = None
    record: Record | None = None
    scout: Scout | None = None


class Proposal(NamedTuple):
    """What `ask` chose: the population, and after it the centre and the scout if they duel."""

    vectors: jax.Array
    """The policies to evaluate. Those that sit this generation out are NaN."""
    draw: Draw


class Outcome(NamedTuple):
    returns: jax.Array
    """[members]. One that is not finite marks a member that failed or sat out."""
    progress: Any = 0.0
    """The share of the schedule that is gone."""
    transitions: Any = None
    context: Any = None


@dataclass(frozen=True, eq=False)
class Saerl:
    """A search, a decoding and a surrogate, assembled. It maximises returns.

    The caller draws the `basis` (line 6) anew whenever `phase_of` changes and then calls
    `rebase`. It evaluates the proposal between `ask` and `tell` (line 10).
    """

    search: Search
    decoding: Decoding
    adviser: Adviser | None = None
    candidates: int = 1
    keeps_record: bool = False

    @property
    def _scouts(self) -> bool:
        return self.adviser is not None and self.adviser.scouting is not None

    @property
    def _duels(self) -> bool:
        """In a kept population the scout takes a member's place instead."""
        return self._scouts and self.search.centred

    def phase_of(self, generation: int) -> tuple[int, int | None]:
        """The number of this generation's basis, and the first generation of the next one."""
        if self.decoding.phase is None:
            return 0, None
        number = max(generation - 1, 0) // self.decoding.phase
        return number, (number + 1) * self.decoding.phase + 1

    def _space(self, basis: Any, decoding: Any) -> Space:
        def codes(points: jax.Array) -> jax.Array:  # Line 7.
            return self.decoding.encode(basis, points)

        def vectors(points: jax.Array) -> jax.Array:  # Line 9.
            return self.decoding.decode(basis, decoding, points, codes(points))

        return Space(vectors, vectors if self.adviser and self.adviser.reads_vectors else codes)

    def centre(self, state: State, basis: Any) -> jax.Array:
        """The policy at the centre of a centred search."""
        return self._space(basis, state.decoding).vectors(self.search.focus(state.search)[None])[0]

    def init(self, key: jax.Array, vectors: jax.Array) -> State:
        """Line 1: start from policies [population, size], or [1, size] for a centred search."""
        points, decoding = self.decoding.init(key, vectors)
        search = self.search.start(key, points, jnp.full(self.search.population, -jnp.inf, float))
        state = State(jnp.int32(0), search, decoding)
        if self.adviser is None:
            return state
        basis = jax.eval_shape(self.decoding.draw, key)
        codes = jax.eval_shape(lambda basis: self._space(basis, decoding).codes(points), basis)
        return state._replace(
            surrogate=self.adviser.surrogate.init(key, codes.shape[1]),
            record=Record.new() if self.keeps_record else None,
            scout=Scout.at(points[0]) if self._scouts else None,
        )

    @staticmethod
    def _trust(state: State) -> jax.Array:
        return jnp.ones(()) if state.record is None else state.record.trust

    def _scored(self, state: State, space: Space, points: jax.Array, search: Any) -> Draw:
        if self.adviser is None:
            return Draw(points, points, jnp.zeros(len(points)), search)
        codes = space.codes(points)
        return Draw(points, codes, self.adviser.surrogate.score(state.surrogate, codes), search)

    def _sample(self, key: jax.Array, state: State) -> tuple[jax.Array, Any]:
        points, search = self.search.ask(key, state.search)  # Line 5.
        if self.search.centred:
            return points, search
        if state.scout is not None:
            points = points.at[-1].set(jnp.where(self._trust(state) > 0, state.scout.point, points[-1]))
        return jnp.where(state.generation == 0, self.search.parents(state.search), points), search

    def candidates_of(self, key: jax.Array, state: State, basis: Any) -> jax.Array:
        """The policies [candidates, population, size] among which `ask` will choose."""
        vectors = self._space(basis, state.decoding).vectors
        return jax.lax.map(
            lambda index: vectors(self._sample(jax.random.fold_in(key, index), state)[0]),
            jnp.arange(self.candidates),
        )

    def ask(self, key: jax.Array, state: State, basis: Any, known: Any = None) -> Proposal:
        """Lines 5 to 9. An oracle gives the `known` returns of `candidates_of` as the scores."""
        space, trust = self._space(basis, state.decoding), self._trust(state)

        def draw(index: Any) -> Draw:
            scored = self._scored(state, space, *self._sample(jax.random.fold_in(key, index), state))
            return scored if known is None else scored._replace(scores=known[index])

        count = 1 + jnp.ceil(trust * (self.candidates - 1)).astype(int) if self.candidates > 1 else None
        chosen = preselect(draw, self.search.choose, count)  # Line 8.
        if self._duels:
            assert state.scout is not None
            pair = jnp.stack([self.search.focus(state.search), state.scout.point])
            both = zip(chosen[:3], self._scored(state, space, pair, None)[:3], strict=True)
            chosen = Draw(*map(jnp.concatenate, both), chosen.search)  # type: ignore[call-arg]
        vectors = space.vectors(chosen.points)
        if self._duels:
            vectors = vectors.at[-2:].add(jnp.where((trust > 0) & (state.generation > 0), 0, jnp.nan))
        if self.decoding.overwrites:  # Line 2 plays the initial policies, not their decodings.
            vectors = jnp.where(state.generation == 0, chosen.points, vectors)
            chosen = chosen._replace(points=vectors)
        return Proposal(vectors, chosen)

    def tell(
        self, key: jax.Array, state: State, basis: Any, proposal: Proposal, outcome: Outcome
    ) -> tuple[State, dict[str, jax.Array]]:
        """Lines 11 to 15, and then whatever the surrogate does before the next generation."""
        draw, size = proposal.draw, self.search.population
        returns = jnp.where(jnp.isfinite(outcome.returns), outcome.returns, -jnp.inf)
        told = (key, draw.points[:size], returns[:size])
        search = self.search.tell(*told, draw.search, outcome.progress)
        if not self.search.centred:
            search = jax.lax.cond(state.generation == 0, lambda: self.search.start(*told), lambda: search)
        decoding = self.decoding.observe(state.decoding, proposal.vectors, returns)
        correlation = rank_correlation(draw.scores, returns)
        metrics = self.search.metrics(state.search, search) | {"surrogate_correlation": correlation}
        state = state._replace(search=search, decoding=decoding)
        if state.record is not None:
            metrics["trust"] = state.record.trust
            state = state._replace(record=state.record.after(correlation))
        if state.scout is not None:
            state, more = self._judge_scout(state, returns)
            metrics |= more
        if self.adviser is not None:
            generations = jnp.full(len(returns), state.generation)
            played = Played(draw.codes, returns, generations, outcome.transitions, outcome.context)
            surrogate, scout = self.adviser.learn(
                jax.random.fold_in(key, 1),
                *(state.surrogate, state.scout, played),
                *(self._space(basis, decoding), self._trust(state)),
            )
            state = state._replace(surrogate=surrogate, scout=scout)
        return state._replace(generation=state.generation + 1), metrics

    def _judge_scout(self, state: State, returns: jax.Array) -> tuple[State, dict[str, jax.Array]]:
        """The centre moves to a scout that played as well. One that lost all trust is recalled."""
        assert state.scout is not None
        search, metrics, trusted = state.search, {}, self._trust(state) > 0
        if self._duels:
            centre, scout = returns[-2:]
            adopted = trusted & jnp.isfinite(scout) & (scout >= centre)
            if K("always", False):
                adopted = jnp.isfinite(scout)
            point = jnp.where(adopted, state.scout.point, self.search.focus(search))
            search = jax.lax.cond(adopted, lambda: self.search.move(search, point), lambda: search)
            metrics = {"centre_return": centre, "scout_return": scout, "scout_adopted": adopted}
        kept = trusted & jnp.isfinite(state.scout.front).all()
        recalled = Scout.at(self.search.focus(search))
        scouted = jax.tree.map(lambda a, b: jnp.where(kept, a, b), state.scout, recalled)
        return state._replace(search=search, scout=scouted), metrics

    def rebase(self, key: jax.Array, state: State, basis: Any, reported: jax.Array) -> State:
        """Move to a new basis: recentre the search, and forget what only the old one explains."""
        if restart := self.decoding.recentre(key, state.decoding, reported):
            search = self.search.start(key, restart.points, restart.returns)
            scout = state.scout and Scout.at(restart.points[0])
            state = state._replace(search=search, decoding=restart.decoding, scout=scout)
        if self.adviser is None or self.adviser.reads_vectors:
            return state
        # Codes from different matrices cannot be compared, so only NCS's parents carry over.
        surrogate = self.adviser.surrogate
        points = restart.points if restart else state.search.population
        returns = restart.returns if restart else -state.search.fitness
        codes = self.decoding.encode(basis, points)
        parents = Played(codes, returns, -1 - jnp.arange(len(codes)))
        return state._replace(surrogate=surrogate.observe(surrogate.init(key, codes.shape[1]), parents))
