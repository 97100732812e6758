"""PPO or A3C on an environment: segments of play, each followed by an update."""

import copy
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl import compilation
from jaxsaerl.blocks import Blocks, Call, run_block
from jaxsaerl.envs.base import CompiledEnvironment
from jaxsaerl.gradient import targets
from jaxsaerl.gradient.a3c import A3c
from jaxsaerl.gradient.ppo import Ppo
from jaxsaerl.memory import usable_cores
from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout import segments
from jaxsaerl.rollout.base import Stream, stream_key
from jaxsaerl.rollout.play import make_tester, mean_return
from jaxsaerl.rollout.starts import episode_seeds
from jaxsaerl.trainer import Limit, Record, SavedPolicy

# A logged step is as many segments as it takes to play this many actions.
_LEAST_ACTIONS = 1024
_LAST_RATE = 0.01
_INIT, _PLAY, _DECIDE, _UPDATE = range(4)


class State(NamedTuple):
    learner: Any
    context: Context
    scale: targets.RewardScale | None
    """None on Atari, where a reward counts as its sign."""
    games: segments.Games | None
    """None where they cannot be saved."""
    segments: jax.Array


def _key(seed: Any, use: int, index: Any) -> jax.Array:
    return jax.random.fold_in(stream_key(seed, Stream.TRAIN, use), index)


def _summary(rounds: dict[str, Any]) -> dict[str, Any]:
    episodes = rounds["episodes"].sum()
    means = {name: x.mean() for name, x in rounds.items()}
    return means | {"episodes": episodes, "return_mean": rounds["return_mean"].sum() / episodes}


class GradientTrainer:
    """A `Trainer`."""

    first_policy: Callable[[], tuple[jax.Array, Context]] | None = None
    """Called before the first step only, so that resuming does not need its source."""

    def __init__(
        self,
        learner: Ppo | A3c,
        *,
        seed: int,
        schedule_frames: int,
        test_episodes: int,
        threads: int | None,
    ) -> None:
        self._learner, self._settings, self._seed = learner, learner.settings, np.uint32(seed)
        self._policy, self._threads = learner.agent.policy, threads
        self._env: Any = self._policy.env
        actions = self._settings.games * self._settings.segment
        self._rounds = -(-_LEAST_ACTIONS // actions)
        self._frames = self._rounds * actions * self._env.frames_per_step
        self._schedule = schedule_frames / (actions * self._env.frames_per_step)
        self._tester = make_tester(self._env, self._policy, seed, test_episodes, threads)
        self._pooled: segments.PooledSegments | None = None
        self._stop = threading.Event()
        self.blocks = Blocks(self._block) if isinstance(self._env, CompiledEnvironment) else None
        self._init, self._update = compilation.jit(self._start), compilation.jit(self._learn)
        self._decide, self._value = compilation.jit(self._act), compilation.jit(learner.value)

    def for_seed(self, seed: int) -> "GradientTrainer":
        other = copy.copy(self)
        other._seed, other._tester = np.uint32(seed), self._tester.for_seed(seed)
        other._pooled, other._stop = None, threading.Event()
        return other

    def _start(self, seed: Any) -> State:
        count = self._settings.games
        return State(
            self._learner.init(self._learner.agent.init(_key(seed, _INIT, 0))),
            self._policy.blank_context(),
            None if self._env.screen else targets.RewardScale(jnp.zeros(count), Moments.empty(())),
            segments.start(self._env, _key(seed, _INIT, 1), count) if self.blocks else None,
            jnp.int32(0),
        )

    def init(self) -> State:
        return self._init(self._seed)

    def _act(self, seed: Any, state: State, t: Any, observations: jax.Array) -> Any:
        key = jax.random.fold_in(_key(seed, _DECIDE, state.segments), t)
        return self._learner.decide(state.learner, state.context, key, observations)

    def _learn(self, seed: Any, state: State, played: segments.Segment) -> tuple[State, Any]:
        settings, context, scale = self._settings, state.context, state.scale
        rewards = jnp.sign(played.rewards)
        if scale is not None:
            scale, rewards = scale.after(played.rewards, played.ended, settings.discount)
        gains = targets.advantages(
            rewards + settings.discount * played.tails,
            *(played.decisions.value, played.last_values, played.ended),
            *(settings.discount, settings.gae_lambda),
        )
        batch = targets.Batch(played.observations, played.decisions, gains)
        rate = settings.learning_rate * jnp.maximum(1 - state.segments / self._schedule, _LAST_RATE)
        key = _key(seed, _UPDATE, state.segments)
        learner, metrics = self._learner.update(key, state.learner, context, batch, rate)
        if context.moments is not None:  # Only now, so that the update saw what the play saw.
            seen = self._policy.view(played.observations).reshape(-1, *self._env.observation_shape)
            context = context._replace(moments=targets.pooled_with(context.moments, seen))
        metrics = {name: x.mean() for name, x in metrics.items()}
        metrics["episodes"] = jnp.sum(~jnp.isnan(played.returns))
        metrics["return_mean"] = jnp.nansum(played.returns)  # `_summary` divides.
        return State(learner, context, scale, state.games, state.segments + 1), metrics

    def _block(self, limit: Limit, seed: Any, state: State) -> Any:
        def round_(state: State, _: None) -> tuple[State, Any]:
            assert state.games is not None
            value = partial(self._learner.value, state.learner, state.context)
            acting = segments.Acting(partial(self._act, seed, state), value)
            key, length = _key(seed, _PLAY, state.segments), self._settings.segment
            games, played = segments.play_segment(self._env, key, state.games, acting, length)
            return self._learn(seed, state._replace(games=games), played)

        def step(state: State) -> tuple[State, Any]:
            state, rounds = jax.lax.scan(round_, state, length=self._rounds)
            return state, _summary(rounds)

        return run_block(step, state, limit, lambda _: jnp.array(self._frames))

    def begin(self, state: State, step: int, limit: Limit) -> Call:
        if step == 0 and self.first_policy:
            vector, context = self.first_policy()
            params = self._learner.agent.with_vector(state.learner.params, vector)
            state = state._replace(learner=self._learner.init(params), context=context)
        return Call(limit, (self._seed, state), self._end)

    def _end(self, state: State, rows: list[dict[str, Any]]) -> tuple[State, list[Record]]:
        return state, [Record(self._frames, row) for row in rows]

    def advance(self, state: State, step: int, limit: Limit) -> Any:
        call = self.begin(state, step, limit)
        if self.blocks:
            return self.blocks.run([call])[0]
        (seed, state), count, rounds = call.arguments, self._settings.games, []
        if self._pooled is None:
            seeds = episode_seeds(int(seed), Stream.TRAIN, step, count).tolist()
            threads = min(self._threads or usable_cores(), count)
            self._pooled = segments.PooledSegments(self._env, seeds, threads, self._stop)
        pooled = self._pooled
        for _ in range(self._rounds):
            value = partial(self._value, state.learner, state.context)
            acting = segments.Acting(partial(self._decide, seed, state), value)
            state, metrics = self._update(seed, state, pooled.play(acting, self._settings.segment))
            rounds.append(metrics)
        with np.errstate(invalid="ignore"):
            return call.finish(state, [_summary(jax.tree.map(lambda *x: np.stack(x), *rounds))])

    def test(self, state: State) -> float:
        vector = self._learner.agent.vector(state.learner.params)
        return mean_return(self._tester, vector, state.context)

    def policy(self, state: State) -> SavedPolicy:
        params = jax.device_get(state.learner.params)
        return self._policy.save(self._learner.agent.vector(params), state.context)

    def close(self) -> None:
        self._stop.set()
        self._tester.close()
        self._pooled = None
