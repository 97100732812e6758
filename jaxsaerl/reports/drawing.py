"""Figures as PNG and PDF, sized for a paper's text width.

Margins come from the widths of the labels: Matplotlib's layout engines would draw each figure
several times over, and a report on many environments has hundreds.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as Canvas
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from PIL import Image

from jaxsaerl.reports.document import Bars, Figure, Plot, one_line
from jaxsaerl.settings.fields import short_count

# Okabe and Ito's colours and three of Tol's, which colour-blind readers can tell apart.
_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"),
    *("#56B4E9", "#332288", "#999933", "#882255", "#222222"),
)
_DASHES: tuple[Any, ...] = ("-", (0, (5, 1.2)), (0, (4, 1, 1, 1)), (0, (2, 1)))  # For grey print.
_LEVEL_DASHES: tuple[Any, ...] = ((0, (1, 2)), (0, (6, 3)), (0, (6, 2, 1, 2)))
_MARKERS = "osD^vP<>Xh"
_FONT_SIZE = 8
_STYLE: dict[Any, Any] = {
    "font.size": _FONT_SIZE,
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
}
DPI = 160
# In inches.
_WIDTH, _PLOT_HEIGHT, _X_AXIS, _Y_AXIS, _EDGE, _TEXT_LINE = 6.8, 1.9, 0.45, 0.72, 0.18, 0.135


def draw(figure: Figure) -> tuple[bytes, bytes]:
    """The PNG and the PDF. Equal figures give equal bytes, whatever the user's own style."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas = compose(figure)
        raster, png, pdf = FigureCanvasAgg(canvas), io.BytesIO(), io.BytesIO()
        raster.draw()
        image = Image.fromarray(np.asarray(raster.buffer_rgba())).convert("RGB")
        # A palette makes the file a third of the size.
        image.quantize(256, Image.Quantize.MAXCOVERAGE).save(png, "png", dpi=(DPI, DPI))
        canvas.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue()


def compose(figure: Figure) -> Canvas:
    canvas, top = Canvas(dpi=DPI), 0.3 if figure.title else 0.1
    if plots := [panel for panel in figure.panels if isinstance(panel, Plot)]:
        _lay_out_plots(canvas, plots, top)
    else:
        _lay_out_bars(canvas, [panel for panel in figure.panels if isinstance(panel, Bars)], top)
    if figure.title:
        height = 1 - 0.08 / canvas.get_figheight()
        canvas.text(0.5, height, one_line(figure.title), ha="center", va="top", size=9)
    return canvas


def _wrapped(label: str, width: int) -> str:
    return "\n".join(textwrap.wrap(one_line(label), width, max_lines=3, placeholder="…")) or " "


def _widest(labels: Iterable[str]) -> float:
    font = FontProperties(size=_FONT_SIZE)
    lines = [line for label in labels for line in label.splitlines()]
    return max(text_to_path.get_text_width_height_descent(s, font, False)[0] for s in lines) / 72


def _add_axes(canvas: Canvas, *inches: float) -> Axes:
    left, bottom, width, height = np.divide(inches, np.tile(canvas.get_size_inches(), 2))
    return canvas.add_axes((left, bottom, width, height))


def _lay_out_plots(canvas: Canvas, plots: Sequence[Plot], top: float) -> None:
    """Panels side by side on one scale, above their legend."""
    width = _WIDTH if len(plots) > 1 else 4.6
    names = [line.label for line in plots[0].lines] + [name for name, _ in plots[0].levels]
    names = [_wrapped(name, 60) for name in names]
    columns = max(1, min(len(names), int(width / (_widest(names) + 0.6))))
    rows, lines = math.ceil(len(names) / columns), max(name.count("\n") + 1 for name in names)
    bottom = _X_AXIS + 0.1 + rows * (lines * _TEXT_LINE + 0.04)
    canvas.set_size_inches(width, bottom + _PLOT_HEIGHT + top)
    share = (width - _EDGE) / len(plots)
    for place, plot in enumerate(plots):
        axes = _add_axes(canvas, place * share + _Y_AXIS, bottom, share - _Y_AXIS, _PLOT_HEIGHT)
        _draw_plot(axes, plot)
        axes.set_ylim(_limits(plots))
    handles = canvas.axes[0].get_lines()
    legend = canvas.legend(
        handles,
        ["-"] * len(handles),
        loc="lower center",
        ncols=math.ceil(len(names) / rows),
        handlelength=2.8,
        columnspacing=1.4,
        borderaxespad=0.2,
    )
    # Named only now, because a legend drops names that start with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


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
    for (_, value), dashes in zip(plot.levels, _LEVEL_DASHES, strict=False):
        axes.axhline(value, color="#555555", linestyle=dashes, linewidth=0.9)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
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


def _lay_out_bars(canvas: Canvas, panels: Sequence[Bars], top: float) -> None:
    """Panels side by side that share their rows."""
    width = _WIDTH if len(panels) > 1 else 5.2
    names = [_wrapped(bar.label, 36) for bar in panels[0].bars]
    left = min(_widest(names) + 0.2, width / 2)
    height = len(names) * (max(name.count("\n") + 1 for name in names) * _TEXT_LINE + 0.1) + 0.05
    canvas.set_size_inches(width, _X_AXIS + height + top)
    share = (width - left) / len(panels)
    for place, panel in enumerate(panels):
        axes = _add_axes(canvas, left + place * share, _X_AXIS, share - 0.25, height)
        _draw_bars(axes, panel)
        shown = names if place == 0 else []
        axes.set_yticks(range(len(shown)), shown)
        axes.set_ylim(len(names) - 0.5, -0.5)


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
