"""Surrogates as a generation uses them: what they remember, and how far they are believed."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp

from jaxsaerl.surrogate import (
    History,
    Posterior,
    confidence_bound,
    fuzzy_scores,
    gaussian_process,
    rank_correlation,
)

# A new surrogate has the benefit of the doubt, as if it had this record over so many generations.
_PRIOR_RECORD, _PRIOR_GENERATIONS = 0.5, 10
_MEMORY = 100
# A ranking of this many members is one generation's worth of evidence.
_MEMBERS = 6
# Chance strays about 0.04 from 0 over that memory.
_REFUTED, _NO_TRUST, _FULL_TRUST = -0.08, 0.05, 0.2


class Played(NamedTuple):
    """Policies that have played. The first three fields lead with [n]."""

    codes: jax.Array
    returns: jax.Array
    """Not finite for one that failed, and for padding. Those must be left out."""
    generations: jax.Array
    """When each played. Those of one generation had the same starts."""
    transitions: Any = None
    """With `embedding="none"`: `observations`, `actions`, `rewards`, `terminated`, `truncated`
    and `live`, which lead with [n, episodes, steps]."""
    context: Any = None
    """The normaliser and reference batch with which the next generation will play."""


class Surrogate(Protocol):
    """Pure functions over a state of its own. Codes are [n, code_size]."""

    def init(self, key: jax.Array, code_size: int) -> Any:
        """The state that knows nothing."""

    def observe(self, state: Any, played: Played) -> Any:
        """Learn from real episodes."""

    def score(self, state: Any, codes: jax.Array) -> jax.Array:
        """How promising each code is, [n]; higher is better."""


def remember(archive: Any, played: Played) -> Any:
    """An archive, whose fields are named as `Played`'s, with the finite ones of `played` as its
    newest entries. A return of NaN marks an empty place."""
    usable = jnp.isfinite(played.returns) & jnp.isfinite(played.codes).all(axis=1)
    played = played._replace(returns=jnp.where(usable, played.returns, jnp.nan))
    joined = [jnp.concatenate([getattr(archive, n), getattr(played, n)]) for n in archive._fields]
    joined = type(archive)(*joined)
    # Empty places go to the front, and are the first to be dropped.
    kept = jnp.argsort(~jnp.isnan(joined.returns), stable=True)[-len(archive.returns) :]
    return jax.tree.map(lambda field: field[kept], joined)


class Archive(NamedTuple):
    """The latest evaluated policies, oldest first."""

    codes: jax.Array
    returns: jax.Array
    """NaN marks an empty place."""


@dataclass(frozen=True)
class FuzzyNeighbours:
    """Scores a code by its membership of the promising class."""

    archive_size: int = 192
    neighbours: int = 3
    fuzziness: float = 2.0

    def init(self, key: jax.Array, code_size: int) -> Archive:
        size = self.archive_size
        return Archive(jnp.zeros((size, code_size)), jnp.full(size, jnp.nan, float))

    def observe(self, state: Archive, played: Played) -> Archive:
        chex.assert_shape(played.codes, (len(played.returns), state.codes.shape[1]))
        return remember(state, played)

    def score(self, state: Archive, codes: jax.Array) -> jax.Array:
        return fuzzy_scores(codes, *state, self.neighbours, self.fuzziness)


@dataclass(frozen=True)
class GaussianProcess:
    """Scores a code by an upper confidence bound on its return."""

    archive_size: int = 192
    optimism: float = 1.0

    def init(self, key: jax.Array, code_size: int) -> Posterior:
        size = self.archive_size
        return Posterior(
            History.empty(size, code_size), jnp.ones(()), jnp.eye(size), jnp.zeros(size)
        )

    def observe(self, state: Posterior, played: Played) -> Posterior:
        return gaussian_process(*remember(state.history, played))

    def score(self, state: Posterior, codes: jax.Array) -> jax.Array:
        return confidence_bound(state, codes, self.optimism)


def _noise_for(key: jax.Array, codes: jax.Array) -> jax.Array:
    """N(0, 1) for each code, independent between codes that differ at all."""
    bits = jax.lax.bitcast_convert_type(codes.astype(jnp.float32), jnp.uint32)
    odd = 2 * jnp.arange(codes.shape[1], dtype=jnp.uint32) + 1
    digests = (bits * odd[None]).sum(axis=1, dtype=jnp.uint32)
    return jax.vmap(lambda digest: jax.random.normal(jax.random.fold_in(key, digest)))(digests)


class RandomScores:
    """A control that is useless on purpose. Its state is a key, new in each generation."""

    def init(self, key: jax.Array, code_size: int) -> jax.Array:
        return jax.random.key_data(key)

    def observe(self, state: jax.Array, played: Played) -> jax.Array:
        return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(state), 0))

    def score(self, state: jax.Array, codes: jax.Array) -> jax.Array:
        return _noise_for(jax.random.wrap_key_data(state), codes)


@dataclass(frozen=True)
class Spoiled:
    """A surrogate that learns as usual, but whose advice is flipped or replaced by noise."""

    surrogate: Any
    flip: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(self.surrogate, name)

    def score(self, state: Any, codes: jax.Array) -> jax.Array:
        if self.flip:
            return -self.surrogate.score(state, codes)
        return _noise_for(jax.random.key(0), codes)

    def gradient(self, key: jax.Array, state: Any, vector: jax.Array) -> jax.Array:
        if self.flip:
            return self.surrogate.gradient(key, state, vector, sign=-1)
        return jax.random.normal(key, vector.shape)


class TrackRecord(NamedTuple):
    """How well a surrogate has lately ranked the policies that then played."""

    agreement: jax.Array
    """A running mean of rank correlations."""
    generations: jax.Array

    @classmethod
    def new(cls) -> "TrackRecord":
        return cls(jnp.array(_PRIOR_RECORD, float), jnp.array(_PRIOR_GENERATIONS, float))

    @property
    def trust(self) -> jax.Array:
        """From 0, for a ranking that chance could match, to 1."""
        return jnp.clip((self.agreement - _NO_TRUST) / (_FULL_TRUST - _NO_TRUST), 0, 1)

    @property
    def refuted(self) -> jax.Array:
        """Whether it ranks worse than chance. Noisy returns hide a good critic's merit, so one
        that is merely not trusted may still try its RL actor now and then."""
        return self.agreement < _REFUTED

    def after(self, correlation: jax.Array, members: int = _MEMBERS) -> "TrackRecord":
        """A correlation of NaN, as when a sparse reward leaves all returns tied, counts as 0."""
        weight = min(max(members // _MEMBERS, 1), _PRIOR_GENERATIONS)
        generations = jnp.minimum(self.generations + weight, _MEMORY)
        change = weight * (jnp.nan_to_num(correlation) - self.agreement) / generations
        return TrackRecord(self.agreement + change, generations)


class PreselectionState(NamedTuple):
    model: Any
    """The surrogate's own state, which may be the user's."""
    record: TrackRecord | None

    @property
    def standing(self) -> TrackRecord:
        """With no record kept, the surrogate stays as trusted as a new one."""
        return TrackRecord.new() if self.record is None else self.record


@dataclass(frozen=True, eq=False)
class Preselection:
    """A surrogate, or none, and how far it is believed."""

    surrogate: Surrogate | None = None
    candidates: int = 1
    keeps_record: bool = False
    reads_vectors: bool = False
    """Whether its codes are whole policies, which it embeds by itself."""

    def init(self, key: jax.Array, code_size: int) -> PreselectionState:
        if self.surrogate is None:
            return PreselectionState(None, None)
        record = TrackRecord.new() if self.keeps_record else None
        return PreselectionState(self.surrogate.init(key, code_size), record)

    def score(self, state: PreselectionState, codes: jax.Array) -> jax.Array:
        if self.surrogate is None:
            return jnp.zeros(len(codes))
        return self.surrogate.score(state.model, codes)

    def count(self, state: PreselectionState) -> jax.Array | None:
        """The candidates to draw, which are fewer the less the surrogate is trusted."""
        others = jnp.ceil(state.standing.trust * (self.candidates - 1)).astype(int)
        return 1 + others if self.candidates > 1 else None

    def observe(
        self, state: PreselectionState, scores: jax.Array, played: Played
    ) -> tuple[PreselectionState, dict[str, jax.Array]]:
        """Judge the `scores` of those that `played` by their returns, and learn from these."""
        (model, record), correlation = state, rank_correlation(scores, played.returns)
        metrics = {"surrogate_correlation": correlation}
        if record is not None:
            metrics["trust"], record = record.trust, record.after(correlation, len(scores))
        if self.surrogate is not None:
            model = self.surrogate.observe(model, played)
        return PreselectionState(model, record), metrics
