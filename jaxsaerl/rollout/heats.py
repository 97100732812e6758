"""Large populations on a CPU: members that are still playing are regrouped into small heats.

One long episode would otherwise keep every member's weights streaming through the cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl import hardware
from jaxsaerl.rollout.base import Team

# A heat's weights about fit a core's own cache.
_HEAT_BYTES = 2**18
_FEWEST_MEMBERS = 8
# Each lap doubles the steps played, so that there are few regroupings.
_FIRST_LAP = 16


def _heat_size(team: Team, members: int) -> int:
    if not hardware.on_cpu():
        return members
    each = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(team.own)) / members
    heats = max(1, members // max(_FEWEST_MEMBERS, int(_HEAT_BYTES / max(each, 1))))
    return -(-members // heats)


def play_all(play: Callable[[Team, Any, Any, Any], Any], team: Team, games: Any, steps: int) -> Any:
    """The `games` [members * episodes, ...] once none of them is `live`.

    `play(team, games, first, end)` takes some members' games through the steps before `end`.
    """
    members = len(jax.tree.leaves(team.own)[0])
    size, episodes = _heat_size(team, members), len(games.live) // members
    if size == members:
        return play(team, games, 0, steps)

    def lap(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        first, games = carry
        end = jnp.maximum(2 * first, _FIRST_LAP)
        playing = games.live.reshape(members, episodes).any(axis=1)
        queue = jnp.flatnonzero(playing, size=members + size, fill_value=members)

        def heat(number: jax.Array, games: Any) -> Any:
            rows = jax.lax.dynamic_slice_in_dim(queue, number * size, size)
            places = (rows[:, None] * episodes + jnp.arange(episodes)[None]).ravel()
            own = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), team.own)
            some = jax.tree.map(lambda x: x.at[places].get(mode="clip"), games)
            # Places beyond the last member fill the last heat, and are dropped.
            some = some._replace(live=some.live & (places < len(games.live)))
            some = play(team._replace(own=own), some, first, end)
            return jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), games, some)

        return end, jax.lax.fori_loop(0, -(-playing.sum() // size), heat, games)

    return jax.lax.while_loop(lambda carry: carry[1].live.any(), lap, (jnp.int32(0), games))[1]
