"""From resolved settings to the parts of a generation, of which custom ones are tried on shapes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.algorithms.generation import PeSaerl
from jaxsaerl.algorithms.guided import Guided
from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Environment
from jaxsaerl.es import FullNoise, LowRankNoise
from jaxsaerl.evolution.footprint import kept_steps
from jaxsaerl.evolution.rl_actor import ActorTraining
from jaxsaerl.learner.critic import Critic
from jaxsaerl.ncs import NCS
from jaxsaerl.policies.perturbed import LowRank, Perturbed
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout.base import Actor, Transition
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
    Played,
    Preselection,
    RandomScores,
    Spoiled,
)
from jaxsaerl.settings import own
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.parts import Parts


def _search(parts: Parts, size: int, policy: Policy | None, preselected: bool) -> Any:
    settings, subspace = parts.search, parts.embedding.decoding == "subspace"
    size = parts.embedding.code_size if subspace else size
    assert settings.population and settings.step_size is not None
    assert settings.learning_rate is not None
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
            optimizer=settings.optimizer and own.part("optimizer", settings.optimizer, "update"),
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
    assert search.population and search.step_size is not None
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
    assert step_size is not None and rate is not None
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


def _blank_steps(env: Environment, episodes: tuple[int, int]) -> Transition:
    steps, seen = (*episodes, kept_steps(env)), env.observation_shape[env.screen :]
    flags = jnp.zeros(steps, bool)
    return Transition(
        jnp.zeros((*episodes, steps[-1] + 1, *seen), env.observation_dtype),
        jnp.zeros((*steps, *env.actions.shape), env.actions.dtype),
        jnp.zeros(steps),
        *(flags,) * 3,
    )


def _forms(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)


def _trial(
    parts: Parts, use: Preselection, size: int, policy: Policy | None, episodes: int
) -> Callable:
    assert use.surrogate
    surrogate, count = use.surrogate, parts.members
    short = parts.uses_matrix and not use.reads_vectors

    def trial() -> None:
        codes = jnp.zeros((count, parts.embedding.code_size if short else size))
        played = Played(codes, jnp.zeros(count), jnp.zeros(count, int))
        if policy:
            steps = _blank_steps(policy.env, (count, episodes))
            played = played._replace(transitions=steps, context=policy.blank_context())
        state = surrogate.init(jax.random.key(0), codes.shape[1])
        if (after := _forms(surrogate.observe(state, played))) != _forms(state):
            raise TypeError(f"a state must keep its form, but {_forms(state)} became {after}")
        if (shape := jnp.shape(surrogate.score(state, codes))) != (count,):
            raise TypeError(f"`score` must give one number a code, but gave {shape} for {count}")

    return trial


def try_own_parts(
    parts: Parts, use: Preselection, size: int, policy: Policy | None = None, episodes: int = 1
) -> None:
    given = {"--embedding": parts.embedding.embedding, "--surrogate": parts.surrogate.surrogate}
    own = " with ".join(f"{flag} {name}" for flag, name in given.items() if is_own(name))
    if not own:
        return
    if not parts.reads_codes:
        raise InputError(f"{own} needs a surrogate that reads codes, such as gaussian-process.")
    try:
        jax.eval_shape(_trial(parts, use, size, policy, episodes))
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"{own} fails when JAX traces it: {type(error).__name__}: {cause}"
        ) from error
