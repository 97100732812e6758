"""The elite: the policy that a run reports (Algorithm 1's x*).

The highest of many noisy fitnesses is mostly luck. With validation, a generation's best member
therefore replaces the elite only if it also scores higher on episodes of its own. Without it the
highest fitness wins, and only a tie at what looks like a ceiling is settled by more episodes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.storage import stored_as
from jaxsaerl.policies.normaliser import Moments

# An elite that has won this many tie-breaks is asked for no more, which bounds their cost.
MOST_DEFENCES = 20
# Validation can stop after each round of this many episodes.
VALIDATION_ROUND = 2


class Entrant(NamedTuple):
    vector: jax.Array
    moments: Moments | None
    """The normaliser that it played with, which has moved on since."""


@stored_as(contested="tied")
class Elite(NamedTuple):
    holder: Entrant
    best_return: jax.Array
    """The highest fitness so far."""
    defences: jax.Array
    rival: Entrant
    """The best of the last generation."""
    contested: jax.Array
    """Whether more episodes must decide between the two."""
    validation_return: jax.Array | None = None
    """The holder's mean over its validation episodes, in a run that has them."""

    @classmethod
    def none_yet(cls, entrant: Entrant, validates: bool = False) -> "Elite":
        worst = jnp.array(-jnp.inf, float)
        validated = worst if validates else None
        return cls(entrant, worst, jnp.int32(0), entrant, jnp.array(False), validated)


def _replaced(elite: Elite, rival_wins: jax.Array) -> Elite:
    replaced = elite._replace(holder=elite.rival, defences=jnp.int32(0))
    return jax.tree.map(lambda new, old: jnp.where(rival_wins, new, old), replaced, elite)


def challenge(
    elite: Elite, vectors: jax.Array, moments: Moments | None, returns: jax.Array
) -> Elite:
    """After `vectors` [population, size] got `returns` [population, episodes]. Failures lose."""
    means = returns.mean(axis=1)
    means = jnp.where(jnp.isfinite(means), means, -jnp.inf)
    best = means.argmax()
    challenged = elite._replace(
        rival=Entrant(vectors[best], moments),
        best_return=jnp.maximum(means[best], elite.best_return),
    )
    if elite.validation_return is not None:
        return challenged._replace(contested=means[best] > elite.validation_return)
    # At a ceiling all of a policy's episodes score alike. At the bottom, all policies do too.
    ceiling = (returns[best] == returns[best, 0]).all() & (means.min() < means[best])
    tied = ceiling & (means[best] == elite.best_return) & (elite.defences < MOST_DEFENCES)
    return _replaced(challenged._replace(contested=tied), means[best] > elite.best_return)


def break_tie(elite: Elite, returns: jax.Array) -> Elite:
    """After the holder got `returns` [episodes] on its rival's seeds. It stays unless lower."""
    defended = elite._replace(defences=elite.defences + 1, contested=jnp.array(False))
    return _replaced(defended, ~(returns.mean() >= elite.best_return))


def validate(elite: Elite, play_round: Callable[[int], np.ndarray], rounds: int) -> Elite:
    """The rival replaces the holder if its mean is the higher one after each of the `rounds`.

    `play_round(i)` gives the rival's returns. Most rivals were only lucky, and cost one round.
    """
    assert elite.validation_return is not None
    bar, returns = float(elite.validation_return), []
    elite = elite._replace(contested=jnp.array(False))
    for index in range(rounds):
        returns.append(play_round(index))
        # Some starts may fail for every policy, so a failure counts as its worst return.
        scored = np.where(np.isnan(returns), np.fmin.reduce(returns, None), returns)
        mean = np.mean(scored, dtype=np.float32)
        if not mean > bar:
            return elite
    return elite._replace(holder=elite.rival, validation_return=jnp.asarray(mean))
