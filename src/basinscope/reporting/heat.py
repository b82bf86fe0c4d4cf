"""Heat maps: one quantity over a grid, in colour."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.ticker import LogLocator, MaxNLocator

from basinscope.reporting import style

_BANDS = 20
_LOG_RATIO = 10  # colour resolves less than position does, so it turns logarithmic sooner


class Heights:
    """Values as they are shown: NaN where missing, and in logarithms if they span decades."""

    def __init__(self, values: xr.DataArray) -> None:
        self.logarithmic = style.spans_decades(values, _LOG_RATIO)
        shown = style.finite(values)
        self.shown = np.log10(shown) if self.logarithmic else shown
        self.empty = bool(np.isnan(shown).all())
        self.low = 0.0 if self.empty else float(np.nanmin(self.shown))
        self.high = 0.0 if self.empty else float(np.nanmax(self.shown))
        self.flat = self.high - self.low <= 1e-12 * abs(self.high) + 1e-100

    def of(self, values: xr.DataArray) -> np.ndarray:
        """Other values on the same scale."""
        shown = style.finite(values)
        return np.log10(np.where(shown > 0, shown, np.nan)) if self.logarithmic else shown

    def ticks(self) -> tuple[list[float], list[str]]:
        """Round values within the range: their heights, and their labels."""
        if self.flat:
            values = heights = np.array([self.low])
        elif self.logarithmic:
            decades = self.high - self.low
            steps = (1, 2, 5) if decades < 2 else (1, 3) if decades < 3.5 else (1,)
            locator = LogLocator(subs=steps, numticks=8)
            values = np.array(locator.tick_values(10**self.low, 10**self.high))
            heights = np.log10(values)
        else:
            values = heights = np.array(
                MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
            )
        inside = (heights >= self.low) & (heights <= self.high)
        return heights[inside].tolist(), [f"{value:.10g}" for value in values[inside]]


def draw_heat(axes: Axes, values: xr.DataArray, label: str) -> None:
    """Filled contours and a colour bar. A grid with gaps is drawn cell by cell."""
    values = values.sortby(list(values.dims))
    y, x = (values[dim].values.astype(float) for dim in values.dims)
    heights = Heights(values)
    if heights.flat or min(values.shape) < 2 or np.isnan(heights.shown).any():
        margin = max(abs(heights.low), 1) if heights.flat else 0
        limits = {"vmin": heights.low - margin, "vmax": heights.high + margin}
        draw_cells(axes, heights, label, style.edges(x), style.edges(y), rasterized=True, **limits)
        return
    axes.grid(False)
    levels = np.linspace(heights.low, heights.high, _BANDS + 1)
    colours = axes.contourf(x, y, heights.shown, levels, cmap=style.COLOUR_MAP)
    colours.set(edgecolor="face", linewidth=0.4)  # else vector formats show seams
    _add_colour_bar(axes, colours, heights, label)


def draw_cells(axes: Axes, heights: Heights, label: str, *borders: np.ndarray, **look: Any) -> None:
    """A colour for each cell, grey where it has no value, and a colour bar."""
    axes.grid(False)
    axes.set_facecolor(style.MISSING)
    cells = axes.pcolormesh(*borders, heights.shown, cmap=style.COLOUR_MAP, **look)
    _add_colour_bar(axes, cells, heights, label)


def _add_colour_bar(axes: Axes, colours: ScalarMappable, heights: Heights, label: str) -> None:
    """The key to colours that stand for `heights`, labelled with the values themselves."""
    if heights.empty:
        style.note(axes, "no finite value")
        return
    bar = axes.figure.colorbar(colours, ax=axes, pad=0.02, aspect=28, drawedges=False)
    positions, labels = heights.ticks()
    bar.set_ticks(positions, labels=labels)
    bar.set_label(f"{label}, log scale" if heights.logarithmic else label, color=style.INK, size=11)
    bar.ax.tick_params(color=style.MUTED, labelcolor=style.INK, labelsize=10)
    if bar.solids is not None:
        bar.solids.set_edgecolor("face")
    bar.ax.spines[:].set_visible(False)
