"""PE-SAERL on an environment: the host's side of generations around real rollouts."""

import copy
import time
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl import compilation
from jaxsaerl.evolution.blocks import MOST_STEPS, run_block
from jaxsaerl.evolution.champion import settle
from jaxsaerl.evolution.steps import Calls, State, Steps, run_generation
from jaxsaerl.policies.policy import REFERENCE_STATES
from jaxsaerl.rollout.base import Player, Request
from jaxsaerl.rollout.compiled import CompiledPlayer
from jaxsaerl.rollout.play import make_player, make_tester, reference_batch
from jaxsaerl.trainer import Limit, Record, SavedPolicy

# A block of compiled generations is what a signal drops, and what a time limit overshoots by.
_BLOCK_SECONDS = 0.5


class EvolutionTrainer:
    """A `Trainer` whose step is one generation."""

    def __init__(self, steps: Steps, request: Request, *, test_episodes: int, oracle: bool) -> None:
        self._steps, self._policy, self._seed = steps, steps.policy, np.uint32(request.seed)
        self._env = env = steps.policy.env
        bare = replace(request, moments=False, transitions=False)
        self.players: dict[str, Player] = {
            "train": make_player(env, self._policy, request),
            "play-off": make_player(env, self._policy, replace(bare, members=1)),
            "test": make_tester(env, self._policy, request.seed, test_episodes, request.threads),
        }
        if oracle:
            everyone = replace(bare, members=request.members * steps.saerl.candidates)
            self.players["oracle"] = make_player(env, self._policy, everyone)
        self._bases: dict[int, Any] = {}
        self._block_steps = 1
        self._first_vectors, self._start = jax.jit(steps.first_vectors), jax.jit(steps.start)
        self._draw, self._rebase = jax.jit(steps.draw), jax.jit(steps.rebase)
        self._candidates, self._ask = jax.jit(steps.candidates), jax.jit(steps.ask)
        self._tell, self._settle = compilation.jit(steps.tell), jax.jit(settle)
        self._block = compilation.jit(self._block_pure)

    def for_seed(self, seed: int) -> "EvolutionTrainer":
        """The trainer of the same run with another seed, which compiles nothing again."""
        other = copy.copy(self)
        other._seed, other._bases = np.uint32(seed), {}
        other.players = {name: player.for_seed(seed) for name, player in self.players.items()}
        return other

    def init(self) -> State:
        return self._start(self._seed, self._first_vectors(self._seed))

    def _block_pure(self, seed: Any, state: State, basis: Any, limit: Limit) -> Any:
        players: dict[str, Any] = self.players
        play = {name: partial(player.play_traced, seed) for name, player in players.items()}
        steps = self._steps
        calls = Calls(steps.candidates, play.get("oracle"), steps.ask, play["train"], steps.tell)
        step = partial(run_generation, calls, seed, basis)
        return run_block(step, state, limit, needs_host=State.owes_play_off)

    def _basis(self, number: int) -> Any:
        if number not in self._bases:
            self._bases.clear()  # Never hold two.
            self._bases[number] = self._draw(self._seed, number)
        return self._bases[number]

    def advance(self, state: State, step: int, limit: Limit) -> tuple[State, list[Record]]:
        spent, phase_of = 0, self._steps.saerl.phase_of
        if step == 0 and state.context.reference is not None:
            reference, spent = reference_batch(self._env, int(self._seed), REFERENCE_STATES)
            context = state.context._replace(reference=jnp.asarray(reference))
            state = state._replace(context=context)
        number, next_phase = phase_of(step)
        basis = self._basis(number)
        if number != phase_of(step - 1)[0]:
            state = self._rebase(self._seed, state, basis)
        if isinstance(self.players["train"], CompiledPlayer):
            steps = min(limit.steps, next_phase - step) if next_phase else limit.steps
            state, rows = self._advance_compiled(state, basis, Limit(steps, limit.frames - spent))
        else:
            play = {name: player.play for name, player in self.players.items()}
            calls = Calls(
                self._candidates, play.get("oracle"), self._ask, play["train"], self._tell
            )
            state, metrics = run_generation(calls, self._seed, basis, state)
            rows = [jax.device_get(metrics)]
        frames = [
            int(row["member_frames"].sum(dtype=np.int64)) + int(row.get("oracle_frames", 0))
            for row in rows
        ]
        frames[0] += spent
        if state.champion is not None and state.champion.tied:
            state, spent = self._play_off(state, step + len(rows) - 1)
            frames[-1] += spent
        return state, [Record(*record) for record in zip(frames, rows, strict=True)]

    def _play_off(self, state: State, round_: int) -> tuple[State, int]:
        """The champion plays the starts of its rival's round. Returns the frames too."""
        vector, context = state.reported()
        played = self.players["play-off"].play(vector[None], context, round_)
        frames = int(np.asarray(played.steps, np.int64).sum()) * self._env.frames_per_step
        return state._replace(champion=self._settle(state.champion, played.returns)), frames

    def _advance_compiled(self, state: State, basis: Any, limit: Limit) -> tuple[State, list[Any]]:
        started = time.perf_counter()
        limit = Limit(min(limit.steps, self._block_steps), min(limit.frames, 2**30))
        state, count, metrics = self._block(self._seed, state, basis, limit)
        count, metrics = jax.device_get((count, metrics))
        affordable = int(count * _BLOCK_SECONDS / (time.perf_counter() - started))
        self._block_steps = max(1, min(affordable, 2 * self._block_steps, MOST_STEPS))
        return state, [{name: rows[i] for name, rows in metrics.items()} for i in range(count)]

    def test(self, state: State) -> float:
        vector, context = state.reported()
        played = self.players["test"].play(vector[None], context, 0)
        return float(np.mean(np.asarray(played.returns, float)))

    def policy(self, state: State) -> SavedPolicy:
        return self._policy.save(*state.reported())

    def close(self) -> None:
        for player in self.players.values():
            player.close()
        self._bases = {}
