"""PE-SAERL on an environment: generations around real rollouts."""

import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl import compilation
from jaxsaerl.envs.base import Environment
from jaxsaerl.evolution import generation
from jaxsaerl.evolution.blocks import MOST_STEPS, run_block
from jaxsaerl.evolution.champion import Champion, Entrant, challenge, settle
from jaxsaerl.policies import normaliser
from jaxsaerl.policies.policy import REFERENCE_STATES, Context, Policy
from jaxsaerl.rollout.base import Episodes, Request, Stream, stream_key
from jaxsaerl.rollout.compiled import CompiledPlayer
from jaxsaerl.rollout.play import make_player, make_tester, reference_batch
from jaxsaerl.trainer import Limit, Record, SavedPolicy

# A block of compiled generations is what a signal drops, and what a time limit overshoots by.
_BLOCK_SECONDS = 0.5
_INIT, _BASIS, _ASK, _TELL, _REBASE = range(5)


class State(NamedTuple):
    saerl: generation.State
    context: Context
    champion: Champion
    progress: jax.Array
    """The share of the schedule that is gone. Frames themselves would overflow an int32."""


class EvolutionTrainer:
    """A `Trainer` whose step is one generation."""

    def __init__(
        self,
        env: Environment,
        policy: Policy,
        saerl: generation.Saerl,
        request: Request,
        *,
        initial_range: float,
        schedule_frames: int,
        test_episodes: int,
    ) -> None:
        self._env, self._policy, self._saerl, self._seed = env, policy, saerl, request.seed
        self._initial_range, self._schedule_frames = initial_range, schedule_frames
        self.player = make_player(env, policy, request)
        self._defender = make_player(env, policy, replace(request, members=1, moments=False))
        self._tester = make_tester(env, policy, request.seed, test_episodes, request.threads)
        self._bases: dict[int, Any] = {}
        self._block_steps = 1
        self._draw, self._rebase = jax.jit(saerl.decoding.draw), jax.jit(saerl.rebase)
        self._ask, self._tell = jax.jit(self._ask_pure), jax.jit(self._tell_pure)
        self._settle = jax.jit(settle)
        self._block = compilation.jit(self._block_pure)

    def _key(self, use: int, index: Any) -> jax.Array:
        return jax.random.fold_in(stream_key(self._seed, Stream.SEARCH, use), index)

    def init(self) -> State:
        def start() -> State:
            members = jnp.arange(self._saerl.search.population_size)
            vectors = jax.lax.map(
                lambda i: self._policy.initial(self._key(_INIT, i), self._initial_range), members
            )
            context = self._policy.blank_context()
            saerl = self._saerl.init(self._key(_TELL, 0), vectors)
            champion = Champion.none_yet(Entrant(vectors[0], context.moments))
            return State(saerl, context, champion, jnp.zeros(()))

        return jax.jit(start)()

    def _ask_pure(self, state: generation.State, basis: Any) -> Any:
        return self._saerl.ask(self._key(_ASK, state.generation), state, basis)

    def _tell_pure(
        self, state: State, proposal: generation.Proposal, episodes: Episodes
    ) -> tuple[State, dict[str, jax.Array]]:
        returns = episodes.returns.mean(axis=1)
        sound = jnp.isfinite(returns)
        returns = jnp.where(sound, returns, jnp.nan)
        key = self._key(_TELL, state.saerl.generation)
        saerl, metrics = self._saerl.tell(key, state.saerl, proposal, returns, state.progress)
        moments = state.context.moments
        champion = challenge(state.champion, proposal.vectors, moments, episodes.returns)
        if moments is not None:
            seen = (episodes.steps, episodes.observation_mean, episodes.observation_variance)
            games = normaliser.Moments(*(part.reshape(-1, *part.shape[2:]) for part in seen))
            moments = normaliser.merge(moments, games, sound.repeat(episodes.steps.shape[1]))
        frames = episodes.steps.sum(dtype=float) * self._env.frames_per_step
        progress = state.progress + frames / float(self._schedule_frames)
        metrics |= {
            "returns": returns,
            "return_mean": jnp.nanmean(returns),
            "return_max": jnp.nanmax(returns),
            "best_return": champion.best_return,
            "failed_members": jnp.sum(~sound),
            "member_frames": episodes.steps.sum(axis=1) * self._env.frames_per_step,
        }
        return State(saerl, state.context._replace(moments=moments), champion, progress), metrics

    def _generation(self, ask: Any, play: Any, tell: Any, basis: Any, state: State) -> Any:
        """Lines 4 to 16 of Algorithm 1, the same whether the host calls the parts or XLA does."""
        proposal = ask(state.saerl, basis)
        episodes = play(proposal.vectors, state.context, state.saerl.generation)
        return tell(state, proposal, episodes)

    def _block_pure(self, state: State, basis: Any, limit: Limit) -> Any:
        assert isinstance(self.player, CompiledPlayer)
        parts = (self._ask_pure, self.player.play_traced, self._tell_pure)
        step = partial(self._generation, *parts, basis)
        return run_block(step, state, limit, needs_host=lambda state: state.champion.tied)

    def _basis(self, number: int) -> Any:
        if number not in self._bases:
            self._bases.clear()  # Never hold two.
            self._bases[number] = self._draw(self._key(_BASIS, number))
        return self._bases[number]

    def advance(self, state: State, step: int, limit: Limit) -> tuple[State, list[Record]]:
        spent = 0
        if step == 0 and state.context.reference is not None:
            reference, spent = reference_batch(self._env, self._seed, REFERENCE_STATES)
            context = state.context._replace(reference=jnp.asarray(reference))
            state = state._replace(context=context)
        number, next_phase = self._saerl.phase_of(step)
        basis = self._basis(number)
        if number != self._saerl.phase_of(step - 1)[0]:
            state = state._replace(saerl=self._rebase(self._key(_REBASE, step), state.saerl, basis))
        if isinstance(self.player, CompiledPlayer):
            steps = min(limit.steps, next_phase - step) if next_phase else limit.steps
            limit = Limit(steps, limit.frames - spent)
            state, rows = self._advance_compiled(state, basis, limit)
        else:
            parts = (self._ask, self.player.play, self._tell)
            state, metrics = self._generation(*parts, basis, state)
            rows = [jax.device_get(metrics)]
        frames = [int(row["member_frames"].sum(dtype=np.int64)) for row in rows]
        frames[0] += spent
        if state.champion.tied:
            state, spent = self._play_off(state, step + len(rows) - 1)
            frames[-1] += spent
        return state, [Record(*record) for record in zip(frames, rows, strict=True)]

    def _play_off(self, state: State, round_: int) -> tuple[State, int]:
        """The champion plays the starts of its rival's round. Returns the frames too."""
        vector, context = self._reported(state)
        played = self._defender.play(vector[None], context, round_)
        frames = int(np.asarray(played.steps, np.int64).sum()) * self._env.frames_per_step
        return state._replace(champion=self._settle(state.champion, played.returns)), frames

    def _advance_compiled(self, state: State, basis: Any, limit: Limit) -> tuple[State, list[Any]]:
        started = time.perf_counter()
        limit = Limit(min(limit.steps, self._block_steps), min(limit.frames, 2**30))
        state, count, metrics = self._block(state, basis, limit)
        count, metrics = jax.device_get((count, metrics))
        affordable = int(count * _BLOCK_SECONDS / (time.perf_counter() - started))
        self._block_steps = max(1, min(affordable, 2 * self._block_steps, MOST_STEPS))
        return state, [{name: rows[i] for name, rows in metrics.items()} for i in range(count)]

    def _reported(self, state: State) -> tuple[jax.Array, Context]:
        vector, moments = state.champion.holder
        return vector, state.context._replace(moments=moments)

    def test(self, state: State) -> float:
        vector, context = self._reported(state)
        return float(np.mean(np.asarray(self._tester.play(vector[None], context, 0).returns, "d")))

    def policy(self, state: State) -> SavedPolicy:
        return self._policy.save(*self._reported(state))

    def close(self) -> None:
        for player in (self.player, self._defender, self._tester):
            player.close()
        self._bases = {}
