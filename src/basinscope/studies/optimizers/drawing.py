"""The two kinds of panel that most of the study's figures are made of."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from basinscope.reporting import style
from basinscope.studies.optimizers.methods import NAMES


def label_of(name: object) -> str:
    """`sgd-adam` as `SGD–Adam`."""
    return "–".join(NAMES.get(part, part) for part in str(name).split("-"))


def curves(axes: Axes, values: xr.DataArray, along: str, by: str, marker: str = "") -> None:
    """One curve for each label of `by`: the median over seeds, in the band of their range."""
    for number, name in enumerate(values[by].values):
        rows = style.finite(values.sel({by: name}).transpose("seed", along))
        colour = style.COLOURS[number % len(style.COLOURS)]
        dashes = "-" if number < len(style.COLOURS) else "--"
        x = values[along].values
        middle, label = np.median(rows, axis=0), label_of(name)
        axes.plot(x, middle, marker + dashes, color=colour, markersize=3.5, label=label)
        style.band(axes, x, rows.min(axis=0), rows.max(axis=0), colour)


def dots(axes: Axes, groups: Mapping[str, ArrayLike], quantity: str) -> None:
    """A row for each group, with a dot for each seed."""
    for row, values in enumerate(groups.values()):
        values = style.finite(values).ravel()
        axes.plot(values, np.full(len(values), row), "o", color=style.BLUE, alpha=0.7)
    axes.set_yticks(range(len(groups)), [label_of(name) for name in groups])
    axes.set(xlabel=quantity, ylim=(len(groups) - 0.5, -0.5))


def rows_of(values: xr.DataArray, by: str) -> dict[str, np.ndarray]:
    return {str(name): values.sel({by: name}).values for name in values[by].values}


def log_axis(axes: Axes, which: str) -> None:
    """Make an axis logarithmic if what it shows spans enough decades to be labelled."""
    limits = axes.dataLim
    if getattr(limits, f"{which}max") > 20 * getattr(limits, f"minpos{which}"):
        axes.set(**{f"{which}scale": "log"})
        style.plain_log_ticks(getattr(axes, f"{which}axis"))


def shared_legend(axes: Axes, columns: int = 4) -> None:
    """The legend of one panel, above the whole figure."""
    handles, labels = axes.get_legend_handles_labels()
    axes.figure.legend(handles, labels, loc="outside upper center", ncols=columns, frameon=False)
