"""Pre-selection: of several draws, only the most promising members play."""

from collections.abc import Callable
from typing import Any

import jax

from jaxsaerl.search.base import Draw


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
