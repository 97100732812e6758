"""MAML (Finn et al. 2017): policy gradient inside, TRPO outside. Pure, on fixed samples.

A `policy` is any function from weights and observations [N, O] to the mean [N, A] and the log-std
[A] of its actions. Equation numbers are those of the ESNPS paper (Xu et al. 2020).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

__all__ = [
    "Gaussian",
    "LineSearch",
    "Samples",
    "Task",
    "gae",
    "inner_step",
    "line_search",
    "linear_baseline",
    "meta_objective",
    "natural_step",
    "outer_step",
    "task_samples",
]

Params = Any
"""A policy's weights, as a pytree. Leading axes, if any, are models or tasks."""
PolicyFn = Callable[[Params, jax.Array], tuple[jax.Array, jax.Array]]

_BACKTRACKS, _BACKTRACK_RATIO = 15, 0.8
# A Fisher matrix estimated from fewer steps of a task than this saves too little to matter.
_LEAST_FISHER_SAMPLES = 200


class Gaussian(NamedTuple):
    """Independent normal distributions over an action: `mean` [..., A] and `log_std` [A]."""

    mean: jax.Array
    log_std: jax.Array

    def log_prob(self, actions: jax.Array) -> jax.Array:
        """The log density of `actions` [..., A], as [...]."""
        log_std = jnp.broadcast_to(self.log_std, self.mean.shape)
        z = (actions - self.mean) * jnp.exp(-log_std)
        return -jnp.sum(0.5 * z**2 + log_std + 0.5 * math.log(2 * math.pi), axis=-1)

    def kl(self, other: "Gaussian") -> jax.Array:
        """KL(self || other), as [...]."""
        gap = self.log_std - other.log_std
        z = (self.mean - other.mean) * jnp.broadcast_to(jnp.exp(-other.log_std), self.mean.shape)
        return 0.5 * jnp.sum(z**2, axis=-1) + jnp.sum(0.5 * jnp.expm1(2 * gap) - gap)

    def shift(self, noise: jax.Array) -> jax.Array:
        """Turn standard normal `noise` [..., A] into a sample."""
        return self.mean + noise * jnp.broadcast_to(jnp.exp(self.log_std), noise.shape)


class Samples(NamedTuple):
    """One task's steps: `observations` [N, O], unclipped `actions` [N, A], `advantages` [N], and
    `live` [N], which is false after an episode's end."""

    observations: jax.Array
    actions: jax.Array
    advantages: jax.Array
    live: jax.Array


class Task(NamedTuple):
    """What one task gives a meta-update: the `Samples` of each inner step (`before`), the weights
    that those steps led to (`adapted`), and the `Samples` that these played (`after`)."""

    before: Sequence[Samples]
    adapted: Params
    after: Samples


class LineSearch(NamedTuple):
    """Whether a step was `accepted`, after how many `backtracks`, with what `improvement` and `kl`.
    After a failure those two are 0: nothing moved."""

    accepted: jax.Array
    backtracks: jax.Array
    improvement: jax.Array
    kl: jax.Array


def _live_mean(values: jax.Array, live: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(live, values, 0)) / jnp.maximum(jnp.sum(live), 1)


def _discounted_sums(values: jax.Array, discount: ArrayLike) -> jax.Array:
    def add(later: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = value + discount * later
        return total, total

    return jax.lax.scan(add, jnp.zeros_like(values[0]), values, reverse=True)[1]


def _standardised(values: jax.Array, live: jax.Array) -> jax.Array:
    centred = jnp.where(live, values - _live_mean(values, live), 0)
    largest = jnp.abs(centred).max()
    centred /= jnp.where(largest > 0, largest, 1)  # So that no square overflows or vanishes.
    return centred / jnp.sqrt(jnp.where(largest > 0, _live_mean(centred**2, live), 1))


def linear_baseline(
    observations: jax.Array, returns: jax.Array, live: jax.Array, ridge: float = 1e-5
) -> jax.Array:
    """The ridge regression of `returns` on [o, o², t, t², t³, 1], over the `live` steps.

    `observations` [R, H, O] are clipped to ±10, and t is the step over 100. The other arrays and
    the fitted values are [R, H], for R rollouts of H steps.

    >>> seen = jnp.array([[[1.0], [2.0]], [[3.0], [5.0]], [[0.0], [4.0]]])
    >>> fitted = js.maml.linear_baseline(seen, 2 * seen[..., 0] + 1, jnp.ones((3, 2), bool))
    >>> fitted.round().tolist()
    [[3.0, 5.0], [7.0, 11.0], [1.0, 9.0]]
    """
    chex.assert_rank(observations, 3)
    chex.assert_shape([returns, live], observations.shape[:2])
    o = jnp.clip(observations, -10, 10)
    t = jnp.indices((*live.shape, 1), o.dtype)[1] / 100
    features = jnp.concatenate([o, o**2, t, t**2, t**3, jnp.ones_like(t)], axis=2)
    features = jnp.where(live[..., None], features, 0).reshape(live.size, -1)
    # With QR = [X; √ridge·I] the fit is Q·Qᵀ·y. The normal equations would square a condition
    # number that float32 barely holds, whereas a projection bears constant or repeated features.
    penalty = jnp.sqrt(ridge) * jnp.eye(features.shape[1], dtype=features.dtype)
    q = jnp.linalg.qr(jnp.concatenate([features, penalty]))[0][: live.size]
    fitted = q @ (jnp.where(live, returns, 0).ravel() @ q)
    return jnp.where(live, fitted.reshape(live.shape), 0)


def gae(rewards: jax.Array, values: jax.Array, discount: ArrayLike, trace: ArrayLike) -> jax.Array:
    """Generalised advantages of one episode: A[t] = Σk (γλ)^k δ[t + k], where λ is `trace`.

    δ[t] = r[t] + γ V[t + 1] − V[t], and all arrays are [H]. The horizon counts as an end, since the
    baseline knows the time.

    >>> js.maml.gae(jnp.array([1.0, 0.0, 2.0]), jnp.array([1.0, 2.0, 4.0]), 0.5, 0.5).tolist()
    [0.875, -0.5, -2.0]
    """
    chex.assert_rank(rewards, 1)
    chex.assert_equal_shape([rewards, values])
    errors = rewards + discount * jnp.append(values[1:], 0) - values
    return _discounted_sums(errors, discount * trace)


def task_samples(
    observations: jax.Array,
    actions: jax.Array,
    rewards: jax.Array,
    live: jax.Array,
    discount: ArrayLike = 0.99,
    trace: ArrayLike = 1.0,
) -> Samples:
    """One task's rollouts as N = R·H `Samples`: `linear_baseline`, `gae`, then standardisation.

    The arrays are [R, H, O], [R, H, A], [R, H] and [R, H]. Unlike in MAML's own code, the rewards'
    unit changes no advantage, and nor does their offset unless an episode ends early.

    >>> blank, rewards = jnp.zeros((2, 1, 1)), jnp.array([[1001.0], [1003.0]])
    >>> js.maml.task_samples(blank, blank, rewards, jnp.ones((2, 1), bool)).advantages.tolist()
    [-1.0, 1.0]
    """
    chex.assert_rank([observations, actions, rewards, live], [3, 3, 2, 2])
    chex.assert_equal_shape_prefix([observations, actions, rewards, live], 2)
    # `where`, not a product: a dead step may hold NaN, which would also reach the gradient.
    observations, actions = (jnp.where(live[..., None], x, 0) for x in (observations, actions))
    rewards = jnp.where(live, rewards, 0)
    # A cubic in t cannot fit the return of a large offset, so it goes first. Steps after the end
    # lose it too, which makes this a baseline: ending early keeps its true worth.
    first = rewards.ravel()[live.argmax()]
    rewards -= first + _live_mean(rewards - first, live)
    returns = jax.vmap(_discounted_sums, (0, None))(rewards, discount)
    values = jnp.where(live, linear_baseline(observations, returns, live), returns)
    advantages = jax.vmap(gae, (0, 0, None, None))(rewards, values, discount, trace)
    fields = (observations, actions, _standardised(advantages, live), live)
    return Samples(*(jax.lax.collapse(x, 0, 2) for x in fields))


def _distribution(policy: PolicyFn, params: Params, samples: Samples) -> Gaussian:
    return Gaussian(*policy(params, samples.observations))


def inner_step(
    policy: PolicyFn, params: Params, samples: Samples, rate: ArrayLike, first_order: bool = False
) -> Params:
    """Equations 1, 5 and 7, for one task: θ′ = θ + β ∇ mean(log π(a|s) · A), over live steps.

    It is differentiable in θ and in the `rate` β. With `first_order`, dθ′/dθ is the identity.

    >>> policy = lambda gain, observations: (gain * observations, jnp.zeros(1))
    >>> one = jnp.ones((1, 1))  # The action 3 was good, where the mean is 1.
    >>> samples = js.maml.Samples(one, 3 * one, jnp.ones(1), jnp.ones(1, bool))
    >>> adapted = lambda gain: js.maml.inner_step(policy, gain, samples, 0.25)
    >>> float(adapted(1.0)), float(jax.grad(adapted)(1.0))
    (1.5, 0.75)
    """
    chex.assert_rank([samples.actions, samples.advantages, samples.live], [2, 1, 1])
    chex.assert_equal_shape_prefix(list(samples), 1)

    def objective(params: Params) -> jax.Array:
        drawn = _distribution(policy, params, samples)
        chex.assert_equal_shape([drawn.mean, samples.actions])
        return _live_mean(drawn.log_prob(samples.actions) * samples.advantages, samples.live)

    gradient = jax.grad(objective)(jax.lax.stop_gradient(params) if first_order else params)
    return jax.tree.map(lambda weight, gradient: weight + rate * gradient, params, gradient)


def _inner_loop(
    policy: PolicyFn, params: Params, task: Task, rate: ArrayLike, first_order: bool
) -> Params:
    for samples in task.before:
        params = inner_step(policy, params, samples, rate, first_order)
    return params


def meta_objective(
    policy: PolicyFn,
    params: Params,
    task: Task,
    rate: ArrayLike,
    first_order: bool = False,
    played: Gaussian | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Equation 2 for one task, mean(π′(a|s) / played(a|s) · A), and the mean KL(played || π′).

    π′ is `params` after the inner steps, and `played` the policy `task.adapted`, unless it is given
    to save a pass. As in MAML's own code, the gradient leaves out how `params` changes which
    samples the inner steps see.

    >>> policy = lambda gain, observations: (gain * observations, jnp.zeros(1))
    >>> one = jnp.ones((1, 1))
    >>> samples = js.maml.Samples(one, 3 * one, jnp.ones(1), jnp.ones(1, bool))
    >>> task = js.maml.Task(before=[samples], adapted=1.5, after=samples)
    >>> objective = lambda gain: js.maml.meta_objective(policy, gain, task, 0.25)[0]
    >>> float(jax.grad(objective)(1.0))  # (3 − 1.5) · 0.75
    1.125
    """
    after = task.after
    chex.assert_rank([after.actions, after.advantages, after.live], [2, 1, 1])
    if played is None:
        played = _distribution(policy, jax.lax.stop_gradient(task.adapted), after)
    new = _distribution(policy, _inner_loop(policy, params, task, rate, first_order), after)
    log_ratio = new.log_prob(after.actions) - played.log_prob(after.actions)
    ratio = jnp.exp(jnp.where(after.live, log_ratio, 0))
    return _live_mean(ratio * after.advantages, after.live), _live_mean(played.kl(new), after.live)


def natural_step(
    gradient: jax.Array,
    fisher: Callable[[jax.Array], jax.Array],
    max_kl: ArrayLike,
    iterations: int = 10,
    damping: ArrayLike = 1e-5,
) -> jax.Array:
    """TRPO's step s ∝ (F + damping·I)⁻¹ g, whose predicted KL, ½ sᵀFs, is `max_kl`.

    `gradient` and the step are [D]. `fisher` gives F·v, for so many conjugate-gradient iterations.

    >>> step = js.maml.natural_step(jnp.array([3.0, 4.0]), lambda v: 2 * v, max_kl=25.0)
    >>> step.round(2).tolist()
    [3.0, 4.0]
    """
    chex.assert_rank(gradient, 1)
    direction, _ = cg(lambda v: fisher(v) + damping * v, gradient, maxiter=iterations)
    # Conjugate gradients leave a residual orthogonal to the solution, so sᵀFs = sᵀg.
    return direction * jnp.sqrt(2 * max_kl / (direction @ gradient))


def line_search(
    assess: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    start: jax.Array,
    value: ArrayLike,
    step: jax.Array,
    max_kl: ArrayLike,
) -> tuple[jax.Array, LineSearch]:
    """The first of start + 0.8^k · step, up to k = 15, that improves on `value` within `max_kl`.

    `assess` gives the objective and the KL at a point [D]. If none will do, the result is `start`.

    >>> assess = lambda point: (point[0], point[0] ** 2)
    >>> point, found = js.maml.line_search(assess, jnp.zeros(1), 0.0, jnp.ones(1), max_kl=0.5)
    >>> round(float(point[0]), 2), int(found.backtracks)
    (0.64, 2)
    """
    chex.assert_rank(start, 1)
    chex.assert_equal_shape([start, step])

    def point(backtracks: jax.Array) -> jax.Array:
        return start + _BACKTRACK_RATIO**backtracks * step

    def attempt(last: LineSearch) -> LineSearch:
        new_value, kl = assess(point(last.backtracks + 1))
        accepted = jnp.isfinite(new_value) & (new_value > value) & (kl <= max_kl)
        improvement, kl = (jnp.where(accepted, x, 0) for x in (new_value - value, kl))
        return LineSearch(accepted, last.backtracks + 1, improvement, kl)

    zero = jnp.zeros((), start.dtype)
    first = LineSearch(jnp.array(False), jnp.int32(-1), zero, zero)
    last = jax.lax.while_loop(lambda x: ~x.accepted & (x.backtracks < _BACKTRACKS), attempt, first)
    return jnp.where(last.accepted, point(last.backtracks), start), last


def _fisher_product(
    distributions: Callable[[jax.Array], Gaussian], point: jax.Array, live: jax.Array
) -> Callable[[jax.Array], jax.Array]:
    """v to JᵀMJv, the Hessian of the mean KL between `distributions` [B, N] around `point`.

    J is their Jacobian, linearised once for all products, and M a Gaussian's Fisher matrix.
    """
    played, forward = jax.linearize(distributions, point)
    backward = jax.linear_transpose(forward, point)
    weights = live / jnp.maximum(live.sum(1, keepdims=True), 1) / len(live)
    precision = weights[..., None] * jnp.exp(-2 * played.log_std)[:, None]

    def product(vector: jax.Array) -> jax.Array:
        change = forward(vector)
        spread = 2 * weights.sum(1, keepdims=True) * change.log_std
        return backward(Gaussian(precision * change.mean, spread))[0]

    return product


def _subsample(key: jax.Array | None, tasks: Task, fraction: float) -> Task:
    size = tasks.after.live.shape[1]
    kept = max(round(fraction * size), _LEAST_FISHER_SAMPLES)
    if kept >= size:
        return tasks
    if key is None:
        raise TypeError("a fisher_fraction below 1 draws its samples at random. Give a key.")
    chex.assert_equal_shape([samples.live for samples in (*tasks.before, tasks.after)])
    chosen = jax.random.choice(key, size, (kept,), replace=False)
    before, after = jax.tree.map(lambda x: x[:, chosen], (tasks.before, tasks.after))
    return Task(before, tasks.adapted, after)


def outer_step(
    policy: PolicyFn,
    params: Params,
    tasks: Task,
    rate: ArrayLike,
    max_kl: ArrayLike = 0.01,
    *,
    first_order: bool = False,
    cg_iterations: int = 10,
    fisher_fraction: float = 1.0,
    key: jax.Array | None = None,
    over_tasks: Callable[[Callable], Callable] = jax.vmap,
) -> tuple[Params, LineSearch]:
    """One TRPO step on the mean `meta_objective` of B tasks. Every array of `tasks` starts [B].

    The KL bound is between adapted policies. The Fisher matrix sees `fisher_fraction` of the steps,
    which `key` draws. The gradient and the line search see all, so an accepted step keeps the
    bound. `over_tasks` may replace `vmap` by a map that takes less memory.

    >>> policy = lambda gain, observations: (gain * observations, jnp.zeros(1))
    >>> one = jnp.ones((1, 1, 1))  # One task of one step.
    >>> samples = js.maml.Samples(one, 3 * one, one[0], one[0] > 0)
    >>> tasks = js.maml.Task(before=[samples], adapted=jnp.array([1.5]), after=samples)
    >>> gain, found = js.maml.outer_step(policy, jnp.array(1.0), tasks, rate=0.25)
    >>> bool(gain > 1), bool(0 < found.kl <= 0.01)
    (True, True)
    """
    chex.assert_rank(tasks.after.live, 2)
    chex.assert_tree_shape_prefix(tasks, tasks.after.live.shape[:1])
    start, unravel = ravel_pytree(params)
    played = over_tasks(lambda task: _distribution(policy, task.adapted, task.after))(tasks)
    few = _subsample(key, tasks, fisher_fraction)

    def objective(point: jax.Array, task: Task, played: Gaussian) -> tuple[jax.Array, jax.Array]:
        return meta_objective(policy, unravel(point), task, rate, first_order, played)

    def mean_over_tasks(function: Callable, point: jax.Array) -> Any:
        results = over_tasks(lambda pair: function(point, *pair))((tasks, played))
        return jax.tree.map(lambda x: x.mean(0), results)

    def adapted(point: jax.Array, task: Task) -> Gaussian:
        rough = _inner_loop(policy, unravel(point), task, rate, first_order)
        # The subsample gives the derivative; the value stays that of the whole batch.
        exact = jax.tree.map(lambda x, y: x + (y - jax.lax.stop_gradient(y)), task.adapted, rough)
        return _distribution(policy, exact, task.after)

    (value, _), gradient = mean_over_tasks(jax.value_and_grad(objective, has_aux=True), start)
    fisher = _fisher_product(
        lambda point: over_tasks(lambda task: adapted(point, task))(few), start, few.after.live
    )
    step = natural_step(gradient, fisher, max_kl, cg_iterations)
    point, found = line_search(lambda x: mean_over_tasks(objective, x), start, value, step, max_kl)
    return unravel(point), found
