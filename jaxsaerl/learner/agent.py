"""What PPO and A3C share: a policy that explores, its value function, and their targets."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Discrete, masked
from jaxsaerl.learner.experience import RewardStatistics
from jaxsaerl.maml import Gaussian
from jaxsaerl.policies.normaliser import Moments, pooled_with
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import Steps
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.own import is_own

_VALUE_WIDTHS = (64, 64)
_HIDDEN_GAIN, _ACTION_GAIN, _VALUE_GAIN = math.sqrt(2), 0.01, 1.0


class Params(NamedTuple):
    body: jax.Array
    """The policy's vector. Where the two share their layers, a last output is the value."""
    judge: jax.Array | None
    """The value function's own vector."""
    log_std: jax.Array | None
    """Of continuous actions, before their tanh."""


class Decision(NamedTuple):
    choice: jax.Array
    """The discrete action, or the continuous one before its tanh."""
    log_prob: jax.Array
    value: jax.Array


def _orthogonal(policy: Policy, key: jax.Array, gains: list[float]) -> jax.Array:
    """The usual start of a policy gradient. `gains` are those of the outputs."""
    named = {name: jnp.zeros(shape) for name, shape in policy.shapes.items()}
    named |= {name: x + 1 for name, x in named.items() if name.endswith("/scale")}
    layers = sum(name.endswith("/kernel") for name in named)
    for index, own in enumerate(jax.random.split(key, layers)):
        name = f"layer{index}/kernel"
        gain = jnp.array([gains]) if index == layers - 1 else _HIDDEN_GAIN
        named[name] = gain * jax.nn.initializers.orthogonal()(own, named[name].shape)
    return policy.join(named)


class Agent:
    """Convolutions are shared between the policy and the values, and dense networks are not."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self._body, self._judge = policy, policy, None
        env, settings = policy.env, policy.settings
        self._space = env.actions
        if policy.convolutional and not is_own(settings.network):
            self._body = Policy(settings, replace(env, actions=Discrete(env.actions.size + 1)))
            return
        judge = PolicySettings(virtual_batch_norm=False)
        if not policy.convolutional:
            judge = replace(settings, network="mlp", hidden=_VALUE_WIDTHS)
        self._judge = Policy(judge, replace(env, actions=Discrete(1)))

    def init(self, key: jax.Array) -> Params:
        (body_key, judge_key), size = jax.random.split(key), self._space.size
        if is_own(self.policy.settings.network):
            body = self.policy.initial(body_key, 0)
        else:
            gains = [_ACTION_GAIN] * size + [_VALUE_GAIN] * (self._judge is None)
            body = _orthogonal(self._body, body_key, gains)
        judge = _orthogonal(self._judge, judge_key, [_VALUE_GAIN]) if self._judge else None
        return Params(body, judge, None if isinstance(self._space, Discrete) else jnp.zeros(size))

    def vector(self, params: Params) -> Any:
        """The policy alone. NumPy or JAX."""
        if self._judge:
            return params.body
        named = self._body.split(params.body)
        return self.policy.join({n: named[n][..., : s[-1]] for n, s in self.policy.shapes.items()})

    def with_vector(self, params: Params, vector: jax.Array) -> Params:
        """The inverse of `vector`, which leaves the value's own weights as they are."""
        named, given = self._body.split(params.body), self.policy.split(vector)
        named = {n: named[n].at[..., : x.shape[-1]].set(x) for n, x in given.items()}
        return params._replace(body=self._body.join(named))

    def _outputs(
        self, params: Params, context: Context, observations: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        outputs = self._body.outputs(params.body, context, observations)
        allowed = self.policy.env.allowed(observations)
        if self._judge is None or params.judge is None:
            return masked(outputs[:, :-1], allowed), outputs[:, -1]
        values = self._judge.outputs(params.judge, context, observations)[:, 0]
        return masked(outputs, allowed), values

    def value(self, params: Params, context: Context, observations: jax.Array) -> jax.Array:
        return self._outputs(params, context, observations)[1]

    def _odds(
        self, params: Params, outputs: jax.Array, choices: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Log probabilities and entropies, both [n]."""
        if params.log_std is not None:
            entropy = jnp.sum(params.log_std + 0.5 * math.log(2 * math.pi * math.e))
            log_probs = Gaussian(outputs, params.log_std).log_prob(choices)
            return log_probs, jnp.broadcast_to(entropy, log_probs.shape)
        assert isinstance(self._space, Discrete)
        logs = self._space.within_branches(jax.nn.log_softmax, outputs)
        chosen = jnp.sum(logs * self._space.one_hot(choices), axis=1)
        return chosen, -jnp.sum(jnp.exp(logs) * logs, axis=1)

    def decide(
        self, params: Params, context: Context, key: jax.Array, observations: jax.Array
    ) -> tuple[jax.Array, Decision]:
        outputs, values = self._outputs(params, context, observations)
        if isinstance(self._space, Discrete):
            actions = choices = self._space.sample(key, outputs)
        else:
            assert params.log_std is not None
            noise = jax.random.normal(key, outputs.shape)
            choices = Gaussian(outputs, params.log_std).shift(noise)
            actions = self._space.from_unit(jnp.tanh(choices))
        return actions, Decision(choices, self._odds(params, outputs, choices)[0], values)

    def review(
        self, params: Params, context: Context, observations: jax.Array, choices: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log probabilities of earlier choices, the entropies and the values."""
        outputs, values = self._outputs(params, context, observations)
        return *self._odds(params, outputs, choices), values


_MOST_SCALED_REWARD = 10.0


class Segment(NamedTuple):
    """Leads with [steps, envs]."""

    observations: jax.Array
    decisions: Decision
    advantages: jax.Array

    @property
    def targets(self) -> jax.Array:
        return self.decisions.value + self.advantages


def generalised_advantages(
    rewards: jax.Array,
    values: jax.Array,
    last: jax.Array,
    ended: jax.Array,
    discount: Any,
    trace: Any,
) -> jax.Array:
    """Generalised advantage estimates [steps, ...] (Schulman et al. 2016), cut where `ended`.

    `last` is the value after the last step. With a `trace` of 1 they are A3C's n-step advantages.
    """
    discounts = jnp.where(ended, 0.0, discount)
    errors = rewards + discounts * jnp.concatenate([values[1:], last[None]]) - values

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = step[0] + step[1] * trace * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(last), (errors, discounts), reverse=True)[1]


class RewardScale(NamedTuple):
    """Divides rewards by the deviation of their discounted sums, so one rate serves every task."""

    sums: jax.Array
    moments: Moments
    rewards: RewardStatistics

    @classmethod
    def empty(cls, envs: int) -> "RewardScale":
        return cls(jnp.zeros(envs), Moments.empty(()), RewardStatistics.empty())

    def after(self, played: Steps, discount: Any) -> tuple["RewardScale", jax.Array]:
        def add(sums: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            sums = discount * sums + step[0]
            return jnp.where(step[1], 0, sums), sums

        steps = played.transitions
        statistics = self.rewards.after(steps, played.ages, steps.live)
        unit = statistics.standard()
        rewards = jnp.where(steps.live, steps.rewards - unit.offset, 0)
        usual = jnp.where(unit.is_usual(steps.rewards), rewards, 0)
        sums, seen = jax.lax.scan(add, self.sums, (usual, steps.terminated | steps.truncated))
        moments = pooled_with(self.moments, seen)
        scale = jnp.where(moments.varies, moments.scale, unit.scale)
        scaled = jnp.clip(rewards / scale, -_MOST_SCALED_REWARD, _MOST_SCALED_REWARD)
        return RewardScale(sums, moments, statistics), scaled


def clipped(gradient: Any, most: Any) -> Any:
    """No longer than `most`. One that is not finite becomes 0, so it cannot ruin the weights."""
    norm = jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradient)))
    share = jnp.minimum(1, most / norm)
    return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(norm), share * leaf, 0), gradient)
