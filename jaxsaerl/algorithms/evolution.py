"""PE-SAERL on an environment: real episodes, the normaliser and the elite."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.assembly import actor_for, assemble
from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, key_for, planned_steps
from jaxsaerl.algorithms.pe_saerl import Outcome, PeSaerlState, Proposal
from jaxsaerl.base.storage import stored_as
from jaxsaerl.embedding import Basis
from jaxsaerl.envs.base import Environment
from jaxsaerl.evolution import elite
from jaxsaerl.evolution.elite import Elite, Entrant
from jaxsaerl.evolution.footprint import fit_in_memory, kept_steps
from jaxsaerl.evolution.trial import try_own_parts
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies import normaliser
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import REFERENCE_STATES, Context
from jaxsaerl.rollout import reference_batch
from jaxsaerl.rollout.base import Collector, Episodes, Request, Stream
from jaxsaerl.runtime import compilation
from jaxsaerl.search.surrogates import PreselectionState
from jaxsaerl.settings.environment import PolicySettings, RolloutSettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.parts import Parts
from jaxsaerl.settings.strategies import is_centred

_INIT, _BASIS, _ASK, _TELL, _REBASE = range(5)
_ATARI_VALIDATION = 10


@stored_as(search="saerl", elite="champion")
class EvolutionState(NamedTuple):
    search: PeSaerlState
    context: Context
    elite: Elite | None
    """What a search that keeps a population reports."""
    progress: jax.Array
    """The share of the schedule that is gone. Frames themselves would overflow an int32."""
    centre: jax.Array | None = None
    """What a centred search reports."""


class Evolution(Algorithm[EvolutionState]):
    """A step is one generation."""

    counted = ("member_frames", "oracle_frames")

    @classmethod
    def resolve(cls, settings: Mapping[str, Any], env: Environment) -> dict[str, Any]:
        if env.screen and settings["surrogate"] == "critic":
            settings = {**settings, "network": settings["network"] or "patch-cnn"}
        if env.screen and settings["validation_episodes"] is None:
            kept = not is_centred(settings["search"])  # One episode is too few to choose by.
            settings = {**settings, "validation_episodes": _ATARI_VALIDATION if kept else None}
        values = super().resolve(settings, env)
        policy = make_policy(PolicySettings.pick(values), env)
        parts = Parts.pick(values).resolved(policy.settings, policy.size, policy.kind)
        return values | flatten(*parts, parts.rollouts(RolloutSettings.pick(values), env.screen))

    def __init__(self, settings: Mapping[str, Any], env: Environment) -> None:
        super().__init__(settings, env)
        parts, policy, episodes = Parts.pick(settings), self.policy, settings["episodes"]
        if size := parts.critic.replay_size:
            size = Replay(env, size).for_steps(planned_steps(settings, env)).capacity
            parts = parts._replace(critic=replace(parts.critic, replay_size=size))
        self.settings["chunk"], self.memory_share = fit_in_memory(
            parts, RolloutSettings.pick(settings), policy, settings["test_episodes"]
        )
        self.method = assemble(parts, policy.size, policy, episodes)
        try_own_parts(parts, self.method.surrogate, policy.size, policy, episodes)
        plain = Request(
            actor=policy,
            episodes=episodes,
            chunk=self.settings["chunk"],
            stall_steps=-(-settings["stall_frames"] // env.frames_per_step),
        )
        self._population = replace(
            plain,
            actor=actor_for(parts, self.method.search, policy),
            members=parts.members,
            moments=bool(policy.settings.normalise_observations),
            view=policy.view,
            transitions=parts.needs_transitions,
            kept_steps=kept_steps(env),
        )
        self._oracle = replace(plain, members=parts.members * self.method.surrogate.candidates)
        self._tie_break = plain
        self._validation = replace(plain, stream=Stream.VALIDATION, episodes=elite.VALIDATION_ROUND)
        self._keyed, self.validates = parts.is_keyed, not self.method.search.centred
        self._draw, self._rebase = jax.jit(self.method.decoding.draw), jax.jit(self.method.rebase)
        self._candidates = compilation.staged(self.method.candidates, cpu_options={})

    def step(self, state: EvolutionState, inputs: Inputs) -> tuple[EvolutionState, Metrics]:
        keys, basis = (inputs.key(_ASK), inputs.key(_TELL)), inputs.constants
        # Members that are only the keys of their noise need the centre to become policies.
        context = (state.context, state.centre) if self._keyed else state.context

        def evaluate(proposal: Proposal) -> Outcome:
            played = inputs.collector.episodes(
                self._population, proposal.vectors, context, inputs.step, proposal.playing
            )
            moments, returns = self._outcome(
                state.context.moments, played._replace(transitions=None)
            )
            return Outcome(returns, state.progress, played, state.context._replace(moments=moments))

        known, spent = None, {}
        if self.settings["surrogate"] == "oracle":
            everyone = self._candidates(keys[0], state.search, basis)
            foreseen = inputs.collector.episodes(self._oracle, everyone, context, inputs.step)
            known = foreseen.returns.mean(axis=1).reshape(self.method.surrogate.candidates, -1)
            spent["oracle_frames"] = foreseen.steps.sum() * self.env.frames_per_step
        search, proposal, outcome, metrics = self.method.generation(
            keys, state.search, basis, evaluate, known
        )
        assert outcome.episodes and outcome.context
        played = outcome.episodes._replace(transitions=None)
        # The surrogate stays out of the call, which would copy it.
        lean = state._replace(search=search._replace(surrogate=PreselectionState(None, None)))
        lean, more = self._conclude(lean, basis, proposal.vectors, played, outcome.returns, spent)
        return lean._replace(search=search, context=outcome.context), metrics | more

    @compilation.method()
    def _outcome(
        self, moments: normaliser.Moments | None, played: Episodes
    ) -> tuple[Any, jax.Array]:
        """The normaliser after these episodes, and each member's fitness, or NaN if it failed."""
        returns = played.returns.mean(axis=1)
        finite = jnp.isfinite(returns)
        if moments is not None:
            seen = (played.steps, played.observation_mean, played.observation_variance)
            each = normaliser.Moments(*(part.reshape(-1, *part.shape[2:]) for part in seen))
            moments = normaliser.merge(moments, each, finite.repeat(played.steps.shape[1]))
        return moments, jnp.where(finite, returns, jnp.nan)

    @compilation.method(cpu_options={})
    def _conclude(
        self,
        state: EvolutionState,
        basis: Basis | None,
        vectors: jax.Array,
        played: Episodes,
        returns: jax.Array,
        spent: Metrics,
    ) -> tuple[EvolutionState, Metrics]:
        """Count the frames, and update what the run reports."""
        returns, per_step = returns[: self.method.search.population], self.env.frames_per_step
        metrics = spent | {
            "returns": returns,
            "return_mean": jnp.nanmean(returns),
            "return_max": jnp.nanmax(returns),
            "failed_members": jnp.isnan(returns).sum(),
            "member_frames": played.steps.sum(axis=1) * per_step,
        }
        frames = played.steps.sum(dtype=float) * per_step + spent.get("oracle_frames", 0)
        progress = state.progress + frames / float(self.settings["schedule_frames"])
        after = EvolutionState(None, None, None, progress)  # type: ignore[arg-type]
        if state.elite is None:
            return after._replace(centre=self.method.centre(state.search, basis)), metrics
        best = elite.challenge(state.elite, vectors, state.context.moments, played.returns)
        if best.validation_return is not None:
            metrics["validation_return"] = best.validation_return
        return after._replace(elite=best), metrics | {"best_return": best.best_return}

    def needs_host(self, state: EvolutionState) -> Any:
        return np.False_ if state.elite is None else state.elite.contested

    def after(self, state: EvolutionState, inputs: Inputs) -> tuple[EvolutionState, int, Metrics]:
        """Decide between the elite and its rival by more episodes."""
        steps, best = [], state.elite
        assert best

        def play(request: Request, entrant: Entrant, round_: int) -> np.ndarray:
            context = state.context._replace(moments=entrant.moments)
            played = inputs.collector.episodes(request, entrant.vector[None], context, round_)
            steps.append(int(np.asarray(played.steps, np.int64).sum()))
            return np.asarray(played.returns[0])

        metrics, rounds = {}, -(-self.settings["validation_episodes"] // elite.VALIDATION_ROUND)
        if rounds:
            rival, first = best.rival, inputs.step * rounds
            best = elite.validate(best, lambda i: play(self._validation, rival, first + i), rounds)
            metrics["validation_return"] = best.validation_return
        else:
            best = jax.jit(elite.break_tie)(best, play(self._tie_break, best.holder, inputs.step))
        return state._replace(elite=best), sum(steps) * self.env.frames_per_step, metrics

    def reported(self, state: EvolutionState) -> tuple[Any, Context]:
        if state.elite is None:
            return state.centre, state.context
        vector, moments = state.elite.holder
        return vector, state.context._replace(moments=moments)

    def kept(self, state: EvolutionState) -> EvolutionState:
        return state._replace(search=None)  # type: ignore[arg-type]

    @compilation.method(cpu_options={})
    def _first_vectors(self, seed: Any) -> jax.Array:
        """Apart from `_start`, because it is slow to compile and most runs can share it."""
        search, bound = self.method.search, self.settings["initial_range"]
        unit_gains = self.settings["search"] != "ncs"  # Line 1 draws every weight uniformly.
        return jax.lax.map(
            lambda i: self.policy.initial(
                key_for(seed, Stream.SEARCH, _INIT, i), bound, unit_gains
            ),
            jnp.arange(1 if search.centred else search.population),
        )

    @compilation.method(cpu_options={})
    def _start(self, seed: Any, vectors: jax.Array, context: Context | None) -> EvolutionState:
        context = context or self.policy.blank_context()
        search = self.method.init(key_for(seed, Stream.SEARCH, _TELL, 0), vectors)
        if self.method.search.centred:
            return EvolutionState(search, context, None, jnp.zeros(()), vectors[0])
        first, validates = (
            Entrant(vectors[0], context.moments),
            self.settings["validation_episodes"],
        )
        return EvolutionState(search, context, Elite.none_yet(first, validates), jnp.zeros(()))

    def init(self, collector: Collector) -> EvolutionState:
        return self._start(collector.seed, self._first_vectors(collector.seed), None)

    def starting_from(
        self, collector: Collector, vector: jax.Array, context: Context
    ) -> EvolutionState:
        rows = jax.eval_shape(self._first_vectors, collector.seed).shape
        return self._start(collector.seed, jnp.broadcast_to(vector, rows), context)

    def phase(self, step: int) -> tuple[int, int | None]:
        if (length := self.method.decoding.phase) is None:
            return 0, None
        number = max(step - 1, 0) // length
        return number, (number + 1) * length + 1

    def constants(self, seed: Any, phase: int) -> Basis | None:
        """Line 6 of Algorithm 1: the matrix A."""
        return self._draw(key_for(seed, Stream.SEARCH, _BASIS, phase))

    def before(self, state: EvolutionState, inputs: Inputs) -> tuple[EvolutionState, int]:
        if inputs.step:
            vector = self.reported(state)[0]
            search = self._rebase(inputs.key(_REBASE), state.search, inputs.constants, vector)
            return state._replace(search=search), 0
        if state.context.reference is None or self.settings["start_from"]:
            return state, 0
        batch, frames = reference_batch(self.env, int(inputs.collector.seed), REFERENCE_STATES)
        return state._replace(context=state.context._replace(reference=jnp.asarray(batch))), frames
