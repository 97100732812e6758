"""Which episode a film shows, and at what pace."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from jaxsaerl.settings.fields import Range, Settings

_SECONDS = 30
_MOST_PICTURES_A_SECOND = 30


class Pace(NamedTuple):
    rate: float
    """Steps in a second of the film."""
    most_steps: int

    def stride(self, steps: int, most_pictures: float) -> int:
        """The steps from one picture to the next, in a film of `steps`."""
        smooth = round(self.rate / _MOST_PICTURES_A_SECOND, 6)
        return math.ceil(max(smooth, steps / (most_pictures - 1)))


@dataclass(frozen=True, kw_only=True)
class FilmSettings(Settings):
    """The film."""

    episode: Annotated[int, Range(0, 999)] = 0
    """Which test episode, counted from 0."""
    max_frames: int | None = None
    """Show at most this many frames of it. By default those of the film's first 30 seconds."""
    fps: Annotated[float, Range(0.1, 1e6)] | None = None
    """The environment's frames in a second of the film. By default real speed: 60 on Atari."""

    def pace(self, real_rate: float, frames_per_step: int = 1) -> Pace:
        """For an environment that takes `real_rate` steps a second."""
        rate = self.fps / frames_per_step if self.fps else real_rate
        steps = self.max_frames // frames_per_step if self.max_frames else round(_SECONDS * rate)
        return Pace(rate, max(steps, 1))
