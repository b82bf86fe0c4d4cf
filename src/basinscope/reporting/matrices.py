"""The barriers between every pair of several checkpoints."""

import numpy as np
import xarray as xr
from matplotlib.figure import FigureBase

from basinscope.findings.words import number
from basinscope.reporting import style
from basinscope.reporting.heat import Heights, add_colour_bar
from basinscope.reporting.panel import Panel, names

_MOST_WITH_VALUES = 8


def barrier_matrix_panels(result: xr.Dataset) -> list[Panel]:
    barriers = result["barrier"].transpose("first", "second")
    rows, columns = names(result, "first"), names(result, "second")
    pairs = np.eye(len(rows), len(columns)) == 0
    heights = Heights(barriers.where(pairs))

    def draw(figure: FigureBase) -> None:
        axes = style.dress(figure.subplots())
        axes.grid(False)
        axes.set_facecolor(style.MISSING)
        cells = axes.pcolormesh(heights.shown, cmap=style.COLOUR_MAP, edgecolor="white", lw=1)
        add_colour_bar(axes, cells, heights, "barrier")
        numbered = [f"{style.literal(name, 20)} ({i + 1})" for i, name in enumerate(rows)]
        axes.set_yticks(np.arange(len(rows)) + 0.5, numbered)
        axes.set_xticks(np.arange(len(columns)) + 0.5, [str(i + 1) for i in range(len(columns))])
        axes.set(ylim=(len(rows), 0), xlabel="checkpoint")
        if len(rows) > _MOST_WITH_VALUES:
            return
        for i, j in np.argwhere(pairs & np.isfinite(heights.shown)):
            text = number(barriers[i, j])
            if "verdict" in result and len(rows) <= 4:
                text += f"\n{style.literal(result['verdict'].values[i, j], 12)}"
            # Not the colours of the style: these must not change with the theme of a report.
            is_bright = heights.shown[i, j] > (heights.low + heights.high) / 2 or heights.flat
            colour = "#101010" if is_bright else "#fefefe"
            axes.text(j + 0.5, i + 0.5, text, ha="center", va="center", color=colour, fontsize=8.5)

    def pair_at(flat: np.intp) -> str:
        i, j = np.unravel_index(flat, barriers.shape)
        return f"{number(barriers[i, j])}, between {rows[i]} and {columns[j]}"

    reading = "No pair has a finite barrier."
    if not heights.empty:
        low, high = pair_at(np.nanargmin(heights.shown)), pair_at(np.nanargmax(heights.shown))
        reading = f"The lowest barrier is {low}; the highest is {high}."
    return [Panel("Barriers between all pairs", reading, draw, max(4.0, 0.2 * len(rows)))]
