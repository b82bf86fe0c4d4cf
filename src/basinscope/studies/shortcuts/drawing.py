"""Curves over seeds, and the same as numbers for a summary."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from basinscope.reporting.style import COLOURS, MUTED, band, finite, plain_log_ticks
from basinscope.studies.definition import Plot
from basinscope.studies.shortcuts.data import SILENT_LOSS

FAMILY_COLOURS = dict(
    zip(("2-shortcut", "Xavier", "orthogonal", "1-shortcut", "3-shortcut"), COLOURS, strict=False)
)


def finished(name: str, title: str, figure: Figure, reading: str) -> Plot:
    """The plot, with plain numbers on those logarithmic axes that have room for them."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() != "log" or not axis.isDefault_majloc:
            continue
        decades = np.ptp(np.log10(axis.get_view_interval()))
        if decades < 6:
            plain_log_ticks(axis)
        if decades < 2.5:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades > 1 else "all"))
    return Plot(name, title, figure, reading)


def curve(axes: Axes, values: xr.DataArray, label: str, colour: str, **look: Any) -> None:
    """The median over seeds against the other dimension, with their range as a band."""
    if "seed" not in values.dims:
        values = values.expand_dims("seed")
    x = values[next(dimension for dimension in values.dims if dimension != "seed")]
    low, middle, high = values.quantile([0, 0.5, 1], "seed", skipna=False)
    look = {"marker": "o" if x.size < 30 else "", "markersize": 4} | look
    axes.plot(x, finite(middle), color=colour, label=label, **look)
    band(axes, x, low, high, colour)


def family_curves(axes: Axes, values: xr.DataArray) -> None:
    """One curve for each family, with open markers that stay visible where curves coincide."""
    for name, marker in zip(values.family.values, "os^v", strict=False):
        look = {"marker": marker, "markersize": 6, "markerfacecolor": "none"}
        curve(axes, values.sel(family=name), name, FAMILY_COLOURS[name], **look)


def depth_axis(axes: Axes, depths: Any) -> None:
    """A logarithmic axis with a tick at each depth."""
    axes.set(xscale="log", xlabel="layers")
    axes.set_xticks(np.asarray(depths), [str(depth) for depth in np.asarray(depths)])
    axes.xaxis.set_minor_locator(NullLocator())


def epoch_axis(axes: Axes) -> None:
    """A logarithmic axis that includes epoch 0."""
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="epoch", xlim=(0, None))


def landmarks(axes: Axes, optimum: float, *, horizontal: bool = True) -> None:
    """Mark the losses of the best linear map and of a network whose output is zero."""
    line = axes.axhline if horizontal else axes.axvline
    line(optimum, color=MUTED, linestyle="--", linewidth=1, label="linear optimum")
    line(SILENT_LOSS, color=MUTED, linestyle=":", linewidth=1, label="zero output")


def medians(values: xr.DataArray) -> Any:
    """Medians over seeds to four digits, in dictionaries nested by the other dimensions."""
    if "seed" in values.dims:
        values = values.median("seed", skipna=False)
    if not values.dims:
        return float(f"{float(values):.4g}")
    first = values.dims[0]
    return {str(label): medians(values.sel({first: label})) for label in values[first].values}


def tables(dataset: xr.Dataset, *names: str) -> dict[str, Any]:
    """`medians` of some variables."""
    return {name: medians(dataset[name]) for name in names}
