"""Curvature at one point: extreme eigenvalues, the exact spectrum and its estimated density."""

from collections.abc import Callable

import numpy as np
import xarray as xr
from matplotlib.figure import FigureBase

from basinscope.core.results import options_of
from basinscope.findings.words import number, percent
from basinscope.reporting import style
from basinscope.reporting.marks import note
from basinscope.reporting.panel import Panel, scalar

_MOST_BARS_WITH_VALUES = 10
_ENDS = {"largest": "Largest", "smallest": "Smallest"}


def matrix_name(result: xr.Dataset) -> str:
    """Which curvature was measured, to follow "the"."""
    options = options_of(result)
    matrix = "Hessian" if options.get("matrix", "hessian") == "hessian" else "Gauss-Newton matrix"
    return f"preconditioned {matrix}" if options.get("preconditioner") else matrix


def eigenvalues_panels(result: xr.Dataset) -> list[Panel]:
    values = style.finite(result["eigenvalue"])
    options = options_of(result)
    labels = _ranks(len(values), options)

    def draw(figure: FigureBase) -> None:
        axes = style.dress(figure.subplots())
        places = np.arange(len(values))
        errors = style.finite(result["error"]) if "error" in result else None
        colours = np.where(values < 0, style.ORANGE, style.BLUE)
        bars = axes.bar(places, values, 0.6, yerr=errors, color=colours, ecolor=style.INK)
        if len(values) <= _MOST_BARS_WITH_VALUES:
            texts = ["" if np.isnan(value) else number(value) for value in values]
            size = 10 if len(values) <= 6 else 8
            axes.bar_label(bars, texts, padding=3, color=style.INK, fontsize=size)
        every = 1 + (len(values) - 1) // 12
        axes.set_xticks(places[::every], labels[::every])
        axes.axhline(0, color=style.MUTED, lw=0.8)
        axes.grid(False, axis="x")
        axes.use_sticky_edges = False
        axes.margins(y=0.1)
        from_below = " (negative: from the smallest)" * any("−" in label for label in labels)
        axes.set(xlim=(-0.8, len(values) - 0.2), xlabel=f"rank{from_below}", ylabel="eigenvalue")

    title = f"{_ENDS.get(str(options.get('which')), 'Extreme')} eigenvalues"
    return [Panel(f"{title} of the {matrix_name(result)}", _read_extremes(result), draw)]


def spectrum_panels(result: xr.Dataset) -> list[Panel]:
    values = style.finite(result["eigenvalue"])

    def draw(figure: FigureBase) -> None:
        axes = style.dress(figure.subplots())
        ranks = np.arange(1, len(values) + 1)
        # In a long spectrum, dots for the ends and a line for the bulk.
        axes.plot(ranks, values, marker="o", ms=3, markevery=np.minimum(ranks, ranks[::-1]) <= 30)
        sizes = abs(values[np.isfinite(values) & (values != 0)])
        if style.spans_decades(sizes):
            style.signed_log_scale(axes, "y", max(sizes.min(), sizes.max() * 1e-4))
        axes.axhline(0, color=style.MUTED, lw=0.8)
        axes.locator_params(axis="x", integer=True)
        axes.set(xlabel="rank, from the largest", ylabel="eigenvalue")

    reading = (
        f"The {len(values):,} eigenvalues run from {number(values.min())} to "
        f"{number(values.max())}; {percent(scalar(result, 'index'))} of them are negative, "
        f"and the condition number is {number(scalar(result, 'condition'))}."
    )
    return [Panel(f"Spectrum of the {matrix_name(result)}", reading, draw)]


def density_panels(result: xr.Dataset) -> list[Panel]:
    x, density = result["eigenvalue"].values, style.finite(result["density"])
    single = scalar(result, "single_eigenvalue_height")

    def draw(figure: FigureBase) -> None:
        axes = style.dress(figure.subplots())
        axes.set(xlabel="eigenvalue", ylabel="density, with 95% band")
        if not (density > 0).any():
            note(axes, "no finite density")
            return
        # Far below the peak of one eigenvalue, only the tails of the kernel remain.
        floor = 0.01 * np.fmin(single, np.nanmax(density))
        low, middle, high = (
            np.maximum(style.finite(result[name]), floor / 10)
            for name in ("density_low", "density", "density_high")
        )
        axes.plot(x, middle, lw=1.4)
        style.band(axes, x, low, high, style.BLUE)
        axes.axhline(single, color=style.MUTED, lw=1, ls="--", label="height of one eigenvalue")
        axes.set(yscale="log", ylim=(floor, 3 * np.nanmax(density)))
        style.plain_log_ticks(axes.yaxis)
        style.legend(axes)

    reading = (
        f"The eigenvalues reach from about {number(scalar(result, 'min_eigenvalue'))} to "
        f"{number(scalar(result, 'max_eigenvalue'))}; the share that is negative is "
        f"{_bounded(result, 'index', percent)}, and the condition number is "
        f"{_bounded(result, 'condition', number)}."
    )
    return [Panel(f"Eigenvalue density of the {matrix_name(result)}", reading, draw)]


def _bounded(result: xr.Dataset, name: str, form: Callable[[float], str]) -> str:
    """An estimate with its bounds, or the bounds alone where it is unresolved."""
    low, high = scalar(result, f"{name}_low"), scalar(result, f"{name}_high")
    if low == high:
        return form(low)
    bounds = f"at least {form(low)}" if np.isinf(high) else f"{form(low)} to {form(high)}"
    resolved = scalar(result, f"{name}_resolved") == 1
    return f"{form(scalar(result, name)) if resolved else 'unresolved'} ({bounds})"


def _ranks(count: int, options: dict) -> list[str]:
    """1 is the largest eigenvalue, and −1 the smallest."""
    if options.get("which") == "smallest":
        return [f"−{rank + 1}" for rank in range(count)]
    top = (count + 1) // 2 if options.get("which") == "both" else count
    return [str(rank + 1) if rank < top else f"−{count - rank}" for rank in range(count)]


def _read_extremes(result: xr.Dataset) -> str:
    values = result["eigenvalue"].dropna("mode").values
    if not values.size:
        return "The search stopped before it found an eigenvalue."
    largest, smallest = number(values.max()), number(values.min())
    text = {
        "largest": f"The largest eigenvalue is {largest}",
        "smallest": f"The smallest eigenvalue is {smallest}",
        "both": f"The largest eigenvalue is {largest} and the smallest is {smallest}",
    }.get(
        str(options_of(result).get("which")),
        f"The eigenvalue of largest magnitude is {number(values[np.argmax(abs(values))])}",
    )
    if "products" in result:
        text += f", after {int(result['products'])} matrix-vector products"
    if "converged" in result and not result["converged"].all():
        text += "; the search stopped before it converged"
    return f"{text}."
