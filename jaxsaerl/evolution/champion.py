"""The policy that a run reports: the best that training has seen (Algorithm 1's x*).

Where returns have a ceiling, many policies reach it in a few episodes and only some always do.
So a tie at what looks like a ceiling is played off: the holder must match its rival from the
rival's starts. A flawed holder soon fails, and a sound one stays.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# A holder that has won this many play-offs is asked for no more, which bounds their cost.
MOST_DEFENCES = 20


class Entrant(NamedTuple):
    vector: jax.Array
    moments: Any
    """The normaliser that it played with, which has moved on since."""


class Champion(NamedTuple):
    holder: Entrant
    best_return: jax.Array
    defences: jax.Array
    rival: Entrant
    """The best of the last generation."""
    tied: jax.Array
    """Whether the holder owes that rival a play-off."""

    @classmethod
    def none_yet(cls, entrant: Entrant) -> "Champion":
        return cls(entrant, jnp.array(-jnp.inf, float), jnp.int32(0), entrant, jnp.array(False))


def _crown(champion: Champion, rival_wins: jax.Array) -> Champion:
    crowned = champion._replace(holder=champion.rival, defences=jnp.int32(0))
    return jax.tree.map(lambda new, old: jnp.where(rival_wins, new, old), crowned, champion)


def challenge(champion: Champion, vectors: jax.Array, moments: Any, returns: jax.Array) -> Champion:
    """After `vectors` [population, size] got `returns` [population, episodes]. Failures lose."""
    means = returns.mean(axis=1)
    means = jnp.where(jnp.isfinite(means), means, -jnp.inf)
    best = means.argmax()
    # At a ceiling all of a policy's episodes score alike. On a floor, all policies do too.
    ceiling = (returns[best] == returns[best, 0]).all() & (means.min() < means[best])
    tied = ceiling & (means[best] == champion.best_return) & (champion.defences < MOST_DEFENCES)
    challenged = champion._replace(
        rival=Entrant(vectors[best], moments),
        tied=tied,
        best_return=jnp.maximum(means[best], champion.best_return),
    )
    return _crown(challenged, means[best] > champion.best_return)


def settle(champion: Champion, returns: jax.Array) -> Champion:
    """After the holder got `returns` [1, episodes] in the play-off."""
    defended = champion._replace(defences=champion.defences + 1, tied=jnp.array(False))
    return _crown(defended, ~(returns.mean(axis=1)[0] >= champion.best_return))
