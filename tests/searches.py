"""Assemblies that search plain functions."""

import jax
import jax.numpy as jnp

from jaxsaerl.algorithms.assembly import assemble
from jaxsaerl.algorithms.generation import Outcome
from jaxsaerl.base.arrays import where
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.parts import Parts


def build(size, **settings):
    parts = Parts.pick(settings).resolved(PolicySettings(network="mlp"), size)
    return assemble(parts, size)


def search(saerl, start, objective, generations, seed=0):
    """The last state, and each generation's metrics with its `vectors` and the search's `focus`.

    `objective` takes the vectors and the generation's number.
    """
    key = jax.random.key(seed)
    spread = 0.1 * jax.random.normal(key, (saerl.search.population, len(start)))
    first = start[None] if saerl.search.centred else start[None] + spread

    def generation(state, key):
        proposal = saerl.ask(key, state, None)
        if proposal.playing is not None:
            proposal = proposal._replace(vectors=where(proposal.playing, proposal.vectors, jnp.nan))
        outcome = Outcome(objective(proposal.vectors, state.generation))
        state, metrics = saerl.tell(key, state, None, proposal, outcome)
        return state, metrics | {
            "vectors": proposal.vectors,
            "focus": saerl.search.focus(state.search),
        }

    return jax.lax.scan(generation, saerl.init(key, first), jax.random.split(key, generations))


def nearness(vectors, generation=None):
    """At most 0, at the vector of ones."""
    return -jnp.sum((vectors - 1) ** 2, axis=-1)
