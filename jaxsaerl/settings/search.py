"""Settings of the search."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from jaxsaerl.settings.fields import Range, Settings
from jaxsaerl.settings.strategies import STRATEGIES

if TYPE_CHECKING:
    SearchName = str
else:
    SearchName = Literal["ncs", "ces", *STRATEGIES]
AcceptanceName = Literal["ratio", "weighted", "raw"]


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """The search."""

    search: SearchName = "open-es"
    """The strategy: ncs, ces, or any of evosax's. `jaxsaerl list` names them."""
    population: Annotated[int, Range(2, 2**24)] | None = None
    """Members of a generation (the paper's lambda). By default 6 for ncs, 4 for open-es with an
    RL actor, and otherwise 16."""
    initial_range: Annotated[float, Range(0, 1e30)] | None = None
    """Weights start uniform within this of 0, or as Flax starts them if it is 0. By default 0,
    but with virtual batch normalisation 0.5 for ncs, and 0.087 (a deviation of 0.05) for ces."""
    step_size: float | None = None
    """The first standard deviation of a mutation. By default 0.01 in a subspace, 0.2 for ncs
    (0.1 with virtual batch normalisation), and otherwise 0.1 for an mlp (0.2 with
    --follow-gradient) and less for convolutions."""
    learning_rate: float | None = None
    """Adam's, in strategies that estimate a gradient. By default step size x sqrt(population)
    / 25."""
    parents: int | None = None
    """ces: the best members, which are recombined. By default a sixteenth of the population."""
    rank: Annotated[int, Range(1, 1024)] | None = None
    """open-es and ces with no surrogate: perturb each weight matrix by one of this rank, so that
    all members act with one shared matrix."""
    step_size_range: Annotated[float, Range(1, 1e6)] = 10.0
    """Step sizes that adapt stay within this factor of the first, either way."""
    step_size_rate: Annotated[float, Range(1, 1e6)] = 1.2
    """ncs: the factor of the 1/5 rule (the paper's r)."""
    epoch: int = 5
    """ncs: generations between applications of the 1/5 rule."""
    acceptance: AcceptanceName = "ratio"
    """ncs: how return and diversity decide between a child and its parent."""
    diversity_weight: Annotated[float, Range(0, 1e30)] = 1.0
    """ncs: the weight of diversity in acceptance (the paper's phi); 0 turns it off."""
