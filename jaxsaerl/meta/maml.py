"""MAML (Finn et al. 2017): policy gradient inside, TRPO outside. Pure, on fixed samples.

Equation numbers are those of the ESNPS paper (Xu et al. 2020). B is the number of tasks.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxsaerl.meta import trpo
from jaxsaerl.meta.advantages import Samples
from jaxsaerl.policies.gaussian import Gaussian, Params, Policy

# A Fisher matrix estimated from fewer steps of a task than this saves too little to matter.
_LEAST_FISHER_SAMPLES = 200


@dataclass(frozen=True)
class MetaLearner:
    """The policy, and the constants of the inner and outer steps."""

    policy: Policy
    inner_rate: float = 0.1
    discount: float = 0.99
    trace: float = 1.0  # the λ of GAE
    first_order: bool = False
    max_kl: float = 0.01
    cg_iterations: int = 10
    damping: float = 1e-5
    fisher_fraction: float = 0.1
    chunk: int = 1  # tasks vmapped at once
    spread: Callable[[Callable[[Any], Any], Any], Any] = operator.call  # tasks over devices


class Task(NamedTuple):
    """What one task contributes to a meta-update."""

    before: Sequence[Samples]  # one for each inner step
    after: Samples  # played by the adapted policy
    adapted: Params  # that policy


def inner_step(
    policy: Policy, params: Params, samples: Samples, rate: Any, first_order: bool = False
) -> Params:
    """Equations 1, 5 and 7: θ + β·∇ mean(log π(a|s)·A), differentiable in θ."""

    def objective(params: Params) -> jax.Array:
        log_probs = policy(params, samples.observations).log_prob(samples.actions)
        return samples.mean(log_probs * samples.advantages)

    gradient = jax.grad(objective)(jax.lax.stop_gradient(params) if first_order else params)
    return jax.tree.map(lambda weight, gradient: weight + rate * gradient, params, gradient)


def inner_loop(learner: MetaLearner, params: Params, before: Sequence[Samples]) -> Params:
    """One inner step for each of `before`."""
    for samples in before:
        params = inner_step(
            learner.policy, params, samples, learner.inner_rate, learner.first_order
        )
    return params


def task_objective(
    learner: MetaLearner, params: Params, task: Task, played: Gaussian
) -> tuple[jax.Array, jax.Array]:
    """Equation 2 for one task, and the KL divergence between adapted policies.

    The objective is mean(π'(a|s) / played(a|s) · A), with π' adapted from `params`. As in
    MAML's own code, it leaves out how `params` changes which samples the inner steps see.
    """
    after = task.after
    new = learner.policy(inner_loop(learner, params, task.before), after.observations)
    log_ratio = new.log_prob(after.actions) - played.log_prob(after.actions)
    ratio = jnp.exp(jnp.where(after.live, log_ratio, 0))
    return after.mean(ratio * after.advantages), after.mean(played.kl(new))


def fisher_product(
    learner: MetaLearner, params: Params, tasks: Task, key: jax.Array
) -> Callable[[Params], Params]:
    """v to Jᵀ·M·J·v, the Hessian of the mean KL at `params`, on a share of each task's steps.

    J is the Jacobian of the adapted policies' outputs, through the inner loop, and M is a
    Gaussian's Fisher matrix. J is linearised once, and every product reuses it.
    """
    *before, after = _subsample([*tasks.before, tasks.after], learner.fisher_fraction, key)

    def outputs(params: Params, task: Task) -> Gaussian:
        rough = inner_loop(learner, params, task.before)
        # The subsample gives the derivative; the value stays that of the whole batch.
        adapted = jax.tree.map(
            lambda exact, x: exact + (x - jax.lax.stop_gradient(x)), task.adapted, rough
        )
        return learner.policy(adapted, task.after.observations)

    few = Task(before, after, tasks.adapted)
    played, forward = jax.linearize(
        lambda p: each_task(learner, lambda t: outputs(p, t), few), params
    )
    backward = jax.linear_transpose(forward, params)
    weights = after.live / jnp.maximum(after.live.sum(1, keepdims=True), 1) / len(after.live)
    precision = weights[..., None] * jnp.exp(-2 * played.log_std)[:, None]

    def product(vector: Params) -> Params:
        change = forward(vector)
        spread = 2 * weights.sum(1, keepdims=True) * change.log_std
        return backward(Gaussian(precision * change.mean, spread))[0]

    return product


def meta_gradient(learner: MetaLearner, params: Params, tasks: Task, played: Gaussian) -> Any:
    """The mean of `task_objective` over the tasks [B], and its gradient through the inner loop."""

    def one(pair: tuple[Task, Gaussian]) -> Any:
        return jax.value_and_grad(lambda p: task_objective(learner, p, *pair)[0])(params)

    return _mean(each_task(learner, one, (tasks, played)))


def meta_update(
    learner: MetaLearner, params: Params, tasks: Task, key: jax.Array
) -> tuple[Params, trpo.Step]:
    """One TRPO step on the meta-objective. Every array of `tasks` starts [B].

    The gradient and the line search use all samples, so an accepted step keeps the KL bound
    whatever share the Fisher product saw.
    """
    start, unravel = ravel_pytree(params)
    played = each_task(learner, lambda t: learner.policy(t.adapted, t.after.observations), tasks)
    value, gradient = meta_gradient(learner, params, tasks, played)
    product = fisher_product(learner, params, tasks, key)

    def assess(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = unravel(point)
        return _mean(
            each_task(learner, lambda x: task_objective(learner, params, *x), (tasks, played))
        )

    step = trpo.natural_step(
        ravel_pytree(gradient)[0],
        lambda vector: ravel_pytree(product(unravel(vector)))[0],
        learner.max_kl,
        learner.cg_iterations,
        learner.damping,
    )
    point, outcome = trpo.line_search(assess, start, value, step, learner.max_kl)
    return unravel(point), outcome


def each_task(learner: MetaLearner, function: Callable[[Any], Any], tasks: Any) -> Any:
    """Map `function` over the leading axis of `tasks`, `learner.chunk` at once on each device."""
    batch = learner.chunk if learner.chunk > 1 else None
    return learner.spread(lambda share: jax.lax.map(function, share, batch_size=batch), tasks)


def _mean(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.mean(0), tree)


def _subsample(batches: list[Samples], fraction: float, key: jax.Array) -> list[Samples]:
    size = batches[0].live.shape[1]
    kept = max(round(fraction * size), _LEAST_FISHER_SAMPLES)
    if kept >= size:
        return batches
    chosen = jax.random.choice(key, size, (kept,), replace=False)
    return jax.tree.map(lambda x: x[:, chosen], batches)
