"""What a generation needs of a search. It maximises returns over points [population, n]."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxsaerl.base.arrays import where

SearchState = Any
"""Each search has its own: `NcsState`, `KeyedState` or `BridgeState`."""


class Draw(NamedTuple):
    """One population that the search proposed."""

    points: jax.Array
    codes: jax.Array
    scores: jax.Array
    search: SearchState
    """The state after asking, which may remember the noise."""


class Search(Protocol):
    @property
    def population(self) -> int: ...

    @property
    def centred(self) -> bool:
        """Whether it samples around one centre, instead of keeping a population."""

    def start(self, key: jax.Array, points: jax.Array, returns: jax.Array) -> SearchState:
        """The state at these points, or centred on the first. A return of -inf is not known."""

    def ask(self, key: jax.Array, state: SearchState) -> tuple[jax.Array, SearchState]: ...

    def choose(self, held: Draw, new: Draw) -> Draw:
        """The more promising parts of two draws, joined so that `tell` can take them."""

    def tell(
        self,
        key: jax.Array,
        points: jax.Array,
        returns: jax.Array,
        state: SearchState,
        progress: Any,
    ) -> SearchState:
        """A failed member's return is -inf. `progress` is the share of the schedule gone."""

    def focus(self, state: SearchState) -> jax.Array:
        """The centre, or the best point so far."""

    def kept(self, state: SearchState) -> jax.Array:
        """The kept population of a search that is not centred."""

    def inject(self, state: SearchState, point: jax.Array) -> SearchState:
        """Take in a policy from outside: put a centred search's centre at `point`."""

    def metrics(self, before: SearchState, after: SearchState) -> dict[str, jax.Array]: ...


def sample(
    search: Search, key: jax.Array, state: SearchState, first: jax.Array
) -> tuple[jax.Array, SearchState]:
    """`ask`, but in the `first` generation a kept population plays as it is."""
    points, asked = search.ask(key, state)
    return (points if search.centred else jnp.where(first, search.kept(state), points)), asked


def select(
    search: Search, key: jax.Array, draw: Draw, returns: jax.Array, first: jax.Array, progress: Any
) -> SearchState:
    """`tell`, but the `first` generation of a kept population only gives it its returns."""
    told = (key, draw.points[: search.population], returns[: search.population])
    state = search.tell(*told, draw.search, progress)
    if search.centred:
        return state
    return jax.lax.cond(first, lambda: search.start(*told), lambda: state)


def beats(new: jax.Array, held: jax.Array) -> jax.Array:
    """A tie keeps the earlier draw, which is a choice at random because draws are alike."""
    return (new > held) | jnp.isnan(held)


def mix(taken: jax.Array, new: Draw, held: Draw) -> Draw:
    """`new`'s members where `taken` [population], with `held`'s state."""
    points, codes, scores = (where(taken, *pair) for pair in zip(new[:3], held[:3], strict=True))
    return Draw(points, codes, scores, held.search)
