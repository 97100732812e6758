"""Between a simulator's own observations and actions, and the plain arrays of a policy.

A layout is JSON, so that a saved policy takes raw observations without its environment:
{"shape": [...], "scale": x}, which may add "channels_first";
{"one_hot": [sizes], "start": [firsts]}, which since format 3 has the raw "shape" too; or
{"parts": [[key or index, layout], ...]}, whose parts are flattened and joined.

A form is an environment's layout as "observations", with "masked", "history" and what its actions
need. Worker processes import this file, so it imports no JAX.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def shape_of(layout: Mapping[str, Any]) -> tuple[int, ...]:
    if "parts" in layout:
        return (sum(int(np.prod(shape_of(part))) for _, part in layout["parts"]),)
    if layout.get("channels_first"):
        return (*layout["shape"][1:], layout["shape"][0])
    return (sum(layout["one_hot"]),) if "one_hot" in layout else tuple(layout["shape"]) or (1,)


def observation(layout: Mapping[str, Any], raw: Any) -> np.ndarray:
    """One raw observation as float32. A ValueError says how it differs from the layout."""
    return observations(layout, raw, batch=())


def observations(layout: Mapping[str, Any], raw: Any, batch: tuple[int, ...]) -> np.ndarray:
    """`observation`, for arrays that lead with the `batch` axes."""
    if "parts" in layout:
        try:
            parts = [(part, raw[key]) for key, part in layout["parts"]]
        except (LookupError, TypeError):
            keys = [key for key, _ in layout["parts"]]
            raise ValueError(f"an observation that lacks one of the parts {keys}") from None
        flat = [observations(*pair, batch).reshape(*batch, -1) for pair in parts]
        return np.concatenate(flat, axis=-1)
    try:
        values = np.asarray(raw, np.float32)
    except (TypeError, ValueError):
        raise ValueError(f"a {type(raw).__name__} as an observation, not numbers") from None
    if "one_hot" in layout:
        sizes = np.array(layout["one_hot"])
        fits = values.size == len(sizes) * math.prod(batch)
        chosen = values.reshape(*batch, -1) - layout["start"] if fits else sizes
        if not ((chosen >= 0) & (chosen < sizes) & (chosen == np.floor(chosen))).all():
            raise ValueError(f"the observation {raw!r}, which is outside its space")
        ones = np.zeros((*batch, sizes.sum()), np.float32)
        np.put_along_axis(ones, sizes.cumsum() - sizes + chosen.astype(int), 1, axis=-1)
        return ones
    if values.shape != (shape := (*batch, *layout["shape"])):
        raise ValueError(f"an observation of the shape {values.shape}, not {shape}")
    values = np.moveaxis(values, -3, -1) if layout.get("channels_first") else values
    return values.reshape(*batch, *shape_of(layout)) * np.float32(layout["scale"])


def restored(layout: Mapping[str, Any], seen: np.ndarray) -> Any:
    """The inverse of `observation`, but that a Box's numbers stay float32."""
    if "parts" in layout:
        shapes = [shape_of(part) for _, part in layout["parts"]]
        pieces = np.split(seen, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        named = {
            key: restored(part, piece.reshape(shape))
            for (key, part), piece, shape in zip(layout["parts"], pieces, shapes, strict=True)
        }
        return tuple(named.values()) if list(named) == [*range(len(named))] else named
    if "one_hot" in layout:
        pieces = np.split(seen, np.cumsum(layout["one_hot"])[:-1])
        chosen = np.array([piece.argmax() for piece in pieces]) + layout["start"]
        return chosen.reshape(layout.get("shape", chosen.squeeze().shape))[()]
    values = np.moveaxis(seen, -1, 0) if layout.get("channels_first") else seen
    values = values.reshape(layout["shape"])
    return values if layout["scale"] == 1 else np.rint(values / layout["scale"])


def masked_shape(shape: tuple[int, ...], choices: int) -> tuple[int, ...]:
    """A mask follows a vector, and fills as many more channels of a picture as it needs."""
    return (*shape[:-1], shape[-1] - (-choices // math.prod(shape[:-1])))


def with_mask(seen: np.ndarray, mask: Any, branches: Sequence[int]) -> np.ndarray:
    """One observation with its action mask, which may be flat or have an array for each branch."""
    try:
        parts = mask if isinstance(mask, list | tuple) else [mask]
        allowed = np.concatenate([np.ravel(part).astype(float) for part in parts]) > 0
    except (TypeError, ValueError):
        raise ValueError(f"a {type(mask).__name__} as an action mask, not numbers") from None
    if len(allowed) != sum(branches):
        raise ValueError(f"an action mask of {len(allowed)} values for {sum(branches)} choices")
    if not np.logical_or.reduceat(allowed, np.cumsum(branches) - branches).all():
        raise ValueError("an action mask that allows nothing")
    width = masked_shape(seen.shape, len(allowed))[-1] - seen.shape[-1]
    padded = np.pad(allowed, (0, math.prod(seen.shape[:-1]) * width - len(allowed)))
    return np.concatenate([seen, padded.reshape(*seen.shape[:-1], width)], axis=-1)


def mask_of(env: Any, info: Any) -> Any:
    """A Gymnasium environment's action mask after a step or a reset, or None."""
    if isinstance(info, Mapping) and "action_mask" in info:
        return info["action_mask"]
    wrapped = getattr(env, "has_wrapper_attr", lambda _: False)("action_masks")
    method = env.get_wrapper_attr("action_masks") if wrapped else getattr(env, "action_masks", None)
    return method() if callable(method) else None


def action(form: Mapping[str, Any], chosen: np.ndarray) -> Any:
    """One of a policy's actions, as the simulator takes it."""
    if chosen.ndim == 0:
        return int(chosen) + form.get("first_action", 0)
    shifted = chosen + form["first_action"] if "first_action" in form else chosen
    return shifted.reshape(form.get("action_shape", -1)).astype(form.get("action_type", "float32"))
