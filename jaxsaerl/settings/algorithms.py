"""The table of algorithms, and all that can be checked of their settings without JAX.

An algorithm's options are the fields of its parts' settings. Each part picks its own from them.
"""

from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.settings import learner
from jaxsaerl.settings.catalogue import parse_env
from jaxsaerl.settings.embedding import EmbeddingSettings
from jaxsaerl.settings.environment import EnvSettings, PolicySettings, RolloutSettings
from jaxsaerl.settings.fields import (
    Settings,
    flag,
    flatten,
    names,
    refuse_unknown,
)
from jaxsaerl.settings.gradient import GradientSettings, PpoSettings
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.parts import Parts
from jaxsaerl.settings.population import PopulationSettings
from jaxsaerl.settings.run import BudgetSettings, EliteSettings, RunSettings
from jaxsaerl.settings.search import SearchSettings
from jaxsaerl.settings.surrogate import SurrogateSettings


class Entry(NamedTuple):
    code: str
    """module:class, in `jaxsaerl.algorithms`."""
    description: str
    parts: tuple[type[Settings], ...] = ()
    """Beyond those of every run."""
    preset: Mapping[str, Any] = MappingProxyType({})
    """Its own defaults. What a paper prints is stated here, so that it stays put."""
    kind: str = "other"
    """For config.json. Only evolution spreads over devices and processes."""

    @property
    def groups(self) -> tuple[type[Settings], ...]:
        return (
            EnvSettings,
            BudgetSettings,
            RunSettings,
            EliteSettings,
            *self.parts,
            PolicySettings,
        )


_CRITIC = (learner.CriticSettings, learner.CriticNetworkSettings)
_EVOLUTION = (SearchSettings, EmbeddingSettings, SurrogateSettings, *_CRITIC)
_EVOLUTION += (learner.RlActorSettings, RolloutSettings)  # type: ignore[assignment]
_NCS = {"search": "ncs", "population": 6, "epoch": 5, "step_size_rate": 1.2, "diversity_weight": 1}
_NCS |= {"candidates": 3, "trust": False}


def _evolution(description: str, **preset: Any) -> Entry:
    return Entry("evolution:Evolution", description, _EVOLUTION, preset, "evolution")


_SAC = {"n_step": None, "critic_norm": "batch", "twin_critics": True}
_LEARNERS = (learner.OffPolicySettings, learner.ActorCriticSettings, learner.QLearnerSettings)
ALGORITHMS = {
    "saerl": Entry(
        "saerl:Saerl",
        "the default: a learner and a population, of which the better gets the frames",
        (PopulationSettings, RolloutSettings, *_LEARNERS, *_CRITIC),
        _SAC,
        "evolution",
    ),
    "pe-saerl": _evolution(
        "the paper's framework: any search, embedding and surrogate",
        compress_observations=True,
    ),
    "pe-fcps-ncs": _evolution(
        "the PE-SAERL paper's algorithm, with the settings of its Table 2",
        **_NCS,
        **{"embedding": "random", "code_size": 100, "code_bound": 0.1, "surrogate": "fuzzy"},
    ),
    "ncs": _evolution(
        "the paper's baseline: NCS on all the weights, with no surrogate",
        **_NCS,
        embedding="none",
        surrogate="none",
    ),
    "ces": _evolution(
        "a baseline: Canonical ES, with 798 offspring",
        search="ces",
        population=798,
        surrogate="none",
    ),
    "sac": Entry(
        "sac:Sac",
        "the learner alone, for continuous actions: a soft actor-critic with CrossQ's critics",
        (learner.OffPolicySettings, learner.ActorCriticSettings, *_CRITIC),
        _SAC,
        "learner",
    ),
    "dqn": Entry(
        "dqn:Dqn",
        "the learner alone, for discrete actions: a dueling Q-network",
        (learner.OffPolicySettings, learner.QLearnerSettings, learner.CriticSettings),
        {"n_step": None},
        "learner",
    ),
    "ppo": Entry(
        "ppo:Ppo", "a baseline: proximal policy optimisation", (PpoSettings,), kind="gradient"
    ),
    "a3c": Entry(
        "a3c:A3c",
        "a baseline: actor-learners with stale copies and shared RMSProp",
        (GradientSettings,),
        kind="gradient",
    ),
}


# From one start, remembering would pay no more than guessing.
_RECURRENT = {"surrogate": "none", "episodes": 4}


def _is_recurrent(given: Mapping[str, Any]) -> bool:
    return str(given.get("network")).strip().lower() == "gru"


@cache
def defaults(algorithm: str) -> dict[str, Any]:
    """Of `checked`, for the settings that have one."""
    values = checked(algorithm, {"env": "CartPole-v1", "frames": 1})
    return {name: value for name, value in values.items() if name not in ("env", "frames")}


def checked(algorithm: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """All the settings of `train`: the preset's under the given ones, with a canonical `env`."""
    if algorithm not in ALGORITHMS:
        raise unknown("algorithm", algorithm, ALGORITHMS)
    entry = ALGORITHMS[algorithm]
    for name in given.keys() - names(*entry.groups):
        if takers := [other for other, x in ALGORITHMS.items() if name in names(*x.groups)]:
            raise InputError(f"{flag(name)} is for {', '.join(takers)}, not {algorithm}.")
    refuse_unknown(given, *entry.groups)
    evolved = SearchSettings in entry.parts
    preset = _RECURRENT if evolved and _is_recurrent(given) else {}
    values = flatten(*(group.pick({**preset, **entry.preset, **given}) for group in entry.groups))
    if _is_recurrent(values) and (
        not evolved or values["rank"] or Parts.pick(values).reads_behaviour
    ):
        raise InputError(
            "--network gru is trained by evolution from returns alone: not by a learner, the "
            "critic, the behaviour embedding or --rank. Use pe-saerl, ncs or ces, or --history N."
        )
    EliteSettings.pick(values).resolved_episodes()
    if evolved:
        Parts.pick(values)
    elif values["virtual_batch_norm"] or values["precision"] != "float32":
        raise InputError(
            f"{algorithm} takes neither --virtual-batch-norm nor --precision. Leave them out, and "
            "start from no run that has them."
        )
    if values.get("rank") and (is_own(values["network"]) or values["layer_norm"]):
        raise InputError(
            "--rank must know a network's layers. Use a built-in one without --layer-norm, or "
            "leave it out."
        )
    if learner.OffPolicySettings in entry.parts and is_own(values["network"]):
        raise InputError(
            f"{algorithm} adds outputs to its network, so it needs a built-in one. Shape that with "
            "--hidden, --activation and --layer-norm, or use ppo or pe-saerl."
        )
    if any(is_own(values.get(part)) for part in ("network", "embedding", "surrogate")):
        # Such a part was written for the pictures as they come.
        values["channels_first"] = bool(values["channels_first"])
    values |= flatten(EnvSettings.pick(values).canonical())
    if is_own(values["env"]) or values["env"].startswith("gymnasium:"):
        # arcsinh has a unit, which is known to suit only the built-in simulators.
        values["compress_observations"] &= "compress_observations" in given
    if "stall_frames" in values and not is_own(values["env"]) and parse_env(values["env"]).delayed:
        if values["stall_frames"]:
            raise InputError(
                "with delay_reward, --stall-frames would cut unpaid episodes. Omit it."
            )
        values["stall_frames"] = 0
    return values
