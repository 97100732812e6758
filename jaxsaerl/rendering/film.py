"""Episodes as captioned pictures, side by side."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from jaxsaerl.rendering.canvas import FAINT, INK, PAPER, font
from jaxsaerl.rendering.settings import Pace

Scene = Callable[[Sequence[int]], Iterable[Image.Image]]
"""Pictures of an episode after each of some rising numbers of steps."""

_LINE, _MARGIN, _GAP, _TEXT = 20, 8, 4, 14  # pixels


class Episode(NamedTuple):
    """The first T steps of a test episode."""

    observations: np.ndarray
    """T + 1 of them."""
    actions: np.ndarray
    seed: int
    """From which a simulator outside JAX starts it again."""


class View(NamedTuple):
    """How an environment is shown."""

    rate: float
    """Steps in a second, at real speed."""
    scene: Callable[[Episode], Scene]
    read: Callable[[Any], Any] | None = None
    """A compiled simulator's state to a vector, which `scene` gets in place of the observation."""


class Clip(NamedTuple):
    title: str
    scene: Scene
    rewards: np.ndarray
    """Of the steps that are shown."""
    total: float
    """The return of the whole episode."""


class Film(NamedTuple):
    clips: list[Clip]
    pace: Pace

    @property
    def steps(self) -> int:
        return max(len(clip.rewards) for clip in self.clips)

    def pictures(self, steps: Sequence[int]) -> Iterator[Image.Image]:
        """The `Scene` of all the clips. One that has ended keeps its last picture."""
        for panels in zip(*(_captioned(clip, steps) for clip in self.clips), strict=True):
            width, height = panels[0].size
            picture = Image.new("RGB", (len(panels) * (width + _GAP) - _GAP, height), INK)
            for place, panel in enumerate(panels):
                picture.paste(panel, (place * (width + _GAP), 0))
            yield picture


def each(draw: Callable[[Any], Image.Image], states: Any) -> Scene:
    """The scene in which a step's picture depends only on its entry in `states`."""
    return lambda steps: (draw(states[step]) for step in steps)


def _captioned(clip: Clip, steps: Sequence[int]) -> Iterator[Image.Image]:
    reached = [min(step, len(clip.rewards)) for step in steps]
    returns = np.concatenate([[0], np.cumsum(clip.rewards, dtype=float)])
    decimals = 0 if (returns == returns.round()).all() else 1
    for step, picture in zip(reached, clip.scene(reached), strict=True):
        panel = Image.new("RGB", (picture.width, picture.height + 2 * _LINE + _MARGIN), INK)
        panel.paste(picture)
        draw, top, type_ = ImageDraw.Draw(panel), picture.height + _MARGIN, font(_TEXT)
        draw.text((_MARGIN, top), clip.title, PAPER, type_)
        draw.text((_MARGIN, top + _LINE), f"step {step:,}", FAINT, type_)
        score = f"return {returns[step]:z,.{decimals}f}"
        draw.text((picture.width - _MARGIN, top + _LINE), score, FAINT, type_, anchor="ra")
        yield panel
