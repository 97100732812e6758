"""A run's steps as pure functions. The seed is an argument, so all seeds share one program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.evolution import generation
from jaxsaerl.evolution.elite import Elite, Entrant, challenge
from jaxsaerl.policies import normaliser
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import Episodes, Stream, stream_key

_INIT, _BASIS, _ASK, _TELL, _REBASE = range(5)


class State(NamedTuple):
    saerl: generation.State
    context: Context
    elite: Elite | None
    """What a search that keeps a population reports."""
    progress: jax.Array
    """The share of the schedule that is gone. Frames themselves would overflow an int32."""
    centre: jax.Array | None = None
    """What a centred search reports."""

    def reported(self) -> tuple[Any, Context]:
        if self.elite is None:
            return self.centre, self.context
        vector, moments = self.elite.holder
        return vector, self.context._replace(moments=moments)

    def is_contested(self) -> Any:
        return jnp.array(False) if self.elite is None else self.elite.contested


class Calls(NamedTuple):
    """The parts of a generation, compiled one by one for the host or traced into one program."""

    candidates: Callable
    foresee: Callable | None
    """The oracle's player."""
    ask: Callable
    play: Callable
    tell: Callable
    keyed: bool
    """Whether members are keys, which need the centre to become policies."""


def run_generation(calls: Calls, seed: Any, basis: Any, state: State) -> tuple[State, Any]:
    """Lines 4 to 16 of Algorithm 1, the same whether the host calls the parts or XLA does."""
    context = (state.context, state.centre) if calls.keyed else state.context
    where, foreseen = (context, state.saerl.generation), None
    if calls.foresee:
        foreseen = calls.foresee(calls.candidates(seed, state.saerl, basis), *where)
    proposal = calls.ask(seed, state.saerl, basis, foreseen)
    episodes = calls.play(proposal.vectors, *where)
    return calls.tell(seed, state, basis, proposal, episodes, foreseen)


def _key(seed: Any, use: int, index: Any) -> jax.Array:
    return jax.random.fold_in(stream_key(seed, Stream.SEARCH, use), index)


@dataclass(frozen=True, eq=False)
class Steps:
    policy: Policy
    saerl: generation.Saerl
    initial_range: float
    schedule_frames: int
    validates: bool = False
    unit_gains: bool = False

    def first_vectors(self, seed: Any) -> jax.Array:
        """Apart from `start`, because it is slow to compile and most runs can share it."""
        search = self.saerl.search
        return jax.lax.map(
            lambda i: self.policy.initial(
                _key(seed, _INIT, i), self.initial_range, self.unit_gains
            ),
            jnp.arange(1 if search.centred else search.population),
        )

    def start(self, seed: Any, vectors: jax.Array, context: Context | None = None) -> State:
        search, context = self.saerl.search, context or self.policy.blank_context()
        saerl = self.saerl.init(_key(seed, _TELL, 0), vectors)
        if search.centred:
            return State(saerl, context, None, jnp.zeros(()), vectors[0])
        elite = Elite.none_yet(Entrant(vectors[0], context.moments), self.validates)
        return State(saerl, context, elite, jnp.zeros(()))

    def draw(self, seed: Any, number: Any) -> Any:
        return self.saerl.decoding.draw(_key(seed, _BASIS, number))

    def rebase(self, seed: Any, state: State, basis: Any) -> State:
        key = _key(seed, _REBASE, state.saerl.generation)
        return state._replace(saerl=self.saerl.rebase(key, state.saerl, basis, state.reported()[0]))

    def candidates(self, seed: Any, state: generation.State, basis: Any) -> jax.Array:
        vectors = self.saerl.candidates_of(_key(seed, _ASK, state.generation), state, basis)
        return vectors.reshape(-1, self.policy.size)

    def ask(
        self, seed: Any, state: generation.State, basis: Any, foreseen: Episodes | None
    ) -> generation.Proposal:
        known = foreseen and foreseen.returns.mean(axis=1).reshape(self.saerl.candidates, -1)
        return self.saerl.ask(_key(seed, _ASK, state.generation), state, basis, known)

    def tell(
        self,
        seed: Any,
        state: State,
        basis: Any,
        proposal: generation.Proposal,
        episodes: Episodes,
        foreseen: Episodes | None,
    ) -> tuple[State, dict[str, jax.Array]]:
        returns = episodes.returns.mean(axis=1)
        sound = jnp.isfinite(returns)
        returns = jnp.where(sound, returns, jnp.nan)
        context = _with_observations(state.context, episodes, sound)
        outcome = generation.Outcome(returns, state.progress, episodes.transitions, context)
        key = _key(seed, _TELL, state.saerl.generation)
        saerl, metrics = self.saerl.tell(key, state.saerl, basis, proposal, outcome)

        per_step, size = self.policy.env.frames_per_step, self.saerl.search.population
        metrics |= {
            "returns": returns[:size],
            "return_mean": jnp.nanmean(returns[:size]),
            "return_max": jnp.nanmax(returns[:size]),
            "failed_members": jnp.sum(~sound[:size]),
            "member_frames": episodes.steps.sum(axis=1) * per_step,
        }
        frames = episodes.steps.sum(dtype=float) * per_step
        if foreseen is not None:
            metrics["oracle_frames"] = foreseen.steps.sum() * per_step
            frames += metrics["oracle_frames"]
        after = State(saerl, context, None, state.progress + frames / float(self.schedule_frames))
        if state.elite is None:
            return after._replace(centre=self.saerl.centre(saerl, basis)), metrics
        moments = state.context.moments
        elite = challenge(state.elite, proposal.vectors, moments, episodes.returns)
        return after._replace(elite=elite), metrics | {"best_return": elite.best_return}


def _with_observations(context: Context, episodes: Episodes, sound: jax.Array) -> Context:
    if context.moments is None:
        return context
    seen = (episodes.steps, episodes.observation_mean, episodes.observation_variance)
    games = normaliser.Moments(*(part.reshape(-1, *part.shape[2:]) for part in seen))
    usable = sound.repeat(episodes.steps.shape[1])
    return context._replace(moments=normaliser.merge(context.moments, games, usable))
