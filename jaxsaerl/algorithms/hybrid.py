"""`saerl`: a learner and a population share one replay buffer, and take turns at the frames.

The learner is `sac` or `dqn`. The population evolves only last layers. The elite is the best
policy that either has shown in validation. It is the run's policy if the learner's latest is worse.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, Source
from jaxsaerl.algorithms.off_policy import Dqn, OffPolicy, OffPolicyState, Sac
from jaxsaerl.envs.base import Box, Environment
from jaxsaerl.evolution import allocation, validation
from jaxsaerl.evolution.allocation import NextValidation, Standing
from jaxsaerl.evolution.elite import Candidate
from jaxsaerl.evolution.footprint import kept_steps, population_in_memory
from jaxsaerl.evolution.population import Population, PopulationState
from jaxsaerl.evolution.validation import Challenge, Trend, Validated
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout.base import Episodes, Request, Stream
from jaxsaerl.runtime import hosts, loops
from jaxsaerl.search.head import HeadEmbedding
from jaxsaerl.search.surrogates import TrackRecord
from jaxsaerl.settings.algorithms import SaerlConfig
from jaxsaerl.settings.learner import standard_population
from jaxsaerl.surrogate import rank_correlation

_INJECT, _ASK = range(2)


class SaerlState(NamedTuple):
    learning: OffPolicyState
    population: PopulationState
    elite: Validated
    evolved: Any
    """Whether the elite came from the population."""
    trend: Trend
    """Of the learner's actor."""
    standing: Standing
    next_validation: NextValidation
    record: TrackRecord
    """Of the critic's rankings."""


class Saerl(Algorithm[SaerlState]):
    Config = SaerlConfig
    config: SaerlConfig
    # From the host each kind of turn is a program of its own, which compiles sooner.
    compiles_whole = False
    validates = True

    def update(self, inner: SaerlState, inputs: Inputs) -> tuple[SaerlState, Metrics]:
        standing, share = inner.standing, self._share(inner)
        # Random play comes first, and earns the population nothing.
        begun = standing.learner_frames >= max(self.config.random_frames, 1)
        evolves = hosts.agreed(begun & (share > 0) & (standing.credit >= 0))

        turn = inner, self._unmeasured
        turn = loops.when(evolves, partial(self._generation, *turn, inputs), turn)
        turn = loops.when(~evolves, partial(self._learn, *turn, inputs), turn)
        due = turn[0].next_validation.reached(turn[0].standing)
        state, metrics = loops.when(due, partial(self._validate_actor, *turn, inputs, share), turn)

        credit = standing.credit + (share * begun - evolves) * metrics["frames"]
        return state._replace(standing=state.standing._replace(credit=credit)), metrics | {
            "turn": evolves,
            "validation_return": state.elite.mean,
            "elite_from": state.evolved,
            "learner_frames": state.standing.learner_frames,
            "population_frames": state.standing.population_frames,
            "population_share": share,
            "trust": state.record.trust,
        }

    def _share(self, state: SaerlState) -> Any:
        if self.config.population_share is not None:
            return jnp.float32(self.config.population_share)
        standing, elite = state.standing, state.elite
        share = allocation.population_share(standing, elite, self._patience, self._least_share)
        return jnp.maximum(share, allocation.plateau_share(standing)) if self._continuous else share

    def _learn(
        self, state: SaerlState, blank: Metrics, inputs: Inputs
    ) -> tuple[SaerlState, Metrics]:
        learning, metrics = self.learning.update_alone(state.learning, inputs.collector)
        frames, episodes, mean = (metrics[name] for name in ("frames", "episodes", "return_mean"))
        margin = allocation.ATARI_MARGIN * self.env.screen
        state = state._replace(
            learning=learning,
            trend=state.trend.after(episodes, mean),
            standing=allocation.after_learning(state.standing, frames, episodes, mean, margin),
        )
        if not self.config.start_from:  # The population may begin before any validation.
            unproven = state.elite._replace(policy=self._actor(learning))
            state = state._replace(
                elite=loops.choose(jnp.isnan(state.elite.mean), unproven, state.elite)
            )
        first = np.arange(self.config.population) == 0  # The learner counts as one member.
        return state, blank | metrics | {
            "returns": jnp.where(first, mean, np.nan),
            "return_max": mean,
            "member_frames": first * jnp.uint32(frames),
        }

    def _validate_actor(
        self, state: SaerlState, metrics: Metrics, inputs: Inputs, share: Any
    ) -> tuple[SaerlState, Metrics]:
        """These frames take the place of the learner's own, so they earn updates as those do."""
        actor, started = self._actor(state.learning), bool(self.config.start_from)
        result = self._challenge(state, inputs, actor, -np.inf, started)
        evolved = state.evolved & ~result.won
        standing = allocation.after_validation(state.standing, result.frames, result.score, evolved)
        if self.env.screen:
            standing = allocation.compared(standing, result.score, result.elite.mean, evolved)
        state = state._replace(
            learning=self.learning.with_updates(result.carry, inputs.collector.seed, result.frames),
            elite=result.elite,
            evolved=evolved,
            trend=state.trend._replace(estimate=result.score),
            standing=standing,
            next_validation=self._next_validation(standing, result._replace(carry=None), share),
        )
        return state, metrics | {
            "frames": jnp.uint32(metrics["frames"]) + result.frames,
            "scout_return": result.score,
            "scout_adopted": result.won,
        }

    def _next_validation(self, now: Standing, result: Challenge, share: Any) -> NextValidation:
        own, both = now.learner_frames, now.learner_frames + now.population_frames
        left = float(self.config.schedule_frames) - both
        if self._continuous:
            least = allocation.gap_after_a_rise(now, left, result.frames)
        else:
            least = jnp.where(share > 0, 0, allocation.gap_alone(now, left, self.env.screen))
        gap = validation.frames_until_next(result, left, self._validation.transitions, least)
        return NextValidation(own, own + gap, both + validation.frames_until_last(result, left))

    def _generation(
        self, state: SaerlState, blank: Metrics, inputs: Inputs
    ) -> tuple[SaerlState, Metrics]:
        (learner, experience, *_), elite = state.learning, state.elite
        begins = state.standing.population_frames == 0
        # The actor is injected only while it holds the elite's place.
        start = self.population.apart if self._starts_apart else self.population.around
        population = loops.when(
            begins | (self.config.inject_actor & ~state.evolved),
            lambda: start(inputs.key(_INJECT), elite.policy, experience),
            state.population,
        )
        trust = state.record.trust if self.config.trust else 1.0
        candidates = 1 + jnp.ceil(trust * (self.config.candidates - 1)).astype(int)
        first = begins & (not self.config.start_from)
        members = self.population.ask(
            inputs.key(_ASK), population, learner, experience, candidates, first
        )
        threshold, context = self._threshold(state.standing), Context(population.moments, None)
        played = inputs.collector.episodes(self._members, members.vectors, context, inputs.step)
        state = state._replace(learning=self._stored(state.learning, played, threshold))
        fitness, ranked, best, correlation = _ranking(played.returns, members.scores)

        def challenged() -> tuple[SaerlState, Any]:
            challenger = Candidate(members.vectors[best], population.moments)
            result = self._challenge(state, inputs, challenger, threshold)
            evolved = state.evolved | (result.won & ((best > 0) | self._starts_apart))
            after = state._replace(learning=result.carry, elite=result.elite, evolved=evolved)
            return after, result.frames

        new = (best > 0) | first  # The first member is the best parent, which has had its chance.
        promising = new & ~(ranked <= elite.mean - elite.spread)
        state, spent = loops.when(promising, challenged, (state, np.uint32(0)))
        frames, standing = spent + self.frames_of(played), state.standing
        return state._replace(
            learning=self.learning.skipped(state.learning, frames),
            population=self.population.tell(population, members.codes, fitness),
            standing=standing._replace(
                population_frames=standing.population_frames + jnp.float32(frames)
            ),
            record=state.record.after(correlation, len(fitness)),
        ), blank | {
            "frames": frames,
            "episodes": played.returns.size,
            "returns": fitness,
            "return_mean": jnp.nanmean(fitness),
            "return_max": ranked,
            "centre_return": fitness[0],
            "failed_members": jnp.isnan(fitness).sum(),
            "member_frames": played.steps.sum(axis=1) * self.env.frames_per_step,
            "step_size": members.step_size,
            "surrogate_correlation": correlation,
        }

    def _threshold(self, standing: Standing) -> Any:
        """The return that a member must beat for its steps to be stored. Worse play than its own
        has shown no gain for `sac`."""
        if not self.config.share_replay:
            return np.inf
        return jnp.fmax(standing.level, -np.inf) if self._continuous else -np.inf

    def _stored(self, learning: OffPolicyState, played: Episodes, threshold: Any) -> OffPolicyState:
        if played.transitions is None:
            return learning
        kept = played.returns.mean(axis=1) > threshold
        store = partial(self.learning.with_episodes, learning, played, kept)
        return loops.when(kept.any(), store, learning)

    def _challenge(
        self,
        state: SaerlState,
        inputs: Inputs,
        challenger: Candidate,
        threshold: Any,
        started: bool = False,
    ) -> Challenge:
        """Its `carry` is the learner's state, with the episodes above `threshold` stored."""

        def play(policy: Candidate, round_: Any, learning: OffPolicyState) -> tuple:
            context = Context(policy.moments, None)
            played = inputs.collector.episodes(
                self._validation, policy.vector[None], context, round_
            )
            learning = self._stored(learning, played, threshold)
            return played.returns[0], self.frames_of(played), learning

        return validation.challenge(state.elite, challenger, play, state.learning, started)

    def _actor(self, learning: OffPolicyState) -> Candidate:
        vector, context = self.learning.policy_of(learning)
        return Candidate(vector, context.moments)

    @property
    def _unmeasured(self) -> Metrics:
        """What a turn gives where it has nothing to say, so that all have the same metrics."""
        names = ["centre_return", "scout_return", "step_size", "surrogate_correlation"]
        names += ["critic_loss", "return_mean", "return_max"]
        names += ["entropy", "temperature"] * self._continuous
        return dict.fromkeys(names, np.float32(np.nan)) | {
            "frames": np.uint32(0),
            "episodes": np.int32(0),
            "returns": np.zeros(self.config.population, np.float32),
            "member_frames": np.zeros(self.config.population, np.uint32),
            "failed_members": np.int32(0),
            "scout_adopted": np.False_,
            "reward_model": np.False_,
        }

    def logged(self, metrics: Metrics) -> Metrics:
        members = None if metrics["turn"] else 1
        return (
            metrics
            | {x: "population" if metrics[x] else "learner" for x in ("turn", "elite_from")}
            | {x: int(metrics[x]) for x in ("learner_frames", "population_frames")}
            | {x: metrics[x][:members] for x in ("returns", "member_frames")}
            | {"population_share": round(metrics["population_share"], 6)}
        )

    @classmethod
    def resolve(cls, config: SaerlConfig, env: Environment) -> SaerlConfig:
        discrete, pictures = not isinstance(env.actions, Box), len(env.observation_shape) == 3
        standard = standard_population(config, discrete, pictures, env.screen, env.max_steps)
        standard |= {"critic_hidden": None} if discrete else {}  # Which says that `dqn` learns.
        return _learning_for(env).resolve(replace(config, **standard), env)

    def setup(self) -> None:
        config, env = self.config, self.env
        self.learning = _learning_for(env)(env, replace(config, validation_episodes=0))
        embedding = HeadEmbedding(self.policy, config.code_size, config.probes)
        embedding.blank()  # Refuses a network without a last layer.
        self.population = Population(
            embedding, self.learning.learner, self.learning.replay, config.population
        )
        chunk, share = population_in_memory(config, self.policy)
        self.config = replace(config, chunk=chunk)
        self.memory_share = self.learning.memory_share + share
        self._members = Request(
            actor=self.policy,
            members=config.population,
            episodes=config.episodes,
            chunk=chunk,
            stall_steps=self.stall_steps,
            transitions=True,
            kept_steps=kept_steps(env),
        )
        continuous = self._continuous = isinstance(env.actions, Box)
        # Greedy episodes from the same starts repeat each other, and `dqn` learns worse with them.
        self._validation = replace(
            self._members,
            stream=Stream.VALIDATION,
            members=1,
            episodes=validation.round_shape(config.validation_episodes)[1],
            chunk=None,
            transitions=continuous,
        )
        explores = 0.0 if continuous else config.exploration_fraction
        self._patience = explores * float(config.schedule_frames)
        # A population that restarts from the actor would lose all it finds to a rising learner.
        self._least_share = 0.0 if config.inject_actor else allocation.LEAST_SHARE
        # Under an argmax, mutations are scaled to the actor's outputs, so they outweigh those.
        self._starts_apart = continuous and not (config.inject_actor or config.start_from)

    def start(self, inputs: Inputs) -> SaerlState:
        return self._beginning(self.learning.start(inputs), 2 * self.config.random_frames)

    def start_from(self, inputs: Inputs, source: Source) -> SaerlState:
        return self._beginning(self.learning.start_from(inputs, source), 0)

    def _beginning(self, learning: OffPolicyState, first_validation: int) -> SaerlState:
        return SaerlState(
            learning,
            self.population.blank(),
            Validated.none_yet(self._actor(learning), self.config.validation_episodes),
            np.False_,
            Trend(),
            Standing(),
            NextValidation(*map(np.float32, (0, first_validation, np.inf))),
            TrackRecord.new(),
        )

    def policy_of(self, inner: SaerlState) -> tuple[Any, Context]:
        latest = self._actor(inner.learning)
        vector, moments = inner.trend.choose(latest, inner.elite, self.config.stop_at)
        return vector, Context(moments, None)

    def without_bulk(self, inner: SaerlState) -> SaerlState:
        return inner._replace(learning=self.learning.without_bulk(inner.learning))


def _learning_for(env: Environment) -> type[OffPolicy]:
    return Sac if isinstance(env.actions, Box) else Dqn


@jax.jit
def _ranking(returns: jax.Array, scores: jax.Array) -> tuple[jax.Array, ...]:
    """Each member's fitness, the highest, whose that is, and how well `scores` foretold them."""
    fitness = returns.mean(axis=1)
    ranked = jnp.where(jnp.isnan(fitness), -jnp.inf, fitness)
    return fitness, ranked.max(), ranked.argmax(), rank_correlation(scores, ranked)
