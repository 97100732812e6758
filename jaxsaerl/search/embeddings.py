"""How a policy becomes a code: the decodings of the random embedding, and two learned embeddings.

A decoding relates the points that the search moves, the codes that the surrogate scores, and the
policy vectors that play. All lead with [processes]. A learned embedding serves only to score.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxsaerl import embedding
from jaxsaerl.embedding import Basis
from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import restack
from jaxsaerl.search.surrogates import Played, Surrogate, remember
from jaxsaerl.surrogate import History

AUTOENCODER_WIDTH = 64
_UPDATES, _BATCH = 32, 16
_OPTIMISER = optax.adam(1e-3)
# Softens the argmax just enough that a nearly changed mind shows in a behaviour's code.
_SHARPNESS = 8.0


class Anchors(NamedTuple):
    anchors: jax.Array
    best_vectors: jax.Array
    """Each process's best so far, and its next anchor."""
    best_returns: jax.Array


DecodingState = Anchors | jax.Array | None


class Space(NamedTuple):
    """What the search's points [n, dimensions] mean in one generation."""

    vectors: Callable[[jax.Array], jax.Array]
    """The policies that they stand for."""
    codes: Callable[[jax.Array], jax.Array]
    """What the surrogate reads of them."""


class Restart(NamedTuple):
    decoding: DecodingState
    points: jax.Array
    returns: jax.Array
    """-inf where they are not known."""


class Decoding:
    """No embedding: points, codes and vectors are one thing. Subclasses change what differs."""

    phase: int | None = None
    """Generations for which a basis lasts, or None for the whole run."""

    def space(self, basis: Any, state: DecodingState) -> Space:
        codes = partial(self.encode, basis)
        return Space(lambda points: self.decode(basis, state, points, codes(points)), codes)

    def play(
        self, points: jax.Array, vectors: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The points that the search is told of, and the policies that play."""
        return points, vectors

    def draw(self, key: jax.Array) -> Basis | None:
        return None

    def init(self, key: jax.Array, vectors: jax.Array) -> tuple[jax.Array, Any]:
        """The first points, and the decoding's own state."""
        return vectors, None

    def encode(self, basis: Any, points: jax.Array) -> jax.Array:
        return points

    def decode(self, basis: Any, state: Any, points: jax.Array, codes: jax.Array) -> jax.Array:
        """The vectors that play for the chosen candidates."""
        return points

    def observe(self, state: Any, vectors: jax.Array, returns: jax.Array) -> Any:
        """The state once these vectors have played. A failed one's return is -inf."""
        return state

    def recentre(self, key: jax.Array, state: Any, reported: jax.Array) -> Restart | None:
        """What the search restarts from at a new basis, where `reported` is the run's policy.

        None lets the search go on as it is.
        """
        return None


@dataclass(frozen=True)
class CandidateDecoding(Decoding):
    """Mutate all the weights, encode only to score, and play the chosen candidate itself."""

    size: int
    code_size: int

    def draw(self, key: jax.Array) -> Basis:
        return embedding.random(key, self.size, self.code_size)

    def encode(self, basis: Basis, points: jax.Array) -> jax.Array:
        return embedding.encode(basis, points)


class LiteralDecoding(CandidateDecoding):
    """Algorithm 1 as printed: play A A⁺ x for a fresh A, which keeps d / D of x's energy."""

    phase = 1

    def play(
        self, points: jax.Array, vectors: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A decoded policy takes its point's place, except that line 2 plays the initial ones."""
        vectors = jnp.where(first, points, vectors)
        return vectors, vectors

    def decode(self, basis: Basis, state: None, points: jax.Array, codes: jax.Array) -> jax.Array:
        return embedding.decode(basis, codes)


@dataclass(frozen=True)
class Subspace(Decoding):
    """Search among codes, and play anchor + A y. Reconstructed: see docs/pe-saerl.md."""

    size: int
    code_size: int
    phase: int = 30

    def draw(self, key: jax.Array) -> Basis:
        return embedding.random(key, self.size, self.code_size, encodes=False)

    def _origins(self, state: Anchors) -> jax.Array:
        return jnp.zeros((len(state.anchors), self.code_size))

    def init(self, key: jax.Array, vectors: jax.Array) -> tuple[jax.Array, Anchors]:
        state = Anchors(vectors, vectors, jnp.full(len(vectors), -jnp.inf, float))
        return self._origins(state), state

    def decode(
        self, basis: Basis, state: Anchors, points: jax.Array, codes: jax.Array
    ) -> jax.Array:
        return state.anchors + embedding.decode(basis, codes)

    def observe(self, state: Anchors, vectors: jax.Array, returns: jax.Array) -> Anchors:
        # A tie goes to the newer policy, so that anchors can cross a plateau.
        better = jnp.isfinite(returns) & (returns >= state.best_returns)
        return state._replace(
            best_vectors=jnp.where(better[:, None], vectors, state.best_vectors),
            best_returns=jnp.where(better, returns, state.best_returns),
        )

    def recentre(self, key: jax.Array, state: Anchors, reported: jax.Array) -> Restart:
        moved = state._replace(anchors=state.best_vectors)
        return Restart(moved, self._origins(state), state.best_returns)


@dataclass(frozen=True)
class SharedSubspace(Decoding):
    """anchor + A y with one anchor, for a search that averages or crosses its members."""

    size: int
    code_size: int
    population: int
    spread: float
    """Of the first points. The very first is the anchor itself."""
    phase: int = 30

    def draw(self, key: jax.Array) -> Basis:
        return embedding.random(key, self.size, self.code_size, encodes=False)

    def init(self, key: jax.Array, vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = jax.random.normal(key, (self.population, self.code_size))
        return self.spread * noise.at[0].set(0), vectors[0]

    def decode(
        self, basis: Basis, state: jax.Array, points: jax.Array, codes: jax.Array
    ) -> jax.Array:
        return state[None] + embedding.decode(basis, codes)

    def recentre(self, key: jax.Array, state: jax.Array, reported: jax.Array) -> Restart:
        points, anchor = self.init(key, reported[None])
        return Restart(anchor, points, jnp.full(self.population, -jnp.inf, float))


class Embedding(Protocol):
    """From policy vectors [n, size] to codes [n, code_size]."""

    def init(self, key: jax.Array, size: int) -> Any:
        """The state before any policy has played."""

    def refresh(self, key: jax.Array, state: Any, remembered: History, latest: Played) -> Any:
        """Adapt to the policies that the search now plays. The codes of both are vectors.

        It is called every `refresh` generations. A return of NaN marks an empty place.
        """

    def encode(self, state: Any, vectors: jax.Array) -> jax.Array:
        """The codes, which must not change between two calls of `refresh`."""


class EmbeddedState(NamedTuple):
    key: jax.Array
    embedding: Any
    vectors: History
    """Kept so that they can be encoded again: codes from two embeddings cannot be compared."""
    surrogate: Any


@dataclass(frozen=True)
class Embedded:
    """A surrogate behind an embedding that changes: its own codes are whole policy vectors."""

    embedding: Embedding
    surrogate: Surrogate
    archive_size: int
    refresh: int

    def init(self, key: jax.Array, code_size: int) -> EmbeddedState:
        embedding = self.embedding.init(key, code_size)
        codes = jax.eval_shape(self.embedding.encode, embedding, jnp.zeros((1, code_size)))
        vectors = History.empty(self.archive_size, code_size)
        surrogate = self.surrogate.init(key, codes.shape[1])
        return EmbeddedState(jax.random.key_data(key), embedding, vectors, surrogate)

    def observe(self, state: EmbeddedState, played: Played) -> EmbeddedState:
        vectors, generation = remember(state.vectors, played), played.generations[0]

        def add() -> tuple[Any, Any]:
            codes = self.embedding.encode(state.embedding, played.codes)
            surrogate = self.surrogate.observe(state.surrogate, played._replace(codes=codes))
            return state.embedding, surrogate

        def renew() -> tuple[Any, Any]:
            key = jax.random.fold_in(jax.random.wrap_key_data(state.key), generation)
            embedding = self.embedding.refresh(key, state.embedding, vectors, played)
            codes = self.embedding.encode(embedding, vectors.codes)
            blank = self.surrogate.init(key, codes.shape[1])
            return embedding, self.surrogate.observe(blank, Played(codes, *vectors[1:]))

        embedding, surrogate = jax.lax.cond(generation % self.refresh == 0, renew, add)
        return EmbeddedState(state.key, embedding, vectors, surrogate)

    def score(self, state: EmbeddedState, codes: jax.Array) -> jax.Array:
        return self.surrogate.score(state.surrogate, self.embedding.encode(state.embedding, codes))


class Probes(NamedTuple):
    observations: jax.Array
    context: Context
    """As it was when they were drawn, so that a policy's code holds still until the next draw."""


@dataclass(frozen=True, eq=False)
class Behaviour:
    """What a policy does in states that the population has visited."""

    env: Environment
    policy: Policy
    probes: int

    def init(self, key: jax.Array, size: int) -> Probes:
        shape = (self.probes, *self.env.observation_shape)
        return Probes(jnp.zeros(shape, self.env.observation_dtype), self.policy.blank_context())

    def refresh(self, key: jax.Array, state: Probes, remembered: History, latest: Played) -> Probes:
        """Draw the probes from the steps of the latest generation, but for members that failed."""
        seen = latest.transitions.observations
        live = latest.transitions.live & jnp.isfinite(latest.returns)[:, None, None]
        drawn = jax.random.choice(key, live.size, (self.probes,), p=live.ravel().astype(float))
        member, episode, t = jnp.unravel_index(drawn, live.shape)
        probes = restack(self.env, lambda back: seen[member, episode, t - back], t)
        return Probes(jnp.where(live.any(), probes, state.observations), latest.context)

    def encode(self, state: Probes, vectors: jax.Array) -> jax.Array:
        """[n, probes · actions]: continuous actions in [−1, 1], or the odds of discrete ones."""

        def encode_one(vector: jax.Array) -> jax.Array:
            outputs = self.policy.preferences(vector, state.context, state.observations)
            if isinstance(space := self.env.actions, Discrete):
                return space.within_branches(jax.nn.softmax, _SHARPNESS * outputs).ravel()
            return jnp.tanh(outputs).ravel()

        return self.policy.each(encode_one, vectors)


class AutoencoderNetwork(nn.Module):
    size: int
    code_size: int

    def setup(self) -> None:
        width = AUTOENCODER_WIDTH
        self.encoder = nn.Sequential([nn.Dense(width), jnp.tanh, nn.Dense(self.code_size)])
        self.decoder = nn.Sequential([nn.Dense(width), jnp.tanh, nn.Dense(self.size)])

    def encode(self, vectors: jax.Array) -> jax.Array:
        return self.encoder(vectors)

    def __call__(self, vectors: jax.Array) -> jax.Array:
        return self.decoder(self.encoder(vectors))


class AutoencoderState(NamedTuple):
    params: optax.Params
    optimiser: optax.OptState
    centre: jax.Array
    scale: jax.Array
    """A search's policies differ little beside their size, so only the differences are encoded."""


@dataclass(frozen=True)
class Autoencoder:
    """The bottleneck of a network that rebuilds the weights of recently evaluated policies."""

    size: int
    code_size: int

    @property
    def _network(self) -> AutoencoderNetwork:
        return AutoencoderNetwork(self.size, self.code_size)

    def init(self, key: jax.Array, size: int) -> AutoencoderState:
        params = self._network.init(key, jnp.zeros((1, self.size)))
        return AutoencoderState(params, _OPTIMISER.init(params), jnp.zeros(self.size), jnp.ones(()))

    def error(self, state: AutoencoderState, vectors: jax.Array) -> jax.Array:
        """The mean squared error of reconstruction, where giving back the centre scores about 1."""
        inputs = (vectors - state.centre[None]) / state.scale
        rebuilt: Any = self._network.apply(state.params, inputs)
        return jnp.mean((rebuilt - inputs) ** 2)

    def refresh(
        self, key: jax.Array, state: AutoencoderState, remembered: History, latest: Played
    ) -> AutoencoderState:
        """Train on, with the remembered policies."""
        filled = ~jnp.isnan(remembered.returns)
        vectors = jnp.where(filled[:, None], remembered.codes, 0)
        shares = filled / jnp.maximum(filled.sum(), 1)
        centre = shares @ vectors
        scale = jnp.sqrt(shares @ jnp.mean((vectors - centre[None]) ** 2, axis=1))

        def update(state: AutoencoderState, key: jax.Array) -> tuple[AutoencoderState, None]:
            batch = vectors[jax.random.choice(key, len(shares), (_BATCH,), p=shares)]
            gradient = jax.grad(lambda p: self.error(state._replace(params=p), batch))(state.params)
            changes, optimiser = _OPTIMISER.update(gradient, state.optimiser)
            params = optax.apply_updates(state.params, changes)
            return state._replace(params=params, optimiser=optimiser), None

        state = state._replace(centre=centre, scale=jnp.where(scale > 0, scale, 1))
        return jax.lax.scan(update, state, jax.random.split(key, _UPDATES))[0]

    def encode(self, state: AutoencoderState, vectors: jax.Array) -> jax.Array:
        inputs = (vectors - state.centre[None]) / state.scale
        return jnp.asarray(self._network.apply(state.params, inputs, method="encode"))
