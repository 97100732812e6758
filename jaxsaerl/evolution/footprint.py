"""The memory that an assembly needs, and a chunk with which it fits."""

import math

from jaxsaerl.envs.base import Environment, PooledEnvironment
from jaxsaerl.es import LowRankNoise
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies.policy import REFERENCE_STATES, Policy
from jaxsaerl.runtime import hardware, hosts, memory
from jaxsaerl.search.embeddings import AUTOENCODER_WIDTH
from jaxsaerl.settings.environment import RolloutSettings
from jaxsaerl.settings.parts import Parts
from jaxsaerl.settings.search import has_matrix

_FLOAT = 4
# Copies that are alive at a generation's peak, with the state before it kept for a checkpoint.
_POPULATION_COPIES, _ARCHIVE_COPIES, _WEIGHT_COPIES, _REPLAY_COPIES = 8, 4, 3, 3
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
        store = Replay(env, parts.critic.replay_size or 0).bytes
        needs[f"the {use.surrogate}'s replay buffer: lower --replay-size"] = _REPLAY_COPIES * store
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
    hosted["the environments: lower --population or --episodes"] = (
        members * episodes * lasting / hosts.count()
    )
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
