"""A simulator's spaces, as layouts and actions. EnvPool has Gymnasium's."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import Box, Discrete
from jaxsaerl.settings.environment import EnvSettings

_MOST_CHOICES = 100_000
# A smaller matrix is more likely a table or a stack of vectors, unless it holds shades or codes.
_LEAST_SIDE, _LEAST_SIDE_OF_SHADES = 16, 8
# MuJoCo Playground's name for what only a critic in simulation could know.
_PRIVILEGED = "privileged_state"


def layout_of(space: Any, settings: EnvSettings) -> dict[str, Any]:
    """`space` is Gymnasium's, or a compiled environment's tree of shapes and types."""
    layout = _layout(space, settings, part=False)
    if settings.channels_first and not {"sides", "picture"} & layout.keys():
        raise InputError(
            f"--channels-first is for pictures, not the shape {raw.shape_of(layout)}. Leave it out."
        )
    return layout


def _layout(space: Any, settings: EnvSettings, part: bool) -> dict[str, Any]:
    if isinstance(space, Mapping | spaces.Tuple | tuple | list):
        return _layout_of_parts(space, settings)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        firsts, shape = np.ravel(space.start).tolist(), list(np.shape(sizes))
        return {"one_hot": np.ravel(sizes).tolist(), "start": firsts, "shape": shape}
    if isinstance(space, spaces.Space) and not isinstance(space, spaces.Box | spaces.MultiBinary):
        raise InputError(
            f"{settings.env} has {type(space).__name__} observations. Wrap it to give Box, "
            "Discrete, MultiDiscrete or MultiBinary ones, or a Dict or Tuple of them."
        )
    pixels = space.dtype == np.uint8 and np.max(getattr(space, "high", 1)) == 255
    layout = {"shape": list(space.shape), "scale": 1 / 255 if pixels else 1}
    sides = _sides(space, settings)
    if part and sides and (settings.env_format or min(space.shape[n] for n in sides) < _LEAST_SIDE):
        return layout  # A small grid among other parts is better flattened with them.
    return layout | {"sides": sides} if sides else layout


def _layout_of_parts(space: Any, settings: EnvSettings) -> dict[str, Any]:
    named = space.items() if isinstance(space, Mapping) else enumerate(space)
    parts: list[Any] = [
        [key, _layout(part, settings, part=True)]
        for key, part in named
        if key != _PRIVILEGED or settings.env_format
    ]
    pictures = [raw.shape_of(x)[:2] for _, x in parts if {"sides", "picture"} & x.keys()]
    return {"parts": parts} | ({"picture": [*max(pictures, key=math.prod)]} if pictures else {})


def _sides(space: Any, settings: EnvSettings) -> list[int] | None:
    """The axes of a picture's height and width. Any axes before the last three are a stack."""
    shape, first = tuple(space.shape), settings.channels_first
    if first is False or len(shape) < 2:
        return None
    if settings.env_format:
        return [1, 2] if len(shape) == 3 and (first or shape[0] < min(shape[1:])) else None
    if len(shape) == 2:
        low, high = getattr(space, "low", -np.inf), getattr(space, "high", np.inf)
        shades = space.dtype.kind != "f" or (np.all(low == 0) and np.isin(high, (1, 255)).all())
        return [0, 1] if min(shape) >= (_LEAST_SIDE_OF_SHADES if shades else _LEAST_SIDE) else None
    a, b, c = shape[-3:]
    height = len(shape) - (2 if first or a < min(b, c) or a != b == c > 4 else 3)
    return [height, height + 1]


def observed_shape(form: Mapping[str, Any]) -> tuple[int, ...]:
    """Of one observation as a policy sees it, with any mask."""
    shape = raw.shape_of(form["observations"])
    return raw.masked_shape(shape, sum(form["masked"])) if form.get("masked") else shape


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
