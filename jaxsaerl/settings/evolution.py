"""Settings of PE-SAERL, and the presets that are named algorithms."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from jaxsaerl.errors import InputError
from jaxsaerl.settings.environment import EnvSettings, PolicySettings, RolloutSettings
from jaxsaerl.settings.fields import Range, Settings
from jaxsaerl.settings.run import BudgetSettings, RunSettings

SearchName = Literal["ncs"]
EmbeddingName = Literal["random", "none"]
SurrogateName = Literal["fuzzy", "none"]
DecodingName = Literal["subspace", "candidate", "literal"]
AcceptanceName = Literal["ratio", "weighted", "raw"]


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """The search."""

    search: SearchName = "ncs"
    """The strategy: negatively correlated search."""
    population: Annotated[int, Range(2, 2**24)] = 6
    """Search processes (the paper's lambda)."""
    initial_range: Annotated[float, Range(0, 1e30)] | None = None
    """Weights start uniform within this of 0, or as Flax starts them if it is 0. By default 5
    with virtual batch normalisation, and 0 without."""
    step_size: float | None = None
    """The first standard deviation of a mutation. By default 0.01 in a subspace, else 0.2."""
    step_size_range: Annotated[float, Range(1, 1e6)] = 10.0
    """Step sizes stay within this factor of the first, either way."""
    step_size_rate: Annotated[float, Range(1, 1e6)] = 1.2
    """The factor of the 1/5 rule (the paper's r)."""
    epoch: int = 5
    """Generations between applications of the 1/5 rule."""
    acceptance: AcceptanceName = "ratio"
    """How return and diversity decide between a child and its parent."""
    diversity_weight: Annotated[float, Range(0, 1e30)] = 1.0
    """The weight of diversity in acceptance (the paper's phi); 0 turns it off."""


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings(Settings):
    """The embedding."""

    embedding: EmbeddingName = "random"
    """How a policy becomes a short code. With none, its weights are its code."""
    decoding: DecodingName | None = None
    """How the chosen code becomes the policy that plays. By default subspace."""
    code_size: int = 100
    """Dimensions of a code (the paper's d)."""
    code_bound: float = 0.1
    """Subspace: codes stay within this of 0."""
    phase: int = 30
    """Subspace: generations before the anchors move and the matrix is drawn again."""

    def resolved(self) -> Self:
        if self.embedding != "none":
            return replace(self, decoding=self.decoding or "subspace")
        if self.decoding:
            raise InputError(
                f"--decoding {self.decoding} needs an embedding. Add --embedding random."
            )
        return self


@dataclass(frozen=True, kw_only=True)
class SurrogateSettings(Settings):
    """The surrogate."""

    surrogate: SurrogateName = "fuzzy"
    """What chooses among candidates: fuzzy k-nearest neighbours, or none."""
    candidates: int = 3
    """Candidates that the surrogate scores for each one that plays (the paper's M)."""
    archive_size: int = 192
    """Evaluated policies that the surrogate remembers."""
    neighbours: int = 3
    """Neighbours that vote on a candidate (k)."""
    fuzziness: Annotated[float, Range(1.01, 1e6)] = 2.0
    """A vote's weight is distance ** (-2 / (fuzziness - 1))."""


GROUPS: tuple[type[Settings], ...] = (
    EnvSettings,
    BudgetSettings,
    RunSettings,
    SearchSettings,
    EmbeddingSettings,
    SurrogateSettings,
    PolicySettings,
    RolloutSettings,
)

# A preset states what its paper does, so that it stays put if the defaults above move.
_NCS = {"search": "ncs", "population": 6, "epoch": 5, "step_size_rate": 1.2, "diversity_weight": 1}
_PE_FCPS = {"embedding": "random", "code_size": 100, "code_bound": 0.1, "surrogate": "fuzzy"}
PRESETS: dict[str, dict[str, Any]] = {
    "saerl": {},
    "pe-fcps-ncs": {**_NCS, **_PE_FCPS, "candidates": 3},
    "ncs": {**_NCS, "embedding": "none", "surrogate": "none"},
}
DESCRIPTIONS = {
    "saerl": "the general assembly of a search, an embedding and a surrogate",
    "pe-fcps-ncs": "the PE-SAERL paper's algorithm, with the settings of its Table 2",
    "ncs": "the paper's baseline: NCS on all the weights, with no surrogate",
}
