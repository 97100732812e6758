"""A trial of the user's own embedding and surrogate on shapes alone, before anything is trained."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Environment
from jaxsaerl.evolution.footprint import kept_steps
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout.base import Transition
from jaxsaerl.search.surrogates import Played, Preselection
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.parts import Parts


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
    try:
        jax.eval_shape(_trial(parts, use, size, policy, episodes))
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"{own} fails when JAX traces it: {type(error).__name__}: {cause}"
        ) from error
