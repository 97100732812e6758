"""Gymnasium's spaces, which EnvPool shares, as layouts and actions."""

from typing import Any

import numpy as np
from gymnasium import spaces

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.actions import Box, Discrete

_MOST_CHOICES = 100_000


def layout_of(space: Any, name: str) -> dict[str, Any]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return {"parts": [[key, layout_of(part, name)] for key, part in parts]}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        firsts = np.ravel(space.start).tolist()
        return {
            "one_hot": np.ravel(sizes).tolist(),
            "start": firsts,
            "shape": list(np.shape(sizes)),
        }
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        pixels = space.dtype == np.uint8 and np.max(getattr(space, "high", 1)) == 255
        return {"shape": list(space.shape), "scale": 1 / 255 if pixels else 1}
    raise InputError(
        f"{name} has {type(space).__name__} observations. Wrap it to give Box, Discrete, "
        "MultiDiscrete or MultiBinary ones, or a Dict or Tuple of them."
    )


def actions_of(space: Any, name: str) -> tuple[Discrete | Box, dict[str, Any]]:
    """The actions, and their part of a form."""
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n)), {"first_action": int(space.start)}
    if not isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        raise InputError(
            f"{name} has the actions {space}. Wrap it to take Discrete, MultiDiscrete, MultiBinary "
            "or Box ones."
        )
    form = {"action_shape": list(space.shape), "action_type": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        first, counts = np.zeros(space.shape, int), np.full(space.shape, 2)
    elif isinstance(space, spaces.MultiDiscrete):
        first, counts = space.start, space.nvec
    elif np.dtype(space.dtype).kind == "f":
        return Box.of(space.low, space.high, space.shape), form
    else:
        first, counts = space.low.astype(int), space.high.astype(float) - space.low + 1
    if counts.sum(dtype=float) > _MOST_CHOICES:
        raise InputError(
            f"{name} has over {_MOST_CHOICES:,} choices of action, each of which would need an "
            "output. Give it a Box of floats, and round inside its step."
        )
    return Discrete.several(counts.ravel().tolist()), form | {
        "first_action": first.ravel().tolist()
    }
