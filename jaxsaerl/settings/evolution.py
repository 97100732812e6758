"""Settings of PE-SAERL, and the presets that are named algorithms."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from jaxsaerl.settings.environment import EnvSettings, PolicySettings, RolloutSettings
from jaxsaerl.settings.fields import Range, Settings
from jaxsaerl.settings.run import BudgetSettings, RunSettings
from jaxsaerl.settings.strategies import STRATEGIES

if TYPE_CHECKING:
    SearchName = str
else:
    SearchName = Literal["ncs", "ces", *STRATEGIES]
EmbeddingName = Literal["behaviour", "autoencoder", "random", "none"]
SurrogateName = Literal["critic", "gaussian-process", "fuzzy", "random", "oracle", "none"]
DecodingName = Literal["subspace", "candidate", "literal"]
AcceptanceName = Literal["ratio", "weighted", "raw"]


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """The search."""

    search: SearchName = "open-es"
    """The strategy: ncs, ces, or any of evosax's. `jaxsaerl list` names them."""
    population: Annotated[int, Range(2, 2**24)] | None = None
    """Members of a generation (the paper's lambda). By default 6 for ncs, 4 for open-es with a
    scout, and otherwise 16."""
    initial_range: Annotated[float, Range(0, 1e30)] | None = None
    """Weights start uniform within this of 0, or as Flax starts them if it is 0. By default 0,
    but with virtual batch normalisation 5 for ncs, and 0.087 (a deviation of 0.05) for ces."""
    step_size: float | None = None
    """The first standard deviation of a mutation. By default 0.01 in a subspace, 0.2 for ncs,
    and otherwise 0.1 for an mlp (0.2 with --follow-gradient) and less for convolutions."""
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


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings(Settings):
    """The embedding."""

    embedding: EmbeddingName | None = None
    """How a policy becomes the code that the surrogate reads. With none, its weights are its code.
    By default random for fuzzy, and otherwise behaviour. Or your own, as module:function."""
    decoding: DecodingName | None = None
    """Where the search moves. By default a random subspace for the random embedding and for
    strategies that hold a D by D matrix, and otherwise all the weights."""
    code_size: int = 100
    """Dimensions of a random or learned code (the paper's d)."""
    code_bound: float = 0.1
    """ncs in a subspace: codes stay within this of 0."""
    phase: int = 30
    """Subspace: generations before the anchors move and the matrix is drawn again."""
    probes: int = 96
    """Visited states on which behaviour is read."""
    refresh: int = 10
    """Generations between new probe states, or new training of the autoencoder."""


@dataclass(frozen=True, kw_only=True)
class SurrogateSettings(Settings):
    """The surrogate, and how it is used."""

    surrogate: SurrogateName = "critic"
    """What scores policies without playing them. random and oracle are controls. Or your own, as
    module:function."""
    candidates: int | None = None
    """Pre-selection: candidates that are scored for each one that plays (the paper's M). By
    default 1 with a scout, and otherwise 16."""
    surrogate_generations: Annotated[int, Range(0, 10**6)] = 0
    """After each real generation, move a scout by this many that only the surrogate scores."""
    follow_gradient: bool | None = None
    """Move a scout along the critic's gradient. On by default, unless --surrogate-generations or
    --candidates asks for another use."""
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


@dataclass(frozen=True, kw_only=True)
class CriticSettings(Settings):
    """The critic."""

    critic_updates: float | None = None
    """Updates for each real step at first; the rate then falls. By default 1 on vectors, and
    less on images."""
    discount: Annotated[float, Range(0, 0.9999)] = 0.99
    """Of future rewards."""
    lookahead: Annotated[int, Range(1, 100)] = 5
    """Real rewards in a target before the critic's own estimate (n-step returns)."""
    twin_critics: bool = False
    """Take the lesser of two critics' targets."""
    target_noise: Annotated[float, Range(0, 1)] = 0.2
    """Continuous actions: the deviation of the noise on a target's action, which smooths values."""
    scout_rate: float | None = None
    """Adam's rate for a scout that follows the gradient. By default 0.003 for an mlp, and less
    for convolutions."""
    replay_size: Annotated[int, Range(1024, 2**30)] = 100_000
    """Steps that the critic remembers."""


GROUPS: tuple[type[Settings], ...] = (
    EnvSettings,
    BudgetSettings,
    RunSettings,
    SearchSettings,
    EmbeddingSettings,
    SurrogateSettings,
    CriticSettings,
    PolicySettings,
    RolloutSettings,
)

# A preset states what its paper does, so that it stays put if the defaults above move.
_NCS = {
    "search": "ncs",
    "population": 6,
    "epoch": 5,
    "step_size_rate": 1.2,
    "diversity_weight": 1,
    "candidates": 3,
    "trust": False,
}
_PE_FCPS = {"embedding": "random", "code_size": 100, "code_bound": 0.1, "surrogate": "fuzzy"}
PRESETS: dict[str, dict[str, Any]] = {
    "saerl": {"compress_observations": True},
    "pe-fcps-ncs": {**_NCS, **_PE_FCPS},
    "ncs": {**_NCS, "embedding": "none", "surrogate": "none"},
    "ces": {"search": "ces", "population": 798, "surrogate": "none"},
}
DESCRIPTIONS = {
    "saerl": "any search, embedding and surrogate; by default Open-ES led by a critic",
    "pe-fcps-ncs": "the PE-SAERL paper's algorithm, with the settings of its Table 2",
    "ncs": "the paper's baseline: NCS on all the weights, with no surrogate",
    "ces": "a baseline: Canonical ES, with 798 offspring",
}
