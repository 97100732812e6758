"""Pictures of observations as they are: a grid's channels, an image, or else a bar a value."""

from functools import partial

import numpy as np
from PIL import Image

from jaxsaerl.rendering.canvas import BLUE, FAINT, GREEN, INK, ORANGE, PAPER, SIZE, Canvas, mix
from jaxsaerl.rendering.film import Scene, View, each

_EMPTY = (16, 20, 30)
_CHANNELS = [GREEN, ORANGE, (150, 104, 70), BLUE, (226, 84, 96), (164, 120, 224), (240, 210, 90)]
_CHANNELS += [(84, 200, 214), (232, 140, 190), PAPER]
_MOST_CELLS, _MOST_BARS, _MOST_NAMED = 32, 120, 16


def fitted(image: Image.Image) -> Image.Image:
    """`image` at about the size of other pictures, and wide enough for a caption."""
    scale = SIZE[0] / max(image.size)
    scale, method = (
        (int(scale), Image.Resampling.NEAREST) if scale >= 1 else (scale, Image.Resampling.BOX)
    )
    width, height = (max(round(side * scale), 1) for side in image.size)
    picture = Image.new("RGB", (max(width, SIZE[1]), height), INK)
    picture.paste(image.resize((width, height), method), ((picture.width - width) // 2, 0))
    return picture


def _grid(cells: np.ndarray) -> Image.Image:
    """Each cell in the colour of the first channel that it has: in MinAtar, the player's."""
    rows, columns = cells.shape[:2]
    side = SIZE[1] // max(rows, columns)
    canvas = Canvas(rows, (columns / 2, -rows / 2), (columns * side, rows * side))
    canvas.box(0, -rows, columns, 0, _EMPTY)
    for row, column in np.ndindex(rows, columns):
        (held,) = cells[row, column].nonzero()
        colour = _CHANNELS[held[0] % len(_CHANNELS)] if len(held) else mix(_EMPTY, INK, 0.5)
        canvas.box(column + 0.06, -row - 0.94, column + 0.94, -row - 0.06, colour)
    return fitted(canvas.picture())


def _image(low: float, high: float, values: np.ndarray) -> Image.Image:
    pixels = values if values.shape[2] == 3 else values.mean(axis=2)
    levels = np.nan_to_num(255 * (pixels - low) / (high - low or 1)).clip(0, 255)
    return fitted(Image.fromarray(levels.round().astype(np.uint8)))


def _bars(shares: np.ndarray) -> Image.Image:
    canvas, edges = Canvas(2.5), np.linspace(-1.75, 1.75, len(shares) + 1)
    inset = 0.12 * (edges[1] - edges[0])
    for index, (left, right, share) in enumerate(zip(edges, edges[1:], shares, strict=False)):
        canvas.box(left + inset, -1, right - inset, 1, mix(PAPER, FAINT, 0.5))
        canvas.box(left + inset, 0, right - inset, share, ORANGE if share < 0 else BLUE)
        if len(shares) <= _MOST_NAMED:
            canvas.text(((left + right) / 2, -1.12), str(index))
    canvas.text((0, 1.12), "the observation, each value against its largest")
    return canvas.picture()


def observation_scene(seen: np.ndarray) -> Scene:
    """For observations [T, ...] of any shape."""
    if seen.ndim in (3, 4):
        seen = seen.reshape(*seen.shape[:3], -1)
        if max(seen.shape[1:3]) <= _MOST_CELLS and ((seen == 0) | (seen == 1)).all():
            return each(_grid, seen)
        return each(partial(_image, np.nanmin(seen), np.nanmax(seen)), seen)
    values = np.nan_to_num(seen.reshape(len(seen), -1)[:, :_MOST_BARS])
    return each(_bars, values / abs(values).max(axis=0).clip(1e-12))


VIEW = View(12, lambda episode: observation_scene(episode.observations))
