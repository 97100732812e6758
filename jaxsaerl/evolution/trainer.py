"""PE-SAERL on an environment: the host's side of generations around real rollouts."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl import compilation, hardware
from jaxsaerl.blocks import Blocks, Call, run_block
from jaxsaerl.evolution.elite import VALIDATION_ROUND, break_tie, validate
from jaxsaerl.evolution.steps import Calls, State, Steps, run_generation
from jaxsaerl.policies.policy import REFERENCE_STATES, Context
from jaxsaerl.rollout.base import Actor, Player, Request, Stream
from jaxsaerl.rollout.compiled import CompiledPlayer
from jaxsaerl.rollout.play import make_player, make_tester, mean_return, reference_batch
from jaxsaerl.trainer import Limit, Record, SavedPolicy


def _frames(metrics: dict[str, jax.Array]) -> jax.Array:
    return jnp.append(metrics["member_frames"], metrics.get("oracle_frames", 0))


class EvolutionTrainer:
    """A `Trainer` whose step is one generation. `actor` plays the search's members."""

    first_policy: Callable[[], tuple[jax.Array, Context]] | None = None
    """Called before the first step only, so that resuming does not need its source."""

    def __init__(
        self,
        steps: Steps,
        actor: Actor,
        request: Request,
        *,
        test_episodes: int,
        oracle: bool,
        validation_episodes: int,
    ) -> None:
        self._steps, self._policy, self._seed = steps, steps.policy, np.uint32(request.seed)
        self._env, self._keyed = steps.policy.env, actor is not steps.policy
        env, bare = self._env, replace(request, moments=False, transitions=False)
        self.players: dict[str, Player] = {
            "train": make_player(env, actor, request),
            "play-off": make_player(env, self._policy, replace(bare, members=1)),
            "test": make_tester(env, self._policy, request.seed, test_episodes, request.threads),
        }
        self._rounds = -(-validation_episodes // VALIDATION_ROUND)
        if self._rounds:
            own = replace(bare, members=1, episodes=VALIDATION_ROUND, stream=Stream.VALIDATION)
            self.players["play-off"] = make_player(env, self._policy, own)
        if oracle:
            everyone = replace(bare, members=request.members * steps.saerl.candidates)
            self.players["oracle"] = make_player(env, self._policy, everyone)
        self._bases: dict[int, Any] = {}
        self._first_vectors, self._start = jax.jit(steps.first_vectors), jax.jit(steps.start)
        self._draw, self._rebase = jax.jit(steps.draw), jax.jit(steps.rebase)
        self._candidates, self._ask = jax.jit(steps.candidates), jax.jit(steps.ask)
        self._tell, self._settle = compilation.jit(steps.tell), jax.jit(break_tie)
        compiled = isinstance(self.players["train"], CompiledPlayer)
        self.blocks = Blocks(self._block) if compiled else None

    def for_seed(self, seed: int) -> "EvolutionTrainer":
        other = copy.copy(self)
        other._seed, other._bases = np.uint32(seed), {}
        other.players = {name: player.for_seed(seed) for name, player in self.players.items()}
        return other

    def init(self) -> State:
        return self._start(self._seed, self._first_vectors(self._seed))

    def _block(self, limit: Limit, seed: Any, state: State, basis: Any) -> Any:
        players: dict[str, Any] = self.players
        play = {name: partial(player.play_traced, seed) for name, player in players.items()}
        ask, tell, candidates = self._steps.ask, self._steps.tell, self._steps.candidates
        calls = Calls(candidates, play.get("oracle"), ask, play["train"], tell, self._keyed)
        step = partial(run_generation, calls, seed, basis)
        return run_block(step, state, limit, _frames, needs_host=State.is_contested)

    def _basis(self, number: int) -> Any:
        if number not in self._bases:
            self._bases.clear()  # Never hold two.
            self._bases[number] = self._draw(self._seed, number)
        return self._bases[number]

    def _opening(self, state: State) -> tuple[State, int]:
        """The state with what the first step must fetch or play for, and the frames of that."""
        if self.first_policy:
            vector, context = self.first_policy()
            rows = jax.eval_shape(self._first_vectors, self._seed).shape
            return self._start(self._seed, jnp.broadcast_to(vector, rows), context), 0
        if state.context.reference is None:
            return state, 0
        reference, spent = reference_batch(self._env, int(self._seed), REFERENCE_STATES)
        context = state.context._replace(reference=jnp.asarray(reference))
        return state._replace(context=context), spent

    def begin(self, state: State, step: int, limit: Limit) -> Call:
        state, spent = self._opening(state) if step == 0 else (state, 0)
        number, next_phase = self._steps.saerl.phase_of(step)
        basis = self._basis(number)
        if limit.steps and number != self._steps.saerl.phase_of(step - 1)[0]:
            state = self._rebase(self._seed, state, basis)
        steps = min(limit.steps, next_phase - step) if next_phase else limit.steps
        arguments = (self._seed, hardware.replicate(state) if self.blocks else state, basis)
        return Call(Limit(steps, limit.frames - spent), arguments, partial(self._end, step, spent))

    def advance(self, state: State, step: int, limit: Limit) -> Any:
        call = self.begin(state, step, limit)
        if self.blocks:
            return self.blocks.run([call])[0]
        seed, state, basis = call.arguments
        play = {name: player.play for name, player in self.players.items()}
        calls = Calls(
            self._candidates, play.get("oracle"), self._ask, play["train"], self._tell, self._keyed
        )
        state, metrics = run_generation(calls, seed, basis, state)
        return call.finish(state, [{name: x.tolist() for name, x in metrics.items()}])

    def _end(
        self, step: int, spent: int, state: State, rows: list[dict[str, Any]]
    ) -> tuple[State, list[Record]]:
        frames = [sum(row["member_frames"]) + row.get("oracle_frames", 0) for row in rows]
        frames[0] += spent
        if state.elite is not None and state.elite.contested:
            state, spent = self._play_off(state, step + len(rows) - 1)
            frames[-1] += spent
        if self._rounds:
            rows[-1]["validation_return"] = float(state.elite.validation_return)
        return state, [Record(*record) for record in zip(frames, rows, strict=True)]

    def _play_off(self, state: State, round_: int) -> tuple[State, int]:
        """The elite plays the starts of its rival's round. Returns the frames too."""
        if self._rounds:
            (vector, moments), spent = state.elite.rival, []

            def play_round(index):
                played = self.players["play-off"].play(
                    vector[None],
                    state.context._replace(moments=moments),
                    round_ * self._rounds + index,
                )
                spent.append(int(played.steps.sum()) * self._env.frames_per_step)
                return played.returns[0]

            return state._replace(elite=validate(state.elite, play_round, self._rounds)), sum(spent)
        vector, context = state.reported()
        played = self.players["play-off"].play(vector[None], context, round_)
        frames = int(np.asarray(played.steps, np.int64).sum()) * self._env.frames_per_step
        return state._replace(elite=self._settle(state.elite, played.returns[0])), frames

    def test(self, state: State) -> float:
        return mean_return(self.players["test"], *state.reported())

    def policy(self, state: State) -> SavedPolicy:
        return self._policy.save(*state.reported())

    def close(self) -> None:
        for player in self.players.values():
            player.close()
        self._bases = {}
