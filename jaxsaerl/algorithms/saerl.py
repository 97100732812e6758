"""`saerl`: a learner and a population share one replay buffer, and take turns at the frames.

The learner is `sac` or `dqn`. The population evolves only last layers. The elite is the best
policy that either has shown in validation. The run reports it, or the learner's latest if that is
no worse. The host chooses each turn, and the turns themselves are compiled.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics
from jaxsaerl.algorithms.dqn import Dqn
from jaxsaerl.algorithms.off_policy import OffPolicy, OffPolicyState
from jaxsaerl.algorithms.sac import Sac
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.envs.base import Box, Environment
from jaxsaerl.evolution import allocation, validation
from jaxsaerl.evolution.allocation import Ledger
from jaxsaerl.evolution.elite import Entrant
from jaxsaerl.evolution.footprint import kept_steps, population_in_memory
from jaxsaerl.evolution.population import Population, PopulationState
from jaxsaerl.evolution.validation import Best, Trend
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout.base import Collector, Request, Stream
from jaxsaerl.runtime import hosts
from jaxsaerl.search.head import HeadEmbedding
from jaxsaerl.search.surrogates import TrackRecord
from jaxsaerl.settings.population import standard_population
from jaxsaerl.surrogate import rank_correlation

_INJECT, _ASK = range(2)
# What a turn logs where it has nothing to say, so that every line has every key.
_UNMEASURED = dict.fromkeys(
    (
        *("centre_return", "scout_return", "step_size", "surrogate_correlation"),
        *("critic_loss", "return_mean", "return_max"),
    ),
    math.nan,
) | {"scout_adopted": False, "failed_members": 0}


class Due(NamedTuple):
    """When the learner's actor challenges the elite, in float32 frames."""

    previous: Any
    """The learner's frames at its latest validation."""
    following: Any
    """And at its next."""
    last: Any
    """The frames of both sides at the run's last, which the population's turns must not put off."""

    def reached(self, ledger: Ledger) -> bool:
        own = ledger.learner_frames
        ending = own + ledger.population_frames >= self.last
        return bool(own >= self.following or (ending and own > self.previous))


class SaerlState(NamedTuple):
    learning: OffPolicyState
    population: PopulationState
    elite: Best
    evolved: Any
    """Whether the elite came from the population."""
    ledger: Ledger
    due: Due
    record: TrackRecord
    """Of the critic's rankings."""
    trend: Trend
    """Of the learner's actor."""


class Saerl(Algorithm[SaerlState]):
    traceable = False
    validates = True

    def step(self, state: SaerlState, inputs: Inputs) -> tuple[SaerlState, Metrics]:
        share = self._share(state)
        # Random play comes first, and earns the population nothing.
        begun = float(state.ledger.learner_frames) >= max(self.settings["random_frames"], 1)
        evolves = hosts.agreed(begun and share > 0 and float(state.ledger.credit) >= 0)
        state, metrics = (self._generation if evolves else self._learn)(state, inputs)
        if state.due.reached(state.ledger):
            state, metrics = self._validate_actor(state, inputs, metrics, share)
        ledger = allocation.settled(state.ledger, share * begun, metrics["frames"], evolves)
        return state._replace(ledger=ledger), _UNMEASURED | metrics | self._standing(state, share)

    def _share(self, state: SaerlState) -> float:
        if self.settings["population_share"] is not None:
            return self.settings["population_share"]
        ledger = state.ledger
        share = allocation.population_share(ledger, state.elite, self._patience, self._least_share)
        return max(share, allocation.plateau_share(ledger)) if self._continuous else share

    def _learn(self, state: SaerlState, inputs: Inputs) -> tuple[SaerlState, Metrics]:
        learning, metrics = self.learning.step_from_host(state.learning, inputs.collector)
        frames, mean = int(metrics["frames"]), float(metrics["return_mean"])
        episodes, margin = int(metrics["episodes"]), allocation.ATARI_MARGIN * self.env.screen
        ledger = allocation.after_learning(state.ledger, frames, episodes, mean, margin)
        trend = state.trend.after(episodes, mean)
        state = state._replace(learning=learning, ledger=ledger, trend=trend)
        if math.isnan(state.elite.mean) and not self.settings["start_from"]:
            state = state._replace(elite=state.elite._replace(holder=self._actor(learning)))
        as_one_member = {"returns": [mean], "return_max": mean, "member_frames": [frames]}
        return state, metrics | as_one_member | {"frames": frames, "turn": "learner"}

    def _validate_actor(
        self, state: SaerlState, inputs: Inputs, metrics: Metrics, share: float
    ) -> tuple[SaerlState, Metrics]:
        """These frames take the place of the learner's own, so they earn updates as those do."""
        spent, rival = 0, self._actor(state.learning)
        if math.isnan(state.elite.mean) and self.settings["start_from"]:
            state, _, spent, _ = self._challenge(state, inputs, state.elite.holder)
        state, mean, frames, rounds = self._challenge(state, inputs, rival)
        won = state.elite.holder is rival
        evolved = bool(state.evolved) and not won
        learning = self.learning.rehearsed(state.learning, inputs.collector.seed, frames + spent)
        ledger = allocation.after_validation(state.ledger, frames + spent, mean, evolved)
        if self.env.screen:
            ledger = allocation.compared(ledger, mean, state.elite.mean, evolved)
        due = self._due(ledger, frames, rounds, len(state.elite.returns), share)
        state = state._replace(learning=learning, evolved=np.bool_(evolved), ledger=ledger, due=due)
        state = state._replace(trend=state.trend._replace(estimate=np.float32(mean)))
        frames += spent + metrics["frames"]
        return state, metrics | {"frames": frames, "scout_return": mean, "scout_adopted": won}

    def _due(self, ledger: Ledger, frames: int, played: int, rounds: int, share: float) -> Due:
        """After a validation of `frames`, in which the actor `played` some of the `rounds`."""
        own = float(ledger.learner_frames)
        both = own + float(ledger.population_frames)
        left, stored = self.settings["schedule_frames"] - both, self._validation.transitions
        if self._continuous:
            # Beyond the schedule no last validation cuts the wait short.
            waits = ledger.risen_at == own and left > 0
            least = validation.gap_after_a_rise(own, frames) if waits else 0
        else:
            least = 0 if share else validation.gap_alone(own, left, self.env.screen)
        gap = validation.frames_until_next(frames, played, rounds, left, stored, least)
        last = validation.frames_until_last(frames, played, rounds, left)
        return Due(*map(np.float32, (own, own + gap, both + last)))

    def _generation(self, state: SaerlState, inputs: Inputs) -> tuple[SaerlState, Metrics]:
        (learner, experience, *_), population = state.learning, state.population
        begins = state.ledger.population_frames == 0
        # The actor is injected only while it holds the elite's place.
        if begins or (self.settings["inject_actor"] and not state.evolved):
            start = self.population.apart if self._starts_apart else self.population.around
            population = start(inputs.key(_INJECT), state.elite.holder, experience)
        trust = float(state.record.trust) if self.settings["trust"] else 1.0
        candidates = 1 + math.ceil(trust * (self.settings["candidates"] - 1))
        first = np.bool_(begins and not self.settings["start_from"])
        members = self.population.ask(
            inputs.key(_ASK), population, learner, experience, candidates, first
        )
        floor = self._floor(state.ledger)
        state, returns, each = self._play(
            state, inputs, self._members, members.vectors, population.moments, inputs.step, floor
        )
        fitness, frames = returns.mean(axis=1), int(each.sum())
        state = state._replace(population=self.population.tell(population, members.codes, fitness))
        best = int(np.nan_to_num(fitness, nan=-np.inf).argmax())
        rival = Entrant(members.vectors[best], population.moments)
        new = best or first  # The first member is the best parent, which has had its chance.
        if new and not fitness[best] <= state.elite.mean - state.elite.spread:
            state, _, spent, _ = self._challenge(state, inputs, rival, floor)
            won = (best or self._starts_apart) and state.elite.holder is rival
            state = state._replace(evolved=np.bool_(state.evolved or won))
            frames += spent
        correlation = self._correlation(members.scores, np.nan_to_num(fitness, nan=-np.inf))
        state = state._replace(
            learning=self.learning.skipped(state.learning, frames),
            ledger=allocation.after_generation(state.ledger, frames),
            record=state.record.after(correlation, len(fitness)),
        )
        return state, {
            "turn": "population",
            "frames": frames,
            "returns": fitness,
            "return_mean": mean_of_known(fitness),
            "return_max": fitness[best],
            "centre_return": fitness[0],
            "failed_members": np.isnan(fitness).sum(),
            "member_frames": each,
            "step_size": members.step_size,
            "surrogate_correlation": correlation,
        }

    def _floor(self, ledger: Ledger) -> float:
        """The return that a member must beat for its steps to be stored. Worse play than its own
        has shown no gain for `sac`."""
        if not self.settings["share_replay"]:
            return math.inf
        return float(np.fmax(ledger.level, -math.inf)) if self._continuous else -math.inf

    def _challenge(
        self, state: SaerlState, inputs: Inputs, rival: Entrant, floor: float = -math.inf
    ) -> tuple[SaerlState, float, int, int]:
        """The state after `rival`'s validation, and its mean return, frames and rounds."""
        spent = []

        def play_round(index: int) -> np.ndarray:
            nonlocal state
            state, returns, frames = self._play(
                state, inputs, self._validation, rival.vector[None], rival.moments, index, floor
            )
            spent.append(int(frames[0]))
            return returns[0]

        elite, mean = validation.challenge(state.elite, rival, play_round)
        return state._replace(elite=elite), mean, sum(spent), len(spent)

    def _play(
        self,
        state: SaerlState,
        inputs: Inputs,
        request: Request,
        vectors: jax.Array,
        moments: Any,
        round_: int,
        floor: float,
    ) -> tuple[SaerlState, np.ndarray, np.ndarray]:
        """Gives the returns of whole episodes and members' frames. Stores those above `floor`."""
        played = inputs.collector.episodes(request, vectors, Context(moments, None), round_)
        played = jax.device_get(played)
        kept = played.returns.mean(axis=1) > floor
        if request.transitions and kept.any():
            learning = self.learning.with_episodes(state.learning, played, kept)
            state = state._replace(learning=learning)
        return state, played.returns, played.steps.sum(1, np.int64) * self.env.frames_per_step

    def _actor(self, learning: OffPolicyState) -> Entrant:
        vector, context = self.learning.reported(learning)
        return Entrant(vector, context.moments)

    def _standing(self, state: SaerlState, share: float) -> Metrics:
        return {
            "validation_return": state.elite.mean,
            "elite_from": "population" if state.evolved else "learner",
            "learner_frames": int(state.ledger.learner_frames),
            "population_frames": int(state.ledger.population_frames),
            "population_share": share,
            "trust": state.record.trust,
        }

    @classmethod
    def resolve(cls, settings: Mapping[str, Any], env: Environment) -> dict[str, Any]:
        discrete = not isinstance(env.actions, Box)
        pictures = len(env.observation_shape) == 3
        standard = standard_population(settings, discrete, pictures, env.screen, env.max_steps)
        standard |= {"critic_hidden": None} if discrete else {}  # Which says that `dqn` learns.
        return _learning_for(env).resolve({**settings, **standard}, env)

    def __init__(self, settings: Mapping[str, Any], env: Environment) -> None:
        super().__init__(settings, env)
        self.learning = _learning_for(env)(settings, env, shares_replay=True)
        embedding = HeadEmbedding(self.policy, settings["code_size"], settings["probes"])
        self.population = Population(
            embedding, self.learning.learner, self.learning.replay, settings["population"]
        )
        self.settings["chunk"], share = population_in_memory(settings, self.policy)
        self.memory_share = self.learning.memory_share + share
        self._members = Request(
            actor=self.policy,
            members=settings["population"],
            episodes=settings["episodes"],
            chunk=self.settings["chunk"],
            stall_steps=-(-settings["stall_frames"] // env.frames_per_step),
            transitions=True,
            kept_steps=kept_steps(env),
        )
        episodes = validation.round_shape(settings["validation_episodes"])[1]
        continuous = self._continuous = isinstance(env.actions, Box)
        # Greedy episodes from the same starts repeat each other, and `dqn` learns worse with them.
        self._validation = replace(
            self._members,
            stream=Stream.VALIDATION,
            members=1,
            episodes=episodes,
            chunk=None,
            transitions=continuous,
        )
        explores = 0 if continuous else settings["exploration_fraction"]
        self._patience = explores * settings["schedule_frames"]
        # A population that restarts from the actor would lose all it finds to a rising learner.
        self._least_share = 0 if settings["inject_actor"] else allocation.LEAST_SHARE
        # Under an argmax, mutations are scaled to the actor's outputs, so they outweigh those.
        self._starts_apart = continuous and not (settings["inject_actor"] or settings["start_from"])
        self._correlation = jax.jit(rank_correlation)

    def init(self, collector: Collector) -> SaerlState:
        return self._beginning(self.learning.init(collector), 2 * self.settings["random_frames"])

    def starting_from(
        self, collector: Collector, vector: jax.Array, context: Context
    ) -> SaerlState:
        return self._beginning(self.learning.starting_from(collector, vector, context), 0)

    def _beginning(self, learning: OffPolicyState, first_validation: int) -> SaerlState:
        elite = Best.none_yet(self._actor(learning), self.settings["validation_episodes"])
        population = self.population.blank()
        due = Due(*map(np.float32, (0, first_validation, math.inf)))
        records = Ledger().changed(), due, TrackRecord.new(), Trend.unknown()
        return SaerlState(learning, population, elite, np.False_, *records)

    def reported(self, state: SaerlState) -> tuple[Any, Context]:
        if not state.trend.is_behind(state.elite, self.settings["stop_at"]):
            return self.learning.reported(state.learning)
        vector, moments = state.elite.holder
        return vector, Context(moments, None)

    def kept(self, state: SaerlState) -> SaerlState:
        return state._replace(learning=self.learning.kept(state.learning), population=None)  # type: ignore[arg-type]


def _learning_for(env: Environment) -> type[OffPolicy]:
    return Sac if isinstance(env.actions, Box) else Dqn
