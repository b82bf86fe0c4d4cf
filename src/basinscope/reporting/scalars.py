"""Results that are a few numbers: each is a bar with its 95% interval."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.figure import FigureBase

from basinscope.findings.words import number, percent, with_error
from basinscope.reporting import style
from basinscope.reporting.panel import Z_95, Panel, Table, names, scalar
from basinscope.reporting.spectra import matrix_name


class Bar(NamedTuple):
    label: str
    value: float
    error: float = np.nan
    colour: str = style.BLUE


class Group(NamedTuple):
    """Bars that share an axis."""

    label: str
    bars: list[Bar]
    form: Callable[[Any], str] = number


def evaluation_panels(result: xr.Dataset) -> list[Panel]:
    sets = {"data": "", "held out": "held_out_"}
    metrics = [
        name
        for name in map(str, result.data_vars)
        if not name.startswith("held_out_") and not name.endswith("_se")
    ]
    groups = [
        Group(
            metric,
            [_bar(result, p + metric, label) for label, p in sets.items() if p + metric in result],
            percent if metric == "accuracy" else number,
        )
        for metric in metrics
    ]
    reading = f"The loss is {_estimate(result, 'loss')}"
    if "accuracy" in result:
        reading += f" at an accuracy of {percent(result['accuracy'])}"
    if "held_out_loss" in result:
        reading += f"; on held-out data it is {_estimate(result, 'held_out_loss')}"
    return [bars_panel("Loss at these weights", f"{reading}.", groups)]


def distance_panels(result: xr.Dataset) -> list[Panel]:
    pair = " and ".join(names(result)) or "the two models"
    groups = [Group("distance between outputs", [_bar(result, "distance")])]
    reading = f"The outputs of {pair} are {_estimate(result, 'distance')} apart"
    if np.isfinite(scalar(result, "disagreement")):
        groups.append(Group("predictions that differ", [_bar(result, "disagreement")], percent))
        reading += f", and {_estimate(result, 'disagreement', percent)} of their predictions differ"
    return [bars_panel("Distance as functions", f"{reading}.", groups)]


def trace_panels(result: xr.Dataset) -> list[Panel]:
    matrix = matrix_name(result)
    reading = f"The eigenvalues of the {matrix} sum to {_estimate(result, 'trace')}."
    return [
        bars_panel(f"Trace of the {matrix}", reading, [Group("trace", [_bar(result, "trace")])])
    ]


def bars_panel(title: str, reading: str, groups: list[Group], table: Table | None = None) -> Panel:
    """Groups of horizontal bars, one above the other."""
    rows = [len(group.bars) for group in groups]

    def draw(figure: FigureBase) -> None:
        column = figure.subplots(len(groups), height_ratios=rows, squeeze=False)[:, 0]
        for axes, group in zip(column, groups, strict=True):
            _draw_group(style.dress(axes), group)

    return Panel(title, reading, draw, 0.1 + 0.7 * len(groups) + 0.26 * sum(rows), table)


def largest_bars(bars: list[Bar], most: int = 16) -> list[Bar]:
    """As many of the longest bars as a figure has room for, in their own order."""
    lengths = np.nan_to_num([abs(bar.value) for bar in bars])
    return [bars[index] for index in sorted(np.argsort(-lengths, kind="stable")[:most])]


def _draw_group(axes: Any, group: Group) -> None:
    values = np.nan_to_num(style.finite([bar.value for bar in group.bars]))
    margins = Z_95 * np.nan_to_num(style.finite([bar.error for bar in group.bars]))
    places = np.arange(len(values))
    colours = [bar.colour for bar in group.bars]
    errors = margins if margins.any() else None
    drawn = axes.barh(places, values, 0.6, xerr=errors, color=colours, ecolor=style.INK)
    texts = [group.form(bar.value) for bar in group.bars]
    axes.bar_label(drawn, texts, padding=5, color=style.INK, fontsize=10)
    axes.set_yticks(places, [style.literal(bar.label, 26) for bar in group.bars])
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    axes.margins(x=0.22)
    interval = ", with 95% interval" * bool(margins.any())
    axes.set(ylim=(len(values) - 0.5, -0.5), xlabel=style.literal(group.label, 44) + interval)
    if group.form is percent:
        axes.xaxis.set_major_formatter(style.percent_tick)
        axes.set_xticks([t for t in axes.get_xticks() if 0 <= t <= min(1, axes.get_xlim()[1])])


def _bar(result: xr.Dataset, name: str, label: str = "") -> Bar:
    return Bar(label, scalar(result, name), scalar(result, f"{name}_se"))


def _estimate(result: xr.Dataset, name: str, form: Callable[[Any], str] = number) -> str:
    return with_error(scalar(result, name), scalar(result, f"{name}_se"), form)
