"""Figures, and their drawing as PNG and PDF, sized for a paper's text width."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from jaxsaerl.reports.statistics import Estimate
from jaxsaerl.settings.fields import short_count

MOST_LINES, MOST_BARS = 10, 30
# Okabe and Ito's colours and three of Tol's, which colour-blind readers can tell apart.
_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"),
    *("#56B4E9", "#332288", "#999933", "#882255", "#222222"),
)
_DASHES: tuple[Any, ...] = ("-", (0, (5, 1.2)), (0, (4, 1, 1, 1)), (0, (2, 1)))  # For grey print.
_LEVEL_DASHES: tuple[Any, ...] = ((0, (1, 2)), (0, (6, 3)), (0, (6, 2, 1, 2)))
_MARKERS = "osD^vP<>Xh"
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "figure.dpi": 160,
    "text.parse_math": False,  # A $ in a name is a dollar.
    "pdf.fonttype": 42,  # Many publishers refuse Type 3.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.handlelength": 2.8,
    "legend.columnspacing": 1.4,
}
# In inches.
_WIDTH, _PLOT_HEIGHT, _X_AXIS, _TEXT_LINE, _LETTER = 6.8, 1.9, 0.55, 0.135, 0.07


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
class Chart:
    """A figure: panels of one kind, side by side."""

    name: str
    title: str
    caption: str
    panels: Sequence[Any]


def one_line(text: str) -> str:
    """`text` with a space for each character that would break a line or a file."""
    return "".join(character if character.isprintable() else " " for character in text)


def styles(shown: Sequence[str], everyone: Sequence[str]) -> dict[str, int]:
    """A colour for each label shown: the same in every figure, if there are enough to go round."""
    order = everyone if len(everyone) <= MOST_LINES else shown
    return {label: order.index(label) for label in shown}


def only_leaders(shown: int, total: int) -> str:
    """The sentence for a caption, if its figure has no room for every label."""
    return f" It shows the {shown} of {total} labels that score highest." if shown < total else ""


def draw(chart: Chart) -> tuple[bytes, bytes]:
    """The PNG and the PDF. Equal charts give equal bytes, whatever the user's own style."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, raster, png, pdf = compose(chart), io.BytesIO(), io.BytesIO(), io.BytesIO()
        # Laid out once, or each file would take a second drawing.
        ConstrainedLayoutEngine().execute(figure)
        figure.savefig(raster, format="tiff")
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    # A palette makes the file a third of the size.
    image = Image.open(raster).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    image.save(png, "png", dpi=(figure.dpi, figure.dpi))
    return png.getvalue(), pdf.getvalue()


def compose(chart: Chart) -> Figure:
    figure, panels = Figure(), chart.panels
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    lay_out = _lay_out_plots if isinstance(panels[0], Plot) else _lay_out_bars
    width, height = lay_out(figure, row, panels)
    if chart.title:
        figure.suptitle(one_line(chart.title), size=9)
    figure.set_size_inches(width, _X_AXIS + height + (0.2 if chart.title else 0))
    return figure


def _wrapped(labels: Sequence[str], width: int) -> tuple[list[str], float]:
    """The labels on up to three lines each, and the height of the tallest."""
    wrapped = [textwrap.wrap(one_line(x), width, max_lines=3, placeholder="…") for x in labels]
    return ["\n".join(x) or " " for x in wrapped], _TEXT_LINE * max(1, *map(len, wrapped))


def _lay_out_plots(
    figure: Figure, row: Sequence[Axes], plots: Sequence[Plot]
) -> tuple[float, float]:
    """Draw panels above their legend, and return the width and the height that they need."""
    for axes, plot in zip(row, plots, strict=True):
        _draw_plot(axes, plot)
    row[0].set_ylim(_limits(plots))
    width = _WIDTH if len(plots) > 1 else 4.6
    labels = [line.label for line in plots[0].lines] + [name for name, _ in plots[0].levels]
    names, tallest = _wrapped(labels, 60)
    handles, widest = row[0].get_lines(), _LETTER * min(max(map(len, names)), 60) + 0.6
    rows = math.ceil(len(handles) / max(1, int(width / widest)))
    legend = figure.legend(
        handles,
        ["-"] * len(handles),
        loc="outside lower center",
        ncols=math.ceil(len(handles) / rows),
    )
    # Named only now, because a legend drops names that start with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=False):
        text.set_text(name)
    return width, _PLOT_HEIGHT + 0.1 + rows * (tallest + 0.04)


def _limits(plots: Sequence[Plot]) -> tuple[float, float]:
    """Room for the means, and for as much of the bands as does not flatten them."""
    bands = np.concatenate([line.band for plot in plots for line in plot.lines], axis=1)
    means = np.append(bands[0], [value for plot in plots for _, value in plot.levels])
    if not np.isfinite(means).any():
        return 0, 1
    low, high = np.nanmin(means), np.nanmax(means)
    span = high - low if high - low > 1e-9 * abs(high) else abs(high) or 1
    low = max(np.nanmin(np.append(bands, low)), low - span / 2)
    high = min(np.nanmax(np.append(bands, high)), high + span / 2)
    return low - span / 20, high + span / 20


def _draw_plot(axes: Axes, plot: Plot) -> None:
    for _, x, (values, lows, highs), style in plot.lines:
        marked = plot.scale in ("steps", "log") or len(x) == 1
        axes.fill_between(x, lows, highs, color=_COLOURS[style], alpha=0.14, linewidth=0)
        axes.plot(
            x,
            values,
            color=_COLOURS[style],
            linestyle=_DASHES[style % len(_DASHES)],
            linewidth=1.3,
            marker=_MARKERS[style] if marked else "",
            markersize=3.5,
        )
    for (_, value), dashes in zip(plot.levels, cycle(_LEVEL_DASHES), strict=False):
        axes.axhline(value, color="#555555", linestyle=dashes, linewidth=0.9)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.tick_params(labelleft=True)
    axes.grid()
    axes.yaxis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10]))
    _scale(axes, plot.scale)


def _scale(axes: Axes, scale: str) -> None:
    if scale == "log":
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 99 * low else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        return
    locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=scale == "steps")
    axes.xaxis.set_major_locator(locator)
    if scale == "count":
        axes.xaxis.set_major_formatter(lambda value, _: short_count(value))
    if scale == "probability":
        axes.set_xlim(-0.02, 1.02)
    elif scale != "steps" and axes.dataLim.x0 >= 0:
        axes.set_xlim(left=0)


def _lay_out_bars(
    figure: Figure, row: Sequence[Axes], panels: Sequence[Bars]
) -> tuple[float, float]:
    """Draw panels that share their rows, and return the width and the height that they need."""
    for axes, panel in zip(row, panels, strict=True):
        _draw_bars(axes, panel)
    names, tallest = _wrapped([bar.label for bar in panels[0].bars], 36)
    row[0].set_yticks(range(len(names)), names)
    row[0].set_ylim(len(names) - 0.5, -0.5)
    return _WIDTH if len(panels) > 1 else 5.2, len(names) * (tallest + 0.1) + 0.05


def _draw_bars(axes: Axes, panel: Bars) -> None:
    for row, (_, (value, low, high), style, points, remark) in enumerate(panel.bars):
        colour = _COLOURS[style % len(_COLOURS)]
        if points and math.isfinite(value):
            axes.barh(row, value, 0.66, color=colour, alpha=0.75)
        elif not points:
            axes.plot(
                [low, high], [row, row], color=colour, linewidth=5, alpha=0.4, solid_capstyle="butt"
            )
            axes.plot(value, row, "o", color=colour, markersize=4)
        if reached := [point for point in points if math.isfinite(point)]:
            apart = np.linspace(-0.3, 0.3, len(reached) + 2)[1:-1]  # So that equal seeds show.
            axes.plot(reached, row + apart, "o", color="#222222", markersize=2.2)
        if remark:
            place = axes.get_yaxis_transform()
            axes.text(1, row, remark, transform=place, ha="right", va="center", size=7)
    if panel.mark is not None:
        axes.axvline(panel.mark, color="#555555", linestyle=_LEVEL_DASHES[0], linewidth=0.9)
    axes.set_xlabel(panel.x_label)
    axes.grid(axis="x")
    axes.tick_params(axis="y", length=0)
    _scale(axes, panel.scale)
    if any(bar.remark for bar in panel.bars):
        longest = max((x for bar in panel.bars for x in bar.points if x < math.inf), default=0)
        axes.set_xlim(0, 1.7 * longest or 1)  # Room for the remarks.
        if not longest:
            axes.set_xticks([])
