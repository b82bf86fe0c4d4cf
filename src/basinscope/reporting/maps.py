"""Figures of the loss over two axes: planes, surfaces and the plane of a trajectory."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from basinscope.findings.words import losses_of_runs, number, percent
from basinscope.formats.trajectories import runs_of
from basinscope.objective.provenance import options_of
from basinscope.reporting import style
from basinscope.reporting.curves import curve_panel, loss_range
from basinscope.reporting.heat import ColourScale, draw_heat
from basinscope.reporting.overlays import Chart, Row, Series, overlay
from basinscope.reporting.panel import Panel, loss_sentence, measured, named_readings, names

PATH = "path"  # The `gid` of the lines that an animation draws bit by bit.
_HEIGHT = 4.1
_DOTS = {"marker": "o", "ms": 3}
_CHECKPOINTS = "Loss of each checkpoint"
_TITLES = {
    "plane": "Loss in the plane through three points",
    "bilinear": "Loss between four points",
    "barycentric": "Loss from one origin toward two points",
    "surface": "Loss surface",
    "trajectory": "Path of training",
}
_DIRECTIONS = {
    "filter": "random direction {}, filter-normalised",
    "layer": "random direction {}, layer-normalised",
    "weight": "random direction {}, weight-normalised",
    "none": "random direction {}",
    "hessian": "Hessian eigenvector {}",
}


def map_panels(result: xr.Dataset) -> list[Panel]:
    title = title_of(result)
    loss = result["loss"]
    if loss.ndim == 1:
        label = style.literal(axis_labels(result)[str(loss.dims[0])], 60)
        return [curve_panel(result, title, label, lambda: loss_range(result))]
    reading = loss_sentence(result, lambda: _range_and_anchors(result))
    return [_map_panel(title, reading, result, loss, "loss")]


def surface_panels(result: xr.Dataset) -> list[Panel]:
    panels = map_panels(result)
    if {"min_eigenvalue", "max_eigenvalue"} <= set(result):
        panels += _eigenvalue_panels(result)
    return panels


def trajectory_panels(result: xr.Dataset) -> list[Panel]:
    runs = runs_of(result)
    colours = {"": style.ORANGE} | style.colours_for([name for name in runs if name])

    def draw(axes: Axes, scale: ColourScale | None = None) -> None:
        if scale:
            draw_heat(axes, result["loss"], "loss in the plane", scale)
            _dot_measured(axes, result)
        keys = [
            (name, _draw_path(axes, run["path_x"], run["path_y"], colours[name], dots=60))
            for name, run in runs.items()
        ]
        if "" not in runs:
            style.legend(axes, keys)
            _mark_starts(axes, list(runs.values()))
        elif ends := names(result, "checkpoint"):
            x, y = result["path_x"], result["path_y"]
            style.mark_points(axes, x[[0, -1]], y[[0, -1]], [ends[0], ends[-1]])
        labels = axis_labels(result)
        axes.set(xlabel=labels["x"], ylabel=labels["y"])

    def clause() -> str:
        text = f"The path of {result.sizes['checkpoint']} checkpoints is projected onto a plane"
        if len(runs) > 1:
            text = f"The paths of {len(runs)} runs are projected onto a plane"
        if "explained_variance" in result:
            share = result["explained_variance"][:2].sum(skipna=False)
            text += f" that holds {percent(share)} of the variance"
        if "checkpoint_loss" in result:
            text += f"; the true loss goes {losses_of_runs(result)}"
        return text

    reading = loss_sentence(result, clause) if "loss" in result else f"{clause()}."
    scale = ColourScale.of(result["loss"]) if "loss" in result else None
    panels = [Panel(title_of(result), reading, draw, _HEIGHT, scale=scale)]
    if "checkpoint_loss" in result:
        panels.append(_checkpoint_panel(runs))
    return panels


def title_of(result: xr.Dataset) -> str:
    return _TITLES.get(result.attrs["kind"], f"Loss on the {result.attrs['kind']}")


def axis_labels(result: xr.Dataset) -> dict[str, str]:
    """What each axis of a slice measures."""
    match result.attrs["kind"]:
        case "plane":
            target = names(result)[1] if len(names(result)) > 1 else "the second point"
            return {"x": f"distance toward {style.shortened(target, 24)}", "y": "distance across"}
        case "trajectory":
            shares = [f" ({percent(s)} of variance)" for s in result.get("explained_variance", [])]
            first, second, *_ = [*shares, "", ""]
            return {"x": f"direction 1{first}", "y": f"direction 2{second}"}
        case "surface":
            directions = str(options_of(result).get("directions"))
            label = _DIRECTIONS.get(directions, "direction {}")
            return {"x": label.format(1), "y": label.format(2)}
    return {str(dim): str(dim) for dim in result.dims} | {"alpha": "α", "beta": "β"}


def _map_panel(
    title: str, reading: str, result: xr.Dataset, values: xr.DataArray, label: str
) -> Panel:
    labels = axis_labels(result)
    if values.ndim == 1:
        series = Series(values[values.dims[0]], values, look=_DOTS)
        chart = Chart(title, labels[str(values.dims[0])], [Row(label, [series])])
        return Panel(title, reading, partial(overlay, {"": chart}, {"": style.BLUE}), chart=chart)

    def draw(axes: Axes, scale: ColourScale) -> None:
        y, x = (str(dim) for dim in values.dims)
        draw_heat(axes, values, label, scale)
        axes.set(xlabel=style.literal(labels[x], 60), ylabel=labels[y])
        if values.name == "loss":
            _dot_measured(axes, result)
        if "curve_x" in result:
            _draw_path(axes, result["curve_x"], result["curve_y"], style.ORANGE, dots=0)
        if f"anchor_{x}" in result:
            style.mark_points(axes, result[f"anchor_{x}"], result[f"anchor_{y}"], names(result))

    return Panel(title, reading, draw, _HEIGHT, scale=ColourScale.of(values))


def _range_and_anchors(result: xr.Dataset) -> str:
    if "anchor_loss" not in result:
        return loss_range(result)
    pairs = zip(names(result), np.atleast_1d(result["anchor_loss"]), strict=True)
    anchors = ", ".join(f"{number(loss)} at {name}" for name, loss in pairs)
    loss = style.finite(result["loss"])
    low, high = np.nanmin(loss), np.nanmax(loss)
    if low < high and low >= result["anchor_loss"].min():
        return f"The loss is {anchors}; this slice has no lower point, and rises to {number(high)}"
    return f"The loss is {anchors}; over this slice it runs from {number(low)} to {number(high)}"


def _eigenvalue_panels(result: xr.Dataset) -> list[Panel]:
    largest, smallest = result["max_eigenvalue"], result["min_eigenvalue"]
    ratio = (-smallest).clip(min=0) / abs(largest).where(largest != 0)
    values, ratios = style.finite(largest), style.finite(ratio)
    sharpness = convexity = "No eigenvalue is known on this surface."
    if not np.isnan(ratios).all():
        sharpness = (
            f"The largest eigenvalue of the Hessian runs from {number(np.nanmin(values))} "
            f"to {number(np.nanmax(values))} over the surface."
        )
        convexity = (
            f"The most negative curvature is between {percent(np.nanmin(ratios))} and "
            f"{percent(np.nanmax(ratios))} of the most positive; at 0 the loss is locally convex."
        )
    share = "−smallest / largest eigenvalue"
    return [
        _map_panel("Sharpness over the surface", sharpness, result, largest, "largest eigenvalue"),
        _map_panel("Negative curvature over the surface", convexity, result, ratio, share),
    ]


def _dot_measured(axes: Axes, result: xr.Dataset) -> None:
    """Where some cells are interpolated, show which are not."""
    done = measured(result)
    if (np.isfinite(result["loss"]) & ~done).any():
        y, x = (
            done[dim].values[at] for dim, at in zip(done.dims, done.values.nonzero(), strict=True)
        )
        axes.plot(
            x, y, "o", ms=2.5, color="white", mec=style.INK, mew=0.3, scalex=False, scaley=False
        )


def _draw_path(axes: Axes, x: xr.DataArray, y: xr.DataArray, colour: Any, *, dots: int) -> Line2D:
    """With a dot at each point, unless they are more than `dots`."""
    points, size = (style.finite(x), style.finite(y)), 4 if len(x) <= dots else 0
    axes.plot(*points, color="white", lw=3.6, marker="o", ms=1.5 * size, gid=PATH)
    return axes.plot(*points, color=colour, lw=1.8, marker="o", ms=size, gid=PATH)[0]


def _mark_starts(axes: Axes, runs: list[xr.Dataset]) -> None:
    starts = np.array([[run["path_x"][0], run["path_y"][0]] for run in runs])
    if np.allclose(starts, starts[0], atol=1e-4 * abs(starts).max()):
        starts = starts[:1]
    style.mark_points(axes, starts[:, 0], starts[:, 1], ["start"] * len(starts))


def _checkpoint_panel(runs: dict[str, xr.Dataset]) -> Panel:
    """The plane misses part of each checkpoint, so its loss under the path is not theirs."""
    charts = {name: _checkpoint_chart(run) for name, run in runs.items()}
    readings = {name: _checkpoint_reading(run) for name, run in runs.items()}

    def draw(top: Axes, bottom: Axes) -> None:
        overlay(charts, style.colours_for(list(runs)), top, bottom)
        bottom.locator_params(axis="x", integer=True)

    reading = readings.get("") or named_readings(readings)
    layout = {"nrows": 2, "sharex": True, "height_ratios": [2, 1]}
    return Panel(_CHECKPOINTS, reading, draw, _HEIGHT, layout=layout, chart=charts.get(""))


def _checkpoint_chart(run: xr.Dataset) -> Chart:
    order = np.arange(1, run.sizes["checkpoint"] + 1)
    true, off = (Series(order, run[name], look=_DOTS) for name in ("checkpoint_loss", "off_plane"))
    rows = [Row("true loss", [true]), Row("distance off\nthe plane", [off], lambda *_: None)]
    return Chart(_CHECKPOINTS, "checkpoint, in order", rows)


def _checkpoint_reading(run: xr.Dataset) -> str:
    true = style.finite(run["checkpoint_loss"])
    if np.isnan(true).all():
        return "No checkpoint has a finite loss."
    best = int(np.nanargmin(true))
    name = names(run, "checkpoint")[best]
    place = f"checkpoint {best + 1}" if name.isdigit() else name  # As the axis counts them.
    return (
        f"The lowest loss is {number(true[best])}, at {place}; "
        f"no checkpoint lies more than {number(run['off_plane'].max())} off the plane."
    )
