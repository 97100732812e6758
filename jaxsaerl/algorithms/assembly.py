"""From resolved settings to the parts of a generation."""

import math
from typing import Any

import jax.numpy as jnp

from jaxsaerl.algorithms.guided import Guided
from jaxsaerl.algorithms.pe_saerl import PeSaerl
from jaxsaerl.es import FullNoise, LowRankNoise
from jaxsaerl.evolution.rl_actor import ActorTraining
from jaxsaerl.learner.critic import Critic
from jaxsaerl.ncs import NCS
from jaxsaerl.policies.perturbed import LowRank, Perturbed
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout.base import Actor
from jaxsaerl.search.critic import CriticSurrogate
from jaxsaerl.search.embeddings import (
    Autoencoder,
    Behaviour,
    CandidateDecoding,
    Decoding,
    Embedded,
    LiteralDecoding,
    SharedSubspace,
    Subspace,
)
from jaxsaerl.search.strategies import Bridge, KeyedSearch, NcsSearch
from jaxsaerl.search.surrogates import (
    FuzzyNeighbours,
    GaussianProcess,
    Preselection,
    RandomScores,
    Spoiled,
)
from jaxsaerl.settings import own
from jaxsaerl.settings.parts import Parts


def _search(parts: Parts, size: int, policy: Policy | None, preselected: bool) -> Any:
    settings, subspace = parts.search, parts.embedding.decoding == "subspace"
    size = parts.embedding.code_size if subspace else size
    assert settings.population and settings.step_size and settings.learning_rate
    if settings.search == "ces" or settings.rank:
        return KeyedSearch(
            settings.population,
            LowRankNoise(policy.shapes, settings.rank)
            if policy and settings.rank
            else FullNoise(size),
            settings.step_size,
            settings.learning_rate,
            settings.parents,
            keyed=parts.is_keyed and policy is not None,
        )
    if settings.search != "ncs":
        return Bridge(
            settings.search,
            settings.population,
            size,
            step_size=settings.step_size,
            step_size_range=settings.step_size_range,
            learning_rate=settings.learning_rate,
            preselected=preselected,
        )
    ncs = NCS(settings.population, jnp.zeros(size), acceptance=settings.acceptance)
    bound = parts.embedding.code_bound if subspace else math.inf
    params = ncs.default_params.replace(
        std_init=settings.step_size,
        std_min=settings.step_size / settings.step_size_range,
        std_max=settings.step_size * settings.step_size_range,
        std_rate=settings.step_size_rate,
        epoch=settings.epoch,
        diversity_weight=settings.diversity_weight,
        lower=-bound,
        upper=bound,
    )
    return NcsSearch(ncs, params)


def _decoding(parts: Parts, size: int) -> Decoding:
    if not parts.uses_matrix:
        return Decoding()
    search, settings = parts.search, parts.embedding
    sizes = size, settings.code_size
    if settings.decoding != "subspace":
        return (LiteralDecoding if settings.decoding == "literal" else CandidateDecoding)(*sizes)
    if search.search == "ncs":
        return Subspace(*sizes, settings.phase)
    assert search.population and search.step_size
    return SharedSubspace(*sizes, search.population, search.step_size, settings.phase)


def _surrogate(parts: Parts, size: int, policy: Policy | None, episodes: int) -> Any:
    settings, embedding = parts.surrogate, parts.embedding
    if settings.surrogate in ("none", "oracle"):
        return None
    if settings.surrogate == "random":
        return RandomScores()
    if settings.surrogate == "critic":
        assert policy
        critic, envs = (
            Critic.beside(policy, parts.critic, parts.critic_network),
            parts.members * episodes,
        )
        return CriticSurrogate(
            policy, critic, parts.critic, embedding.probes, parts.actor.target_noise, envs
        )
    surrogate: Any = GaussianProcess(settings.archive_size, settings.optimism)
    if settings.surrogate == "fuzzy":
        surrogate = FuzzyNeighbours(settings.archive_size, settings.neighbours, settings.fuzziness)
    if own.is_own(settings.surrogate):
        surrogate = own.part("surrogate", settings.surrogate, "init", "observe", "score")
    if embedding.embedding in ("random", "none"):
        return surrogate
    learned: Any = Autoencoder(size, embedding.code_size)
    if embedding.embedding == "behaviour":
        assert policy
        learned = Behaviour(policy.env, policy, embedding.probes)
    if own.is_own(embedding.embedding):
        learned = own.part("embedding", embedding.embedding, "init", "refresh", "encode")
    return Embedded(learned, surrogate, settings.archive_size, embedding.refresh)


def _actor_training(parts: Parts) -> ActorTraining | None:
    use, rate, step_size = parts.surrogate, parts.actor.actor_rate, parts.search.step_size
    assert step_size and rate
    if parts.embedding.decoding == "subspace":  # Each weight moves with all of a point's parts.
        rate /= math.sqrt(parts.embedding.code_size)
    training = ActorTraining(use.surrogate_generations, bool(use.follow_gradient), step_size, rate)
    return training if parts.has_actor else None


def assemble(parts: Parts, size: int, policy: Policy | None = None, episodes: int = 1) -> PeSaerl:
    """The algorithm that resolved `parts` describe, for vectors of `size`.

    Only the critic and the behaviour embedding need the `policy` that the vectors fill.
    """
    use = parts.surrogate
    candidates = 1 if use.surrogate == "none" else use.candidates or 1
    surrogate = _surrogate(parts, size, policy, episodes)
    reads_vectors = isinstance(surrogate, CriticSurrogate | Embedded)
    if use.spoil != "none":
        surrogate = Spoiled(surrogate, flip=use.spoil == "flip")
    common = (
        _search(parts, size, policy, candidates > 1),
        _decoding(parts, size),
        Preselection(surrogate, candidates, use.trust, reads_vectors),
    )
    critic, training = surrogate if use.surrogate == "critic" else None, _actor_training(parts)
    return Guided(*common, critic, training) if critic or training else PeSaerl(*common)


def actor_for(parts: Parts, search: Any, policy: Policy) -> Actor:
    """What plays the members that `search` proposes."""
    if not parts.is_keyed:
        return policy
    return (LowRank if parts.search.rank else Perturbed)(policy, search.noise, search.step_size)
