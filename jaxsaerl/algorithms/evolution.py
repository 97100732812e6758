"""PE-SAERL on an environment: real episodes, the normaliser and the elite."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.assembly import (
    actor_for,
    assemble,
    fit_in_memory,
    kept_steps,
    try_own_parts,
)
from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, Source, key_for
from jaxsaerl.algorithms.generation import Outcome, PeSaerlState, Proposal
from jaxsaerl.embedding import Basis
from jaxsaerl.envs.base import Environment
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies import normaliser
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import REFERENCE_STATES, Context
from jaxsaerl.rollout import reference_batch
from jaxsaerl.rollout.base import Episodes, Request, Stream
from jaxsaerl.runtime import compilation, loops
from jaxsaerl.search import elite
from jaxsaerl.search.elite import Candidate, Elite
from jaxsaerl.search.surrogates import PreselectionState
from jaxsaerl.settings.algorithms import CesConfig, EvolutionConfig, NcsConfig, PeFcpsNcsConfig
from jaxsaerl.settings.environment import PolicySettings, RolloutSettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.search import is_centred

_INIT, _BASIS, _ASK, _TELL, _REBASE = range(5)
_ATARI_VALIDATION = 10


class Matrix(NamedTuple):
    """Line 6 of Algorithm 1: the matrix A, which is drawn again for each phase."""

    basis: Basis | None
    phase: Any

    @property
    def redrawn(self) -> bool:
        """So no checkpoint holds it."""
        return True


class EvolutionState(NamedTuple):
    search: PeSaerlState
    context: Context
    elite: Elite | None
    """What a search that keeps a population reports."""
    progress: jax.Array
    """The share of the schedule that is gone. Frames themselves would overflow an int32."""
    centre: jax.Array | None = None
    """What a centred search reports."""
    matrix: Matrix | None = None


class Evolution(Algorithm[EvolutionState]):
    """A step is one generation."""

    Config: ClassVar[type[EvolutionConfig]] = EvolutionConfig
    config: EvolutionConfig

    @classmethod
    def resolve(cls, config: EvolutionConfig, env: Environment) -> EvolutionConfig:
        if env.screen and config.surrogate == "critic":
            config = replace(config, network=config.network or "patch-cnn")
        if env.screen and config.validation_episodes is None and not is_centred(config.search):
            # One episode is too few to choose a kept population's elite by.
            config = replace(config, validation_episodes=_ATARI_VALIDATION)
        config = super().resolve(config, env)
        policy = make_policy(PolicySettings.pick(vars(config)), env)
        parts = config.parts.resolved(policy.settings, policy.size, policy.kind)
        rollouts = parts.rollouts(RolloutSettings.pick(vars(config)), env.screen)
        return replace(config, **flatten(*parts, rollouts))

    def setup(self) -> None:
        config, env = self.config, self.env
        parts, policy, episodes = config.parts, self.policy, config.episodes
        if size := parts.critic.replay_size:
            size = (
                Replay(env, size).for_steps(config.planned_frames // env.frames_per_step).capacity
            )
            parts = parts._replace(critic=replace(parts.critic, replay_size=size))
        chunk, self.memory_share = fit_in_memory(parts, config, policy, config.test_episodes)
        self.config = replace(config, chunk=chunk)
        self.method = assemble(parts, policy.size, policy, episodes)
        try_own_parts(parts, self.method.surrogate, policy.size, policy, episodes)
        plain = Request(
            actor=policy,
            episodes=episodes,
            chunk=chunk,
            stall_steps=self.stall_steps,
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
        once = compilation.ONCE if self.cpu_options else compilation.BRIEF
        self._first_vectors = compilation.staged(self._draw_vectors, once)
        self._rebase = compilation.staged(self.method.rebase, cpu_options={})
        self._candidates = compilation.staged(self.method.candidates, cpu_options={})

    def update(self, inner: EvolutionState, inputs: Inputs) -> tuple[EvolutionState, Metrics]:
        state, frames = self._with_reference(self._in_phase(inner, inputs), inputs)
        state, metrics = self._generation(state, inputs)
        frames += metrics["frames"]
        if best := state.elite:
            settle = partial(self._settled, best, state.context, inputs)
            best, spent = loops.when(best.contested, settle, (best, np.uint32(0)))
            state, frames = state._replace(elite=best), frames + spent
            if best.validation_return is not None:
                metrics["validation_return"] = best.validation_return
        return state, metrics | {"frames": frames}

    def _in_phase(self, state: EvolutionState, inputs: Inputs) -> EvolutionState:
        """With this phase's matrix, and with the search moved to it if the phase has just begun."""
        assert state.matrix
        if (length := self.method.decoding.phase) is None:
            return state
        phase, into = divmod(jnp.maximum(inputs.step - 1, 0), length)
        draw = partial(self._matrix, inputs.collector.seed, phase)
        matrix = loops.when(state.matrix.phase != phase, draw, state.matrix)

        def rebased() -> PeSaerlState:
            vector = self.policy_of(state)[0]
            return self._rebase(inputs.key(_REBASE), state.search, matrix.basis, vector)

        search = loops.when((phase > 0) & (into == 0), rebased, state.search)
        return state._replace(search=search, matrix=matrix)

    @compilation.method(cpu_options={})
    def _matrix(self, seed: Any, phase: Any) -> Matrix:
        basis = self.method.decoding.draw(key_for(seed, Stream.SEARCH, _BASIS, phase))
        return Matrix(basis, jnp.int32(phase))

    def _with_reference(self, state: EvolutionState, inputs: Inputs) -> tuple[EvolutionState, Any]:
        """Virtual batch normalisation's states are played in the first step, whose frames count."""
        if state.context.reference is None or self.config.start_from:
            return state, np.uint32(0)
        play = partial(reference_batch, self.env, inputs.collector.seed, REFERENCE_STATES)
        batch, frames = loops.when(inputs.step == 0, play, (state.context.reference, np.uint32(0)))
        return state._replace(context=state.context._replace(reference=batch)), jnp.uint32(frames)

    def _generation(self, state: EvolutionState, inputs: Inputs) -> tuple[EvolutionState, Metrics]:
        assert state.matrix
        keys, basis = (inputs.key(_ASK), inputs.key(_TELL)), state.matrix.basis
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
        if self.config.surrogate == "oracle":
            everyone = self._candidates(keys[0], state.search, basis)
            foreseen = inputs.collector.episodes(self._oracle, everyone, context, inputs.step)
            known = foreseen.returns.mean(axis=1).reshape(self.method.surrogate.candidates, -1)
            spent["oracle_frames"] = self.frames_of(foreseen)
        search, proposal, outcome, metrics = self.method.generation(
            keys, state.search, basis, evaluate, known
        )
        assert outcome.episodes and outcome.context
        played = outcome.episodes._replace(transitions=None)
        # The surrogate stays out of the call, which would copy it.
        bare = search._replace(surrogate=PreselectionState(None, None))
        lean = state._replace(search=bare, matrix=None)
        lean, more = self._conclude(lean, basis, proposal.vectors, played, outcome.returns, spent)
        after = lean._replace(search=search, context=outcome.context, matrix=state.matrix)
        return after, metrics | more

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
        frames = metrics["frames"] = self.frames_of(played) + spent.get("oracle_frames", 0)
        progress = state.progress + frames / float(self.config.schedule_frames)
        after = EvolutionState(None, None, None, progress)  # type: ignore[arg-type]
        if state.elite is None:
            return after._replace(centre=self.method.centre(state.search, basis)), metrics
        best = elite.challenge(state.elite, vectors, state.context.moments, played.returns)
        return after._replace(elite=best), metrics | {"best_return": best.best_return}

    def _settled(self, best: Elite, context: Context, inputs: Inputs) -> tuple[Elite, Any]:
        """Decide between the elite and its challenger by more episodes, and count their frames."""

        def play(request: Request, policy: Candidate, round_: Any) -> tuple[Any, Any]:
            own = context._replace(moments=policy.moments)
            played = inputs.collector.episodes(request, policy.vector[None], own, round_)
            return played.returns[0], self.frames_of(played)

        if rounds := -(-self.config.validation_episodes // elite.VALIDATION_ROUND):
            first = inputs.step * rounds
            return elite.validate(
                best, lambda i: play(self._validation, best.challenger, first + i), rounds
            )
        returns, frames = play(self._tie_break, best.policy, inputs.step)
        return jax.jit(elite.break_tie)(best, returns), frames

    def policy_of(self, inner: EvolutionState) -> tuple[Any, Context]:
        if inner.elite is None:
            return inner.centre, inner.context
        vector, moments = inner.elite.policy
        return vector, inner.context._replace(moments=moments)

    def without_bulk(self, inner: EvolutionState) -> EvolutionState:
        return inner._replace(search=None, matrix=None)  # type: ignore[arg-type]

    def _draw_vectors(self, seed: Any) -> jax.Array:
        """Apart from `_start`, because it is slow to compile and most runs can share it."""
        search, bound = self.method.search, self.config.initial_range or 0
        unit_gains = self.config.search != "ncs"  # Line 1 draws every weight uniformly.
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
        first = Candidate(vectors[0], context.moments)
        validates = self.config.validation_episodes > 0
        return EvolutionState(search, context, Elite.none_yet(first, validates), jnp.zeros(()))

    def start(self, inputs: Inputs) -> EvolutionState:
        seed = inputs.collector.seed
        state = self._start(seed, self._first_vectors(seed), None)
        return state._replace(matrix=self._matrix(seed, np.int32(0)))

    def start_from(self, inputs: Inputs, source: Source) -> EvolutionState:
        (vector, context), seed = source, inputs.collector.seed
        rows = jax.eval_shape(self._first_vectors, seed).shape
        state = self._start(seed, jnp.broadcast_to(vector, rows), context)
        return state._replace(matrix=self._matrix(seed, np.int32(0)))


class PeFcpsNcs(Evolution):
    Config = PeFcpsNcsConfig


class Ncs(Evolution):
    Config = NcsConfig


class Ces(Evolution):
    Config = CesConfig
