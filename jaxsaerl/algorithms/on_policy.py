"""PPO and A3C: play a segment, estimate its advantages, and update."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, Source, key_for, step_metrics
from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.learner.agent import (
    Agent,
    Decision,
    Params,
    RewardScale,
    Segment,
    clipped,
    generalised_advantages,
)
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.normaliser import pooled_with
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout.base import Collector, Envs, Steps, Stream
from jaxsaerl.runtime import compilation, hardware, loops, memory
from jaxsaerl.settings.algorithms import A3cConfig, PpoConfig
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.own import part

Weights = TypeVar("Weights")
"""An algorithm's `params`, with its optimiser."""
# A logged step is as many segments as it takes to play this many actions.
_LEAST_ACTIONS = 1024
_LAST_RATE = 0.01
_SCREENS_IN_CACHE = 32
_INIT, _PLAY, _DECIDE, _UPDATE = range(4)
_logger = logging.getLogger("jaxsaerl")


class OnPolicyState(NamedTuple, Generic[Weights]):
    weights: Weights
    context: Context
    scale: RewardScale | None
    """None on Atari, where a reward counts as its sign."""
    segments: jax.Array
    envs: Envs | None = None
    """None only inside compiled calls, which have no use for them."""


class OnPolicy(Algorithm[OnPolicyState[Weights]]):
    name: ClassVar[str]
    config: A3cConfig
    default_optimizer: ClassVar[optax.GradientTransformation]
    """At a rate of 1."""
    copies_an_env: ClassVar[int] = 0
    """Of the weights."""

    @abstractmethod
    def fresh(self, params: Params) -> Weights: ...

    @abstractmethod
    def decide(
        self, weights: Weights, context: Context, key: jax.Array, observations: jax.Array
    ) -> tuple[jax.Array, Decision]: ...

    @abstractmethod
    def value(self, weights: Weights, context: Context, observations: jax.Array) -> jax.Array: ...

    @abstractmethod
    def learn(
        self, key: jax.Array, weights: Weights, context: Context, batch: Segment, rate: Any
    ) -> tuple[Weights, dict[str, jax.Array]]: ...

    def update(
        self, inner: OnPolicyState[Weights], inputs: Inputs
    ) -> tuple[OnPolicyState[Weights], Metrics]:
        state, rounds = inputs.collector.repeat(self._segment, self._segments, inner)
        return state, step_metrics(*rounds) | {"frames": self._segments * self._segment_frames}

    def _segment(self, collector: Collector, state: OnPolicyState[Weights]) -> tuple:
        assert state.envs
        seed, learning = collector.seed, state._replace(envs=None)
        key = key_for(seed, Stream.TRAIN, _PLAY, state.segments) if collector.compiled else None
        act = partial(self._act, seed, learning)
        envs, played = collector.steps(state.envs, act, self.config.segment, key)
        learning, metrics = self._learn(seed, learning, played)
        return learning._replace(envs=envs), (metrics, played.returns)

    @compilation.method(compilation.ONE_CORE_WITH_BARRIERS)
    def _act(
        self, seed: Any, state: OnPolicyState[Weights], t: Any, seen: jax.Array, _: Any
    ) -> Any:
        key = jax.random.fold_in(key_for(seed, Stream.TRAIN, _DECIDE, state.segments), t)
        return self.decide(state.weights, state.context, key, seen)

    @compilation.method(compilation.WITH_BARRIERS, donate_argnums=1)
    def _learn(
        self, seed: Any, state: OnPolicyState[Weights], played: Steps
    ) -> tuple[OnPolicyState[Weights], Metrics]:
        own, context, scale, steps = self.config, state.context, state.scale, played.transitions
        value = partial(self.value, state.weights, context)
        ended = steps.terminated | steps.truncated

        def tail(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            """The value of the state in which a time limit cut an episode."""
            cut, seen = pair
            return loops.if_any(cut, lambda: jnp.where(cut, value(seen), 0), jnp.zeros(len(cut)))

        rewards = jnp.sign(steps.rewards)
        if scale is not None:
            scale, rewards = scale.after(played, own.discount)
        # A CPU skips the steps that cut no episode. An accelerator takes all in one product.
        over_steps = partial(jax.lax.map, tail) if hardware.on_cpu() else jax.vmap(tail)
        rewards += own.discount * over_steps((steps.truncated, played.next_observations))
        last = jnp.where(ended[-1], 0, value(played.next_observations[-1]))
        advantages = generalised_advantages(
            rewards, played.extras.value, last, ended, own.discount, own.gae_lambda
        )
        batch = Segment(steps.observations, played.extras, advantages)
        schedule = self.config.schedule_frames / self._segment_frames
        rate = own.learning_rate * jnp.maximum(1 - state.segments / schedule, _LAST_RATE)
        rate = jnp.ones(()) if own.optimizer else rate
        key = key_for(seed, Stream.TRAIN, _UPDATE, state.segments)
        weights, metrics = self.learn(key, state.weights, context, batch, rate)
        if context.moments is not None:  # Only now, so that the update saw what the play saw.
            seen = self.policy.view(steps.observations)
            context = context._replace(moments=pooled_with(context.moments, seen))
        after = OnPolicyState(weights, context, scale, state.segments + 1)
        return after, {name: values.mean() for name, values in metrics.items()}

    def stepped(self, params: Params, optimiser: Any, gradient: Params, rate: Any) -> tuple:
        """The weights and the optimiser's state after one gradient."""
        gradient = clipped(gradient, self.config.max_gradient_norm)
        changes, optimiser = self.optimizer.update(gradient, optimiser, params)
        return jax.tree.map(lambda x, change: x + rate * change, params, changes), optimiser

    @classmethod
    def resolve(cls, config: Any, env: Environment) -> Any:
        sampled = env.screen if config.sample_actions is None else config.sample_actions
        config = replace(config, sample_actions=sampled, virtual_batch_norm=False)
        config = super().resolve(config, env)
        kind = make_policy(PolicySettings.pick(vars(config)), env).kind
        return config.resolved(
            cls.name, kind if isinstance(env.actions, Discrete) else "continuous"
        )

    def setup(self) -> None:
        config, env = self.config, self.env
        self.agent, self.optimizer = Agent(self.policy), self.default_optimizer
        if config.optimizer:
            self.optimizer = part("optimizer", config.optimizer, "update")
        count, segment = config.num_envs, config.segment
        self._segments = -(-_LEAST_ACTIONS // (count * segment))
        self._segment_frames = count * segment * env.frames_per_step
        if config.frames > config.schedule_frames:
            _logger.warning(
                "After %s frames the learning rate stays at a hundredth. To learn on at a full "
                "rate, train a new run with --start-from.",
                f"{config.schedule_frames:,}",
            )
        copies, seen = 10 + 4 * count * self.copies_an_env, 4 * math.prod(env.observation_shape)
        needs: dict[str, float] = {
            "the weights: lower --hidden or --num-envs": 4 * copies * self.policy.size,
            "a segment: lower --num-envs or --segment": 12 * seen * count * segment,
            "the environments: lower --num-envs": count * self.policy.episode_bytes,
            "a test: lower --test-episodes": config.test_episodes * self.policy.episode_bytes,
        }
        self.memory_share = memory.share_of_device(needs)

    @compilation.method(compilation.ONCE)
    def _start(self, seed: Any) -> OnPolicyState[Weights]:
        params = self.agent.init(key_for(seed, Stream.TRAIN, _INIT, 0))
        scale = RewardScale.empty(self.config.num_envs)
        context = self.policy.blank_context()
        return OnPolicyState(
            self.fresh(params), context, None if self.env.screen else scale, jnp.int32(0)
        )

    def start(self, inputs: Inputs) -> OnPolicyState[Weights]:
        collector = inputs.collector
        key = key_for(collector.seed, Stream.TRAIN, _INIT, 1)
        return self._start(collector.seed)._replace(envs=collector.start(key, self.config.num_envs))

    def start_from(self, inputs: Inputs, source: Source) -> OnPolicyState[Weights]:
        state: Any = self.start(inputs)
        weights = self.fresh(self.agent.with_vector(state.weights.params, source[0]))
        return state._replace(weights=weights, context=source[1])

    def policy_of(self, inner: OnPolicyState[Any]) -> tuple[Any, Context]:
        return self.agent.vector(inner.weights.params), inner.context

    def without_bulk(self, inner: OnPolicyState[Weights]) -> OnPolicyState[Weights]:
        return inner._replace(envs=None)


class PpoWeights(NamedTuple):
    params: Params
    optimiser: optax.OptState


def clipped_objective(ratios: jax.Array, advantages: jax.Array, clip_range: float) -> jax.Array:
    """Equation 7: the mean of min(r A, clip(r, 1 − ε, 1 + ε) A)."""
    bounded = jnp.clip(ratios, 1 - clip_range, 1 + clip_range)
    return jnp.minimum(ratios * advantages, bounded * advantages).mean()


class Ppo(OnPolicy[PpoWeights]):
    """Proximal policy optimisation (Schulman et al. 2017)."""

    name, Config = "ppo", PpoConfig
    config: PpoConfig
    default_optimizer = optax.adam(1.0, eps=1e-5)

    @classmethod
    def resolve(cls, config: Any, env: Environment) -> Any:
        made = super().resolve(config, env)
        # small-cnn is narrow for evolution's sake. PPO learns sooner with MinAtar's usual width.
        wider = config.hidden is None and made.network == "small-cnn"
        return replace(made, hidden=(128,)) if wider else made

    def fresh(self, params: Params) -> PpoWeights:
        return PpoWeights(params, self.optimizer.init(params))

    def decide(
        self, weights: PpoWeights, context: Context, key: jax.Array, observations: jax.Array
    ) -> tuple[jax.Array, Decision]:
        return self.agent.decide(weights.params, context, key, observations)

    def value(self, weights: PpoWeights, context: Context, observations: jax.Array) -> jax.Array:
        return self.agent.value(weights.params, context, observations)

    def _loss(
        self, params: Params, context: Context, batch: Segment, gains: jax.Array
    ) -> tuple[jax.Array, Any]:
        old, settings = batch.decisions, self.config
        log_probs, entropy, values = self.agent.review(
            params, context, batch.observations, old.choice
        )
        ratios = jnp.exp(log_probs - old.log_prob)
        value_loss = jnp.mean((values - batch.targets) ** 2) / 2
        loss = settings.value_weight * value_loss - settings.entropy_weight * entropy.mean()
        metrics = {
            "entropy": entropy.mean(),
            "value_loss": value_loss,
            "kl": jnp.mean(ratios - 1 - (log_probs - old.log_prob)),
        }
        return loss - clipped_objective(ratios, gains, settings.clip_range), metrics

    def _gradient(self, params: Params, context: Context, batch: Segment, rows: jax.Array) -> Any:
        """Of one minibatch, and its metrics."""

        def of(rows: jax.Array, gains: jax.Array) -> Any:
            part = jax.tree.map(lambda x: x[rows], batch)
            return jax.grad(self._loss, has_aux=True)(params, context, part, gains)

        count, gains = len(rows), batch.advantages[rows]
        gains = (gains - gains.mean()) / (gains.std() + 1e-8)
        if not self.policy.alone:
            return of(rows, gains)
        # In equal parts whose activations stay in a CPU's cache, which halves the time.
        size = next((n for n in range(_SCREENS_IN_CACHE, count) if count % n == 0), count)
        total, _ = jax.lax.scan(
            lambda total, part: (optax.tree.add(total, of(*part)), None),
            optax.tree.zeros_like(jax.eval_shape(of, rows, gains)),
            (rows.reshape(-1, size), gains.reshape(-1, size)),
        )
        return optax.tree.scale(size / count, total)

    def learn(
        self,
        key: jax.Array,
        weights: PpoWeights,
        context: Context,
        batch: Segment,
        rate: jax.Array,
    ) -> tuple[PpoWeights, dict[str, jax.Array]]:
        settings, flat = self.config, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)

        def step(weights: PpoWeights, rows: jax.Array) -> tuple[PpoWeights, Any]:
            gradient, metrics = self._gradient(weights.params, context, flat, rows)
            return PpoWeights(*self.stepped(*weights, gradient, rate)), metrics

        keys = jax.random.split(key, settings.epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, len(flat.advantages)))(keys)
        return jax.lax.scan(
            step, weights, orders.reshape(settings.epochs * settings.minibatches, -1)
        )


class A3cWeights(NamedTuple):
    params: Params
    optimiser: optax.OptState
    copies: Params
    """One for each environment."""


class A3c(OnPolicy[A3cWeights]):
    """Asynchronous advantage actor-critic (Mnih et al. 2016), in an order that repeats.

    Each actor-learner plays and differentiates with its own copy of the weights. Their gradients
    then reach the shared optimiser in turn, and each takes a new copy as soon as its own is
    applied. So every gradient is as stale as with real threads of equal speed: by one update of
    each of the others.
    """

    name, Config, copies_an_env = "a3c", A3cConfig, 1
    default_optimizer = optax.rmsprop(1.0, decay=0.99, eps=0.1)  # The paper's equations S2 and S3.

    def fresh(self, params: Params) -> A3cWeights:
        copies = jax.tree.map(lambda x: jnp.tile(x, (self.config.num_envs, 1)), params)
        return A3cWeights(params, self.optimizer.init(params), copies)

    def decide(
        self, weights: A3cWeights, context: Context, key: jax.Array, observations: jax.Array
    ) -> tuple[jax.Array, Decision]:
        def one(params: Params, key: jax.Array, seen: jax.Array) -> Any:
            return jax.tree.map(lambda x: x[0], self.agent.decide(params, context, key, seen[None]))

        keys = jax.random.split(key, len(observations))
        return self._each(one, weights.copies, keys, observations)

    def value(self, weights: A3cWeights, context: Context, observations: jax.Array) -> jax.Array:
        def one(params: Params, seen: jax.Array) -> jax.Array:
            return self.agent.value(params, context, seen[None])[0]

        return self._each(one, weights.copies, observations)

    def _each(self, function: Callable, *by_env: Any) -> Any:
        """`vmap`, or one copy at a time where that keeps it in a CPU's cache."""
        if self.policy.alone:
            return jax.lax.map(lambda own: function(*own), by_env)
        return jax.vmap(function)(*by_env)

    def loss(self, params: Params, context: Context, batch: Segment) -> tuple[jax.Array, Any]:
        """Of one environment's steps, summed as in the paper."""
        choices, settings = batch.decisions.choice, self.config
        log_probs, entropy, values = self.agent.review(params, context, batch.observations, choices)
        value_losses = (values - batch.targets) ** 2 / 2
        losses = settings.value_weight * value_losses - settings.entropy_weight * entropy
        metrics = {"entropy": entropy.mean(), "value_loss": value_losses.mean()}
        return jnp.sum(losses - log_probs * batch.advantages), metrics

    def learn(
        self,
        key: jax.Array,
        weights: A3cWeights,
        context: Context,
        batch: Segment,
        rate: jax.Array,
    ) -> tuple[A3cWeights, dict[str, jax.Array]]:
        def turn(weights: A3cWeights, own: tuple[jax.Array, Segment]) -> tuple[A3cWeights, Any]:
            index, steps = own
            # Without the barrier XLA would copy all the copies before it replaces this one.
            copy = jax.lax.optimization_barrier(jax.tree.map(lambda x: x[index], weights.copies))
            gradient, metrics = jax.grad(self.loss, has_aux=True)(copy, context, steps)
            params, optimiser = self.stepped(*weights[:2], gradient, rate)
            copies = jax.tree.map(lambda x, new: x.at[index].set(new), weights.copies, params)
            return A3cWeights(params, optimiser, copies), metrics

        by_env = jax.tree.map(lambda x: x.swapaxes(0, 1), batch)
        return jax.lax.scan(turn, weights, (jnp.arange(self.config.num_envs), by_env))
