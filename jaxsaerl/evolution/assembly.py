"""From settings to a checked assembly of parts that fits in memory."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl import memory
from jaxsaerl.embedding import decoding
from jaxsaerl.embedding.random import RandomEmbedding
from jaxsaerl.envs.base import Environment, PooledEnvironment
from jaxsaerl.evolution.generation import Saerl
from jaxsaerl.policies.policy import REFERENCE_STATES, Policy
from jaxsaerl.search.ncs import NCS
from jaxsaerl.settings.environment import RolloutSettings
from jaxsaerl.settings.evolution import EmbeddingSettings, SearchSettings, SurrogateSettings
from jaxsaerl.surrogate.fuzzy import FuzzyNeighbours

_FLOAT = 4
# Copies that are alive at a generation's peak, with the state before it kept for a checkpoint.
_POPULATION_COPIES, _ARCHIVE_COPIES, _WEIGHT_COPIES = 8, 4, 3
_LIBRARY_BYTES = 0.8e9


class Parts(NamedTuple):
    search: SearchSettings
    embedding: EmbeddingSettings
    surrogate: SurrogateSettings

    def resolved(self, policy: Policy) -> "Parts":
        """These settings with every open choice made."""
        search, embedding = self.search, self.embedding.resolved()
        # Only normalised layers are indifferent to the scale of the paper's large weights.
        bound = 5.0 if policy.settings.virtual_batch_norm else 0.0
        search = replace(
            search,
            initial_range=bound if search.initial_range is None else search.initial_range,
            step_size=search.step_size or (0.01 if embedding.decoding == "subspace" else 0.2),
        )
        return Parts(search, embedding, self.surrogate)

    @property
    def uses_matrix(self) -> bool:
        """Candidate decoding encodes only for the surrogate's sake."""
        if self.embedding.decoding == "candidate":
            return self.surrogate.surrogate != "none"
        return self.embedding.decoding is not None


def _decoding(parts: Parts, size: int) -> decoding.Decoding:
    if not parts.uses_matrix:
        return decoding.Decoding()
    settings = parts.embedding
    embedding = RandomEmbedding(size, settings.code_size)
    if settings.decoding == "subspace":
        return decoding.Subspace(embedding, settings.phase)
    return (decoding.Literal if settings.decoding == "literal" else decoding.Candidate)(embedding)


def assemble(parts: Parts, size: int) -> Saerl:
    """The algorithm that resolved `parts` describe, for policy vectors of `size`."""
    settings, embedding, chooser = parts
    subspace = embedding.decoding == "subspace"
    solution = jnp.zeros(embedding.code_size if subspace else size)
    search = NCS(settings.population, solution, acceptance=settings.acceptance)
    bound = embedding.code_bound if subspace else math.inf
    assert settings.step_size is not None
    params = search.default_params.replace(
        std_init=settings.step_size,
        std_min=settings.step_size / settings.step_size_range,
        std_max=settings.step_size * settings.step_size_range,
        std_rate=settings.step_size_rate,
        epoch=settings.epoch,
        diversity_weight=settings.diversity_weight,
        lower=-bound,
        upper=bound,
    )
    surrogate = None
    if chooser.surrogate == "fuzzy":
        surrogate = FuzzyNeighbours(chooser.archive_size, chooser.neighbours, chooser.fuzziness)
    return Saerl(search, params, _decoding(parts, size), surrogate, chooser.candidates)


def _search_bytes(parts: Parts, size: int) -> dict[str, float]:
    population, code_size = parts.search.population, parts.embedding.code_size
    point = max(size, code_size) if parts.uses_matrix else size
    needs: dict[str, float] = {
        f"{population:,} policies of {size:,} weights: lower --population or --hidden": (
            _POPULATION_COPIES * _FLOAT * population * point
        )
    }
    if parts.uses_matrix:
        gram = 0 if parts.embedding.decoding == "subspace" else 4 * code_size**2
        needs["the embedding's matrix: lower --code-size"] = _FLOAT * (size * code_size + gram)
    if parts.surrogate.surrogate != "none":
        codes = parts.surrogate.archive_size * (code_size if parts.uses_matrix else size)
        needs["the surrogate's archive: lower --archive-size, or use short codes"] = (
            _ARCHIVE_COPIES * _FLOAT * codes
        )
    return needs


def episode_bytes(env: Environment, policy: Policy) -> int:
    """Roughly the memory of one episode in play: the game, and the network's activations."""
    activations = 8 * math.prod(env.observation_shape) + 2 * sum(policy.network.hidden)
    return env.game_bytes + _FLOAT * activations


def fit_in_memory(
    parts: Parts, rollout: RolloutSettings, env: Environment, policy: Policy, test_episodes: int
) -> RolloutSettings:
    """`rollout` with its chunk chosen, or an InputError if no chunk makes the run fit."""
    population, episode = parts.search.population, episode_bytes(env, policy)
    on_cpu = jax.default_backend() == "cpu"
    needs = _search_bytes(parts, policy.size)
    hosted = {
        "JAX and the simulator themselves": _LIBRARY_BYTES,
        "a test: lower --test-episodes": test_episodes * episode,
    }
    # A pooled game lasts the whole run, whereas a compiled one leaves only its results.
    results = _FLOAT * 4 * math.prod(env.observation_shape) * bool(not env.screen)
    lasting = results + (env.game_bytes if isinstance(env, PooledEnvironment) else 0)
    hosted["the games: lower --population or --episodes"] = population * rollout.episodes * lasting
    if on_cpu:
        needs |= hosted
    else:
        memory.require(hosted, memory.host_bytes())
    member = _WEIGHT_COPIES * _FLOAT * policy.size + rollout.episodes * episode
    if policy.settings.virtual_batch_norm:
        member += REFERENCE_STATES * (episode - env.game_bytes) // 2
    available = memory.device_bytes()
    # Half of what is left, because these are estimates.
    roomy = max(1, int((available - sum(needs.values())) / 2 // member))
    chunk = min(rollout.chunk or roomy, population)
    needs["the members in play: lower --chunk or --episodes"] = chunk * member
    memory.require(needs, available)
    return replace(rollout, chunk=chunk)
