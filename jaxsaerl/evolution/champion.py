"""The policy that a run reports: the best that training has seen (Algorithm 1's x*)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_FORM_RATE = 0.2


class Champion(NamedTuple):
    vector: jax.Array
    moments: Any
    """The normaliser that it played with, which has moved on since."""
    best_return: jax.Array
    form: jax.Array
    """Its process's form when it played."""
    forms: jax.Array
    """[population]: a moving average of each process's returns, NaN before the first."""

    @classmethod
    def none_yet(cls, vectors: jax.Array, moments: Any) -> "Champion":
        lowest = jnp.array(-jnp.inf, float)
        return cls(vectors[0], moments, lowest, lowest, jnp.full(len(vectors), jnp.nan, float))


def challenge(champion: Champion, vectors: jax.Array, moments: Any, returns: jax.Array) -> Champion:
    """The champion after `vectors` [population, size] got `returns`; failures never win.

    Where returns have a ceiling, many policies reach it in a few episodes and only some always
    do. So a tie goes to the policy whose relatives have lately done best, which costs no frames.
    """
    sound = jnp.isfinite(returns)
    forms = jnp.where(jnp.isnan(champion.forms), returns, champion.forms)
    forms = jnp.where(sound, forms + _FORM_RATE * (returns - forms), champion.forms)
    returns = jnp.where(sound, returns, -jnp.inf)
    best = jnp.lexsort((forms, returns))[-1]
    wins_tie = (returns[best] == champion.best_return) & (forms[best] >= champion.form)
    wins = sound[best] & ((returns[best] > champion.best_return) | wins_tie)
    rival = Champion(vectors[best], moments, returns[best], forms[best], forms)
    holder = champion._replace(forms=forms)
    return jax.tree.map(lambda new, old: jnp.where(wins, new, old), rival, holder)
