"""Two optional parts of PE-SAERL: a critic that learns between generations, and an RL actor.

The surrogate moves the actor, and the search never sees how. The actor is injected only if it plays
as well as the search's own centre from the same start, so a wrong surrogate costs little.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxsaerl.algorithms.generation import Known, Metrics, Outcome, PeSaerl, PeSaerlState, Proposal
from jaxsaerl.embedding import Basis
from jaxsaerl.learner.critic import CriticState
from jaxsaerl.search.critic import CriticSurrogate
from jaxsaerl.search.embeddings import Space
from jaxsaerl.search.rl_actor import ActorTraining, RlActor, burden_of_proof, plays
from jaxsaerl.search.strategies import Draw

# A critic that is refuted goes on learning at this share of its rate, to earn trust back.
_LEAST_EFFORT = 0.125
# The critic's updates for each of the actor's, so that values settle before they are used.
_ACTOR_DELAY = 2


@dataclass(frozen=True, eq=False)
class Guided(PeSaerl):
    critic: CriticSurrogate | None
    """The surrogate, if it is the critic."""
    training: ActorTraining | None
    """How the actor is moved, if there is one."""

    def ask(
        self, key: jax.Array, state: PeSaerlState, basis: Basis | None, known: Known = None
    ) -> Proposal:
        """The centre and the actor follow the population. In a kept population, which has no
        centre, the actor takes the last place."""
        proposal = super().ask(key, state, basis, known)
        if state.actor is None:
            return proposal
        standing, space = state.surrogate.standing, self.space(state, basis)
        playing = plays(jax.random.fold_in(key, self.surrogate.candidates), standing.trust)
        playing &= ~standing.refuted & (state.generation > 0)
        pair = jnp.stack([self.search.focus(state.search), state.actor.point])
        codes = space.codes(pair)
        extra = space.vectors(pair), pair, codes, self.surrogate.score(state.surrogate, codes)

        def joined(held: jax.Array, new: jax.Array) -> jax.Array:
            if self.search.centred:
                return jnp.concatenate([held, new])
            return held.at[-1].set(jnp.where(playing, new[1], held[-1]))

        vectors, points, codes, scores = map(joined, (proposal.vectors, *proposal.draw[:3]), extra)
        mask = (jnp.arange(len(vectors)) < self.search.population) | playing
        return Proposal(vectors, Draw(points, codes, scores, proposal.draw.search), mask)

    def tell(
        self,
        key: jax.Array,
        state: PeSaerlState,
        basis: Basis | None,
        proposal: Proposal,
        outcome: Outcome,
    ) -> tuple[PeSaerlState, Metrics]:
        after, metrics = super().tell(key, state, basis, proposal, outcome)
        fit_key, sample_key = jax.random.split(jax.random.fold_in(key, 1))
        space = self.space(after, basis)
        if self.training and self.search.centred:
            after, gate = self._inject_if_better(state, after, *outcome.fitness[-2:])
            metrics |= gate
        if self.training:
            after = self._reset_if_refuted(after)
        if self.critic:
            best = proposal.draw.codes[outcome.fitness.argmax()]
            after = self._fit(fit_key, state, after, space, best)
        if self.training and self.training.generations:
            after = self._search_on_scores(sample_key, after, space)
        return after, metrics

    def _inject_if_better(
        self, before: PeSaerlState, state: PeSaerlState, centre: jax.Array, own: jax.Array
    ) -> tuple[PeSaerlState, Metrics]:
        """Given the returns of the `centre` and the actor's `own`."""
        assert state.actor
        # The actor shares the search's own step, so that injecting it never undoes real progress.
        actor = state.actor.shifted(
            self.search.focus(state.search) - self.search.focus(before.search)
        )
        actor, wins = actor.compared(own, centre, state.surrogate.standing.trust, self._burden)
        search = jax.lax.cond(wins, self.search.inject, lambda x, _: x, state.search, actor.point)
        metrics = {"centre_return": centre, "scout_return": own, "scout_adopted": wins}
        return state._replace(search=search, actor=actor), metrics

    def _reset_if_refuted(self, state: PeSaerlState) -> PeSaerlState:
        assert state.actor
        kept = ~state.surrogate.standing.refuted & jnp.isfinite(state.actor.front).all()
        new = RlActor.at(self.search.focus(state.search), self._burden)
        return state._replace(
            actor=jax.tree.map(lambda a, b: jnp.where(kept, a, b), state.actor, new)
        )

    def _fit(
        self,
        key: jax.Array,
        before: PeSaerlState,
        state: PeSaerlState,
        space: Space,
        best: jax.Array,
    ) -> PeSaerlState:
        """Update the critic, with the actor's gradient steps in between. The target policy is the
        actor, or else the generation's `best`."""
        critic, model, training = self.critic, state.surrogate.model, self.training
        assert critic

        def vector_of(point: jax.Array) -> jax.Array:
            return space.vectors(point[None])[0]

        def update(index: jax.Array, carry: tuple[CriticState, RlActor | None]) -> tuple:
            weights, actor = carry
            keys = jax.random.split(jax.random.fold_in(key, index), _ACTOR_DELAY + 1)
            target = best if actor is None else vector_of(actor.point)

            def fit(step: jax.Array, weights: CriticState) -> CriticState:
                return critic.fit(keys[step], model._replace(critic=weights), target)

            weights = jax.lax.fori_loop(0, _ACTOR_DELAY, fit, weights)
            if actor and training and training.follow_gradient:
                vector, pull_back = jax.vjp(vector_of, actor.front)
                gradient = critic.gradient(keys[-1], model._replace(critic=weights), vector)
                actor = training.follow(actor, *pull_back(gradient))
            return weights, actor

        due = critic.updates_due(before.surrogate.model.experience.steps, model.experience.steps)
        due *= jnp.where(state.surrogate.standing.refuted, _LEAST_EFFORT, 1)
        rounds = jnp.floor(due / _ACTOR_DELAY + jax.random.uniform(key)).astype(int)
        weights, actor = jax.lax.fori_loop(0, rounds, update, (model.critic, state.actor))
        surrogate = state.surrogate._replace(model=model._replace(critic=weights))
        return state._replace(surrogate=surrogate, actor=actor)

    def _search_on_scores(self, key: jax.Array, state: PeSaerlState, space: Space) -> PeSaerlState:
        """Move the actor by generations that only the surrogate scores."""
        assert self.training and state.actor

        def score(points: jax.Array) -> jax.Array:
            return self.surrogate.score(state.surrogate, space.codes(points))

        count = jnp.ceil(state.surrogate.standing.trust * self.training.generations).astype(int)
        return state._replace(actor=self.training.sample(key, state.actor, score, count))

    @property
    def _burden(self) -> int:
        return burden_of_proof(self.search.population)

    def init(self, key: jax.Array, vectors: jax.Array) -> PeSaerlState:
        first = self.decoding.init(key, vectors)[0][0]
        actor = RlActor.at(first, self._burden) if self.training else None
        return super().init(key, vectors)._replace(actor=actor)

    def rebase(
        self, key: jax.Array, state: PeSaerlState, basis: Basis | None, reported: jax.Array
    ) -> PeSaerlState:
        """The actor starts again at the new anchor, whose code is 0."""
        actor = state.actor and RlActor.at(jnp.zeros_like(state.actor.point), self._burden)
        return super().rebase(key, state, basis, reported)._replace(actor=actor)
