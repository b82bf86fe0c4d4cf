"""Figures of a search for the best merge: its candidates, its recipe, and the tasks' trade-off."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from basinscope.findings.merges import metric_of
from basinscope.findings.words import number, percent
from basinscope.objective.provenance import options_of
from basinscope.reporting import style
from basinscope.reporting.panel import Panel, Table, names, table_along

_MOST_LABELS = 16


def best_merge_panels(result: xr.Dataset) -> list[Panel]:
    panels = [_candidates(result)]
    if result.sizes["task"] > 1:
        panels.append(_trade_off(result))
    if result.sizes["layer"] and result.sizes["ingredient"] > 1:
        panels.append(_recipe(result))
    return panels


def _sign(result: xr.Dataset) -> int:
    return 1 if options_of(result)["maximize"] else -1


def _candidates(result: xr.Dataset) -> Panel:
    name, form, difference = metric_of(result)
    single, merge = result["finalist_name"].values[:2, 0]
    gain, low, high = (float(result[f"gain{end}"]) for end in ("", "_low", "_high"))
    methods = list(dict.fromkeys(result["method"].values))

    def draw(above: Axes, below: Axes) -> None:
        _draw_scores(above, result, methods)
        above.set_xlabel(f"{style.literal(name)} in the search")
        scale = 100 if form is percent else 1
        colour = style.GREEN if result["chosen"] == merge else style.MUTED
        below.axvline(0, color=style.BLUE, linewidth=1, linestyle="--")
        below.plot(scale * style.finite([low, high]), [0, 0], color=colour, linewidth=2)
        below.plot(scale * style.finite([gain]), [0], "o", color=colour)
        below.set_yticks([0], ["best merge"])
        below.set_xlabel(f"gain{' in points' if scale > 1 else ''} in the test, 95% interval")
        for axes in (above, below):
            axes.tick_params(axis="y", length=0)

    reading = (
        f"Each dot is a candidate. The best merge ({merge}) gains {difference(gain)} in {name} "
        f"over {single} on examples that the search never saw, between "
        f"{difference(low)} and {difference(high)}."
    )
    table = table_along(result, "candidate", "Every candidate", {"score": name})
    height, layout = 1.9 + 0.27 * len(methods), {"nrows": 2, "height_ratios": [len(methods), 1.3]}
    return Panel("The search for the best merge", reading, draw, height, table, layout=layout)


def _draw_scores(axes: Axes, result: xr.Dataset, methods: list[str]) -> None:
    """The axis reaches to the best of each method. Far worse candidates lie on its edge."""
    sign, scores = _sign(result), style.finite(result["score"])
    rows = np.array([methods.index(method) for method in result["method"].values])
    known = np.isfinite(scores)
    if not known.any():
        return
    leaders = np.array([max(sign * scores[known & (rows == r)]) for r in set(rows[known])])
    span = np.ptp(leaders) or abs(leaders[0]) * 0.01 or 1
    span = min(span, 4 * (leaders.max() - min(np.median(leaders), leaders[0])) or span)
    edge = leaders.max() - 1.25 * span
    outside = sign * scores < edge
    colours = np.where(rows == 0, style.BLUE, style.MUTED)
    axes.scatter(scores[~outside], rows[~outside], 26, colours[~outside], alpha=0.65, linewidth=0)
    beyond: Any = {"marker": "<" if sign > 0 else ">", "color": style.ORANGE, "label": "far worse"}
    if outside.any():
        axes.scatter(np.full(outside.sum(), sign * edge), rows[outside], 26, **beyond)
    axes.axvline(sign * leaders[0], color=style.BLUE, linewidth=1, linestyle="--")
    chosen = result["candidate"].values == result["chosen"].item()
    axes.plot(scores[chosen], rows[chosen], "*", color=style.GREEN, ms=13, label="returned")
    axes.set_yticks(range(len(methods)), [style.literal(method) for method in methods])
    axes.set_ylim(len(methods) - 0.5, -0.5)
    if metric_of(result)[1] is percent:
        axes.xaxis.set_major_formatter(style.percent_tick)
    style.legend(axes)


def _trade_off(result: xr.Dataset) -> Panel:
    metric, form = options_of(result)["metric"], metric_of(result)[1]
    tasks, scores = names(result, "task"), style.finite(result["task_score"])
    is_single = result["method"].values == result["method"].values[0]
    merge = result["candidate"].values == result["finalist_name"].values[1, 0]
    is_named = len(tasks) == 2 and is_single.sum() <= 4
    groups: list[tuple[str, Any, dict[str, Any]]] = [
        ("other merges", ~is_single & ~merge, {"color": style.MUTED, "alpha": 0.3, "ms": 3}),
        ("checkpoints", is_single, {"color": style.BLUE, "alpha": 0.8, "ms": 5}),
        ("best merge", merge, {"color": style.GREEN, "ms": 8}),
    ]

    def draw(axes: Axes) -> None:
        for width, (label, rows, look) in zip((0.6, 1.2, 2.5), groups, strict=True):
            if len(tasks) == 2:
                label = "" if is_named and rows is is_single else label
                axes.plot(*scores[rows].T, "o", label=label, mew=0, **look | {"ms": look["ms"] + 2})
            elif rows.any():
                axes.plot(scores[rows].T, "o-", lw=width, mew=0, **look)[0].set_label(label)
        if len(tasks) == 2:
            x, y = (f"{style.literal(metric)} on {style.literal(task)}" for task in tasks)
            axes.set(xlabel=x, ylabel=y)
        else:
            labels = [style.literal(task, 18) for task in tasks]
            axes.set_xticks(range(len(tasks)), labels, rotation=20, ha="right")
            axes.set_ylabel(style.literal(metric))
        for which in "xy" if len(tasks) == 2 else "y":
            if form is percent:
                getattr(axes, f"{which}axis").set_major_formatter(style.percent_tick)
            else:
                style.scale_for(axes, scores, which)
        if is_named:
            singles = names(result.isel(candidate=is_single), "candidate")
            style.mark_points(axes, scores[is_single, 0], scores[is_single, 1], singles)
        style.legend(axes)

    _, own, best = result["test_score"].values
    worst = int(np.argmin(_sign(result) * (own - best)))
    reading = (
        "Each candidate on each task, on the examples for choosing. On other examples the best "
        f"merge does least well on {tasks[worst]}: {form(own[worst])}, where its specialist has "
        f"{form(best[worst])}."
    )
    cells = zip(tasks, *result["test_score"].values, result["finalist_name"].values[2], strict=True)
    rows = [[task, *map(form, values), str(name)] for task, *values, name in cells]
    header = ["task", "best checkpoint", "best merge", "specialist", "which is"]
    table = Table(f"The {metric} on other examples", header, rows)
    return Panel("The trade-off between the tasks", reading, draw, table=table)


def _recipe(result: xr.Dataset) -> Panel:
    values = result["coefficient"].values
    ingredients, layers = names(result, "ingredient"), names(result, "layer")
    reach = np.quantile(np.abs(values), 0.98)  # One extreme cell would wash the others out.

    def draw(axes: Axes) -> None:
        axes.grid(False)
        cells = axes.pcolormesh(values, cmap="RdBu", vmin=-reach, vmax=reach, rasterized=True)
        bar = axes.figure.colorbar(cells, ax=axes, extend="both")
        bar.set_label("coefficient", color=style.INK)
        bar.ax.tick_params(color=style.MUTED, labelcolor=style.INK)
        for axis, labels, turn in ((axes.yaxis, ingredients, 0), (axes.xaxis, layers, 90)):
            every = -(-len(labels) // _MOST_LABELS)
            shown = [style.literal(label, 22) for label in labels[::every]]
            axis.set_ticks(np.arange(0.5, len(labels), every), shown, rotation=turn, fontsize=9)
        axes.set(ylim=(len(ingredients), 0), xlabel="layer")

    means = values.mean(1)
    reading = (
        "Each layer of the result is the sum of these multiples. On average, "
        f"{ingredients[means.argmax()]} has the largest, {number(means.max())}."
    )
    rows = [[layer, *map(number, column)] for layer, column in zip(layers, values.T, strict=True)]
    table = Table("Coefficients", ["layer", *ingredients], rows)
    return Panel("The recipe", reading, draw, 4.2, table)
