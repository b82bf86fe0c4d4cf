"""A few numbers as horizontal bars, each with its value and its interval."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from basinscope.findings.words import number, percent
from basinscope.reporting import style
from basinscope.reporting.panel import Panel, Table

MOST_BARS = 16


class Bar(NamedTuple):
    label: str
    value: float
    margin: float = np.nan  # half the width of its interval
    colour: str = style.BLUE


class Group(NamedTuple):
    """Bars that share an axis."""

    label: str
    bars: list[Bar]
    form: Callable[[Any], str] = number
    interval: str = "95% interval"


def bars_panel(title: str, reading: str, groups: list[Group], table: Table | None = None) -> Panel:
    """Groups of bars, one above the other."""
    rows = [len(group.bars) for group in groups]

    def draw(figure: FigureBase) -> None:
        column = figure.subplots(
            len(groups), height_ratios=rows, squeeze=False, gridspec_kw={"hspace": 0.08}
        )
        for axes, group in zip(column[:, 0], groups, strict=True):
            _draw_group(style.dress(axes), group)

    return Panel(title, reading, draw, 0.65 * len(groups) + 0.28 * sum(rows), table)


def longest(bars: list[Bar]) -> list[Bar]:
    """As many of the longest bars as a figure has room for, in their own order."""
    lengths = np.nan_to_num([abs(bar.value) for bar in bars])
    return [bars[index] for index in sorted(np.argsort(-lengths, kind="stable")[:MOST_BARS])]


def _draw_group(axes: Axes, group: Group) -> None:
    labels, values, margins, colours = zip(*group.bars, strict=True)
    lengths, reach = np.nan_to_num(style.finite([values, margins]))
    places = np.arange(len(labels))
    whiskers = reach if reach.any() else None
    axes.barh(places, lengths, 0.6, xerr=whiskers, color=colours, ecolor=style.INK)
    # Always on the right, where the value of a negative bar cannot run into the labels.
    for place, value, end in zip(places, values, np.maximum(lengths + reach, 0), strict=True):
        beside: Any = {"xytext": (5, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(group.form(value), (end, place), color=style.INK, size=10, **beside)
    axes.set_yticks(places, [style.literal(label, 26) for label in labels])
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    low, high = min(0, (lengths - reach).min()), max(0, (lengths + reach).max())
    width = high - low or 1
    axes.set_xlim(low - 0.03 * width * (low < 0), high + 0.2 * width)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    interval = "" if whiskers is None else f", with {group.interval}"
    axes.set_xlabel(style.literal(group.label, 40) + interval)
    if group.form is percent:
        axes.xaxis.set_major_formatter(style.percent_tick)
        axes.set_xticks([t for t in axes.get_xticks() if 0 <= t <= min(1, axes.get_xlim()[1])])
