"""The look and the marks that all figures share. Nothing here touches pyplot."""

import io
import unicodedata
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import Transform
from numpy.typing import ArrayLike

from basinscope.runtime.switches import drawing_settings

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
BLUE, ORANGE, GREEN, PINK = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
COLOURS = (BLUE, ORANGE, GREEN, PINK, "#e69f00", "#56b4e9", "#555555", "#8c6d31")
INK, MUTED, GRID, MISSING = "#1d2430", "#667085", "#e7eaef", "#d5d9e0"
COLOUR_MAP = "viridis"
SIZE = (5.2, 3.7)
LOG_RATIO = 100  # values that span more than this go on a logarithmic scale
_PLAIN = "{x:g}"
_LARGEST = 1e100  # Matplotlib's ticks overflow near the largest float
_TAG = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": "none", "alpha": 0.85}
LETTER_INCHES, _KEY_INCHES, _SMALL_AXES = 0.07, 0.5, 2.9
_LINE = 15  # points between two names that would collide
# Text stays text, and in TrueType: publishers refuse Matplotlib's default, Type 3.
_REAL_TEXT = {"svg.fonttype": "none", "pdf.fonttype": 42, "ps.fonttype": 42}


class PaperFigure(Figure):
    """A figure whose vector files hold real text, and which a notebook shows without pyplot."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with plain_text(_REAL_TEXT):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=150)
        return buffer.getvalue(), {"width": round(100 * self.get_figwidth())}


def plain_text(settings: dict[str, Any] | None = None) -> AbstractContextManager[None]:
    """Set aside, for a moment, the user's settings that would hand names to TeX."""
    return drawing_settings({"text.usetex": False, "text.parse_math": True, **(settings or {})})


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
    figure = PaperFigure(figsize=size, dpi=100, layout="constrained", facecolor="white")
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


def colours_for(names: Sequence[str]) -> dict[str, Any]:
    """A colour of its own for each name."""
    if len(names) <= len(COLOURS):
        return dict(zip(names, COLOURS, strict=False))
    return dict(zip(names, colormaps["turbo"](np.linspace(0, 1, len(names))), strict=True))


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


def band(
    axes: Axes, x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: Any, **look: Any
) -> None:
    """Shade an interval around a curve."""
    axes.fill_between(x, finite(low), finite(high), color=colour, alpha=0.18, linewidth=0, **look)


def legend(axes: Axes, keys: Sequence[tuple[str, Artist]] = (), **options: Any) -> None:
    """A legend above the axes, where it covers no data: of `keys`, or else of what has a label."""
    handles, labels = axes.get_legend_handles_labels()
    if keys:
        handles, labels = [handle for _, handle in keys], [literal(name) for name, _ in keys]
    if handles:
        columns = 2 if keys and max(map(len, labels)) > 16 else 3
        room = axes.bbox.width / axes.figure.dpi
        while columns > 1 and room < min(_legend_inches(labels, columns), _SMALL_AXES):
            columns -= 1
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": columns}
        spacing = {"borderaxespad": 0.2, "columnspacing": 1.2}
        look: dict[str, Any] = {"frameon": False, "fontsize": 9.5, "labelcolor": INK}
        look.update(place | spacing | options)
        # Matplotlib would leave out a name that starts with an underscore.
        texts = axes.legend(handles, [""] * len(handles), **look).get_texts()
        for text, label in zip(texts, labels, strict=True):
            text.set_text(label)


def _legend_inches(labels: Sequence[str], columns: int) -> float:
    parts = np.array_split([len(label) for label in labels], min(columns, len(labels)))
    return float(sum(_KEY_INCHES + LETTER_INCHES * part.max() for part in parts))


def mark_points(
    axes: Axes, x: ArrayLike, y: ArrayLike, labels: Sequence[str], *, on_curve: bool = False
) -> None:
    """Mark and name points. Names lean toward the middle, so that they stay inside the axes."""
    points = np.column_stack([finite(x), finite(y)])
    axes.plot(*points.T, "o", color="white", mec=INK, mew=1.4, ms=7, zorder=5, clip_on=False)
    axes.autoscale_view()
    if on_curve:  # room for names under the low points and over the high ones
        top = 1.1 if (_to_shares(axes).transform(points)[:, 1] > 0.85).any() else 1
        axes.set_ylim(*_to_shares(axes).inverted().transform([(0, -0.1), (0, top)])[:, 1])
    shares = _to_shares(axes).transform(points)
    room = (0.03 * max((len(literal(label, 24)) for label in labels), default=0), 0.07)
    placed: list[np.ndarray] = []
    for point, share, label in zip(points, shares, labels, strict=True):
        if not np.isfinite(share).all():
            continue
        neighbours = sum(bool(np.all(abs(share - other) < room)) for other in placed)
        placed.append(share)
        right = 1 if share[0] < 0.6 else -1
        up = 1 if (share[1] > 0.6 if on_curve else share[1] < 0.85) else -1
        axes.annotate(
            literal(label, 24),
            tuple(point),
            xytext=(right * (-4 if on_curve else 7), up * (8 + _LINE * neighbours)),
            textcoords="offset points",
            ha="left" if right > 0 else "right",
            va="bottom" if up > 0 else "top",
            color=INK,
            fontsize=9.5,
            bbox=_TAG,
            zorder=6,
            annotation_clip=False,
            in_layout=False,
        )


def _to_shares(axes: Axes) -> Transform:
    return axes.transData + axes.transAxes.inverted()


def note(axes: Axes, text: str) -> None:
    """Say, in the middle of the axes, why there is nothing to see."""
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=MUTED)


def edges(centres: np.ndarray) -> np.ndarray:
    """The borders of the cells around sorted positions."""
    if len(centres) == 1:
        return centres[0] + np.array([-0.5, 0.5])
    return np.concatenate([centres[:1], (centres[1:] + centres[:-1]) / 2, centres[-1:]])
