"""Pre-selection: of several draws, only the members that a surrogate finds most promising play."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.base.storage import stored_as
from jaxsaerl.search.base import Draw
from jaxsaerl.surrogate.base import Played, Surrogate, rank_correlation
from jaxsaerl.surrogate.trust import Record


@stored_as(model="surrogate")
class PreselectionState(NamedTuple):
    model: Any
    """The surrogate's own state, which may be the user's."""
    record: Record | None

    @property
    def standing(self) -> Record:
        """With no record kept, the surrogate stays as trusted as a new one."""
        return Record.new() if self.record is None else self.record


def preselect(
    draw: Callable[[Any], Draw], choose: Callable[[Draw, Draw], Draw], count: Any | None
) -> Draw:
    """Fold `draw(0)` to `draw(count - 1)` with a search's `choose`. None means the first alone.

    Only the best so far is held, so memory does not grow with `count`.
    """
    first = draw(0)
    if count is None:
        return first
    return jax.lax.fori_loop(1, count, lambda index, held: choose(held, draw(index)), first)


@dataclass(frozen=True, eq=False)
class Preselection:
    """A surrogate, or none, and how far it is believed."""

    surrogate: Surrogate | None = None
    candidates: int = 1
    keeps_record: bool = False
    reads_vectors: bool = False
    """Whether its codes are whole policies, which it embeds by itself."""

    def init(self, key: jax.Array, code_size: int) -> PreselectionState:
        if self.surrogate is None:
            return PreselectionState(None, None)
        record = Record.new() if self.keeps_record else None
        return PreselectionState(self.surrogate.init(key, code_size), record)

    def score(self, state: PreselectionState, codes: jax.Array) -> jax.Array:
        if self.surrogate is None:
            return jnp.zeros(len(codes))
        return self.surrogate.score(state.model, codes)

    def count(self, state: PreselectionState) -> jax.Array | None:
        """The candidates to draw, which are fewer the less the surrogate is trusted."""
        others = jnp.ceil(state.standing.trust * (self.candidates - 1)).astype(int)
        return 1 + others if self.candidates > 1 else None

    def observe(
        self, state: PreselectionState, scores: jax.Array, played: Played
    ) -> tuple[PreselectionState, dict[str, jax.Array]]:
        """Judge the `scores` of those that `played` by their returns, and learn from these."""
        (model, record), correlation = state, rank_correlation(scores, played.returns)
        metrics = {"surrogate_correlation": correlation}
        if record is not None:
            metrics["trust"], record = record.trust, record.after(correlation, len(scores))
        if self.surrogate is not None:
            model = self.surrogate.observe(model, played)
        return PreselectionState(model, record), metrics
