"""Large populations on a CPU: members that are still playing are regrouped into small batches.

One long episode would otherwise keep every member's weights streaming through the cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.rollout.base import Team
from jaxsaerl.runtime import hardware
from jaxsaerl.runtime.loops import shared_max

# A batch's weights about fit a core's own cache.
_BATCH_BYTES = 2**18
_FEWEST_MEMBERS = 8
# Each pass doubles the steps played, so that there are few regroupings.
_FIRST_PASS = 16


def _batch_size(team: Team, members: int) -> int:
    if not hardware.on_cpu():
        return members
    each = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(team.own)) / members
    batches = max(1, members // max(_FEWEST_MEMBERS, int(_BATCH_BYTES / max(each, 1))))
    return -(-members // batches)


def play_all(play: Callable[[Team, Any, Any, Any], Any], team: Team, envs: Any, steps: int) -> Any:
    """The `envs` [members * episodes, ...] once none of them is `live`.

    `play(team, envs, first, end)` takes some members' episodes through the steps before `end`.
    """
    members = len(jax.tree.leaves(team.own)[0])
    size, episodes = _batch_size(team, members), len(envs.live) // members
    if size == members:
        return play(team, envs, 0, steps)

    def one_pass(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        first, envs = carry
        end = jnp.maximum(2 * first, _FIRST_PASS)
        playing = envs.live.reshape(members, episodes).any(axis=1)
        queue = jnp.flatnonzero(playing, size=members + size, fill_value=members)

        def batch(number: jax.Array, envs: Any) -> Any:
            rows = jax.lax.dynamic_slice_in_dim(queue, number * size, size)
            places = (rows[:, None] * episodes + jnp.arange(episodes)[None]).ravel()
            own = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), team.own)
            some = jax.tree.map(lambda x: x.at[places].get(mode="clip"), envs)
            # Places beyond the last member fill the last batch, and are dropped.
            some = some._replace(live=some.live & (places < len(envs.live)))
            some = play(team._replace(own=own), some, first, end)
            return jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), envs, some)

        return end, jax.lax.fori_loop(0, shared_max(-(-playing.sum() // size)), batch, envs)

    def going(carry: tuple[Any, Any]) -> jax.Array:
        return shared_max(carry[1].live.any())

    return jax.lax.while_loop(going, one_pass, (jnp.int32(0), envs))[1]
