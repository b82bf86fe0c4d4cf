"""The look that all figures share. Nothing here touches pyplot or rcParams."""

import unicodedata
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
BLUE, ORANGE, GREEN, PINK = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
COLOURS = (BLUE, ORANGE, GREEN, PINK, "#e69f00", "#56b4e9", "#555555", "#8c6d31")
INK, MUTED, GRID, MISSING = "#1d2430", "#667085", "#e7eaef", "#d5d9e0"
COLOUR_MAP = "viridis"
SIZE = (5.2, 3.7)
LOG_RATIO = 100  # values that span more than this go on a logarithmic scale
_PLAIN = "{x:g}"
_LARGEST = 1e100  # Matplotlib's ticks overflow near the largest float


def new_figure(rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    """Like `pyplot.subplots`, in our style. `size` is in inches."""
    size = options.pop("size", (SIZE[0] * (1 + 0.75 * (columns - 1)), SIZE[1] * rows))
    figure = blank_figure(size)
    axes = figure.subplots(rows, columns, **options)
    for each in figure.axes:
        dress(each)
    return figure, axes


def blank_figure(size: tuple[float, float]) -> Figure:
    """A figure without axes, of this size in inches."""
    figure = Figure(figsize=size, dpi=100, layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    return figure


def dress(axes: Axes) -> Axes:
    """Give axes our frame, grid and colours."""
    axes.set_facecolor("white")
    axes.set_prop_cycle(color=COLOURS)
    axes.set_axisbelow(True)
    axes.grid(color=GRID, linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    axes.tick_params(which="both", color=MUTED, labelcolor=INK, labelsize=10)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(color=INK, fontsize=11)
        if isinstance(locator := axis.get_major_locator(), MaxNLocator):
            locator.set_params(nbins=6, steps=[1, 2, 5, 10])
    return axes


def literal(text: object, limit: int = 32) -> str:
    """A user's text, shortened, for Matplotlib to draw as it is and never as mathematics."""
    return shortened(text, limit).replace("$", r"\$")


def shortened(text: object, limit: int = 32) -> str:
    """One line of at most `limit` characters. The middle goes, since names differ at the ends."""
    line = "".join(" " if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(text))
    if len(line) <= limit:
        return line
    head = (limit - 1) // 3
    return f"{line[:head]}…{line[head + 1 - limit :]}"


def finite(values: ArrayLike) -> np.ndarray:
    """The values as floats, with NaN for those that diverged."""
    array = np.asarray(values, dtype=float)
    return np.where(np.isfinite(array), array.clip(-_LARGEST, _LARGEST), np.nan)


def spans_decades(values: ArrayLike, ratio: float = LOG_RATIO) -> bool:
    """Whether a logarithmic scale suits these values."""
    array = finite(values)
    array = array[np.isfinite(array)]
    return bool(array.size and array.min() > 0 and array.max() / ratio > array.min())


def scale_for(axes: Axes, values: ArrayLike, which: str = "y") -> bool:
    """Make an axis logarithmic if the values span decades, and say whether it is."""
    if not spans_decades(values):
        return False
    axes.set(**{f"{which}scale": "log"})
    plain_log_ticks(getattr(axes, f"{which}axis"))
    return True


def plain_log_ticks(axis: Any) -> None:
    """Label a logarithmic axis 0.01, 1, 100: easier to read, and quicker to draw, than powers."""
    axis.set_major_locator(LogLocator(numticks=8))
    axis.set_major_formatter(_PLAIN)
    axis.set_minor_formatter(NullFormatter())


def signed_log_scale(axes: Axes, which: str, linear: float) -> None:
    """An axis that is linear from about `-linear` to `linear`, and logarithmic beyond."""
    threshold = 10 ** np.floor(np.log10(linear))
    getattr(axes, f"set_{which}scale")("symlog", linthresh=threshold)
    axis = getattr(axes, f"{which}axis")
    axis.get_major_locator().set_params(numticks=8)
    axis.set_major_formatter(_PLAIN)


def percent_tick(share: float, _position: float) -> str:
    """A tick formatter for shares from 0 to 1."""
    return f"{round(100 * share, 6):g}%"


def band(axes: Axes, x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str) -> None:
    """Shade an interval around a curve."""
    axes.fill_between(x, finite(low), finite(high), color=colour, alpha=0.18, linewidth=0)


def legend(axes: Axes, **options: Any) -> None:
    """A legend above the axes, where it covers no data."""
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 3}
        spacing = {"borderaxespad": 0.2, "columnspacing": 1.2}
        look: dict[str, Any] = {"frameon": False, "fontsize": 9.5, "labelcolor": INK}
        look.update(place | spacing | options)
        axes.legend(handles, labels, **look)
