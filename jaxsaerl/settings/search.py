"""Settings of PE-SAERL's three parts: the search, the embedding and the surrogate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from jaxsaerl.settings.fields import Range, Settings


class Strategy(NamedTuple):
    evosax: str
    """Its key in `evosax.algorithms.algorithms`."""
    choice: Literal["member", "pair", "whole"]
    """What pre-selection may exchange: single members, mirrored pairs, or only whole populations
    where the members depend on one another."""
    centred: bool = True
    """Distribution-based. Otherwise it keeps a population."""
    matrix: bool = False
    """It holds a D by D matrix."""
    even: bool = False
    """Its population must be, whatever its `choice`."""


STRATEGIES = {
    "open-es": Strategy("Open_ES", "pair"),
    "snes": Strategy("SNES", "member"),
    "sep-cma-es": Strategy("Sep_CMA_ES", "member"),
    "cma-es": Strategy("CMA_ES", "member", matrix=True),
    "ars": Strategy("ARS", "pair"),
    "asebo": Strategy("ASEBO", "pair", matrix=True),
    "cma-anchored-les": Strategy("CMAAnchoredLES", "whole"),
    "cr-fm-nes": Strategy("CR_FM_NES", "pair"),
    "des": Strategy("DES", "member"),
    "esmc": Strategy("ESMC", "whole", even=True),
    "evotf-es": Strategy("EvoTF_ES", "whole"),
    "gradientless-descent": Strategy("GradientlessDescent", "member"),
    "guided-es": Strategy("GuidedES", "pair"),
    "hill-climbing": Strategy("HillClimbing", "member"),
    "iamalgam-full": Strategy("iAMaLGaM_Full", "whole", matrix=True),
    "iamalgam-univariate": Strategy("iAMaLGaM_Univariate", "whole"),
    "les": Strategy("LES", "member"),
    "lm-ma-es": Strategy("LM_MA_ES", "member", matrix=True),
    "ma-es": Strategy("MA_ES", "member", matrix=True),
    "noise-reuse-es": Strategy("NoiseReuseES", "pair"),
    "persistent-es": Strategy("PersistentES", "pair"),
    "pgpe": Strategy("PGPE", "pair"),
    "random-search": Strategy("RandomSearch", "member"),
    "rm-es": Strategy("Rm_ES", "member"),
    "simple-es": Strategy("SimpleES", "member"),
    "simulated-annealing": Strategy("SimulatedAnnealing", "member"),
    "sv-cma-es": Strategy("SV_CMA_ES", "whole", matrix=True, even=True),
    "sv-open-es": Strategy("SV_Open_ES", "whole", even=True),
    "xnes": Strategy("xNES", "member", matrix=True),
    "differential-evolution": Strategy("DifferentialEvolution", "member", centred=False),
    "diffusion-evolution": Strategy("DiffusionEvolution", "member", centred=False),
    "gesmr-ga": Strategy("GESMR_GA", "whole", centred=False),
    "lga": Strategy("LGA", "whole", centred=False),
    "mr15-ga": Strategy("MR15_GA", "member", centred=False),
    "pso": Strategy("PSO", "member", centred=False),
    "samr-ga": Strategy("SAMR_GA", "member", centred=False),
    "simple-ga": Strategy("SimpleGA", "member", centred=False),
}
# The Stein variational strategies split their population among this many distributions.
STEIN_GROUPS = 2


def is_centred(search: str) -> bool:
    return search == "ces" or (search in STRATEGIES and STRATEGIES[search].centred)


def asks_for_a_model(given: Mapping[str, Any]) -> bool:
    """Before the settings are checked, since their defaults and their class depend on it."""
    return str(given.get("surrogate")).strip().lower() == "model"


def has_matrix(search: str) -> bool:
    return search in STRATEGIES and STRATEGIES[search].matrix


def population_rule(search: str) -> tuple[int, int]:
    """The least population that `search` takes, and what it must be a multiple of."""
    if search not in STRATEGIES:
        return 2, 1
    if search.startswith("sv-"):
        return 4 * STEIN_GROUPS, 2 * STEIN_GROUPS
    strategy = STRATEGIES[search]
    if strategy.choice == "pair":
        return (4 if search == "cr-fm-nes" else 2), 2
    return 4, 2 if strategy.even else 1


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
    RL actor, 32 in a model, and otherwise 16."""
    initial_range: Annotated[float, Range(0, 1e30)] | None = None
    """Weights start uniform within this of 0, or as Flax starts them if it is 0. By default 0,
    but with virtual batch normalisation 0.5 for ncs, and 0.087 (a deviation of 0.05) for ces."""
    step_size: float | None = None
    """The first standard deviation of a mutation. By default 0.01 in a subspace, 0.2 for ncs
    (0.1 with virtual batch normalisation), and otherwise 0.1 for an mlp (0.2 with
    --follow-gradient, 0.3 in a model) and less for convolutions."""
    learning_rate: float | None = None
    """Adam's, in strategies that estimate a gradient. By default step size x sqrt(population)
    / 25, or / 17 in a model."""
    optimizer: str | None = None
    """In place of that Adam, an Optax transformation such as 'optax:sgd(0.01)'."""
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


EmbeddingName = Literal["behaviour", "autoencoder", "random", "none"]
DecodingName = Literal["subspace", "candidate", "literal"]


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


SurrogateName = Literal["critic", "model", "gaussian-process", "fuzzy", "random", "oracle", "none"]


@dataclass(frozen=True, kw_only=True)
class SurrogateSettings(Settings):
    """The surrogate, and how it is used."""

    surrogate: SurrogateName = "critic"
    """What scores policies without playing them. model learns the simulator, and the search runs
    inside it. random and oracle are controls. Or your own, as module:function."""
    candidates: Annotated[int, Range(1, 100_000)] | None = None
    """Pre-selection: candidates that are scored for each one that plays (the paper's M). By
    default 1 with an RL actor, and otherwise 16."""
    surrogate_generations: Annotated[int, Range(0, 10**6)] = 0
    """After each real generation, move an RL actor by this many that only the surrogate scores.
    With a model, the length of a search in it: by default 120."""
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
