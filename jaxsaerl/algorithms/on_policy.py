"""The loop of PPO and A3C: play a segment, estimate its advantages, and update."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, key_for
from jaxsaerl.algorithms.stepwise import round_metrics, step_metrics
from jaxsaerl.base.storage import stored_as
from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.gradient import targets
from jaxsaerl.gradient.agent import Agent, Decision, Params
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.normaliser import pooled_with
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout.base import Collector, Envs, Steps, Stream
from jaxsaerl.runtime import compilation, loops, memory
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.gradient import GradientSettings

Weights = TypeVar("Weights")
"""An algorithm's `params`, with its optimiser."""
# A logged step is as many segments as it takes to play this many actions.
_LEAST_ACTIONS = 1024
_LAST_RATE = 0.01
_INIT, _PLAY, _DECIDE, _UPDATE = range(4)
_logger = logging.getLogger("jaxsaerl")


@stored_as(weights="learner", envs="games")
class OnPolicyState(NamedTuple, Generic[Weights]):
    weights: Weights
    context: Context
    scale: targets.RewardScale | None
    """None on Atari, where a reward counts as its sign."""
    segments: jax.Array
    envs: Envs | None = None
    """None only inside compiled calls, which have no use for them."""


class OnPolicy(Algorithm[OnPolicyState[Weights]]):
    name: ClassVar[str]
    group: ClassVar[type[GradientSettings]]
    copies_an_env: ClassVar[int] = 0
    """Of the weights."""
    own: Any
    """Its `group`, resolved."""

    @abstractmethod
    def fresh(self, params: Params) -> Weights: ...

    @abstractmethod
    def decide(
        self, weights: Weights, context: Context, key: jax.Array, observations: jax.Array
    ) -> tuple[jax.Array, Decision]: ...

    @abstractmethod
    def value(self, weights: Weights, context: Context, observations: jax.Array) -> jax.Array: ...

    @abstractmethod
    def update(
        self, key: jax.Array, weights: Weights, context: Context, batch: targets.Batch, rate: Any
    ) -> tuple[Weights, dict[str, jax.Array]]: ...

    def step(
        self, state: OnPolicyState[Weights], inputs: Inputs
    ) -> tuple[OnPolicyState[Weights], Metrics]:
        collector = inputs.collector

        def segment(state: OnPolicyState[Weights]) -> tuple[OnPolicyState[Weights], Metrics]:
            assert state.envs
            learning = state._replace(envs=None)
            key = (
                key_for(collector.seed, Stream.TRAIN, _PLAY, state.segments)
                if collector.compiled
                else None
            )
            act = partial(self._act, collector.seed, learning)
            envs, played = collector.steps(state.envs, act, self.own.segment, key)
            learning, metrics = self._learn(collector.seed, learning, played)
            return learning._replace(envs=envs), metrics

        state, rounds = collector.repeat(segment, state, self._segments)
        return state, step_metrics(rounds) | {"frames": self._segments * self._segment_frames}

    @compilation.method()
    def _act(self, seed: Any, state: OnPolicyState[Weights], t: Any, seen: jax.Array) -> Any:
        key = jax.random.fold_in(key_for(seed, Stream.TRAIN, _DECIDE, state.segments), t)
        return self.decide(state.weights, state.context, key, seen)

    @compilation.method()
    def _learn(
        self, seed: Any, state: OnPolicyState[Weights], played: Steps
    ) -> tuple[OnPolicyState[Weights], Metrics]:
        own, context, scale, steps = self.own, state.context, state.scale, played.transitions
        value, ended = (
            partial(self.value, state.weights, context),
            steps.terminated | steps.truncated,
        )

        def tail(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            """The value of the state in which a time limit cut an episode."""
            cut, seen = pair
            return loops.if_any(cut, lambda: jnp.where(cut, value(seen), 0), jnp.zeros(len(cut)))

        rewards = jnp.sign(steps.rewards)
        if scale is not None:
            scale, rewards = scale.after(played, own.discount)
        rewards += own.discount * jax.lax.map(tail, (steps.truncated, played.next_observations))
        last = jnp.where(ended[-1], 0, value(played.next_observations[-1]))
        advantages = targets.advantages(
            rewards, played.extras.value, last, ended, own.discount, own.gae_lambda
        )
        batch = targets.Batch(steps.observations, played.extras, advantages)
        schedule = self.settings["schedule_frames"] / self._segment_frames
        rate = own.learning_rate * jnp.maximum(1 - state.segments / schedule, _LAST_RATE)
        key = key_for(seed, Stream.TRAIN, _UPDATE, state.segments)
        weights, metrics = self.update(key, state.weights, context, batch, rate)
        if context.moments is not None:  # Only now, so that the update saw what the play saw.
            seen = self.policy.view(steps.observations)
            context = context._replace(moments=pooled_with(context.moments, seen))
        after = OnPolicyState(weights, context, scale, state.segments + 1)
        return after, round_metrics(played, metrics)

    @classmethod
    def resolve(cls, settings: Mapping[str, Any], env: Environment) -> dict[str, Any]:
        sampled = env.screen if settings["sample_actions"] is None else settings["sample_actions"]
        chosen = {"sample_actions": sampled, "virtual_batch_norm": False}
        values = super().resolve({**settings, **chosen}, env)
        kind = make_policy(PolicySettings.pick(values), env).kind
        kind = kind if isinstance(env.actions, Discrete) else "continuous"
        return values | flatten(cls.group.pick(values).resolved(cls.name, kind))

    def __init__(self, settings: Mapping[str, Any], env: Environment) -> None:
        super().__init__(settings, env)
        self.agent, self.own = Agent(self.policy), self.group.pick(settings)
        count, segment = settings["num_envs"], settings["segment"]
        self._segments = -(-_LEAST_ACTIONS // (count * segment))
        self._segment_frames = count * segment * env.frames_per_step
        if settings["frames"] > settings["schedule_frames"]:
            _logger.warning(
                "After %s frames the learning rate stays at a hundredth. To learn on at a full "
                "rate, train a new run with --start-from.",
                f"{settings['schedule_frames']:,}",
            )
        copies, seen = 10 + 4 * count * self.copies_an_env, 4 * math.prod(env.observation_shape)
        needs: dict[str, float] = {
            "the weights: lower --hidden or --num-envs": 4 * copies * self.policy.size,
            "a segment: lower --num-envs or --segment": 12 * seen * count * segment,
            "the environments: lower --num-envs": count * self.policy.episode_bytes,
            "a test: lower --test-episodes": settings["test_episodes"] * self.policy.episode_bytes,
        }
        self.memory_share = memory.share_of_device(needs)

    @compilation.method()
    def _start(self, seed: Any) -> OnPolicyState[Weights]:
        params = self.agent.init(key_for(seed, Stream.TRAIN, _INIT, 0))
        scale = targets.RewardScale.empty(self.own.num_envs)
        context = self.policy.blank_context()
        return OnPolicyState(
            self.fresh(params), context, None if self.env.screen else scale, jnp.int32(0)
        )

    def init(self, collector: Collector) -> OnPolicyState[Weights]:
        envs = collector.start(key_for(collector.seed, Stream.TRAIN, _INIT, 1), self.own.num_envs)
        return self._start(collector.seed)._replace(envs=envs)

    def starting_from(
        self, collector: Collector, vector: jax.Array, context: Context
    ) -> OnPolicyState[Weights]:
        state: Any = self.init(collector)
        weights = self.fresh(self.agent.with_vector(state.weights.params, vector))
        return state._replace(weights=weights, context=context)

    def reported(self, state: OnPolicyState[Any]) -> tuple[Any, Context]:
        return self.agent.vector(state.weights.params), state.context

    def kept(self, state: OnPolicyState[Weights]) -> OnPolicyState[Weights]:
        return state._replace(envs=None)
