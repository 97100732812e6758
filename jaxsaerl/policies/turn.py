"""The moment at which a policy acts."""

from typing import Any, NamedTuple


class Turn(NamedTuple):
    """What fixes the luck of an actor that draws its actions. It is the same for every member."""

    step: Any
    episodes: Any
    """[n]: a seed of each observation's episode."""
