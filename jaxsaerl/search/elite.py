"""The elite: the policy that a run reports (Algorithm 1's x*).

The highest of many noisy fitnesses is mostly luck. With validation, a generation's best member
therefore replaces the elite only if it also scores higher on episodes of its own. Without it the
highest fitness wins, and only a tie at what looks like a ceiling is settled by more episodes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.runtime import loops

# An elite that has won this many tie-breaks is asked for no more, which bounds their cost.
MOST_DEFENCES = 20
# Validation can stop after each round of this many episodes.
VALIDATION_ROUND = 2


class Candidate(NamedTuple):
    vector: jax.Array
    moments: Moments | None
    """The normaliser that it played with, which has moved on since."""


class Elite(NamedTuple):
    policy: Candidate
    best_return: jax.Array
    """The highest fitness so far."""
    defences: jax.Array
    challenger: Candidate
    """The best of the last generation."""
    contested: Any
    """Whether more episodes must decide between the two."""
    validation_return: Any = None
    """The elite's mean over its validation episodes, in a run that has them."""

    @classmethod
    def none_yet(cls, first: Candidate, validates: bool = False) -> "Elite":
        worst = jnp.array(-jnp.inf, float)
        validated = worst if validates else None
        return cls(first, worst, jnp.int32(0), first, jnp.array(False), validated)


def _replaced(elite: Elite, wins: jax.Array) -> Elite:
    replaced = elite._replace(policy=elite.challenger, defences=jnp.int32(0))
    return jax.tree.map(lambda new, old: jnp.where(wins, new, old), replaced, elite)


def challenge(
    elite: Elite, vectors: jax.Array, moments: Moments | None, returns: jax.Array
) -> Elite:
    """After `vectors` [population, size] got `returns` [population, episodes]. Failures lose."""
    means = returns.mean(axis=1)
    means = jnp.where(jnp.isfinite(means), means, -jnp.inf)
    best = means.argmax()
    challenged = elite._replace(
        challenger=Candidate(vectors[best], moments),
        best_return=jnp.maximum(means[best], elite.best_return),
    )
    if elite.validation_return is not None:
        return challenged._replace(contested=means[best] > elite.validation_return)
    # At a ceiling all of a policy's episodes score alike. At the bottom, all policies do too.
    ceiling = (returns[best] == returns[best, 0]).all() & (means.min() < means[best])
    tied = ceiling & (means[best] == elite.best_return) & (elite.defences < MOST_DEFENCES)
    return _replaced(challenged._replace(contested=tied), means[best] > elite.best_return)


def break_tie(elite: Elite, returns: jax.Array) -> Elite:
    """After the elite got `returns` [episodes] on its challenger's seeds. It stays unless lower."""
    defended = elite._replace(defences=elite.defences + 1, contested=jnp.array(False))
    return _replaced(defended, ~(returns.mean() >= elite.best_return))


def validate(
    elite: Elite, play_round: Callable[[Any], tuple[Any, Any]], rounds: int
) -> tuple[Elite, Any]:
    """The challenger wins if its mean is the higher one after each of the `rounds`.

    `play_round(i)` gives its returns and their frames, whose sum is returned. Most challengers were
    only lucky, and cost one round.
    """

    def advance(carry: tuple) -> tuple:
        count, returns, frames, _ = carry
        new, spent = play_round(count)
        returns = returns.at[count].set(new)
        return count + 1, returns, frames + spent, _mean_of_rounds(returns, count + 1)

    first = np.int32(0), jnp.full((rounds, VALIDATION_ROUND), jnp.nan, float), np.uint32(0)
    *_, frames, mean = loops.repeat_while(
        lambda carry: (carry[0] < rounds) & (carry[3] > elite.validation_return),
        advance,
        (*first, np.float32(np.inf)),
    )
    elite = elite._replace(contested=np.False_)
    replaced = elite._replace(policy=elite.challenger, validation_return=mean)
    return loops.choose(mean > elite.validation_return, replaced, elite), frames


@jax.jit
def _mean_of_rounds(returns: jax.Array, count: Any) -> jax.Array:
    """Some starts may fail for every policy, so a failure counts as its worst return."""
    scored = jnp.where(jnp.isnan(returns), jnp.nanmin(returns), returns)
    return jnp.mean(scored, where=jnp.arange(len(returns))[:, None] < count)
