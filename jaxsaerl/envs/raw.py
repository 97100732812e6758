"""Between a simulator's own observations and actions, and the plain arrays of a policy.

A layout is JSON, so that a saved policy takes raw observations without its environment:

- {"shape": [...], "scale": x}. A picture may add "sides", the axes of its height and width. Its
  other axes then become the channels. "channels_first" means the sides [1, 2].
- {"one_hot": [sizes], "start": [firsts]}, which since format 3 has the raw "shape" too.
- {"parts": [[key or index, layout], ...]}, whose parts are flattened and joined. With "picture",
  a height and a width, they are joined as the channels of one picture.

A form is an environment's layout as "observations", with "masked", "history" and what its actions
need. Worker processes import this file, so it imports no JAX: `xp` is NumPy or `jax.numpy`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

LARGEST = 1e18
"""Of an observation or a reward, whose square must fit float32."""
MASK_NAMES = ("action_mask", "action_masks", "legal_action_mask")
# The numbers that come with a picture each fill a channel, and beyond this many they share.
_MOST_FILLED_CHANNELS = 16

Layout = Mapping[str, Any]


def shape_of(layout: Layout) -> tuple[int, ...]:
    """Of one observation as a policy sees it."""
    if (order := joining_order(layout)) is not None:
        return order.shape
    if "parts" in layout:
        return (sum(math.prod(shape_of(part)) for _, part in layout["parts"]),)
    if "one_hot" in layout:
        return (sum(layout["one_hot"]),)
    if axes := _picture_axes(layout):
        height, width, *channels = (layout["shape"][axis] for axis in axes)
        return height, width, math.prod(channels)
    return tuple(layout["shape"]) or (1,)


def _picture_axes(layout: Layout) -> list[int]:
    """A raw picture's axes with its sides first, or none if the policy sees it as it comes."""
    sides = [1, 2] if layout.get("channels_first") else layout.get("sides")
    return [*sides, *(n for n in range(len(layout["shape"])) if n not in sides)] if sides else []


def joining_order(layout: Layout) -> np.ndarray | None:
    """For parts that are joined as a picture: each pixel's index among the flattened parts."""
    if "picture" not in layout:
        return None
    return _joining_order(tuple(layout["picture"]), tuple(shape_of(x) for _, x in layout["parts"]))


@cache
def _joining_order(sides: tuple[int, ...], shapes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = list(map(np.reshape, np.split(np.arange(ends[-1]), ends[:-1]), shapes))
    pictures = [part for part in parts if part.shape[:-1] == sides]
    if others := [part.ravel() for part in parts if part.shape[:-1] != sides]:
        numbers = np.concatenate(others)
        fewest = math.ceil(len(numbers) / math.prod(sides))
        channels = max(fewest, min(len(numbers), _MOST_FILLED_CHANNELS))
        pictures.append(np.resize(numbers, (*sides, channels)))
    return np.concatenate(pictures, axis=-1)


def observation(layout: Layout, raw: Any, xp: Any = np) -> Any:
    """One raw observation as float32. A ValueError says how it differs from the layout."""
    return observations(layout, raw, (), xp)


def observations(layout: Layout, raw: Any, batch: tuple[int, ...], xp: Any = np) -> Any:
    """`observation`, for arrays that lead with the `batch` axes."""
    if "parts" in layout:
        try:
            parts = [(part, raw[key]) for key, part in layout["parts"]]
        except (LookupError, TypeError):
            keys = [key for key, _ in layout["parts"]]
            raise ValueError(f"an observation that lacks one of the parts {keys}") from None
        flat = [observations(*pair, batch, xp).reshape(*batch, -1) for pair in parts]
        joined, order = xp.concatenate(flat, axis=-1), joining_order(layout)
        return joined if order is None else joined[..., order]
    try:
        values = xp.asarray(raw, np.float32)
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
    if axes := _picture_axes(layout):
        values = values.transpose(*range(len(batch)), *(len(batch) + axis for axis in axes))
    return values.reshape(*batch, *shape_of(layout)) * np.float32(layout["scale"])


def restored(layout: Layout, seen: np.ndarray) -> Any:
    """The inverse of `observation`, but that a Box's numbers stay float32."""
    if "parts" in layout:
        if (order := joining_order(layout)) is not None:
            seen = seen.ravel()[np.unique(order, return_index=True)[1]]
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
    if axes := _picture_axes(layout):
        seen = seen.reshape([layout["shape"][axis] for axis in axes]).transpose(np.argsort(axes))
    values = seen.reshape(layout["shape"])
    return values if layout["scale"] == 1 else np.rint(values / layout["scale"])


def beyond_limit(name: str, values: Any) -> str | None:
    """In words, what is wrong with an observation or a reward that cannot be learnt from."""
    size = np.abs(values).max()
    if size <= LARGEST:
        return None
    if not np.isfinite(size):
        return f"{name} with NaN or infinity"
    return f"{name} as large as {size:.3g}. The limit is ±{LARGEST:g}, so scale it or clip it"


def find_mask(observation: Any, info: Any = None) -> Any:
    """The action mask in a step's `info` or among the parts of a raw observation, or None."""
    for holder in (info, observation):
        for name in MASK_NAMES if isinstance(holder, Mapping) else ():
            if holder.get(name) is not None:
                return holder[name]
    parts = observation.values() if isinstance(observation, Mapping) else ()
    return next((mask for part in parts if (mask := find_mask(part)) is not None), None)


def mask_path(layout: Layout) -> list[str]:
    """The keys that lead to the mask which `find_mask` reads from such observations, if any."""

    def paths(layout: Layout, path: list[str]) -> Any:
        parts = layout.get("parts", ())
        return {key: paths(x, [*path, key]) for key, x in parts if isinstance(key, str)} or path

    found = find_mask(paths(layout, []))
    return found if isinstance(found, list) else []


def masked_shape(shape: tuple[int, ...], choices: int) -> tuple[int, ...]:
    """A mask follows a vector, and fills as many more channels of a picture as it needs."""
    return (*shape[:-1], shape[-1] + math.ceil(choices / math.prod(shape[:-1])))


def flat_mask(mask: Any, branches: Sequence[int], xp: Any = np) -> Any:
    """One action mask as booleans. It may be flat, or have an array for each branch."""
    try:
        parts = mask if isinstance(mask, list | tuple) else [mask]
        allowed = xp.concatenate([xp.ravel(part).astype(np.float32) for part in parts]) > 0
    except (TypeError, ValueError):
        raise ValueError(f"a {type(mask).__name__} as an action mask, not numbers") from None
    if len(allowed) != sum(branches):
        raise ValueError(f"an action mask of {len(allowed)} values for {sum(branches)} choices")
    return allowed


def with_mask(seen: np.ndarray, mask: Any, branches: Sequence[int]) -> np.ndarray:
    """One observation with its action mask, which must allow a choice in every branch."""
    allowed = flat_mask(mask, branches)
    if not np.logical_or.reduceat(allowed, np.cumsum(branches) - branches).all():
        raise ValueError("an action mask that allows nothing")
    return _joined(seen[None], allowed[None], np)[0]


def with_masks(seen: Any, allowed: Any, branches: Sequence[int], xp: Any = np) -> Any:
    """Observations [n, ...] with their flat masks [n, choices].

    A branch that allows nothing, as after an episode's last step, allows everything.
    """
    parts = xp.split(allowed, np.cumsum(branches)[:-1], axis=1)
    return _joined(seen, xp.hstack([x | ~x.any(axis=1, keepdims=True) for x in parts]), xp)


def masks_in(seen: Any, choices: int) -> Any:
    """The masks [n, choices] that end the last axis of observations [n, ...]."""
    width = math.ceil(choices / math.prod(seen.shape[1:-1]))
    return seen[..., -width:].reshape(len(seen), -1)[:, :choices] > 0.5


def _joined(seen: Any, allowed: Any, xp: Any) -> Any:
    (count, *sides, channels), choices = seen.shape, allowed.shape[1]
    width = masked_shape(seen.shape[1:], choices)[-1] - channels
    padding = xp.zeros((count, math.prod(sides) * width - choices), bool)
    masks = xp.hstack([allowed, padding]).reshape(count, *sides, width)
    return xp.concatenate([seen, masks], axis=-1)


def action(form: Mapping[str, Any], chosen: np.ndarray) -> Any:
    """One of a policy's actions, as the simulator takes it."""
    if chosen.ndim == 0:
        return int(chosen) + form.get("first_action", 0)
    return actions(form, chosen[None])[0, ...]


def actions(form: Mapping[str, Any], chosen: np.ndarray) -> np.ndarray:
    """`action`, for those of several environments [n, ...]."""
    shifted = chosen + form["first_action"] if "first_action" in form else chosen
    if chosen.ndim == 1:
        return shifted
    shape, dtype = form.get("action_shape", [-1]), form.get("action_type", "float32")
    return shifted.reshape(len(chosen), *shape).astype(dtype)


def trial_actions(choices: Any, held: bool) -> Callable[[np.ndarray | None], np.ndarray]:
    """A function from any flat mask to a random action, or with `held` always to the same one.

    `choices` are the fields of a `Discrete` or a `Box`.
    """
    generator = np.random.default_rng(0)

    def numbers(allowed: np.ndarray | None) -> np.ndarray:
        low, high = np.array(choices["low"]), np.array(choices["high"])
        return low + (high - low) * (0.5 if held else generator.random(len(low)))

    def choice(allowed: np.ndarray | None) -> np.ndarray:
        scores = np.ones(choices["size"]) if held else 1 + generator.random(choices["size"])
        scores = scores if allowed is None else scores * allowed
        if not choices["branches"]:
            return np.asarray(scores.argmax())
        return np.array([x.argmax() for x in np.split(scores, np.cumsum(choices["branches"])[:-1])])

    return choice if "size" in choices else numbers
