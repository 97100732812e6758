"""`saerl`'s population: last layers on shared hidden ones, which the critic may pre-select."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.base.arrays import where
from jaxsaerl.evolution.elite import Candidate
from jaxsaerl.learner.experience import Experience, standardised
from jaxsaerl.learner.learners import Learner
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.policies.policy import Context
from jaxsaerl.runtime import compilation
from jaxsaerl.search import head
from jaxsaerl.search.head import HeadEmbedding, HeadSpace
from jaxsaerl.search.strategies import beats


class PopulationState(NamedTuple):
    space: HeadSpace
    moments: Moments | None
    """The normaliser of the anchor, which all members keep."""
    parents: jax.Array
    """Codes, the best first."""


class Members(NamedTuple):
    codes: jax.Array
    vectors: jax.Array
    scores: jax.Array
    """The critic's."""
    step_size: jax.Array


@dataclass(frozen=True, eq=False)
class Population:
    embedding: HeadEmbedding
    learner: Learner
    replay: Replay
    size: int

    def blank(self) -> PopulationState:
        parents = jnp.zeros((head.parent_count(self.size), *self.embedding.code_shape))
        moments = self.embedding.policy.blank_context().moments
        return PopulationState(self.embedding.blank(), moments, parents)

    def _probes(self, key: jax.Array, experience: Experience) -> jax.Array:
        return self.replay.observations(key, experience.store, self.embedding.probes)

    @compilation.method()
    def around(self, key: jax.Array, anchor: Candidate, experience: Experience) -> PopulationState:
        """Inject a policy: it becomes every parent, and lends its hidden layers to all."""
        context, probes = Context(anchor.moments, None), self._probes(key, experience)
        inputs = standardised(self.embedding.policy, context, probes)
        with jax.default_matmul_precision("highest"):
            space = self.embedding.fit(anchor.vector, inputs)
        return PopulationState(space, anchor.moments, self.blank().parents)

    @compilation.method()
    def apart(self, key: jax.Array, lender: Candidate, experience: Experience) -> PopulationState:
        """Random last layers on `lender`'s hidden ones. Its own last layer would pull every member
        towards its local optimum."""
        probe_key, key = jax.random.split(key)
        anchor = lender._replace(vector=self.embedding.without_head(lender.vector))
        state = self.around(probe_key, anchor, experience)
        # Not 0: on a body that is paid for standing still, that would lead a rising learner.
        return state._replace(parents=jax.random.normal(key, state.parents.shape))

    @compilation.method()
    def ask(
        self,
        key: jax.Array,
        state: PopulationState,
        learner: Any,
        experience: Experience,
        candidates: jax.Array,
        first: jax.Array,
    ) -> Members:
        """The best parent, and children that are each the critic's choice among `candidates`."""
        policy, (probe_key, step_key, key) = self.embedding.policy, jax.random.split(key, 3)
        probes = self._probes(probe_key, experience)
        inputs = standardised(policy, experience.context, probes)
        steps = head.step_sizes(step_key, self.size - 1, first)

        def score(code: jax.Array) -> jax.Array:
            vector = self.embedding.decode(state.space, code)
            outputs = policy.preferences(vector, Context(state.moments, None), probes)
            return self.learner.value(learner, inputs, outputs)

        def preselect(index: jax.Array, held: tuple[jax.Array, jax.Array]) -> tuple:
            children = head.mutate(jax.random.fold_in(key, index), state.parents, steps)
            codes = jnp.concatenate([state.parents[:1], children])
            scores = policy.each(score, codes)
            better = beats(scores, held[1])
            return where(better, codes, held[0]), where(better, scores, held[1])

        unscored = jnp.zeros((self.size, *self.embedding.code_shape)), jnp.full(self.size, jnp.nan)
        codes, scores = jax.lax.fori_loop(0, candidates, preselect, unscored)
        vectors = jax.vmap(self.embedding.decode, (None, 0))(state.space, codes)
        return Members(codes, vectors, scores, steps.mean())

    @compilation.method()
    def tell(self, state: PopulationState, codes: jax.Array, fitness: jax.Array) -> PopulationState:
        return state._replace(parents=head.survivors(codes, fitness))
