"""From resolved settings to the parts of a generation, and the memory that these need."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.algorithms.generation import PeSaerl
from jaxsaerl.algorithms.guided import Guided
from jaxsaerl.base.errors import InputError, blaming
from jaxsaerl.envs.base import Environment, PooledEnvironment
from jaxsaerl.es import FullNoise, LowRankNoise
from jaxsaerl.learner.critic import Critic
from jaxsaerl.learner.replay import Replay
from jaxsaerl.ncs import NCS
from jaxsaerl.policies.perturbed import LowRank, Perturbed
from jaxsaerl.policies.policy import REFERENCE_STATES, Policy
from jaxsaerl.rollout.base import Actor, Transition
from jaxsaerl.runtime import hardware, hosts, memory
from jaxsaerl.search.critic import CriticSurrogate
from jaxsaerl.search.embeddings import (
    AUTOENCODER_WIDTH,
    Autoencoder,
    Behaviour,
    CandidateDecoding,
    Decoding,
    Embedded,
    LiteralDecoding,
    SharedSubspace,
    Subspace,
)
from jaxsaerl.search.rl_actor import ActorTraining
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
from jaxsaerl.settings.environment import RolloutSettings
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.parts import Parts
from jaxsaerl.settings.search import has_matrix

_FLOAT = 4
# Copies that are alive at a generation's peak, with the state before it kept for a checkpoint.
_POPULATION_COPIES, _ARCHIVE_COPIES, _WEIGHT_COPIES = 8, 4, 3
# A model also works out each stored step's change, and the statistics of both.
_REPLAY_COPIES = {"critic": 3, "model": 7}
_LIBRARY_BYTES = 0.8e9
# A member's return and frames, in the rows of a block of steps and as Python's objects.
_LOGGED_BYTES = 1000
# A policy that stalls must not fill the memory, so later steps are played but not kept.
_KEPT_STEPS = 4096


def kept_steps(env: Environment) -> int:
    return min(env.usual_steps, _KEPT_STEPS)


def _transition_bytes(env: Environment) -> int:
    """Of one episode's, with their copies."""
    shape = env.observation_shape
    return 3 * kept_steps(env) * (math.prod(shape[1:]) if env.screen else _FLOAT * math.prod(shape))


def _search_bytes(parts: Parts, size: int) -> dict[str, float]:
    members, code_size = parts.members, parts.embedding.code_size
    subspace = parts.embedding.decoding == "subspace"
    point = max(size, code_size) if parts.uses_matrix else size
    needs: dict[str, float] = {
        f"{members:,} policies of {size:,} weights: lower --population or --hidden": (
            _POPULATION_COPIES * _FLOAT * (point + members if parts.is_keyed else members * point)
        )
    }
    if parts.uses_matrix:
        gram = 0 if subspace else 4 * code_size**2
        needs["the embedding's matrix: lower --code-size"] = _FLOAT * (2 * size * code_size + gram)
    if has_matrix(parts.search.search):
        side = code_size if subspace else size
        outer_products = members + _POPULATION_COPIES
        needs["the strategy's matrices: use a smaller subspace"] = _FLOAT * outer_products * side**2
    if parts.search.search == "evotf-es":
        needs["the strategy's transformer: use --decoding subspace"] = (
            2e5 * members * (code_size if subspace else size)
        )
    return needs


def _surrogate_bytes(parts: Parts, policy: Policy, episodes: int) -> dict[str, float]:
    use, embedding, env, size = parts.surrogate, parts.embedding, policy.env, policy.size
    needs: dict[str, float] = {}
    if parts.reads_codes:
        code = embedding.code_size if embedding.embedding == "random" else size
        code += embedding.probes * env.actions.size * (embedding.embedding == "behaviour")
        code += 2 * use.archive_size * (use.surrogate == "gaussian-process")
        needs["the surrogate's archive: lower --archive-size, or use short codes"] = (
            _ARCHIVE_COPIES * _FLOAT * use.archive_size * code
        )
        if embedding.embedding == "autoencoder":  # Two halves, each with Adam's two moments.
            weights = 6 * AUTOENCODER_WIDTH * (size + embedding.code_size)
            needs["the autoencoder: use a smaller network"] = _WEIGHT_COPIES * _FLOAT * weights
    if use.surrogate in ("critic", "model"):
        stores = _REPLAY_COPIES[use.surrogate] * Replay(env, parts.critic.replay_size or 0).bytes
        needs[f"the {use.surrogate}'s replay buffer: lower --replay-size"] = stores
    if use.surrogate == "oracle":
        policies = (use.candidates or 1) * parts.members
        each = _WEIGHT_COPIES * _FLOAT * size + episodes * env.env_bytes
        needs["the oracle's candidates: lower --candidates"] = policies * each
    if parts.needs_transitions:
        steps = parts.members * episodes * _transition_bytes(env)
        needs["a generation's steps: lower --population or --episodes"] = steps
        needs["the probe states: lower --probes"] = (
            embedding.probes
            * policy.activation_bytes
            * (1 if policy.convolutional else max(parts.members, use.archive_size))
        )
    return needs


def fit_in_memory(
    parts: Parts, rollout: RolloutSettings, policy: Policy, test_episodes: int
) -> tuple[int, float]:
    """The chunk, and the share of a device's memory that the run then
    takes. An InputError if no chunk makes it fit."""
    env, members, episodes = policy.env, parts.members, rollout.episodes or 1
    on_cpu = hardware.on_cpu()
    needs = _search_bytes(parts, policy.size) | _surrogate_bytes(parts, policy, episodes)
    hosted: dict[str, float] = {
        "JAX and the simulator themselves": _LIBRARY_BYTES,
        "a test: lower --test-episodes": test_episodes * policy.episode_bytes,
    }
    # A pooled env lasts the whole run, whereas a compiled one leaves only its results.
    results = _FLOAT * 4 * math.prod(env.observation_shape) * bool(not env.screen)
    lasting = results + (env.env_bytes if isinstance(env, PooledEnvironment) else 0)
    real = 1 if parts.surrogate.surrogate == "model" else members * episodes
    hosted["the environments: lower --population or --episodes"] = real * lasting / hosts.count()
    hosted["a step's metrics: lower --population"] = members * _LOGGED_BYTES
    if on_cpu:
        needs |= hosted
    else:
        memory.require(hosted, memory.host_bytes())
    rank = parts.search.rank
    weights = LowRankNoise(policy.shapes, rank).values if rank else policy.size
    member = _WEIGHT_COPIES * _FLOAT * weights + episodes * policy.episode_bytes
    if policy.settings.virtual_batch_norm:
        member += REFERENCE_STATES * policy.activation_bytes // 2
    available = memory.device_bytes()
    # Half of what is left, because these are estimates.
    roomy = max(1, int((available - sum(needs.values())) / 2 // member))
    chunk = min(rollout.chunk or roomy, members)
    needs["the members in play: lower --chunk or --episodes"] = chunk * member
    memory.require(needs, available)
    return chunk, sum(needs.values()) / available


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
        critic = Critic.beside(policy, parts.critic, parts.critic_network)
        envs = parts.members * episodes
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
    with blaming(f"{own} fails when JAX traces it"):
        jax.eval_shape(_trial(parts, use, size, policy, episodes))
