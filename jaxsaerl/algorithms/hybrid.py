"""`saerl`: each episode belongs to a learner or to a member of a population, and all teach the
learner. That is `sac` or `dqn`, whose critic is the population's surrogate.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, Source, key_for, step_metrics
from jaxsaerl.algorithms.off_policy import Dqn, Explorer, OffPolicy, OffPolicyState, Sac
from jaxsaerl.base.arrays import where
from jaxsaerl.envs.base import Box, Environment
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout.base import Collector, Steps, Stream
from jaxsaerl.runtime import compilation, loops
from jaxsaerl.search import allocation
from jaxsaerl.search.allocation import LEARNER, Owners, Standing
from jaxsaerl.search.elite import Candidate
from jaxsaerl.search.population import Population, PopulationState
from jaxsaerl.settings.algorithms import SaerlConfig
from jaxsaerl.settings.learner import standard_population

_RESTART, _ASK = range(2)


class Scored(NamedTuple):
    """A policy, and what its training episodes say of it."""

    policy: Candidate
    mean: Any = np.float32(np.nan)
    bound: Any = np.float32(-np.inf)
    """What `mean` surely exceeds."""
    evolved: Any = np.False_


class SaerlState(NamedTuple):
    learning: OffPolicyState
    owners: Owners
    population: PopulationState
    standing: Standing
    peak: Scored
    """The learner's policy when its returns were at their best."""
    elite: Scored
    """The run's policy."""


class Saerl(Algorithm[SaerlState]):
    Config = SaerlConfig
    config: SaerlConfig
    long_steps = True

    def update(self, inner: SaerlState, inputs: Inputs) -> tuple[SaerlState, Metrics]:
        learner, collector = self.learning, inputs.collector
        share = self._share(inner.standing, inner.population)  # The one rule.
        rewards = learner.fitted_rewards(inner.learning.experience)
        first = inner.learning, learner.explorer(inner.learning), inner.owners
        (learning, _, owners), rounds = collector.repeat(
            self._round, learner.rounds, first, inner.population, share, rewards
        )
        # Only real returns reach the search. The critic then chooses its next members.
        state = inner._replace(learning=learning, owners=owners)
        state, metrics = self._generation(collector.seed, inputs.step, state, *rounds)
        metrics |= learner.totals(rewards) | {"population_share": share}
        return state._replace(learning=learning), metrics

    def _round(self, collector: Collector, carry: tuple, *fixed: Any) -> tuple[tuple, tuple]:
        """A few steps, each by the policy that owns its episode. All of them teach the learner."""
        (state, explorer, owners), (population, share, rewards) = carry, fixed
        act = partial(self._act, collector.seed, explorer, population, owners)
        state, played = self.learning.collect(state, collector, act, owners.stalled)
        owners, stored, learns, returns = self._redraw(owners, played, population.queue, share)
        played = played._replace(transitions=played.transitions._replace(live=stored))
        state, explorer, metrics = self.learning.learn(state, collector, played, rewards, learns)
        return (state, explorer, owners), (metrics, played.extras, returns)

    @compilation.method(compilation.BRIEF)
    def _share(self, standing: Standing, population: PopulationState) -> jax.Array:
        share: Any = self.config.population_share
        if share is None:
            proven = self.population.bounds(population, standing.recent.variance).max()
            share = allocation.population_share(standing, proven)
        return jnp.float32(share) * population.begun

    @compilation.method(compilation.ONE_CORE_WITH_BARRIERS)
    def _act(
        self, seed: Any, explorer: Explorer, members: PopulationState, owners: Owners, *now: Any
    ) -> tuple:
        """Each episode's action, and its owner."""
        t, seen, ages = now
        own, owner = self.learning.explore(seed, explorer, *now)[0], owners.at(t, ages)

        def mixed() -> jax.Array:
            return where(owner < 0, own, self.population.act(members, owner, seen))

        return loops.if_any(owner >= 0, mixed, own), owner

    @compilation.method(compilation.ONE_CORE)
    def _redraw(self, owners: Owners, played: Steps, queue: jax.Array, share: Any) -> tuple:
        """Also the steps to store, whether the learner played, which earns it its updates, and the
        returns, with −∞ where a member's episode blew up."""
        own, live = played.extras < 0, played.transitions.live
        owners = owners.after(played, self.stall_steps, share).redrawn(queue, share)
        returns = jnp.where(live | own, played.returns, -jnp.inf)
        return owners, live & (own | self.config.share_replay), own.any(), returns

    @compilation.method(compilation.BRIEF)
    def _generation(
        self, seed: Any, step: Any, state: SaerlState, learnt: Metrics, owner: Any, returns: Any
    ) -> tuple[SaerlState, Metrics]:
        """After episodes of these `owner`s gave `returns`. The learner's state is left out of the
        result, which would copy its replay buffer."""
        key, search = partial(key_for, seed, Stream.SEARCH, index=step), self.population
        learning, owners, population, before, peak, _ = state
        population = told = search.tell(population, owner, returns)
        standing = before.after(owner, returns, self.env.frames_per_step)
        actor = self._actor(learning)
        peak, elite = self._choose(actor, population, standing, peak)

        ready = (standing.learner_frames >= self.config.random_frames) & ~jnp.isnan(standing.first)
        improved = self.config.inject_actor & (peak.bound > state.peak.bound) & ~elite.evolved
        restarts = ready & (improved | ~population.begun)
        restart = partial(search.restart, key(_RESTART), population, actor, learning.experience)
        population = loops.when(restarts, restart, population)
        owners = loops.choose(restarts, owners.without_members(), owners)

        news = restarts | (told.returns.count != state.population.returns.count).any()
        news |= jnp.isinf(returns).any()
        known = learning.learner, learning.experience, owners.current, standing.recent.variance
        ask = partial(search.ask, key(_ASK), population, *known)
        population, correlation = loops.when(news, ask, (population, jnp.float32(jnp.nan)))
        owners = owners._replace(turns=owners.turns * ~search.needs_replay(population, owners))

        metrics = step_metrics(learnt, jnp.where(owner == LEARNER, returns, jnp.nan))
        return SaerlState(None, owners, population, standing, peak, elite), metrics | {  # type: ignore[arg-type]
            "turn": jnp.mean(owner >= 0) > 0.5,
            "learner_frames": standing.learner_frames,
            "population_frames": standing.population_frames,
            "returns": told.fitness[told.queue],
            "centre_return": jnp.nanmax(told.fitness),
            "validation_return": elite.mean,
            "elite_from": elite.evolved,
            "surrogate_correlation": correlation,
            "trust": population.record.trust,
        }

    def _choose(
        self, actor: Candidate, members: PopulationState, standing: Standing, peak: Scored
    ) -> tuple[Scored, Scored]:
        """The new peak, and the elite: the learner's latest policy, unless that peak or a member is
        surely better."""
        recent, sound = standing.recent, jnp.isfinite(actor.vector).all()
        mean, margin = jnp.where(recent.count > 0, recent.mean, jnp.nan), allocation.margin(recent)
        latest = Scored(actor, mean, mean - margin)
        # Until then its returns are mostly those of random play, and not its own.
        trained = standing.learner_frames >= 2 * self.config.random_frames
        peak = loops.choose(sound & trained & (latest.bound > peak.bound), latest, peak)
        member = Scored(*self.population.surest(members, recent.variance), np.True_)
        other = loops.choose(member.bound > peak.bound, member, peak)
        beaten = other.bound > jnp.where(sound, mean + margin, -jnp.inf)
        return peak, loops.choose(beaten, other, latest)

    def _actor(self, learning: OffPolicyState) -> Candidate:
        vector, context = self.learning.policy_of(learning)
        return Candidate(vector, context.moments)

    def policy_of(self, inner: SaerlState) -> tuple[Any, Context]:
        vector, moments = inner.elite.policy
        return vector, Context(moments, None)

    def logged(self, metrics: Metrics) -> Metrics:
        return (
            metrics
            | {x: "population" if metrics[x] else "learner" for x in ("turn", "elite_from")}
            | {x: int(metrics[x]) for x in ("learner_frames", "population_frames")}
            | {"population_share": round(metrics["population_share"], 6)}
        )

    @classmethod
    def resolve(cls, config: SaerlConfig, env: Environment) -> SaerlConfig:
        pictures = len(env.observation_shape) == 3
        config = config.filled(standard_population(config, pictures, env.screen))
        if not isinstance(env.actions, Box):
            config = replace(config, critic_hidden=None)  # Which says that `dqn` learns.
        return _learning_for(env).resolve(config, env)

    def setup(self) -> None:
        config, env = self.config, self.env
        self.learning = _learning_for(env)(env, replace(config, validation_episodes=0))
        self.population = Population(
            self.policy, self.learning.learner, self.learning.replay, config
        )
        self.memory_share = self.learning.memory_share + self.population.memory_share()

    def start(self, inputs: Inputs) -> SaerlState:
        return self._beginning(self.learning.start(inputs))

    def start_from(self, inputs: Inputs, source: Source) -> SaerlState:
        return self._beginning(self.learning.start_from(inputs, source))

    def _beginning(self, learning: OffPolicyState) -> SaerlState:
        first = Scored(compilation.staged(self._actor)(self.learning.without_bulk(learning)))
        owners, population = Owners.none(self.config.num_envs), self.population.blank()
        return SaerlState(learning, owners, population, Standing(), first, first)

    def without_bulk(self, inner: SaerlState) -> SaerlState:
        return inner._replace(learning=self.learning.without_bulk(inner.learning))


def _learning_for(env: Environment) -> type[OffPolicy]:
    return Sac if isinstance(env.actions, Box) else Dqn
