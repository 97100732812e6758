"""Several generations in one compiled call, so that the host only logs between blocks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.trainer import Limit

MOST_STEPS = 64


def run_block(
    step: Callable[[Any], tuple[Any, dict[str, jax.Array]]],
    state: Any,
    limit: Limit,
    needs_host: Callable[[Any], jax.Array],
) -> tuple[Any, jax.Array, dict[str, jax.Array]]:
    """Take at least one step, and stop with the first that reaches `limit` or `needs_host`.

    The limit is traced, so blocks of any length run the same machine code and give the same
    bits. Returns the state, the count of steps, and their metrics in rows [MOST_STEPS, ...].
    """
    step = jax.jit(step)  # Traced once, for both its shapes and the loop.

    def going(carry: tuple[Any, ...]) -> jax.Array:
        state, count, _, frames_left = carry
        return (count == 0) | ((count < limit.steps) & (frames_left > 0) & ~needs_host(state))

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, count, rows, frames_left = carry
        state, metrics = step(state)
        rows = {name: rows[name].at[count].set(value) for name, value in metrics.items()}
        frames = jnp.append(metrics["member_frames"], metrics.get("oracle_frames", 0))
        overflows = frames.sum(dtype=float) > 2**30
        return state, count + 1, rows, jnp.where(overflows, 0, frames_left - frames.sum())

    shapes = jax.eval_shape(step, state)[1]
    rows = {name: jnp.zeros((MOST_STEPS, *s.shape), s.dtype) for name, s in shapes.items()}
    return jax.lax.while_loop(going, advance, (state, jnp.int32(0), rows, limit.frames))[:3]
