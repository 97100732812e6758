"""`sac` and `dqn`: play a few steps, store them, and update from the replay buffer.

Their losses are in learner/losses.py.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, Source, key_for, step_metrics
from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Box, Discrete, Environment
from jaxsaerl.learner import networks
from jaxsaerl.learner.critic import Critic
from jaxsaerl.learner.experience import Experience, batch_multiple, standardised, update_share
from jaxsaerl.learner.learners import (
    ActorCritic,
    ActorCriticState,
    Learner,
    QLearner,
    QLearnerState,
    random_actions,
)
from jaxsaerl.learner.replay import Replay
from jaxsaerl.learner.reward_model import Fitted, RewardModel
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.normaliser import pooled_with
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout.base import Act, Collector, Envs, Steps, Stream
from jaxsaerl.runtime import compilation, loops, memory
from jaxsaerl.settings import own
from jaxsaerl.settings.algorithms import DqnConfig, LearnerConfig, SacConfig
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.learner import STANDARD
from jaxsaerl.settings.own import is_own

Weights = TypeVar("Weights")
"""A `Learner`'s state."""
# Actions between two series of updates, at least, and in a logged step, at most.
_ROUND_ACTIONS, _STEP_ACTIONS = 16, 2000
# On Atari: a step's most actions, since each step copies the replay buffer, and a run's fewest
# steps, since validation can shift the last one past the budget.
_SCREEN_STEPS = 10_000, 50
# Neither a logged step nor the random start takes more than this part of a short run.
_SHORT_RUN = 10
# Pictures get few updates a frame, which would leave a short run next to none.
_FEWEST_UPDATES = 2000
# A game can last 10,000 frames, so validation gets one episode for so many of the schedule.
_FRAMES_A_VALIDATION_EPISODE = 1_000_000
_LAST_RATE = 0.1
# A lane of the replay buffer must hold a round's steps, and some before them to learn from.
_SPARE_ROWS = 7
# So wide that the loss is the squared error: the large errors at a fall are the ones that matter.
_HUBER_DELTA = 100.0
# Of the output layers' first weights. With none, Hopper more often learnt only to stand still.
_ACTOR_SCALE, _CRITIC_SCALE = 0.05, 0.3
_INIT, _PLAY, _ACT, _UPDATE = range(4)


class OffPolicyState(NamedTuple, Generic[Weights]):
    learner: Weights
    experience: Experience
    envs: Envs
    rounds: jax.Array


class Explorer(NamedTuple):
    """The learner's policy in a round. It is a copy from before the last round's updates, so that
    on a pool those run beside the play."""

    rounds: jax.Array
    actor: jax.Array
    context: Context
    unrewarded: jax.Array


class OffPolicy(Algorithm[OffPolicyState[Weights]]):
    name: ClassVar[str]
    config: LearnerConfig
    long_steps = True

    @abstractmethod
    def make_learner(self) -> Learner[Weights]: ...

    def update(
        self, inner: OffPolicyState[Weights], inputs: Inputs
    ) -> tuple[OffPolicyState[Weights], Metrics]:
        rewards, first = self.fitted_rewards(inner.experience), (inner, self.explorer(inner))
        (state, _), rounds = inputs.collector.repeat(self._round, self.rounds, first, rewards)
        return state, step_metrics(*rounds) | self.totals(rewards)

    def _round(self, collector: Collector, carry: tuple, rewards: Fitted | None) -> tuple:
        state, explorer = carry
        act = partial(self.explore, collector.seed, explorer)
        state, played = self.collect(state, collector, act)
        state, explorer, metrics = self.learn(state, collector, played, rewards)
        return (state, explorer), (metrics, played.returns)

    def fitted_rewards(self, experience: Experience) -> Fitted | None:
        """Outside a trace, a task with timely rewards compiles none of the model."""
        if not (model := self._reward_model):
            return None
        unused = model.unused(experience) if compilation.tracing() else None
        return loops.when(self._pays_late(experience.store), partial(self._fit, experience), unused)

    def explorer(self, state: OffPolicyState[Weights], ahead: int = 0) -> Explorer:
        experience = state.experience._replace(store=None)  # type: ignore[arg-type]
        return self._explorer(state.learner, experience, state.rounds, ahead)

    @compilation.method(compilation.ONE_CORE)
    def _explorer(self, learner: Weights, known: Experience, rounds: Any, ahead: Any) -> Explorer:
        actor, unrewarded = self.learner.actor(learner), known.rewards.all_zero
        return jax.tree.map(jnp.copy, Explorer(rounds + ahead, actor, known.context, unrewarded))

    def collect(
        self, state: OffPolicyState[Weights], collector: Collector, act: Act, cut: Any = False
    ) -> tuple[OffPolicyState[Weights], Steps]:
        seed = collector.seed
        key = key_for(seed, Stream.TRAIN, _PLAY, state.rounds) if collector.compiled else None
        envs, played = collector.steps(state.envs, act, self._segment, key, cut)
        return state._replace(envs=envs), played

    def learn(
        self,
        state: OffPolicyState[Weights],
        collector: Collector,
        played: Steps,
        rewards: Fitted | None,
        wanted: Any = np.True_,
    ) -> tuple[OffPolicyState[Weights], Explorer, Metrics]:
        """Store a round's steps, and make its updates if they are `wanted`."""
        state = state._replace(experience=self._remember(state.experience, played))
        explorer = self.explorer(state, ahead=1)
        learner, rounds, metrics = self._update(
            state.learner, state.experience, state.rounds, collector.seed, rewards, wanted
        )
        return state._replace(learner=learner, rounds=rounds), explorer, metrics

    def totals(self, rewards: Fitted | None) -> Metrics:
        """The metrics of a step that do not come from its rounds."""
        used = rewards.used if rewards else np.False_
        return {"frames": self.rounds * self._round_frames, "reward_model": used}

    def _progress(self, rounds: jax.Array) -> jax.Array:
        return jnp.minimum(rounds * (self._round_frames / self.config.schedule_frames), 1)

    @compilation.method(compilation.ONE_CORE_WITH_BARRIERS)
    def explore(self, seed: Any, explorer: Explorer, *now: Any) -> tuple[jax.Array, None]:
        """An `Act`, once it has the first two."""
        (rounds, actor, context, unrewarded), (t, seen, _) = explorer, now
        key = jax.random.fold_in(key_for(seed, Stream.TRAIN, _ACT, rounds), t)
        inputs = standardised(self.policy, context, seen)
        # A trained policy explores as little as one at the end of its schedule.
        progress = 1.0 if self.config.start_from else self._progress(rounds)
        actions = self.learner.act(key, actor, inputs, progress, self.env.allowed(seen))
        early = rounds < self._random_rounds

        def at_random() -> jax.Array:
            noise, step = key_for(seed, Stream.TRAIN, _INIT, 2), rounds * self._segment + t
            return random_actions(noise, self.env, seen, step, fruitless=~early)

        # Before the first reward there is nothing to learn from.
        unguided = (early | unrewarded) & (self.config.start_from is None)
        return loops.when(unguided, at_random, actions), None

    @compilation.method(compilation.ONE_CORE_WITH_BARRIERS, donate_argnums=0)
    def _update(
        self,
        learner: Weights,
        experience: Experience,
        rounds: jax.Array,
        seed: Any,
        fitted: Fitted | None,
        wanted: Any,
    ) -> tuple[Weights, jax.Array, Metrics]:
        cosine = (1 + jnp.cos(jnp.pi * self._progress(rounds))) / 2
        rate = self.config.learning_rate * (_LAST_RATE + (1 - _LAST_RATE) * cosine)
        rate = jnp.ones(()) if self.optimizer else rate

        # All at once, since on a CPU a small draw costs as much as a large one. And outside the
        # condition below, or XLA fuses the draw with a convolution and takes three times as long.
        keys = jax.random.split(key_for(seed, Stream.TRAIN, _UPDATE, rounds))
        size = self._updates * self._batch_size
        sample = partial(experience.sample, keys[0], self.replay, size, self.config)
        if fitted and self._reward_model:
            sample = partial(sample, partial(self._reward_model.replaced, fitted, experience.store))
        drawn = sample()
        drawn = drawn.seen_as(partial(standardised, self.policy, experience.context))
        batches = jax.tree.map(lambda x: x.reshape(self._updates, -1, *x.shape[1:]), drawn)

        @jax.jit  # Traced once, for both its shapes and its use.
        def updated() -> tuple[Weights, Metrics]:
            return self.learner.update(keys[1], learner, batches, rate)

        idle = (
            learner,
            jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, x.dtype), jax.eval_shape(updated)[1]),
        )
        due = wanted & (rounds + 1 >= self._random_rounds)
        learner, metrics = loops.when(due, updated, idle)
        return learner, rounds + 1, {name: x.mean() for name, x in metrics.items()}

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
    def resolve(cls, config: Any, env: Environment) -> Any:
        network = config.network or ("patch-cnn" if env.screen else None)
        config = replace(config, network=network, virtual_batch_norm=False)
        kind = make_policy(PolicySettings.pick(vars(config)), env).kind
        standard = STANDARD[cls.name]["control" if kind == "vector" and env.control_suite else kind]
        schedule = config.schedule_frames or config.frames
        standard = standard | {
            "random_frames": min(standard["random_frames"], schedule // _SHORT_RUN)
        }
        if kind == "image":
            enough = min(_FEWEST_UPDATES / schedule, STANDARD[cls.name]["vector"]["critic_updates"])
            standard["critic_updates"] = max(standard["critic_updates"], enough)
        if most := standard.get("validation_episodes"):
            affordable = min(schedule // _FRAMES_A_VALIDATION_EPISODE, most)
            needed = config.resolved_episodes(started=bool(config.start_from))
            standard["validation_episodes"] = max(affordable, needed)
        moot = {"hidden", "activation", "layer_norm"} if is_own(network) else set()
        config = config.filled({name: standard[name] for name in standard.keys() - moot})
        return super().resolve(config, env)

    def setup(self) -> None:
        config, env = self.config, self.env
        self.optimizer = config.optimizer and own.part("optimizer", config.optimizer, "update")
        self.learner, count = self.make_learner(), config.num_envs
        per_step = (
            config.critic_updates
            * count
            * update_share(count, self.config)
            / self.learner.critic_steps
        )
        self._segment = max(-(-_ROUND_ACTIONS // count), round(1 / per_step))
        self._updates = max(1, round(per_step * self._segment)) * self.learner.critic_steps
        self._batch_size = config.batch_size * batch_multiple(count, self.config)
        self._round_frames = count * self._segment * env.frames_per_step
        total = -(-config.schedule_frames // self._round_frames)
        actions, fewest = _SCREEN_STEPS if env.screen else (_STEP_ACTIONS, _SHORT_RUN)
        most = max(min(actions // (count * self._segment), total // fewest), 1)
        # The last step ends within a hundredth of the schedule, or a round.
        self.rounds = next(n for n in range(most, 0, -1) if -total % n <= total // 100)
        self._random_rounds = min(-(-config.random_frames // self._round_frames), 2**31 - 1)
        self.replay = Replay(env, config.replay_size, count, config.recency)
        if (least := self.replay.lanes * 2 * (self._segment + _SPARE_ROWS)) > self.replay.capacity:
            raise InputError(f"--num-envs {count} needs a --replay-size of {least:,} or more.")
        planned = config.planned_frames // env.frames_per_step // count
        self.replay = self.replay.for_steps(planned + self.rounds * self._segment)
        model = RewardModel(self.replay, self.policy)
        modelled = config.reward_model and len(env.observation_shape) == 1 and not env.relabelling
        self._reward_model = model if modelled else None
        self._pays_late = compilation.staged(model.pays_late, compilation.BRIEF)
        self._fit = compilation.staged(model.fit)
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
                "a test: lower --test-episodes": config.test_episodes * each,
            }
        )

    @compilation.method(compilation.ONCE)
    def _first_weights(self, seed: Any) -> Weights:
        return self.learner.init(key_for(seed, Stream.TRAIN, _INIT, 0))

    @compilation.method(compilation.BRIEF)
    def _no_experience(self) -> Experience:
        return Experience.none_yet(self.replay, self.policy)

    def start(self, inputs: Inputs) -> OffPolicyState[Weights]:
        collector = inputs.collector
        key = key_for(collector.seed, Stream.TRAIN, _INIT, 1)
        envs = collector.start(key, self.config.num_envs)
        learner, experience = self._first_weights(collector.seed), self._no_experience()
        return OffPolicyState(learner, experience, envs, jnp.int32(0))

    def start_from(self, inputs: Inputs, source: Source) -> OffPolicyState[Weights]:
        state, (vector, context) = self.start(inputs), source
        params = networks.with_vector(self.policy, self.learner.policy(state.learner), vector)
        return state._replace(
            learner=self.learner.with_policy(state.learner, params),
            experience=state.experience._replace(context=context),
        )

    def policy_of(self, inner: OffPolicyState[Weights]) -> tuple[Any, Context]:
        vector = networks.to_vector(self.policy, self.learner.policy(inner.learner))
        return vector, inner.experience.context

    def without_bulk(self, inner: OffPolicyState[Weights]) -> OffPolicyState[Weights]:
        return inner._replace(experience=inner.experience._replace(store=None), envs=None)  # type: ignore[arg-type]


class Sac(OffPolicy[ActorCriticState]):
    name, Config = "sac", SacConfig
    config: SacConfig

    @classmethod
    def resolve(cls, config: Any, env: Environment) -> Any:
        if not isinstance(env.actions, Box):
            raise InputError(f"sac needs continuous actions. For {config.env}, use dqn.")
        return super().resolve(config, env)

    def make_learner(self) -> ActorCritic:
        space = self.env.actions
        assert isinstance(space, Box)
        critic = Critic.beside(self.policy, self.config, self.config)
        network = critic.network.clone(output_scale=_CRITIC_SCALE)
        actor = networks.around(self.policy, space.size, _ACTOR_SCALE)
        return ActorCritic(
            networks.Flat(actor, self.env.observation_shape),
            replace(critic, network=network, huber_delta=_HUBER_DELTA, optimizer=self.optimizer),
            space,
            self.config,
            trained=bool(self.config.start_from),
        )


class Dqn(OffPolicy[QLearnerState]):
    name, Config = "dqn", DqnConfig
    config: DqnConfig

    @classmethod
    def resolve(cls, config: Any, env: Environment) -> Any:
        if not isinstance(env.actions, Discrete):
            raise InputError(f"dqn needs discrete actions. For {config.env}, use sac.")
        if config.sample_actions:
            raise InputError("dqn's outputs are values, not odds. Leave out --sample-actions.")
        return super().resolve(config, env)

    def make_learner(self) -> QLearner:
        network = networks.around(self.policy, extra=1)
        critic = Critic(self.env, network, 1, self.config.target_rate, optimizer=self.optimizer)
        return QLearner(critic, self.config)
