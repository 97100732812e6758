"""Options that were given, and that nothing in this run reads."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings.fields import flag, names
from jaxsaerl.settings.learner import (
    ActorCriticSettings,
    CriticNetworkSettings,
    CriticSettings,
    QLearnerSettings,
)
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.parts import Parts


def _unread_by_parts(parts: Parts) -> Iterable[str]:
    search, surrogate = parts.search.search, parts.surrogate.surrogate
    embedding, subspace = parts.embedding.embedding, parts.embedding.decoding == "subspace"
    ncs, critic = search == "ncs", surrogate == "critic"
    refreshed = parts.reads_codes and embedding not in ("random", "none")
    learned = embedding if parts.reads_codes or critic else None
    model = surrogate == "model"
    of_the_critic = {*names(CriticSettings, CriticNetworkSettings)} - {"replay_size"}
    read = {
        ("acceptance", "epoch", "diversity_weight", "step_size_rate"): ncs,
        ("learning_rate",): search not in ("ncs", "ces"),
        ("step_size_range",): search != "ces",
        ("embedding",): learned or embedding in ("random", "none"),
        ("code_size",): parts.uses_matrix or learned == "autoencoder",
        ("code_bound",): ncs and subspace,
        ("phase",): subspace and not model,
        ("probes",): critic or learned == "behaviour",
        ("refresh",): refreshed,
        ("candidates",): surrogate != "none" and not model,
        ("trust", "spoil"): not model,
        ("archive_size",): refreshed or (parts.reads_codes and not is_own(surrogate)),
        ("neighbours", "fuzziness"): surrogate == "fuzzy",
        ("optimism",): surrogate == "gaussian-process",
        (*of_the_critic, "target_noise"): critic,
        ("replay_size",): critic or model,
        ("actor_rate",): parts.has_actor,
    }
    return (name for group, used in read.items() if not used for name in group)


def unread(settings: Mapping[str, Any], given: Iterable[str]) -> list[str]:
    """Those of `given` that a run with these resolved `settings` ignores."""
    ignored = {*_unread_by_parts(Parts.pick(settings))} if "search" in settings else set()
    if "population_share" in settings:  # Only one of the two learners runs.
        discrete = settings["critic_hidden"] is None
        other = (ActorCriticSettings, CriticNetworkSettings) if discrete else (QLearnerSettings,)
        ignored |= {*names(*other), "chunk"}
    if str(settings.get("env")).startswith(("gymnax:", "brax:")):
        ignored.add("threads")
    if settings.get("critic_norm") == "batch" and settings["critic_hidden"] is not None:
        ignored.add("target_rate")
    if settings.get("optimizer"):
        ignored.add("learning_rate")
    # These two resolve to nothing where they do not apply.
    ignored |= {name for name in ("physics", "compress_observations") if not settings.get(name)}
    return [name for name in given if name in ignored]


def refuse(settings: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    asked = (name for name, value in given.items() if value is not None and value is not False)
    if found := unread(settings, asked):
        raise InputError(f"nothing in this run reads {', '.join(map(flag, found))}. Leave it out.")
