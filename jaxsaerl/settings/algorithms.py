"""Each algorithm's config, and all that can be checked of it without JAX.

A config is the groups of settings that it inherits. Each part of an algorithm reads its own group.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.settings import own
from jaxsaerl.settings.catalogue import parse_env
from jaxsaerl.settings.environment import EnvSettings, PolicySettings, RolloutSettings
from jaxsaerl.settings.fields import Settings, flag, flatten, names, refuse_unknown
from jaxsaerl.settings.learner import (
    ActorCriticSettings,
    CriticNetworkSettings,
    CriticSettings,
    GradientSettings,
    OffPolicySettings,
    PopulationSettings,
    PpoSettings,
    QLearnerSettings,
    RlActorSettings,
)
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.parts import Parts
from jaxsaerl.settings.run import BudgetSettings, EliteSettings, RunSettings
from jaxsaerl.settings.search import (
    EmbeddingSettings,
    SearchSettings,
    SurrogateSettings,
    asks_for_a_model,
    is_centred,
)


@dataclass(frozen=True, kw_only=True)
class Config(EnvSettings, BudgetSettings, RunSettings, EliteSettings, PolicySettings):
    """The settings that every algorithm has. A frozen dataclass that inherits it can add more."""

    preset: ClassVar[Mapping[str, Any]] = {}
    """Where its defaults differ from its groups'. What a paper prints is stated here."""

    @classmethod
    def of(cls, **given: Any) -> Self:
        """The config with these settings, or an InputError. `env` may be what `make_env` gave."""
        given = with_env(given)
        for name in given.keys() - names(cls):
            if takers := [other for other, x in ALGORITHMS.items() if name in names(x.config)]:
                this = next((n for n, x in ALGORITHMS.items() if x.config is cls), "this algorithm")
                raise InputError(f"{flag(name)} is for {', '.join(takers)}, not {this}.")
        refuse_unknown(given, cls)
        config = cls.pick({**cls._defaults(given), **given})
        config._refuse_conflicts()
        if any(is_own(getattr(config, x, None)) for x in ("network", "embedding", "surrogate")):
            # Such a part was written for the pictures as they come.
            config = replace(config, channels_first=bool(config.channels_first))
        config = config.canonical()
        if isinstance(config, RolloutSettings) and config.pays_at_the_end:
            if config.stall_frames:
                raise InputError(
                    "with delay_reward, --stall-frames would cut unpaid episodes. Omit it."
                )
            return replace(config, stall_frames=0)
        return config

    @classmethod
    def groups(cls) -> list[type[Settings]]:
        found = [x for x in cls.__mro__ if issubclass(x, Settings) and not issubclass(x, Config)]
        first = [EnvSettings, BudgetSettings, RunSettings, EliteSettings]
        return [*first, *(x for x in found if x not in (*first, Settings))]

    @property
    def pays_at_the_end(self) -> bool:
        return not is_own(self.env) and parse_env(self.env).delayed

    @classmethod
    def _defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return cls.preset

    def _refuse_conflicts(self) -> None:
        self.resolved_episodes()
        if (optimizer := getattr(self, "optimizer", None)) and not is_own(optimizer):
            raise InputError(
                f"--optimizer must be an Optax transformation, such as 'optax:adamw(3e-4)', not "
                f"{optimizer!r}."
            )
        if self.network == "gru" and not self._trains_memory:
            raise InputError(
                "--network gru is trained by evolution from returns alone: not by a learner, the "
                "critic, the behaviour embedding or --rank. Use pe-saerl, ncs or ces, or "
                "--history N."
            )
        if not isinstance(self, SearchSettings) and (
            self.virtual_batch_norm or self.precision != "float32"
        ):
            raise InputError(
                "only evolution takes --virtual-batch-norm or --precision. Leave them out, and "
                "start from no run that has them."
            )

    @property
    def _trains_memory(self) -> bool:
        return not isinstance(self, OffPolicySettings | GradientSettings)


@dataclass(frozen=True, kw_only=True)
class LearnerConfig(OffPolicySettings, CriticSettings, Config):
    """What `sac`, `dqn` and `saerl` have in common."""

    preset: ClassVar = {"n_step": None}


@dataclass(frozen=True, kw_only=True)
class SacConfig(ActorCriticSettings, CriticNetworkSettings, LearnerConfig):
    """the learner alone, for continuous actions: a soft actor-critic with CrossQ's critics"""


@dataclass(frozen=True, kw_only=True)
class DqnConfig(QLearnerSettings, LearnerConfig):
    """the learner alone, for discrete actions: a dueling Q-network"""


@dataclass(frozen=True, kw_only=True)
class SaerlConfig(PopulationSettings, RolloutSettings, SacConfig, DqnConfig):
    """the default: a learner and a population, which gets the frames when the learner stalls"""


@dataclass(frozen=True, kw_only=True)
class A3cConfig(GradientSettings, Config):
    """a baseline: actor-learners with stale copies and shared RMSProp"""


@dataclass(frozen=True, kw_only=True)
class PpoConfig(PpoSettings, A3cConfig):
    """a baseline: proximal policy optimisation"""


# A model's episodes cost no frames.
# With fewer imagined starts, their luck hides the small gain that leads out of a local optimum.
_IN_A_MODEL = {"population": 32, "episodes": 8, "surrogate_generations": 120}


@dataclass(frozen=True, kw_only=True)
class EvolutionConfig(
    SearchSettings,
    EmbeddingSettings,
    SurrogateSettings,
    CriticSettings,
    CriticNetworkSettings,
    RlActorSettings,
    RolloutSettings,
    Config,
):
    """the paper's framework: any search, embedding and surrogate"""

    preset: ClassVar[Mapping[str, Any]] = {"compress_observations": True}

    @property
    def parts(self) -> Parts:
        return Parts.pick(vars(self))

    @classmethod
    def _defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        defaults = dict(cls.preset)
        if str(given.get("network")).strip().lower() == "gru":
            # From one start, remembering would pay no more than guessing.
            defaults = {"surrogate": "none", "episodes": 4} | defaults
        if asks_for_a_model(given):
            defaults = _IN_A_MODEL | defaults
        if is_own(env := given.get("env")) or str(env).strip().lower().startswith("gymnasium:"):
            # arcsinh has a unit, which is known to suit only the built-in simulators.
            defaults["compress_observations"] = False
        return defaults

    def _refuse_conflicts(self) -> None:
        if self.surrogate == "model":
            self._refuse_beside_a_model()
        super()._refuse_conflicts()
        if self.parts.search.rank and (is_own(self.network) or self.layer_norm):
            raise InputError(
                "--rank must know a network's layers. Use a built-in one without --layer-norm, or "
                "leave it out."
            )

    def _refuse_beside_a_model(self) -> None:
        for conflict, message in (
            (type(self) is not EvolutionConfig, "is for the algorithm pe-saerl. Use that"),
            (
                not is_centred(self.search),
                "changes with each generation, so it cannot rank a kept population. Use a "
                "--search around one centre, such as open-es or snes",
            ),
            (not self.surrogate_generations, "needs --surrogate-generations of at least 1"),
            (
                self.network == "gru" or self.virtual_batch_norm,
                "takes neither --network gru nor --virtual-batch-norm. For memory, use --history N",
            ),
            (self.pays_at_the_end, "needs each step's reward. With delay_reward, use saerl"),
        ):
            if conflict:
                raise InputError(f"--surrogate model {message}.")

    @property
    def _trains_memory(self) -> bool:
        return not (self.rank or self.parts.reads_behaviour)


_NCS = {"search": "ncs", "population": 6, "epoch": 5, "step_size_rate": 1.2, "diversity_weight": 1}
_NCS |= {"candidates": 3, "trust": False}


class PeFcpsNcsConfig(EvolutionConfig):
    """the PE-SAERL paper's algorithm, with the settings of its Table 2"""

    preset = _NCS | {"embedding": "random", "code_size": 100, "code_bound": 0.1}
    preset |= {"surrogate": "fuzzy"}


class NcsConfig(EvolutionConfig):
    """the paper's baseline: NCS on all the weights, with no surrogate"""

    preset = _NCS | {"embedding": "none", "surrogate": "none"}


class CesConfig(EvolutionConfig):
    """a baseline: Canonical ES, with 798 offspring"""

    preset: ClassVar = {"search": "ces", "population": 798, "surrogate": "none"}


class Entry(NamedTuple):
    code: str
    """module:class, in `jaxsaerl.algorithms`."""
    config: type[Config]
    """Its docstring describes the algorithm in `--help`."""
    kind: str
    """For config.json. Only evolution spreads over devices and processes."""


ALGORITHMS = {
    "saerl": Entry("hybrid:Saerl", SaerlConfig, "learner"),
    "pe-saerl": Entry("evolution:Evolution", EvolutionConfig, "evolution"),
    "pe-fcps-ncs": Entry("evolution:PeFcpsNcs", PeFcpsNcsConfig, "evolution"),
    "ncs": Entry("evolution:Ncs", NcsConfig, "evolution"),
    "ces": Entry("evolution:Ces", CesConfig, "evolution"),
    "sac": Entry("off_policy:Sac", SacConfig, "learner"),
    "dqn": Entry("off_policy:Dqn", DqnConfig, "learner"),
    "ppo": Entry("on_policy:Ppo", PpoConfig, "gradient"),
    "a3c": Entry("on_policy:A3c", A3cConfig, "gradient"),
}


def entry_of(algorithm: str) -> Entry:
    if algorithm not in ALGORITHMS:
        raise unknown("algorithm", algorithm, ALGORITHMS)
    return ALGORITHMS[algorithm]


def with_env(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` with its objects adopted, and an `env` that `make_env` gave as its settings.
    Text stays text here, because it may come from a config.json."""
    made = getattr(given.get("env"), "settings", None)
    if isinstance(made, EnvSettings):
        given = {**vars(made), **given, "env": made.env}
    return {**given, **own.adopt({k: v for k, v in given.items() if not isinstance(v, str)})}


def checked(algorithm: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """All the settings of `train`, as config.json has them before they are resolved."""
    return flatten(entry_of(algorithm).config.of(**given))
