"""Episodes as captioned pictures side by side, in a GIF from Pillow or an MP4 from ffmpeg."""

import io
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError, RunError
from jaxsaerl.deploy.scenes import FAINT, INK, PAPER, Scene, font
from jaxsaerl.settings.fields import Range, Settings

_SECONDS = 30
_MOST_PICTURES_A_SECOND = 30
# Pillow holds all of a GIF in memory, whereas ffmpeg takes a picture at a time.
_MOST_PICTURES = {".gif": 1000, ".mp4": math.inf}
# One of a GIF's colours is left free, for what has not changed since the last picture.
_PALETTE, _EXACT = 255, 96
_PAUSE = 1.0  # seconds on a GIF's last picture, before it starts again
_MEND = "Choose another file with --out."
_LINE, _MARGIN, _GAP, _TEXT = 20, 8, 4, 14  # pixels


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


def film_path(out: Any) -> Path:
    """A path at which a film can be written. None of a run's own files has a film's suffix."""
    if not isinstance(out, str | os.PathLike) or Path(out).suffix.lower() not in _MOST_PICTURES:
        raise InputError(f"--out must name a file that ends in .gif or .mp4, not {str(out)!r}.")
    path = Path(os.path.expanduser(out))  # noqa: PTH111
    folder = next(parent for parent in path.parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{folder} is not a folder that can be written. {_MEND}")
    if os.path.isdir(path):  # noqa: PTH112 (Path's own raises for a name that is too long)
        raise InputError(f"{path} is a folder. {_MEND}")
    if path.suffix.lower() == ".mp4" and not shutil.which("ffmpeg"):
        raise InputError(
            "an MP4 needs the ffmpeg program, and there is none on PATH. Install it, or give --out "
            "a .gif file."
        )
    return path


def write_film(film: Film, path: Path) -> int:
    """Write the film whole or not at all, and return the number of its pictures."""
    suffix = path.suffix.lower()
    stride = film.pace.stride(film.steps, _MOST_PICTURES[suffix])
    steps = [*range(0, film.steps, stride), film.steps]
    if suffix == ".gif":
        content = _gif(film.pictures(steps), np.divide(steps, film.pace.rate))
    else:
        content = _mp4(film.pictures(steps), film.pace.rate / stride)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. {_MEND}") from None
    return len(steps)


def _with_palette(picture: Image.Image) -> Image.Image:
    """The commonest colours stay exact, and the rest share what is left of the palette. Pillow
    takes several times as long over all the pixels as over the distinct colours."""
    counted: Any = picture.getcolors(picture.width * picture.height)
    colours: Any = np.array([colour for _, colour in sorted(counted, reverse=True)], np.uint8)
    entries, palette = np.arange(len(colours)), colours.ravel().tolist()
    if len(colours) > _PALETTE:
        rare = Image.fromarray(colours[None, _EXACT:]).quantize(_PALETTE - _EXACT)
        entries[_EXACT:] = np.asarray(rare)[0] + _EXACT
        palette[3 * _EXACT :] = rare.getpalette() or []
    table = np.empty(2**24, np.uint8)
    table[colours @ [1, 2**8, 2**16]] = entries
    words = np.frombuffer(picture.tobytes("raw", "RGBX"), "<u4") % 2**24
    result = Image.frombytes("P", picture.size, table[words].tobytes())
    result.putpalette(palette)
    return result


def _gif(pictures: Iterator[Image.Image], times: np.ndarray) -> bytes:
    # A GIF counts in hundredths of a second, so rounding each delay alone would change the speed.
    # Browsers take a delay of under two as one of ten.
    hundredths = np.diff(np.round(100 * np.append(times, times[-1] + _PAUSE))).clip(2, 2**16 - 1)
    first, *rest = map(_with_palette, pictures)
    content, delays = io.BytesIO(), (10 * hundredths).tolist()
    first.save(
        content,
        "GIF",
        save_all=True,
        append_images=rest,
        duration=delays if rest else delays[0],
        loop=0,
    )
    return content.getvalue()


def _mp4(pictures: Iterator[Image.Image], rate: float) -> bytes:
    first = next(pictures)
    source = f"-f rawvideo -pix_fmt rgb24 -s {first.width}x{first.height} -r {rate:f} -i -"
    # What every player takes: 4:2:0 colour, which needs even sides.
    form = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p -movflags +faststart"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        video = Path(folder, "film.mp4")
        command = ["ffmpeg", "-v", "error", *source.split(), *form.split(), str(video)]
        ffmpeg = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        assert ffmpeg.stdin
        with suppress(BrokenPipeError), ffmpeg:  # Its log says why it has gone.
            for picture in chain([first], pictures):
                ffmpeg.stdin.write(picture.tobytes())
        if ffmpeg.wait() or not video.exists():
            log.seek(0)
            reason = log.readline().strip() or f"exit code {ffmpeg.returncode}"
            raise RunError(f"ffmpeg failed ({reason}). Fix it, or give --out a .gif file.")
        return video.read_bytes()
