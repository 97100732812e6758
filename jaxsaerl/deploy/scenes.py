"""Pictures that are drawn from observations: classic control, navigation, grids, images, bars."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]
Scene = Callable[[Sequence[int]], Iterable[Image.Image]]
"""Pictures of an episode after each of some rising numbers of steps."""

SIZE = (480, 320)
PAPER, FAINT, GREY, INK = (246, 247, 250), (214, 220, 230), (132, 143, 161), (30, 36, 50)
BLUE, ORANGE, GREEN = (58, 124, 214), (240, 146, 58), (46, 168, 120)
_OVERSAMPLING = 3
_TRACK = 2.4  # CartPole ends beyond this
PATH_RATE = 20
_EMPTY = (16, 20, 30)
_CHANNELS = [GREEN, ORANGE, (150, 104, 70), BLUE, (226, 84, 96), (164, 120, 224), (240, 210, 90)]
_CHANNELS += [(84, 200, 214), (232, 140, 190), PAPER]
_MOST_CELLS, _MOST_BARS, _MOST_NAMED = 32, 120, 16


class Recording(NamedTuple):
    """The first T steps of a test episode."""

    observations: np.ndarray
    """T + 1 of them."""
    actions: np.ndarray
    seed: int
    """From which a simulator outside JAX starts it again."""
    skips: int = 0
    """The resets that came before its own."""


class View(NamedTuple):
    """How an environment is shown."""

    rate: float
    """Steps in a second, at real speed."""
    scene: Callable[[Recording], Scene]
    read: Callable[[Any], Any] | None = None
    """A compiled simulator's state to a vector, which `scene` gets in place of the observation."""


def each(draw: Callable[[Any], Image.Image], states: Any) -> Scene:
    """The scene in which a step's picture depends only on its entry in `states`."""
    return lambda steps: (draw(states[step]) for step in steps)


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


def _pin(canvas: Canvas, centre: np.ndarray, radius: float) -> None:
    canvas.disc(centre, radius, INK)
    canvas.disc(centre, 0.4 * radius, PAPER)


def cart_pole(seen: np.ndarray) -> Image.Image:
    x, _, angle, _ = seen
    canvas, hinge = Canvas(3.4, (0, 0.4)), np.array([x, 0.1])
    canvas.box(-3, -2, 3, -0.3, FAINT)
    for mark in range(-2, 3):
        canvas.line([(mark, -0.3), (mark, -0.4)], 0.008, GREY)
        canvas.text((mark, -0.55), f"{mark} m")
    for end in (-_TRACK, _TRACK):
        canvas.line([(end, -0.3), (end, 0.1)], 0.015, GREY)
    canvas.box(x - 0.36, -0.2, x + 0.36, 0.12, BLUE)
    for wheel in (-0.22, 0.22):
        _pin(canvas, np.array([x + wheel, -0.2]), 0.1)
    canvas.limb([hinge, hinge + np.array([np.sin(angle), np.cos(angle)])], 0.05, ORANGE)
    _pin(canvas, hinge, 0.06)
    return canvas.picture()


def pendulum(seen: np.ndarray) -> Image.Image:
    cosine, sine, _ = seen
    canvas, tip = Canvas(2.6), np.array([-sine, cosine])
    canvas.disc((0, 0), 1.008, FAINT)
    canvas.disc((0, 0), 0.992, PAPER)
    canvas.disc((0, 1), 0.04, GREEN)
    canvas.limb([np.zeros(2), tip], 0.07, ORANGE)
    _pin(canvas, np.zeros(2), 0.06)
    return canvas.picture()


def acrobot(seen: np.ndarray) -> Image.Image:
    angles = np.cumsum(np.arctan2(seen[[1, 3]], seen[[0, 2]]))  # from hanging straight down
    elbow, tip = np.cumsum(np.column_stack([np.sin(angles), -np.cos(angles)]), axis=0)
    canvas = Canvas(4.6)
    canvas.line([(-3.5, 1), (3.5, 1)], 0.015, GREEN)
    canvas.limb([np.zeros(2), elbow], 0.1, BLUE)
    canvas.limb([elbow, tip], 0.1, ORANGE)
    for joint in (np.zeros(2), elbow):
        _pin(canvas, joint, 0.085)
    return canvas.picture()


def _hill(x: np.ndarray | float) -> np.ndarray:
    return np.stack([x, 0.4 * np.sin(3 * x)], axis=-1)


def mountain_car(goal: float) -> Callable[[np.ndarray], Image.Image]:
    def draw(seen: np.ndarray) -> Image.Image:
        canvas, ground = Canvas(1.3, (-0.3, 0.05)), _hill(np.linspace(-1.3, 0.7, 100))
        canvas.polygon([*ground, (0.7, -1), (-1.3, -1)], FAINT)
        canvas.line(ground, 0.003, GREY)
        canvas.polygon(_hill(goal) + np.array([(0, 0.2), (0.11, 0.165), (0, 0.13)]), GREEN)
        canvas.line(_hill(goal) + np.array([(0, 0), (0, 0.2)]), 0.004, INK)
        gradient = np.arctan(1.2 * np.cos(3 * seen[0]))
        axes = np.array(
            [[np.cos(gradient), np.sin(gradient)], [-np.sin(gradient), np.cos(gradient)]]
        )
        outline = [(-9, 2), (9, 2), (9, 6), (5, 7), (3, 11), (-5, 11), (-7, 7), (-9, 7)]
        canvas.polygon(_hill(seen[0]) + 0.01 * np.array(outline) @ axes, ORANGE)
        for wheel in (-0.05, 0.05):
            _pin(canvas, _hill(seen[0]) + np.array([wheel, 0.024]) @ axes, 0.024)
        return canvas.picture()

    return draw


def _view(rate: float, draw: Callable[[np.ndarray], Image.Image]) -> View:
    return View(rate, lambda episode: each(draw, episode.observations))


# Acrobot's steps of 0.2 s are too far apart to follow, and the cars' have no length. Those three
# go at the rates at which Gymnasium shows them.
CLASSIC_VIEWS = {
    "CartPole-v0": _view(50, cart_pole),
    "CartPole-v1": _view(50, cart_pole),
    "Pendulum-v1": _view(20, pendulum),
    "Acrobot-v1": _view(15, acrobot),
    "MountainCar-v0": _view(30, mountain_car(0.5)),
    "MountainCarContinuous-v0": _view(30, mountain_car(0.45)),
}


def path_scene(path: np.ndarray, goal: np.ndarray, reach: float) -> Scene:
    """The points `path` [T, 2], in a picture that holds all within `reach` of the origin."""

    def draw(step: int) -> Image.Image:
        canvas, unit = Canvas(2.3 * reach, size=(SIZE[1], SIZE[1])), reach / 100
        for share in np.linspace(-1, 1, 9):
            line = reach * np.array([(share, -1.2), (share, 1.2)])
            for points in (line, line[:, ::-1]):
                canvas.line(points, 0.3 * unit, mix(FAINT, PAPER, 0.4))
        canvas.line(path[[0, *range(step + 1)]], 0.5 * unit, mix(BLUE, PAPER, 0.55))
        for radius, colour in ((9, GREEN), (6.5, PAPER), (3.5, GREEN)):
            canvas.disc(goal, radius * unit, colour)
        canvas.text(goal - (0, 15 * unit), "goal", GREEN)
        canvas.disc(path[0], 2.5 * unit, GREY)
        canvas.limb(path[[step, step]], 4 * unit, BLUE)
        return canvas.picture()

    return lambda steps: map(draw, steps)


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


PLAIN_VIEW = View(12, lambda episode: observation_scene(episode.observations))
