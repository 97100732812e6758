"""Smooth shapes. Pillow has no anti-aliasing, so they are drawn larger and then reduced."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]

SIZE = (480, 320)
PAPER, FAINT, GREY, INK = (246, 247, 250), (214, 220, 230), (132, 143, 161), (30, 36, 50)
BLUE, ORANGE, GREEN = (58, 124, 214), (240, 146, 58), (46, 168, 120)
_OVERSAMPLING = 3


@cache
def font(size: int) -> Any:
    return ImageFont.load_default(size)


def mix(colour: Colour, other: Colour, share: float) -> Colour:
    """`colour` with this share of `other`."""
    return tuple(round(a + share * (b - a)) for a, b in zip(colour, other, strict=True))


class Canvas:
    """A picture that is `height` units high, with `centre` in its middle and y upward."""

    def __init__(
        self, height: float, centre: ArrayLike = (0, 0), size: tuple[int, int] = SIZE
    ) -> None:
        self._image = Image.new("RGB", (size[0] * _OVERSAMPLING, size[1] * _OVERSAMPLING), PAPER)
        self._draw = ImageDraw.Draw(self._image)
        self._centre, self._scale = np.asarray(centre), self._image.height / height

    def _pixels(self, points: ArrayLike) -> list[float]:
        away = (np.reshape(points, (-1, 2)) - self._centre) * self._scale * (1, -1)
        # A simulation that blows up leaves the picture, and Pillow's integers must hold it.
        pixels = np.nan_to_num(away + np.divide(self._image.size, 2), nan=-1e4).clip(-1e4, 1e4)
        return pixels.ravel().tolist()

    def polygon(self, points: ArrayLike, colour: Colour) -> None:
        self._draw.polygon(self._pixels(points), colour)

    def box(self, left: float, bottom: float, right: float, top: float, colour: Colour) -> None:
        self.polygon([(left, bottom), (right, bottom), (right, top), (left, top)], colour)

    def disc(self, centre: ArrayLike, radius: float, colour: Colour) -> None:
        (x, y), reach = self._pixels(centre), radius * self._scale
        self._draw.ellipse((x - reach, y - reach, x + reach, y + reach), colour)

    def line(self, points: ArrayLike, radius: float, colour: Colour) -> None:
        """Through `points` [n, 2], with round ends."""
        width = max(round(2 * radius * self._scale), 1)
        self._draw.line(self._pixels(points), colour, width, joint="curve")
        for end in np.asarray(points)[[0, -1]]:
            self.disc(end, radius, colour)

    def limb(self, ends: ArrayLike, radius: float, colour: Colour) -> None:
        """A capsule, outlined and lit from above so that it looks solid."""
        edge = _OVERSAMPLING / self._scale
        self.line(ends, radius + edge / 2, mix(colour, INK, 0.55))
        self.line(ends, max(radius - edge / 2, 0), colour)
        lit = np.asarray(ends) + radius * np.array([-0.2, 0.28])
        self.line(lit, 0.36 * radius, mix(colour, PAPER, 0.3))

    def text(self, centre: ArrayLike, text: str, colour: Colour = GREY) -> None:
        x, y = self._pixels(centre)
        self._draw.text((x, y), text, colour, font(12 * _OVERSAMPLING), anchor="mm")

    def picture(self) -> Image.Image:
        return self._image.reduce(_OVERSAMPLING)
