"""The few columns of metrics.jsonl that a report needs.

They are found by pattern, since most of a line is lists that would take far longer to parse.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jaxsaerl.base.estimates import mean_of_known

# A generation's correlation is over a few members, so it needs more smoothing than its return.
_RETURN_POINTS, _CORRELATION_POINTS = 100, 25
_INFO = "test_info/"
_NUMBER = rb'": ?(?:(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)|null|NaN|-?Infinity) ?[,}]'


class Trace(NamedTuple):
    """A logged value [T], with the frames and training seconds at which it was logged."""

    frames: np.ndarray = np.empty(0)
    seconds: np.ndarray = np.empty(0)
    values: np.ndarray = np.empty(0)

    def known(self) -> "Trace":
        return Trace(*(column[np.isfinite(self.values)] for column in self))

    def thinned(self, points: int) -> "Trace":
        """The means of at most `points` stretches of the known values."""
        known = self.known()
        count = len(known.values)
        if count <= points:
            return known
        edges = np.arange(points + 1) * count // points
        return Trace(*(np.add.reduceat(column, edges[:-1]) / np.diff(edges) for column in known))


class Log(NamedTuple):
    tests: Trace = Trace()
    """Every test. NaN is a return that was not finite."""
    training: Trace = Trace()
    correlation: Trace = Trace()
    mean_correlation: float = np.nan
    frames: float = np.nan
    seconds: float = np.nan
    episode_frames: float = np.nan
    """The mean length of the last test's episodes."""
    info: Mapping[str, float] = MappingProxyType({})
    """The last test's means of what the environment reported, such as "success/last"."""
    damaged_lines: int = 0
    """Those before the last. A torn last line is only a run that was stopped, or is writing."""


def parse_log(text: bytes) -> Log:
    if not text:
        return Log()
    text = text.replace(b"\r\n", b"\n") if b"\r" in text else text
    text = text if text.endswith(b"\n") else text + b"\n"
    characters = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(characters == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    (frames, _), (seconds, _) = (_column(text, ends, key) for key in (b"frames", b"seconds"))
    whole = (characters[starts] == ord("{")) & (characters[ends - 1] == ord("}"))
    whole &= np.isfinite(frames) & np.isfinite(seconds)

    def trace(key: bytes) -> Trace:
        values, present = _column(text, ends, key)
        return Trace(*(column[whole & present] for column in (frames, seconds, values)))

    correlation = trace(b"surrogate_correlation")
    lengths = trace(b"test_episode_frames").values
    return Log(
        tests=trace(b"test_return"),
        training=trace(b"return_mean").thinned(_RETURN_POINTS),
        correlation=correlation.thinned(_CORRELATION_POINTS),
        mean_correlation=float(mean_of_known(correlation.values)),
        frames=float(frames[whole][-1]) if whole.any() else np.nan,
        seconds=float(seconds[whole][-1]) if whole.any() else np.nan,
        episode_frames=float(lengths[-1]) if len(lengths) else np.nan,
        info=_last_info(text),
        damaged_lines=int(np.sum((~whole & (ends > starts))[:-1])),
    )


def _last_info(text: bytes) -> dict[str, float]:
    if (place := text.rfind(b'"' + _INFO.encode())) < 0:
        return {}
    with suppress(ValueError, TypeError, AttributeError):
        line = json.loads(text[text.rfind(b"\n", 0, place) + 1 : text.find(b"\n", place)])
        return {
            key.removeprefix(_INFO): float(value)
            for key, value in line.items()
            if key.startswith(_INFO) and value is not None
        }
    return {}


def _column(text: bytes, ends: np.ndarray, key: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each line's value of `key`, or NaN, and whether the line has that key."""
    values, present = np.full(len(ends), np.nan), np.zeros(len(ends), bool)
    # Led by the key, and not by the quote that every key has, the search is much faster.
    matches = list(re.finditer(key + b'(?<="' + key + b")" + _NUMBER, text))
    lines = np.searchsorted(ends, [match.start() for match in matches])
    values[lines], present[lines] = [float(match[1] or "nan") for match in matches], True
    return np.where(np.isfinite(values), values, np.nan), present
