"""Compiled loops: those that stay cheap under `vmap` and on an accelerator, and blocks of training
steps, for one seed or many, between which the host only logs."""

import time
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.runtime import compilation, hardware

Carry = TypeVar("Carry")
# On a GPU the host reads a loop's predicate, so it is tested only once in so many steps.
STEPS_A_TEST = 16
_MOST_STEPS = 64
# A block is what a signal drops, and what a time limit overshoots by.
_BLOCK_SECONDS = 0.5
_MOST_FRAMES = 2**30


@jax.custom_batching.custom_vmap
def shared_max(value: jax.Array) -> jax.Array:
    """`value`, or under `vmap` the largest of all, which is the same for the whole axis.

    A predicate that differs along the axis would turn a loop's every carry into a select, which
    copies it at each step, and would make a `cond` run both branches.
    """
    return value


@shared_max.def_vmap
def _over_the_axis(size: int, batched: list[bool], value: jax.Array) -> tuple[jax.Array, bool]:
    return shared_max(value.max(axis=0) if batched[0] else value), False


def while_any(
    going: Callable[[Carry], jax.Array], step: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """Repeat `step` at least for as long as `going`. Further steps must change no result."""

    def block(carry: Carry) -> Carry:
        return jax.lax.fori_loop(0, STEPS_A_TEST, lambda _, carry: step(carry), carry)

    body = step if hardware.on_cpu() else block
    return jax.lax.while_loop(lambda carry: shared_max(going(carry)), body, carry)


def if_any(mask: jax.Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()`, which must equal `otherwise` wherever `mask` is false, if any is true."""
    return jax.lax.cond(shared_max(jnp.any(mask)), compute, lambda: otherwise)


class Limit(NamedTuple):
    """How far a block may go: it ends, at the latest, with the step that reaches either."""

    steps: int
    frames: int


class StepRecord(NamedTuple):
    """One finished step."""

    frames: int
    """Frames that this step used."""
    metrics: Mapping[str, Any]
    """Numbers or small arrays. Whatever is not finite is logged as null."""


def run_block(
    step: Callable[[jax.Array, Any], tuple[Any, dict[str, jax.Array]]],
    state: Any,
    limit: Limit,
    frames_of: Callable[[dict[str, jax.Array]], jax.Array],
    needs_host: Callable[[Any], jax.Array],
) -> tuple[Any, jax.Array, dict[str, jax.Array]]:
    """Stop with the first step that reaches `limit` or `needs_host`. A limit of 0 steps takes none.

    `step(i, state)` is the i-th. The limit is traced, so blocks of any length run the same machine
    code and give the same bits. Returns the state, the count of steps, and their metrics in rows.
    """
    step = jax.jit(step)  # Traced once, for both its shapes and the loop.

    def going(carry: tuple[Any, ...]) -> jax.Array:
        state, count, _, frames_left = carry
        return (count < limit.steps) & ((count == 0) | ((frames_left > 0) & ~needs_host(state)))

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, count, rows, frames_left = carry
        state, metrics = step(count, state)
        rows = {name: rows[name].at[count].set(value) for name, value in metrics.items()}
        frames = frames_of(metrics)
        overflows = frames.sum(dtype=float) > _MOST_FRAMES
        return state, count + 1, rows, jnp.where(overflows, 0, frames_left - frames.sum())

    shapes = jax.eval_shape(step, jnp.int32(0), state)[1]
    rows = {name: jnp.zeros((_MOST_STEPS, *s.shape), s.dtype) for name, s in shapes.items()}
    return jax.lax.while_loop(going, advance, (state, jnp.int32(0), rows, limit.frames))[:3]


class Call(NamedTuple):
    """One seed's block, ready to run."""

    limit: Limit
    arguments: tuple[Any, ...]
    finish: Callable[[Any, list[dict[str, Any]]], tuple[Any, list[StepRecord]]]
    """The host's part: from the state and each step's metrics to what `advance` returns."""


def _steps(rows: dict[str, np.ndarray], count: int) -> list[dict[str, Any]]:
    """In JSON's types, a column at a time: value by value would take longer than a small step."""
    columns = (np.where(np.isfinite(x[:count]), x[:count], np.array(None)) for x in rows.values())
    return [
        dict(zip(rows, row, strict=True))
        for row in zip(*(x.tolist() for x in columns), strict=True)
    ]


class Blocks:
    """Runs `block(limit, *arguments)`, which ends in `run_block`, for about half a second."""

    def __init__(self, block: Callable[..., Any], cpu_options: Mapping[str, Any] | None) -> None:
        def together(calls: list[Any]) -> list[Any]:
            results = jax.vmap(block)(*jax.tree.map(lambda *x: jnp.stack(x), *calls))
            return [jax.tree.map(itemgetter(i), results) for i in range(len(calls))]

        self.block, self._steps = block, 1
        self._one, self._together = (compilation.jit(f, cpu_options) for f in (block, together))

    def vectorises(self) -> bool:
        """Under `vmap` every seed pays for the longest episode and the most updates of any. An
        accelerator has the room for that, but a CPU would take up to three times as long."""
        return not hardware.on_cpu()

    def run(self, calls: Sequence[Call]) -> list[tuple[Any, list[StepRecord]] | None]:
        """A seed that may take no step gives None."""
        started = time.perf_counter()
        inputs = [
            (Limit(min(steps, self._steps), min(frames, _MOST_FRAMES)), *arguments)
            for (steps, frames), arguments, _ in calls
        ]
        if len(calls) > 1 and self.vectorises():
            results = self._together(inputs)
        else:
            results = [self._one(*own) for own in inputs]
        logs = jax.device_get([result[1:] for result in results])
        most = max(count for count, _ in logs)
        affordable = int(most * _BLOCK_SECONDS / (time.perf_counter() - started))
        self._steps = max(1, min(affordable, 2 * self._steps, _MOST_STEPS))
        return [
            call.finish(result[0], _steps(rows, count)) if count else None
            for call, result, (count, rows) in zip(calls, results, logs, strict=True)
        ]
