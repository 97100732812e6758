"""`saerl`'s population: a steady-state genetic algorithm on codes of last layers.

A member keeps its place while it plays, or is among the best. The other places take new children.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.base import Box, masked
from jaxsaerl.learner.experience import Experience, standardised
from jaxsaerl.learner.learners import Learner
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies.normaliser import Moments, pooled
from jaxsaerl.policies.policy import Context, Policy, Turn
from jaxsaerl.runtime import loops, memory
from jaxsaerl.search.allocation import LEARNER, Owners, margin
from jaxsaerl.search.elite import Candidate
from jaxsaerl.search.head import HeadEmbedding, HeadSpace
from jaxsaerl.search.surrogates import TrackRecord
from jaxsaerl.settings.algorithms import SaerlConfig
from jaxsaerl.surrogate import rank_correlation

# Against a parent's own size. The largest steps are new random policies in all but name.
LEAST_STEP, MOST_STEP = 0.1, 3.0
MEMBERS_A_PARENT = 3


class PopulationState(NamedTuple):
    space: HeadSpace
    moments: Moments | None
    """The normaliser of the anchor, which all members keep."""
    codes: Any
    returns: Moments
    """Of each place's episodes."""
    queue: Any
    """The places that play next: the best parent's, and then the children's."""
    record: TrackRecord
    """Of the critic's rankings."""

    @property
    def begun(self) -> jax.Array:
        return jnp.any(self.space.matrix != 0)

    @property
    def fitness(self) -> jax.Array:
        return jnp.where(self.returns.count > 0, self.returns.mean, jnp.nan)


def mutate(key: jax.Array, parents: jax.Array, children: int, candidates: int) -> jax.Array:
    """Codes [candidates, children, ...]. A child's candidates share a parent and a step size, which
    is uniform in the logarithm. Otherwise a surrogate would always choose the smallest step."""
    keys = jax.random.split(key, 3)
    chosen = jax.random.choice(keys[0], parents, (children,))
    step = LEAST_STEP * (MOST_STEP / LEAST_STEP) ** jax.random.uniform(keys[1], (children, 1, 1))
    size = jnp.maximum(jnp.sqrt(jnp.mean(chosen**2, axis=(1, 2), keepdims=True)), 1)
    # Large steps would otherwise triple a code's size in each generation.
    shrink = jnp.minimum(2 * MOST_STEP / (size * jnp.sqrt(1 + step**2)), 1)
    noise = jax.random.normal(keys[2], (candidates, *chosen.shape))
    return (shrink * chosen)[None] + (shrink * step * size)[None] * noise


@dataclass(frozen=True, eq=False)
class Population:
    policy: Policy
    learner: Learner
    replay: Replay
    config: SaerlConfig

    @cached_property
    def embedding(self) -> HeadEmbedding:
        return HeadEmbedding(self.policy, self.config.code_size, self.config.probes)

    @property
    def parents(self) -> int:
        return max(self.config.population // MEMBERS_A_PARENT, 1)

    @property
    def places(self) -> int:
        """For the children, the parents, the surest member and those in play."""
        return self.config.population + self.parents + self.config.num_envs

    def memory_share(self) -> float:
        config, code = self.config, 4 * math.prod(self.embedding.code_shape)
        scored = (config.candidates + 1) * config.population * config.probes
        outputs = 4 * (self.policy.env.actions.size + 2 * sum(config.critic_hidden or ()))
        return memory.share_of_device(
            {
                "the members: lower --population": 4 * self.places * code,
                "the surrogate: lower --population, --candidates or --probes": scored * outputs
                + config.probes * self.policy.activation_bytes,
            }
        )

    def blank(self) -> PopulationState:
        codes = np.zeros((self.places, *self.embedding.code_shape), np.float32)
        returns = Moments(*np.zeros((3, self.places), np.float32))
        queue = np.arange(self.config.population, dtype=np.int32)
        moments = self.policy.blank_context().moments
        return PopulationState(
            self.embedding.blank(), moments, codes, returns, queue, TrackRecord.new()
        )

    def restart(
        self, key: jax.Array, state: PopulationState, anchor: Candidate, experience: Experience
    ) -> PopulationState:
        """On the hidden layers of `anchor`. If members are to differ from it, their last layers
        start at random, because its own would pull them all towards its local optimum."""
        (probe_key, key), (vector, moments), config = jax.random.split(key), anchor, self.config
        blank = self.blank()._replace(moments=moments, record=state.record)
        continuous = isinstance(self.policy.env.actions, Box)
        if continuous and not (config.inject_actor or config.start_from):
            vector = self.embedding.without_head(vector)
            blank = blank._replace(codes=MOST_STEP * jax.random.normal(key, blank.codes.shape))
        with jax.default_matmul_precision("highest"):
            space = self.embedding.fit(
                vector, self._inputs(blank, self._probes(probe_key, experience))
            )
        return blank._replace(space=space)

    def act(self, state: PopulationState, places: jax.Array, seen: jax.Array) -> jax.Array:
        """Each member's action for its own observation."""
        each = jax.vmap(self.embedding.outputs, (None, 0, 0))
        outputs = each(state.space, state.codes[places], self._inputs(state, seen)[:, None])
        return self.policy.choose(outputs[:, 0], seen, Turn(0, None))

    def tell(self, state: PopulationState, owner: Any, returns: Any) -> PopulationState:
        """With the `returns` of the episodes that ended, which are NaN at other steps. A member
        that failed, with −∞, loses its record, and so ranks last."""
        ended = ~jnp.isnan(returns)
        place = jnp.where(ended & (owner >= 0), owner, self.places).ravel()

        def total(values: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(values, place, self.places)

        failed = total(jnp.isinf(returns).ravel().astype(int)) > 0
        count = total(jnp.ones(len(place)))
        mean = total(returns.ravel()) / jnp.maximum(count, 1)
        variance = total((returns.ravel() - mean[place]) ** 2) / jnp.maximum(count, 1)
        both = jax.tree.map(
            lambda *x: jnp.stack(x, 1), state.returns, Moments(count, mean, variance)
        )
        known = jax.tree.map(lambda x: jnp.where(failed, 0, x), jax.vmap(pooled)(both))
        return state._replace(returns=known)

    def ask(
        self,
        key: jax.Array,
        state: PopulationState,
        weights: Any,
        experience: Experience,
        playing: Any,
        least_variance: Any,
    ) -> tuple[PopulationState, jax.Array]:
        """With new children, but not in the places that are `playing`. Each is the critic's choice
        among more candidates, the better it has ranked the members. Also gives that correlation."""
        config, (tie_key, probe_key, key) = self.config, jax.random.split(key, 3)
        # Ties go by chance, so that the search crosses plateaus. NaN is last.
        order = jnp.lexsort((jax.random.uniform(tie_key, (self.places,)), -state.fitness))
        parents, children = order[: self.parents], config.population - 1
        drawn = mutate(key, state.codes[parents], children, config.candidates)
        chosen, correlation, record = drawn[0], jnp.float32(jnp.nan), state.record
        if config.candidates > 1:
            codes = jnp.concatenate([state.codes[order[: children + 1]], *drawn])
            known, scores = jnp.split(
                self._scores(probe_key, state, weights, experience, codes), [children + 1]
            )
            correlation = rank_correlation(known, state.fitness[order[: children + 1]])
            record = loops.choose(jnp.isnan(correlation), record, record.after(correlation))
            trust = record.trust if config.trust else 1
            heard = jnp.arange(config.candidates) <= trust * (config.candidates - 1)
            scores = jnp.where(heard[:, None], scores.reshape(-1, children), -jnp.inf)
            chosen = drawn[scores.argmax(axis=0), jnp.arange(children)]

        surest = self.bounds(state, least_variance).argmax()
        kept = jnp.concatenate([parents, surest[None], jnp.maximum(playing, LEARNER)])
        worst_first = order[::-1]
        taken = jnp.zeros(self.places + 1, bool).at[kept].set(True)[worst_first]  # −1 is spare.
        places = worst_first[jnp.flatnonzero(~taken, size=children)]
        return state._replace(
            codes=state.codes.at[places].set(chosen),
            returns=jax.tree.map(lambda x: x.at[places].set(0), state.returns),
            queue=jnp.append(order[0], places),
            record=record,
        ), correlation

    def needs_replay(self, state: PopulationState, owners: Owners) -> jax.Array:
        """Whether the best parent leads by too few episodes to be the run's policy."""
        count = state.returns.count[state.queue[0]]
        return (
            (count > 0) & (count < self.config.episodes) & (owners.current != state.queue[0]).all()
        )

    def surest(self, state: PopulationState, least_variance: Any) -> tuple[Candidate, Any, Any]:
        """The member with the highest lower bound, its mean return, and that bound."""
        bounds = self.bounds(state, least_variance)
        place = bounds.argmax()
        vector = self.embedding.decode(state.space, state.codes[place])
        return Candidate(vector, state.moments), state.fitness[place], bounds[place]

    def bounds(self, state: PopulationState, least_variance: Any) -> jax.Array:
        """What each member's mean return surely exceeds. A few episodes can agree by luck, so the
        learner's variance serves as the least."""
        count, mean, variance = state.returns
        bounds = mean - margin(Moments(count, mean, jnp.maximum(variance, least_variance)))
        return jnp.where(count >= self.config.episodes, bounds, -jnp.inf)

    def _scores(
        self,
        key: jax.Array,
        state: PopulationState,
        weights: Any,
        experience: Experience,
        codes: jax.Array,
    ) -> jax.Array:
        """The critic's mean Q(s, π(s)) over stored states."""
        probes = self._probes(key, experience)
        inputs, allowed = self._inputs(state, probes), self.policy.env.allowed(probes)
        seen = standardised(self.policy, experience.context, probes)

        def score(code: jax.Array) -> jax.Array:
            outputs = masked(self.embedding.outputs(state.space, code, inputs), allowed)
            return self.learner.value(weights, seen, outputs)

        return jax.vmap(score)(codes)

    def _probes(self, key: jax.Array, experience: Experience) -> jax.Array:
        return self.replay.observations(key, experience.store, self.config.probes)

    def _inputs(self, state: PopulationState, seen: jax.Array) -> jax.Array:
        return standardised(self.policy, Context(state.moments, None), seen)
