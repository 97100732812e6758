"""From one task's R rollouts of H steps to the samples that a policy gradient needs."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp


class Samples(NamedTuple):
    """One task's N = R·H steps. Those after an episode's end are zero in every field."""

    observations: jax.Array  # [N, O]
    actions: jax.Array  # [N, A], before clipping
    advantages: jax.Array  # [N]
    live: jax.Array  # [N] bool

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values` [N] over live steps, and 0 if there is none."""
        return _live_mean(values, self.live)


def _live_mean(values: jax.Array, live: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(live, values, 0)) / jnp.maximum(jnp.sum(live), 1)


def discounted_sums(values: jax.Array, discount: float) -> jax.Array:
    """y[t] = Σ_k discount^k · values[t + k], for one episode's `values` [H]."""
    chex.assert_rank(values, 1)

    def add(later: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = value + discount * later
        return total, total

    return jax.lax.scan(add, jnp.zeros_like(values[0]), values, reverse=True)[1]


def baseline_features(observations: jax.Array) -> jax.Array:
    """[o, o², t, t², t³, 1] with o clipped to ±10 and t = step/100: [H, O] to [H, 2·O + 4]."""
    chex.assert_rank(observations, 2)
    o = jnp.clip(observations, -10, 10)
    t = jnp.arange(len(o), dtype=o.dtype)[:, None] / 100
    return jnp.concatenate([o, o**2, t, t**2, t**3, jnp.ones_like(t)], axis=1)


def linear_baseline(
    observations: jax.Array, returns: jax.Array, live: jax.Array, ridge: float = 1e-5
) -> jax.Array:
    """Fitted values [R, H] of the ridge regression of `returns` [R, H] on the live steps.

    With X the features and QR = [X; √ridge·I], the fit is Q·Qᵀ·y over X's rows. The normal
    equations would square a condition number that float32 barely holds, whereas a projection
    stays finite whatever features are constant or repeated.
    """
    chex.assert_equal_shape_prefix([observations, returns, live], 2)
    features = jnp.where(live[..., None], jax.vmap(baseline_features)(observations), 0)
    features = features.reshape(live.size, -1)
    penalty = jnp.sqrt(ridge) * jnp.eye(features.shape[1], dtype=features.dtype)
    q = jnp.linalg.qr(jnp.concatenate([features, penalty]))[0][: live.size]
    fitted = q @ (jnp.where(live, returns, 0).ravel() @ q)
    return jnp.where(live, fitted.reshape(live.shape), 0)


def gae(rewards: jax.Array, values: jax.Array, discount: float, trace: float) -> jax.Array:
    """Generalised advantage estimates [H] of one episode, with λ = `trace`.

    After the end, `values` [H] are the discounted sums of `rewards` [H], such as zeros. The
    horizon is an end too, since the baseline knows the time.
    """
    chex.assert_equal_shape([rewards, values])
    errors = rewards + discount * jnp.append(values[1:], 0) - values
    return discounted_sums(errors, discount * trace)


def standardise(values: jax.Array, live: jax.Array) -> jax.Array:
    """Give the live `values` mean 0 and variance 1, and make the rest 0."""
    centred = jnp.where(live, values - _live_mean(values, live), 0)
    largest = jnp.abs(centred).max()
    centred /= jnp.where(largest > 0, largest, 1)  # So that no square overflows or vanishes.
    return centred / jnp.sqrt(jnp.where(largest > 0, _live_mean(centred**2, live), 1))


def task_samples(
    observations: jax.Array,
    actions: jax.Array,
    rewards: jax.Array,
    live: jax.Array,
    *,
    discount: float,
    trace: float,
) -> Samples:
    """Baseline, GAE and standardisation for one task, whose arrays all start [R, H]."""
    # `where`, not a product: a dead step may hold NaN, which would also reach the gradient.
    observations, actions = (jnp.where(live[..., None], x, 0) for x in (observations, actions))
    # A cubic in t cannot fit the return of a large offset, so it goes first. Steps after the end
    # lose it too, which makes this a baseline: ending early keeps its true worth.
    first = rewards.ravel()[live.argmax()]
    offset = jnp.where(live.any(), first + _live_mean(rewards - first, live), 0)
    rewards = jnp.where(live, rewards, 0) - offset
    returns = jax.vmap(discounted_sums, (0, None))(rewards, discount)
    values = jnp.where(live, linear_baseline(observations, returns, live), returns)
    advantages = jax.vmap(gae, (0, 0, None, None))(rewards, values, discount, trace)
    fields = (observations, actions, standardise(advantages, live), live)
    return Samples(*(jax.lax.collapse(x, 0, 2) for x in fields))
