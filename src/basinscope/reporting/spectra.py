"""Figures of the Hessian: its spectrum, its eigenvalue density, and its curvature by layer."""

from collections.abc import Callable
from functools import partial

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from basinscope.findings.words import matrix_name, number, percent
from basinscope.objective.provenance import options_of
from basinscope.reporting import style
from basinscope.reporting.bars import (
    bars_panel,
    has_population,
    longest,
    population_bar,
)
from basinscope.reporting.overlays import Chart, Row, Series, overlay
from basinscope.reporting.panel import Bar, Group, Panel, names, scalar, table_along

_COLUMNS = {
    "parameters": "parameters",
    "trace": "trace",
    "trace_se": "±",
    "max_eigenvalue": "largest eigenvalue",
    "min_eigenvalue": "smallest eigenvalue",
    "dominant": "dominant eigenvalue",
    "gradient_norm": "gradient norm",
    "weight_norm": "weight norm",
}
_DRAWN = ("max_eigenvalue", "min_eigenvalue", "dominant", "trace")  # the first that is there


def ranked_panel(title: str, reading: str, eigenvalues: xr.DataArray) -> Panel:
    """Many eigenvalues in their order."""
    ranks = np.arange(1, len(eigenvalues) + 1)
    # In a long spectrum, dots for the ends and a line for the bulk.
    look = {"marker": "o", "ms": 3, "markevery": np.minimum(ranks, ranks[::-1]) <= 30}
    row = Row("eigenvalue", [Series(ranks, eigenvalues, look=look)], _signed_scale)
    chart = Chart("Eigenvalues", "rank", [row])
    return Panel(title, reading, partial(overlay, {"": chart}, {"": style.BLUE}), chart=chart)


def _signed_scale(axes: Axes, values: np.ndarray) -> None:
    sizes = abs(values[np.isfinite(values) & (values != 0)])
    if style.spans_decades(sizes):
        style.signed_log_scale(axes, "y", max(sizes.min(), sizes.max() * 1e-4))
    axes.axhline(0, color=style.MUTED, lw=0.8)
    axes.locator_params(axis="x", integer=True)


def spectrum_panels(result: xr.Dataset) -> list[Panel]:
    values = result["eigenvalue"].values
    reading = (
        f"The {len(values):,} eigenvalues run from {number(values.min())} to "
        f"{number(values.max())}; {percent(scalar(result, 'index'))} of them are negative, "
        f"and the condition number is {number(scalar(result, 'condition'))}."
    )
    return [ranked_panel(f"Spectrum of the {matrix_name(result)}", reading, result["eigenvalue"])]


def density_panels(result: xr.Dataset) -> list[Panel]:
    single = scalar(result, "single_eigenvalue_height")
    low, density, high = (style.finite(result[f"density{end}"]) for end in ("_low", "", "_high"))
    # Far below the peak of one eigenvalue, only the tails of the kernel remain.
    floor = 0.01 * np.fmin.reduce([single, np.fmax.reduce(density)])
    curve = Series(result["eigenvalue"], np.where(density < floor, 0, density), (low, high))
    row = Row("density, with 95% band", [curve], _density_scale)
    chart = Chart("Eigenvalue density", "eigenvalue", [row])

    def draw(axes: Axes) -> None:
        overlay({"": chart}, {"": style.BLUE}, axes)
        if (density > 0).any():
            axes.axhline(single, color=style.MUTED, lw=1, ls="--", label="height of one eigenvalue")
            style.legend(axes)

    reading = (
        f"The eigenvalues reach from about {number(scalar(result, 'min_eigenvalue'))} to "
        f"{number(scalar(result, 'max_eigenvalue'))}; the share that is negative is "
        f"{_bounded(result, 'index', percent)}, and the condition number is "
        f"{_bounded(result, 'condition', number)}."
    )
    if np.isfinite(bandwidth := scalar(result, "bandwidth")):
        reading += f" Smoothing spreads each by {number(bandwidth)}."
    return [Panel(f"Eigenvalue density of the {matrix_name(result)}", reading, draw, chart=chart)]


def _density_scale(axes: Axes, values: np.ndarray) -> None:
    if not (values > 0).any():
        style.note(axes, "no finite density")
        return
    axes.set(yscale="log", ylim=(values[values > 0].min() / 1.5, 3 * np.nanmax(values)))
    style.plain_log_ticks(axes.yaxis)


def _bounded(result: xr.Dataset, name: str, form: Callable[[float], str]) -> str:
    """An estimate with its bounds, or the bounds alone where it is unresolved."""
    low, high = scalar(result, f"{name}_low"), scalar(result, f"{name}_high")
    if low == high:
        return form(low)
    bounds = f"at least {form(low)}" if np.isinf(high) else f"{form(low)} to {form(high)}"
    resolved = scalar(result, f"{name}_resolved") == 1
    return f"{form(scalar(result, name)) if resolved else 'unresolved'} ({bounds})"


def layers_panels(result: xr.Dataset) -> list[Panel]:
    result = _with_extremes(result)
    shown = next(name for name in _DRAWN if name in result)
    values = result[shown].values
    margins = (result["trace_high"] - result["trace"]).values if shown == "trace" else 0 * values
    layers = [f"layer {name}" if name.isdigit() else name for name in names(result, "layer")]
    bars = [Bar(*row) for row in zip(layers, values, margins, strict=True)]
    label, drawn = _COLUMNS[shown], result.isel(mode=0, missing_dims="ignore")
    if has_population(drawn):
        bars = [population_bar(drawn.isel(layer=i), name) for i, name in enumerate(layers)]
        label = "trace on all such data" if shown == "trace" else "eigenvalue on all such data"
    bars = longest(bars)

    top = int(np.argmax(np.nan_to_num(abs(values))))
    share = result["parameters"][top] / result["parameters"].sum()
    reading = (
        f"Curvature is strongest in {layers[top]}, with {percent(share)} of the parameters: "
        f"its {_COLUMNS[shown]} is {number(values[top])}"
    )
    if shown == "trace" and "total_trace" in result:
        reading += f", of {number(result['total_trace'])} in all"
    if has_population(drawn):
        reading += ", on these examples"
    if len(bars) < len(layers):
        reading += f"; the {len(bars)} strongest of {len(layers)} layers are drawn"
    title = f"The {matrix_name(result)}, layer by layer"
    table = table_along(result, "layer", "Table by layer", _COLUMNS)
    return [bars_panel(title, f"{reading}.", [Group(label, bars)], table)]


def _with_extremes(result: xr.Dataset) -> xr.Dataset:
    """Add the ends of each layer's spectrum, those that its listed eigenvalues include."""
    if "mode" not in result.dims:
        return result
    values = result["eigenvalue"]
    largest, smallest = values.max("mode"), values.min("mode")
    match options_of(result).get("which"):
        case "largest":
            return result.assign(max_eigenvalue=largest)
        case "smallest":
            return result.assign(min_eigenvalue=smallest)
        case "magnitude":
            return result.assign(dominant=largest.where(largest >= -smallest, smallest))
    return result.assign(max_eigenvalue=largest, min_eigenvalue=smallest)
