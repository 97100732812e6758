"""Compiled loops: those that stay cheap under `vmap` and on an accelerator, and blocks of training
steps, for one seed or many, between which the host only logs."""

import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.runtime import compilation, hardware

Carry = TypeVar("Carry")
# On a GPU the host reads a loop's predicate, so it is tested only once in so many steps.
STEPS_A_TEST = 16
_MOST_STEPS = 64
# A block is what a signal drops, and what a time limit overshoots by.
_BLOCK_SECONDS = 0.5
_MOST_FRAMES = 2**30
_NUMBERS_AT_ONCE = 2**26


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


def map_rows(function: Callable[[Any], Any], rows: Any, numbers_a_row: int) -> Any:
    """`jax.lax.map` where `vmap` could take too much memory. A CPU takes one row at a time, and an
    accelerator, which pays for each trip, as many as is safe."""
    size = 1 if hardware.on_cpu() else _NUMBERS_AT_ONCE // max(numbers_a_row, 1)
    return jax.lax.map(function, rows, batch_size=size if size > 1 else None)


# The next four are Python's own control flow on the host, and JAX's in a trace. So one text serves
# compiled and pooled environments.


def choose(condition: Any, chosen: Carry, other: Carry) -> Carry:
    """One of two pytrees, in the types of the `other`."""
    if not isinstance(condition, jax.core.Tracer):
        return chosen if condition else other
    return jax.tree.map(partial(jnp.where, condition), _like(chosen, other), other)


def when(condition: Any, compute: Callable[[], Carry], otherwise: Carry) -> Carry:
    """`compute()` if `condition` holds. Under `vmap` it runs only if that holds for any."""
    if not isinstance(condition, jax.core.Tracer):
        return compute() if condition else otherwise

    def computed() -> Carry:
        new = _like(compute(), otherwise)
        return jax.tree.map(partial(_where_it_differs, condition), new, otherwise)

    return if_any(condition, computed, otherwise)


@jax.custom_batching.custom_vmap
def _where_it_differs(condition: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """`new`, in a branch that is taken if `condition` holds for any. A select would be a kernel for
    each array, and only a condition that differs along a `vmap` needs one."""
    return new


@_where_it_differs.def_vmap
def _selected(size: int, batched: list[bool], *operands: jax.Array) -> tuple[Any, bool]:
    axes = [0 if own else None for own in batched]
    if batched[0]:
        return jax.vmap(jnp.where, axes)(*operands), True
    pairs = zip(operands[1:], batched[1:], strict=True)
    both = (x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in pairs)
    return _where_it_differs(operands[0], *both), True


def repeat(times: Any, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    if compilation.tracing():
        return jax.lax.fori_loop(0, jnp.int32(times), lambda _, carry: body(carry), carry)
    for _ in range(int(times)):
        carry = body(carry)
    return carry


def repeat_while(
    going: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    if compilation.tracing():
        return jax.lax.while_loop(going, lambda carry: _like(body(carry), carry), carry)
    while going(carry):
        carry = body(carry)
    return carry


def _like(new: Any, old: Any) -> Any:
    def cast(value: Any, like: Any) -> Any:
        found, wanted = jax.typeof(value).dtype, jax.typeof(like).dtype
        if jnp.issubdtype(found, jnp.floating) and jnp.issubdtype(wanted, jnp.integer):
            raise InputError(
                "a part of the state starts as an int, and later is a float. Write 0.0."
            )
        return value if found == wanted else jnp.asarray(value).astype(wanted)

    return jax.tree.map(cast, new, old)


class Limit(NamedTuple):
    """How far a block may go: it ends, at the latest, with the step that reaches either."""

    steps: int
    frames: int


def _steps(rows: dict[str, np.ndarray], count: int) -> list[dict[str, Any]]:
    """In JSON's types, a column at a time: value by value would take longer than a small step."""
    columns = (np.where(np.isfinite(x[:count]), x[:count], np.array(None)) for x in rows.values())
    return [
        dict(zip(rows, row, strict=True))
        for row in zip(*(x.tolist() for x in columns), strict=True)
    ]


class Blocks:
    """Takes about half a second of steps in one compiled call.

    `step(state)` gives a state and metrics with its `frames`. No step follows metrics that are
    `final`. The limit is traced, so blocks of any length run the same code and give the same bits.
    """

    def __init__(
        self, step: Callable, final: Callable, cpu_options: Mapping[str, Any] | None
    ) -> None:
        def together(calls: list[Any]) -> list[Any]:
            results = jax.vmap(self.block)(*jax.tree.map(lambda *x: jnp.stack(x), *calls))
            return [jax.tree.map(itemgetter(i), results) for i in range(len(calls))]

        self._step, self._final, self._steps = step, final, 1
        self._one, self._together = (
            compilation.jit(f, cpu_options) for f in (self.block, together)
        )

    def block(self, limit: Limit, state: Any) -> tuple[Any, jax.Array, dict[str, jax.Array]]:
        """The state, the count of steps, and their metrics in rows."""
        step = jax.jit(self._step)  # Traced once, for both its shapes and the loop.

        def going(carry: tuple[Any, ...]) -> jax.Array:
            _, count, _, frames_left = carry
            return (count < limit.steps) & (frames_left > 0)

        def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, count, rows, frames_left = carry
            state, metrics = step(state)
            rows = {name: rows[name].at[count].set(value) for name, value in metrics.items()}
            frames = jnp.minimum(metrics["frames"], _MOST_FRAMES).astype(int)
            return state, count + 1, rows, jnp.where(self._final(metrics), 0, frames_left - frames)

        shapes = jax.eval_shape(step, state)[1]
        rows = {name: jnp.zeros((_MOST_STEPS, *s.shape), s.dtype) for name, s in shapes.items()}
        return jax.lax.while_loop(going, advance, (state, jnp.int32(0), rows, limit.frames))[:3]

    def one_step(self, state: Any) -> tuple[Any, dict[str, np.ndarray]]:
        state, _, rows = self._one(Limit(1, 1), state)
        return state, {name: values[0] for name, values in jax.device_get(rows).items()}

    def vectorises(self) -> bool:
        """Under `vmap` every seed pays for the longest episode and the most updates of any. An
        accelerator has the room for that, but a CPU would take up to three times as long."""
        return not hardware.on_cpu()

    def run(self, states: Sequence[Any], limits: Sequence[Limit]) -> list[tuple[Any, list[dict]]]:
        """Each seed's state, and the metrics of each step that it took."""
        started = time.perf_counter()
        calls = [
            (Limit(min(steps, self._steps), min(frames, _MOST_FRAMES)), hardware.replicate(state))
            for state, (steps, frames) in zip(states, limits, strict=True)
        ]
        homes: dict[Any, list[int]] = {}
        for seed, (_, state) in enumerate(calls):
            homes.setdefault(frozenset(state.seed.devices()), []).append(seed)

        def on_one_device(seeds: list[int]) -> dict[int, Any]:
            own = [calls[seed] for seed in seeds]
            together = len(own) > 1 and self.vectorises()
            results = self._together(own) if together else [self._one(*call) for call in own]
            return dict(zip(seeds, results, strict=True))

        # A loop holds the thread that starts it, so each device needs its own.
        with ThreadPoolExecutor(len(homes), "jaxsaerl-device") as threads:
            done = ChainMap(
                *(threads.map if len(homes) > 1 else map)(on_one_device, homes.values())
            )
        results = [done[seed] for seed in range(len(calls))]
        logs = jax.device_get([result[1:] for result in results])
        most = max(count for count, _ in logs)
        affordable = int(most * _BLOCK_SECONDS / (time.perf_counter() - started))
        self._steps = max(1, min(affordable, 2 * self._steps, _MOST_STEPS))
        return [
            (result[0], _steps(rows, count))
            for result, (count, rows) in zip(results, logs, strict=True)
        ]
