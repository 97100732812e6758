"""evosax's strategies by name, with what must be known of each to run it on policies."""

from typing import Literal, NamedTuple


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
