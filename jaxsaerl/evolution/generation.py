"""One generation of PE-SAERL, as pure `ask` and `tell`. Line numbers are Algorithm 1's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.embedding.decoding import Decoding
from jaxsaerl.evolution.adviser import Adviser, Space
from jaxsaerl.evolution.scout import Scout, burden_of_proof, plays
from jaxsaerl.search.base import Draw, Search
from jaxsaerl.search.preselection import preselect
from jaxsaerl.surrogate.base import Played, rank_correlation
from jaxsaerl.surrogate.trust import Record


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

    @property
    def _burden(self) -> int:
        return burden_of_proof(self.search.population)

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
            scout=Scout.at(points[0], self._burden) if self._scouts else None,
        )

    @staticmethod
    def _standing(state: State) -> Record:
        """With no record kept, the surrogate stays as trusted as a new one."""
        return Record.new() if state.record is None else state.record

    def _scout_plays(self, key: jax.Array, state: State) -> jax.Array:
        standing = self._standing(state)
        return plays(key, standing.trust) & ~standing.refuted & (state.generation > 0)

    def _scored(self, state: State, space: Space, points: jax.Array, search: Any) -> Draw:
        if self.adviser is None:
            return Draw(points, points, jnp.zeros(len(points)), search)
        codes = space.codes(points)
        return Draw(points, codes, self.adviser.surrogate.score(state.surrogate, codes), search)

    def _sample(self, key: jax.Array, state: State) -> tuple[jax.Array, Any]:
        points, search = self.search.ask(key, state.search)  # Line 5.
        if self.search.centred:
            return points, search
        return jnp.where(state.generation == 0, self.search.kept(state.search), points), search

    def _with_scout(self, chosen: Draw, state: State, space: Space, playing: jax.Array) -> Draw:
        """Beside a distribution's centre, or in the last place of a kept population."""
        assert state.scout is not None
        pair = jnp.stack([self.search.focus(state.search), state.scout.point])
        scored = self._scored(state, space, pair, None)
        if self._duels:
            points, codes, scores = map(jnp.concatenate, zip(chosen[:3], scored[:3], strict=True))
        else:
            points, codes, scores = (
                held.at[-1].set(jnp.where(playing, new[1], held[-1]))
                for held, new in zip(chosen[:3], scored[:3], strict=True)
            )
        return Draw(points, codes, scores, chosen.search)

    def candidates_of(self, key: jax.Array, state: State, basis: Any) -> jax.Array:
        """The policies [candidates, population, size] among which `ask` will choose."""
        vectors = self._space(basis, state.decoding).vectors
        return jax.lax.map(
            lambda index: vectors(self._sample(jax.random.fold_in(key, index), state)[0]),
            jnp.arange(self.candidates),
        )

    def ask(self, key: jax.Array, state: State, basis: Any, known: Any = None) -> Proposal:
        """Lines 5 to 9. An oracle gives the `known` returns of `candidates_of` as the scores."""
        space, trust = self._space(basis, state.decoding), self._standing(state).trust

        def draw(index: Any) -> Draw:
            scored = self._scored(
                state, space, *self._sample(jax.random.fold_in(key, index), state)
            )
            return scored if known is None else scored._replace(scores=known[index])

        others = jnp.ceil(trust * (self.candidates - 1)).astype(int)
        count = 1 + others if self.candidates > 1 else None
        chosen = preselect(draw, self.search.choose, count)  # Line 8.
        if self._scouts:
            playing = self._scout_plays(jax.random.fold_in(key, self.candidates), state)
            chosen = self._with_scout(chosen, state, space, playing)
        vectors = space.vectors(chosen.points)
        if self._duels:
            vectors = vectors.at[-2:].add(jnp.where(playing, 0, jnp.nan))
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
            search = jax.lax.cond(
                state.generation == 0, lambda: self.search.start(*told), lambda: search
            )
        decoding = self.decoding.observe(state.decoding, proposal.vectors, returns)
        correlation = rank_correlation(draw.scores, returns)
        metrics = self.search.metrics(state.search, search) | {"surrogate_correlation": correlation}
        step = self.search.focus(search) - self.search.focus(state.search)
        state = state._replace(search=search, decoding=decoding)
        if state.record is not None:
            metrics["trust"] = state.record.trust
            state = state._replace(record=state.record.after(correlation, len(returns)))
        if state.scout is not None:
            state, more = self._judge_scout(state, step, returns)
            metrics |= more
        if self.adviser is not None:
            generations = jnp.full(len(returns), state.generation)
            played = Played(draw.codes, returns, generations, outcome.transitions, outcome.context)
            surrogate, scout = self.adviser.learn(
                jax.random.fold_in(key, 1),
                state.surrogate,
                state.scout,
                played,
                self._space(basis, decoding),
                self._standing(state),
            )
            state = state._replace(surrogate=surrogate, scout=scout)
        return state._replace(generation=state.generation + 1), metrics

    def _judge_scout(
        self, state: State, step: jax.Array, returns: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        """The centre moves to a scout that has earned it. A refuted one is recalled."""
        assert state.scout is not None
        search, scout, standing, metrics = state.search, state.scout, self._standing(state), {}
        if self._duels:
            # It shares the search's own step, so that adopting it never undoes real progress.
            centre, own = returns[-2:]
            scout = scout.shifted(step)
            scout, adopted = scout.after_duel(own, centre, standing.trust, self._burden)
            search = jax.lax.cond(
                adopted, self.search.move, lambda same, _: same, search, scout.point
            )
            metrics = {"centre_return": centre, "scout_return": own, "scout_adopted": adopted}
        kept = ~standing.refuted & jnp.isfinite(scout.front).all()
        recalled = Scout.at(self.search.focus(search), self._burden)
        scout = jax.tree.map(lambda a, b: jnp.where(kept, a, b), scout, recalled)
        return state._replace(search=search, scout=scout), metrics

    def rebase(self, key: jax.Array, state: State, basis: Any, reported: jax.Array) -> State:
        """Move to a new basis: recentre the search, and forget what only the old one explains."""
        if restart := self.decoding.recentre(key, state.decoding, reported):
            search = self.search.start(key, restart.points, restart.returns)
            scout = state.scout and Scout.at(restart.points[0], self._burden)
            state = state._replace(search=search, decoding=restart.decoding, scout=scout)
        if self.adviser is None or self.adviser.reads_vectors:
            return state
        # Codes from different matrices cannot be compared, so only NCS's parents carry over.
        surrogate = self.adviser.surrogate
        points = restart.points if restart else state.search.population
        returns = restart.returns if restart else -state.search.fitness
        codes = self.decoding.encode(basis, points)
        parents = Played(codes, returns, -1 - jnp.arange(len(codes)))
        return state._replace(
            surrogate=surrogate.observe(surrogate.init(key, codes.shape[1]), parents)
        )
