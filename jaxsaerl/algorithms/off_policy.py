"""The loop of `sac` and `dqn`: play a few steps, store them, and update from the replay buffer."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, key_for, planned_steps
from jaxsaerl.algorithms.stepwise import round_metrics, step_metrics
from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Environment
from jaxsaerl.learner import networks
from jaxsaerl.learner.base import Learner
from jaxsaerl.learner.experience import Experience, batch_multiple, standardised, update_share
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies.blind import RandomActor
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.normaliser import pooled_with
from jaxsaerl.policies.policy import Context
from jaxsaerl.policies.turn import Turn
from jaxsaerl.rollout.base import Collector, Envs, Episodes, Steps, Stream
from jaxsaerl.runtime import compilation, loops, memory
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.learner import STANDARD, CriticSettings

Weights = TypeVar("Weights")
"""A `Learner`'s state."""
# Actions between two series of updates, and in a logged step, at least.
_ROUND_ACTIONS, _STEP_ACTIONS = 16, 2000
# A logged step on a pool copies the replay buffer, which takes long when that holds screens.
_SCREEN_STEP_ACTIONS = 10_000
# Neither a logged step nor the random start takes more than this part of a short run.
_SHORT_RUN = 10
# Pictures get few updates a frame, which would leave a short run next to none.
_FEWEST_UPDATES = 2000
_LAST_RATE = 0.1
# A lane of the replay buffer must hold a round's steps, and some before them to learn from.
_SPARE_ROWS = 7
_INIT, _PLAY, _ACT, _UPDATE = range(4)


class OffPolicyState(NamedTuple, Generic[Weights]):
    learner: Weights
    experience: Experience
    envs: Envs
    rounds: jax.Array


class OffPolicy(Algorithm[OffPolicyState[Weights]]):
    name: ClassVar[str]
    cpu_options = compilation.ONE_CORE
    _program: Any = None

    @abstractmethod
    def make_learner(self) -> Learner[Weights]: ...

    def step(
        self, state: OffPolicyState[Weights], inputs: Inputs
    ) -> tuple[OffPolicyState[Weights], Metrics]:
        collector, seed = inputs.collector, inputs.collector.seed

        def round_(state: OffPolicyState[Weights]) -> tuple[OffPolicyState[Weights], Metrics]:
            learner, experience, envs, rounds = state
            act = partial(self._act, seed, rounds, self.learner.actor(learner), experience.context)
            key = key_for(seed, Stream.TRAIN, _PLAY, rounds) if collector.compiled else None
            envs, played = collector.steps(envs, act, self._segment, key)
            experience = self._remember(experience, played)
            learner, rounds, metrics = self._update(learner, experience, rounds, seed)
            metrics = self._round_metrics(played, metrics)
            return OffPolicyState(learner, experience, envs, rounds), metrics

        state, rounds = collector.repeat(round_, state, self._rounds)
        return state, step_metrics(rounds) | {"frames": self._rounds * self._round_frames}

    def step_from_host(
        self, state: OffPolicyState[Weights], collector: Collector
    ) -> tuple[OffPolicyState[Weights], Metrics]:
        """`step` on this process alone, as one program if the environment is compiled."""
        own: Any = getattr(collector, "local", collector)
        if not own.compiled:
            return self.step(state, Inputs(own, 0))
        self._program = self._program or compilation.jit(
            lambda state, seed: self.step(state, Inputs(own.for_seed(seed), 0)), self.cpu_options
        )
        return self._program(state, own.seed)

    def with_episodes(
        self, state: OffPolicyState[Weights], played: Episodes, kept: np.ndarray
    ) -> OffPolicyState[Weights]:
        """With the episodes of the `kept` members of another player in the replay buffer."""
        return state._replace(experience=self._add_episodes(state.experience, played, kept))

    def rehearsed(
        self, state: OffPolicyState[Weights], seed: Any, frames: int
    ) -> OffPolicyState[Weights]:
        """After the updates that so many frames of its own would have earned."""
        learner, rounds = jax.tree.map(jnp.copy, state.learner), state.rounds  # To be donated.
        for _ in range(frames // self._round_frames):
            learner, rounds, _ = self._update(learner, state.experience, rounds, seed)
        return state._replace(learner=learner, rounds=rounds)

    def skipped(self, state: OffPolicyState[Weights], frames: int) -> OffPolicyState[Weights]:
        """With its schedules moved on by another player's frames."""
        return state._replace(rounds=state.rounds + frames // self._round_frames)

    def _progress(self, rounds: jax.Array) -> jax.Array:
        return jnp.minimum(rounds * (self._round_frames / self.settings["schedule_frames"]), 1)

    @compilation.method(compilation.ONE_CORE_WITH_BARRIERS)
    def _act(
        self, seed: Any, rounds: Any, actor: networks.Params, context: Context, t: Any, seen: Any
    ) -> tuple[jax.Array, None]:
        key = jax.random.fold_in(key_for(seed, Stream.TRAIN, _ACT, rounds), t)
        inputs = standardised(self.policy, context, seen)
        # A trained policy explores as little as one at the end of its schedule.
        progress = 1.0 if self.settings["start_from"] else self._progress(rounds)
        actions = self.learner.act(key, actor, inputs, progress, self.env.allowed(seen))
        early = (rounds < self._random_rounds) & (self.settings["start_from"] is None)

        def at_random() -> jax.Array:
            return jnp.where(early, RandomActor(self.env).act(key, seen, Turn(1, None)), actions)

        return loops.if_any(early, at_random, actions), None

    @compilation.method(compilation.ONE_CORE_WITH_BARRIERS, donate_argnums=0)
    def _update(
        self, learner: Weights, experience: Experience, rounds: jax.Array, seed: Any
    ) -> tuple[Weights, jax.Array, Metrics]:
        cosine = (1 + jnp.cos(jnp.pi * self._progress(rounds))) / 2
        rate = self.settings["learning_rate"] * (_LAST_RATE + (1 - _LAST_RATE) * cosine)

        # All at once, since on a CPU a small draw costs as much as a large one. And outside the
        # condition below, or XLA fuses the draw with a convolution and takes three times as long.
        keys = jax.random.split(key_for(seed, Stream.TRAIN, _UPDATE, rounds))
        size = self._updates * self._batch_size
        drawn = experience.sample(keys[0], self.replay, size, self.critic_settings)
        drawn = drawn.seen_as(partial(standardised, self.policy, experience.context))
        batches = jax.tree.map(lambda x: x.reshape(self._updates, -1, *x.shape[1:]), drawn)

        @jax.jit  # Traced once, for both its shapes and its use.
        def updated() -> tuple[Weights, Metrics]:
            return self.learner.update(keys[1], learner, batches, rate)

        idle = (
            learner,
            jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, x.dtype), jax.eval_shape(updated)[1]),
        )
        due = rounds + 1 >= self._random_rounds
        learner, metrics = loops.if_any(
            due, lambda: jax.tree.map(partial(jnp.where, due), updated(), idle), idle
        )
        return learner, rounds + 1, metrics

    @compilation.method()
    def _add_episodes(self, experience: Experience, played: Episodes, kept: Any) -> Experience:
        steps, kept = played.transitions, kept & jnp.isfinite(played.returns).all(axis=1)
        assert steps
        return experience.with_episodes(self.replay, steps, kept)

    @compilation.method(compilation.ONE_CORE, donate_argnums=0)
    def _remember(self, experience: Experience, played: Steps) -> Experience:
        steps, context = played.transitions, experience.context
        if context.moments is not None:
            seen = self.policy.view(steps.observations)
            context = context._replace(moments=pooled_with(context.moments, seen))
        store = self.replay.add_steps(experience.store, played)
        experience = experience._replace(store=store, context=context)
        return experience.counting(steps, played.ages, steps.live)

    @classmethod
    def resolve(cls, settings: Mapping[str, Any], env: Environment) -> dict[str, Any]:
        network = settings["network"] or ("patch-cnn" if env.screen else None)
        given = {**settings, "network": network, "virtual_batch_norm": False}
        kind = make_policy(PolicySettings.pick(given), env).kind
        standard = {k: v for k, v in STANDARD[cls.name][kind].items() if given[k] is None}
        schedule = settings["schedule_frames"] or settings["frames"]
        if "random_frames" in standard:
            standard["random_frames"] = min(standard["random_frames"], schedule // _SHORT_RUN)
        if "critic_updates" in standard and kind == "image":
            most = STANDARD[cls.name]["vector"]["critic_updates"]
            enough = min(_FEWEST_UPDATES / schedule, most)
            standard["critic_updates"] = max(standard["critic_updates"], enough)
        return super().resolve(given | standard, env)

    def __init__(
        self, settings: Mapping[str, Any], env: Environment, shares_replay: bool = False
    ) -> None:
        """A replay buffer that is shared has one more lane, for `with_episodes`."""
        super().__init__(settings, env)
        self._round_metrics = compilation.staged(round_metrics)
        self.critic_settings = CriticSettings.pick(settings)
        self.learner, count = self.make_learner(), settings["num_envs"]
        per_step = (
            settings["critic_updates"]
            * count
            * update_share(count, self.critic_settings)
            / self.learner.critic_steps
        )
        self._segment = max(-(-_ROUND_ACTIONS // count), round(1 / per_step))
        self._updates = max(1, round(per_step * self._segment)) * self.learner.critic_steps
        self._batch_size = settings["batch_size"] * batch_multiple(count, self.critic_settings)
        short = max(settings["schedule_frames"] // env.frames_per_step // _SHORT_RUN, 1)
        actions = min(_SCREEN_STEP_ACTIONS if env.screen else _STEP_ACTIONS, short)
        self._rounds = -(-actions // (count * self._segment))
        self._round_frames = count * self._segment * env.frames_per_step
        self._random_rounds = min(-(-settings["random_frames"] // self._round_frames), 2**31 - 1)
        self.replay = Replay(env, settings["replay_size"], lanes=count + shares_replay)
        if (least := self.replay.lanes * 2 * (self._segment + _SPARE_ROWS)) > self.replay.capacity:
            raise InputError(f"--num-envs {count} needs a --replay-size of {least:,} or more.")
        planned = planned_steps(settings, env) // (1 if shares_replay else count)
        self.replay = self.replay.for_steps(planned + self._rounds * self._segment)
        weights = jax.tree.leaves(jax.eval_shape(self.learner.init, jax.random.key(0)))
        each = self.policy.episode_bytes
        self.memory_share = memory.share_of_device(
            {
                "the replay buffer: lower --replay-size": 3 * self.replay.bytes,
                "the weights: lower --hidden or --critic-hidden": 16 * sum(x.size for x in weights),
                "the batches: lower --batch-size": (8 + self._updates)
                * self._batch_size
                * self.policy.activation_bytes,
                "the environments: lower --num-envs": count * each,
                "a test: lower --test-episodes": settings["test_episodes"] * each,
            }
        )

    @compilation.method()
    def _start(self, seed: Any) -> tuple[Weights, Experience]:
        learner = self.learner.init(key_for(seed, Stream.TRAIN, _INIT, 0))
        return learner, Experience.none_yet(self.replay, self.policy)

    def init(self, collector: Collector) -> OffPolicyState[Weights]:
        key = key_for(collector.seed, Stream.TRAIN, _INIT, 1)
        envs = collector.start(key, self.settings["num_envs"])
        learner, experience = self._start(collector.seed)
        return OffPolicyState(learner, experience, envs, jnp.int32(0))

    def starting_from(
        self, collector: Collector, vector: jax.Array, context: Context
    ) -> OffPolicyState[Weights]:
        state = self.init(collector)
        actor = networks.with_vector(self.policy, self.learner.actor(state.learner), vector)
        learner = self.learner.with_actor(state.learner, actor)
        return state._replace(
            learner=learner, experience=state.experience._replace(context=context)
        )

    def reported(self, state: OffPolicyState[Weights]) -> tuple[Any, Context]:
        vector = networks.to_vector(self.policy, self.learner.reported(state.learner))
        return vector, state.experience.context

    def kept(self, state: OffPolicyState[Weights]) -> OffPolicyState[Weights]:
        return state._replace(experience=state.experience._replace(store=None), envs=None)  # type: ignore[arg-type]
