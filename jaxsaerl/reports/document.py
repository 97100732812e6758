"""What a report holds, apart from any format. All text here is plain: the writers escape it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxsaerl.reports.statistics import Estimate

Cell = str | float | Estimate | None
MOST_LINES = 10
MOST_ROWS = 30


def number(value: float) -> str:
    """At least three significant digits, and all those before the point."""
    if value == 0 or not 1e-3 <= abs(value) < 1e9:
        return f"{value + 0.0:.3g}"
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(decimals, 0 if abs(value) >= 1000 else 1)}f}"


def fraction(value: float) -> str:
    return f"{round(value, 2) + 0.0:.2f}"


class Column(NamedTuple):
    heading: str
    show: Callable[[float], str] | None = None
    """How its numbers are written. A column without it holds text."""

    def text(self, cell: Cell) -> str:
        if isinstance(cell, Estimate):
            bounds = f" [{self.text(cell.low)}, {self.text(cell.high)}]"
            return self.text(cell.value) + (bounds if math.isfinite(cell.low) else "")
        if cell is None or isinstance(cell, str):
            return one_line(cell or "")
        if not math.isfinite(cell):
            return "" if math.isnan(cell) else "never"
        return re.sub("^-", "−", (self.show or str)(cell))


def one_line(text: str) -> str:
    """`text` with a space for each character that would break a line or a file."""
    return "".join(character if character.isprintable() else " " for character in text)


@dataclass
class Table:
    name: str
    """What its files are named after."""
    caption: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    data_only: bool = False
    """Too long to read, so written only as CSV."""

    def shown(self) -> tuple[list[Column], list[list[str]]]:
        """The columns that are not empty, and each row's text in them."""
        texts = [
            [column.text(cell) for column, cell in zip(self.columns, row, strict=True)]
            for row in self.rows
        ]
        used = [place for place in range(len(self.columns)) if any(row[place] for row in texts)]
        return [self.columns[place] for place in used], [[row[i] for i in used] for row in texts]


class Line(NamedTuple):
    label: str
    x: np.ndarray
    band: np.ndarray
    """Values, lows and highs [3, X]."""
    style: int


class Plot(NamedTuple):
    """A panel of lines with bands."""

    x_label: str
    y_label: str
    lines: Sequence[Line]
    levels: Sequence[tuple[str, float]] = ()
    """Named horizontal lines."""
    scale: str = "linear"
    """Of x: linear, count (written as 10M), steps or log."""


class Bar(NamedTuple):
    label: str
    estimate: Estimate
    style: int
    points: Sequence[float] = ()
    remark: str = ""


class Bars(NamedTuple):
    """A panel with a row for each label."""

    x_label: str
    bars: Sequence[Bar]
    mark: float | None = None
    """Where a vertical line goes."""
    scale: str = "linear"
    """Of x: linear, count or probability."""


@dataclass
class Figure:
    name: str
    title: str
    caption: str
    panels: Sequence[Plot] | Sequence[Bars]


@dataclass
class Heading:
    text: str


@dataclass
class Warnings:
    lines: Sequence[str]


Block = str | Heading | Warnings | Table | Figure


@dataclass
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)


@dataclass
class Document:
    title: str
    opening: list[Block]
    sections: list[Section]

    def blocks(self) -> list[Block]:
        return [*self.opening, *(block for section in self.sections for block in section.blocks)]


def styles(shown: Sequence[str], everyone: Sequence[str]) -> dict[str, int]:
    """A colour for each label shown: the same in every figure, if there are enough to go round."""
    order = everyone if len(everyone) <= MOST_LINES else shown
    return {label: order.index(label) for label in shown}


def only_leaders(shown: int, total: int) -> str:
    """The sentence for a caption, if its figure has no room for every label."""
    return f" It shows the {shown} of {total} labels that score highest." if shown < total else ""
