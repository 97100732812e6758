"""What a generation needs of a search. It maximises returns over points [population, n]."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxsaerl.arrays import where


class Draw(NamedTuple):
    """One population that the search proposed."""

    points: jax.Array
    codes: jax.Array
    scores: jax.Array
    search: Any
    """The state after asking, which may remember the noise."""


class Search(Protocol):
    @property
    def population(self) -> int: ...

    @property
    def centred(self) -> bool:
        """Whether it samples around one centre, instead of keeping a population."""

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> Any:
        """The state at these points, or centred on the first. A return of -inf is not known."""

    def ask(self, key: jax.Array, state: Any) -> tuple[jax.Array, Any]: ...

    def choose(self, held: Draw, new: Draw) -> Draw:
        """The more promising parts of two draws, joined so that `tell` can take them."""

    def tell(
        self, key: jax.Array, points: jax.Array, returns: jax.Array, state: Any, progress: Any
    ) -> Any:
        """A failed member's return is -inf. `progress` is the share of the schedule gone."""

    def focus(self, state: Any) -> jax.Array:
        """The centre, or the best point so far."""

    def kept(self, state: Any) -> jax.Array:
        """The kept population of a search that is not centred."""

    def move(self, state: Any, point: jax.Array) -> Any:
        """Put a centred search's centre at `point`."""

    def metrics(self, before: Any, after: Any) -> dict[str, jax.Array]: ...


def beats(new: jax.Array, held: jax.Array) -> jax.Array:
    """A tie keeps the earlier draw, which is a choice at random because draws are alike."""
    return (new > held) | jnp.isnan(held)


def mix(taken: jax.Array, new: Draw, held: Draw) -> Draw:
    """`new`'s members where `taken` [population], with `held`'s state."""
    points, codes, scores = (where(taken, *pair) for pair in zip(new[:3], held[:3], strict=True))
    return Draw(points, codes, scores, held.search)
