"""Settings of the surrogate."""

from dataclasses import dataclass
from typing import Annotated, Literal

from jaxsaerl.settings.fields import Range, Settings

SurrogateName = Literal["critic", "gaussian-process", "fuzzy", "random", "oracle", "none"]


@dataclass(frozen=True, kw_only=True)
class SurrogateSettings(Settings):
    """The surrogate, and how it is used."""

    surrogate: SurrogateName = "critic"
    """What scores policies without playing them. random and oracle are controls. Or your own, as
    module:function."""
    candidates: Annotated[int, Range(1, 100_000)] | None = None
    """Pre-selection: candidates that are scored for each one that plays (the paper's M). By
    default 1 with an RL actor, and otherwise 16."""
    surrogate_generations: Annotated[int, Range(0, 10**6)] = 0
    """After each real generation, move an RL actor by this many that only the surrogate scores."""
    follow_gradient: bool | None = None
    """Move an RL actor along the critic's gradient. On by default, unless --surrogate-generations
    or --candidates asks for another use."""
    trust: bool = True
    """Lean on the surrogate only as far as real returns bear out its ranking."""
    spoil: Literal["none", "noise", "flip"] = "none"
    """A control: replace the surrogate's advice by noise, or flip its sign."""
    archive_size: int = 192
    """Evaluated policies that fuzzy and the Gaussian process remember."""
    neighbours: int = 3
    """fuzzy: neighbours that vote on a candidate (k)."""
    fuzziness: Annotated[float, Range(1.01, 1e6)] = 2.0
    """fuzzy: a vote's weight is distance ** (-2 / (fuzziness - 1))."""
    optimism: Annotated[float, Range(0, 1e6)] = 1.0
    """Gaussian process: standard deviations that are added to a predicted return."""
