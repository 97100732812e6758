"""Loops that stay cheap under `vmap` and on an accelerator."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxsaerl.runtime import hardware

Carry = TypeVar("Carry")
# On a GPU the host reads a loop's predicate, so it is tested only once in so many steps.
STEPS_A_TEST = 16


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
