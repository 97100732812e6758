"""Between a simulator's own observations and actions, and the plain arrays of a policy.

A layout is JSON, so that a saved policy takes raw observations without its environment:
{"shape": [...], "scale": x}, which may add "channels_first";
 {"one_hot": [sizes], "start": [firsts]}, or
{"parts": [[key or index, layout], ...]}, whose parts are flattened and joined.
"""

from collections.abc import Mapping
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
    if "parts" in layout:
        try:
            parts = [(part, raw[key]) for key, part in layout["parts"]]
        except (LookupError, TypeError):
            keys = [key for key, _ in layout["parts"]]
            raise ValueError(f"an observation that lacks one of the parts {keys}") from None
        return np.concatenate([observation(*pair).ravel() for pair in parts])
    try:
        values = np.asarray(raw, np.float32)
    except (TypeError, ValueError):
        raise ValueError(f"a {type(raw).__name__} as an observation, not numbers") from None
    if "one_hot" in layout:
        sizes = np.array(layout["one_hot"])
        chosen = values.ravel() - layout["start"] if values.size == len(sizes) else sizes
        if not ((chosen >= 0) & (chosen < sizes)).all():
            raise ValueError(f"the observation {raw!r}, which is outside its space")
        ones = np.zeros(sizes.sum(), np.float32)
        ones[sizes.cumsum() - sizes + chosen.astype(int)] = 1
        return ones
    if values.shape != (shape := tuple(layout["shape"])):
        raise ValueError(f"an observation of the shape {values.shape}, not {shape}")
    values = values.transpose(1, 2, 0) if layout.get("channels_first") else values
    return np.atleast_1d(values) * np.float32(layout["scale"])


def action(raw: Mapping[str, Any], chosen: np.ndarray) -> Any:
    """One of a policy's actions, as the simulator takes it."""
    if chosen.ndim == 0:
        return int(chosen) + raw.get("first_action", 0)
    return chosen.reshape(raw.get("action_shape", -1)).astype(raw.get("action_type", "float32"))
