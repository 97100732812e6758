"""The two kinds of action: choices, and bounded numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError

# Below any output, and finite, so that a forbidden action's probability times its logarithm is 0.
FORBIDDEN = -1e30


@dataclass(frozen=True)
class Discrete:
    """One of `size` actions, or with `branches` one from each of several sets.

    A network has an output for each of the `size` choices, branch after branch.
    """

    size: int
    branches: tuple[int, ...] = ()

    @classmethod
    def several(cls, branches: Sequence[int]) -> "Discrete":
        return cls(int(sum(branches)), tuple(map(int, branches)))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one action."""
        return (len(self.branches),) if self.branches else ()

    dtype = np.int32

    @property
    def sizes(self) -> list[int]:
        """Of its branches, of which a plain choice has one."""
        return [*(self.branches or [self.size])]

    def split(self, outputs: jax.Array) -> list[jax.Array]:
        """Outputs [..., size], by branch."""
        return jnp.split(outputs, np.cumsum(self.branches, dtype=int)[:-1], axis=-1)

    def within_branches(self, function: Callable, outputs: jax.Array) -> jax.Array:
        """Such as a softmax, applied to each branch apart."""
        return jnp.concatenate([function(part) for part in self.split(outputs)], axis=-1)

    def argmax(self, outputs: jax.Array) -> jax.Array:
        chosen = [part.argmax(axis=-1) for part in self.split(outputs)]
        return jnp.stack(chosen, axis=-1) if self.branches else chosen[0]

    def sample(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        return self.argmax(logits + jax.random.gumbel(key, logits.shape))

    def one_hot(self, actions: jax.Array) -> jax.Array:
        """[n, size], with a 1 in each branch."""
        if not self.branches:
            return jax.nn.one_hot(actions, self.size)
        return jnp.hstack([jax.nn.one_hot(actions[:, i], n) for i, n in enumerate(self.branches)])


def is_valid(actions: Any) -> Any:
    """Which of the actions [n, ...] may go to a simulator."""
    valid = actions >= 0 if actions.dtype.kind == "i" else abs(actions) < np.inf
    return valid if actions.ndim == 1 else valid.all(axis=1)


def masked(outputs: jax.Array, allowed: jax.Array | None) -> jax.Array:
    """Outputs [n, size] whose argmax and softmax never give a forbidden action."""
    return outputs if allowed is None else jnp.where(allowed, outputs, FORBIDDEN)


@dataclass(frozen=True)
class Box:
    """A vector of actions, each within its finite bounds."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    dtype = np.float32

    def to_unit(self, actions: Any) -> Any:
        """Actions [n, size], scaled so that the bounds are −1 and 1."""
        low, high = np.array([[self.low], [self.high]], np.float32)
        return (2 * actions - (high + low)) / np.where(high > low, high - low, 1)

    def from_unit(self, actions: Any) -> Any:
        """The inverse of `to_unit`. Rounding never takes an action outside its bounds."""
        low, high = np.array([[self.low], [self.high]], np.float32)
        least = np.where(low < np.array([self.low]), np.nextafter(low, high), low)
        most = np.where(high > np.array([self.high]), np.nextafter(high, low), high)
        return ((high + low) / 2 + (high - low) / 2 * actions).clip(least, most)

    @classmethod
    def of(cls, low: Any, high: Any, shape: Sequence[int]) -> "Box":
        bounds = np.array([np.broadcast_to(b, shape).ravel() for b in (low, high)], float)
        if not (abs(bounds) < 1e30).all():
            raise InputError(
                "the environment's actions have no finite bounds, so a policy's outputs cannot be "
                "scaled to them. Give its action space bounds."
            )
        return cls(*map(tuple, bounds.tolist()))
