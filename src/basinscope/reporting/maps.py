"""Figures of the loss over two axes: planes, surfaces and the plane of a trajectory."""

from collections.abc import Callable

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from basinscope.findings.words import number, percent
from basinscope.objective.provenance import options_of
from basinscope.reporting import style
from basinscope.reporting.curves import curve_panel, loss_range
from basinscope.reporting.heat import draw_heat
from basinscope.reporting.panel import Panel, loss_sentence, measured, names

_HEIGHT = 4.1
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
    return [Panel(title, reading, _map_of(result, loss, "loss"), _HEIGHT)]


def surface_panels(result: xr.Dataset) -> list[Panel]:
    panels = map_panels(result)
    if {"min_eigenvalue", "max_eigenvalue"} <= set(result):
        panels += _eigenvalue_panels(result)
    return panels


def trajectory_panels(result: xr.Dataset) -> list[Panel]:
    def draw(axes: Axes) -> None:
        if "loss" in result:
            draw_heat(axes, result["loss"], "loss in the plane")
            _dot_measured(axes, result)
        x, y = result["path_x"], result["path_y"]
        _draw_path(axes, x, y, dots=len(x) <= 60)
        if ends := names(result, "checkpoint"):
            style.mark_points(axes, x[[0, -1]], y[[0, -1]], [ends[0], ends[-1]])
        labels = axis_labels(result)
        axes.set(xlabel=labels["x"], ylabel=labels["y"])

    def clause() -> str:
        text = f"The path of {result.sizes['checkpoint']} checkpoints is projected onto a plane"
        if "explained_variance" in result:
            share = result["explained_variance"][:2].sum(skipna=False)
            text += f" that holds {percent(share)} of its variance"
        if "checkpoint_loss" in result:
            first, last = (number(loss) for loss in result["checkpoint_loss"][[0, -1]])
            text += f"; their true loss goes from {first} to {last}"
        return text

    reading = loss_sentence(result, clause) if "loss" in result else f"{clause()}."
    panels = [Panel(title_of(result), reading, draw, _HEIGHT)]
    if "checkpoint_loss" in result:
        panels.append(_checkpoint_panel(result))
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


def _map_of(result: xr.Dataset, values: xr.DataArray, label: str) -> Callable[[Axes], None]:
    def draw(axes: Axes) -> None:
        labels = axis_labels(result)
        if values.ndim == 1:
            axes.plot(values[values.dims[0]], style.finite(values), marker="o", ms=3)
            axes.set(xlabel=labels[str(values.dims[0])], ylabel=label)
            return
        y, x = (str(dim) for dim in values.dims)
        draw_heat(axes, values, label)
        axes.set(xlabel=style.literal(labels[x], 60), ylabel=labels[y])
        if values.name == "loss":
            _dot_measured(axes, result)
        if "curve_x" in result:
            _draw_path(axes, result["curve_x"], result["curve_y"], dots=False)
        if f"anchor_{x}" in result:
            style.mark_points(axes, result[f"anchor_{x}"], result[f"anchor_{y}"], names(result))

    return draw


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
    sharp = _map_of(result, largest, "largest eigenvalue")
    convex = _map_of(result, ratio, "−smallest / largest eigenvalue")
    return [
        Panel("Sharpness over the surface", sharpness, sharp, _HEIGHT),
        Panel("Negative curvature over the surface", convexity, convex, _HEIGHT),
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


def _draw_path(axes: Axes, x: xr.DataArray, y: xr.DataArray, *, dots: bool) -> None:
    points = style.finite(x), style.finite(y)
    axes.plot(*points, color="white", lw=3.2, alpha=0.8)
    axes.plot(*points, color=style.ORANGE, lw=1.6, marker="o", ms=4 if dots else 0)


def _checkpoint_panel(result: xr.Dataset) -> Panel:
    """The plane misses part of each checkpoint, so its loss under the path is not theirs."""
    true = style.finite(result["checkpoint_loss"])
    order = np.arange(1, len(true) + 1)

    def draw(top: Axes, bottom: Axes) -> None:
        top.plot(order, true, marker="o", ms=3.5)
        style.scale_for(top, true)
        top.set_ylabel("true loss")
        bottom.plot(order, style.finite(result["off_plane"]), color=style.MUTED, marker="o", ms=3)
        bottom.set(xlabel="checkpoint, in order", ylabel="distance off\nthe plane")
        bottom.locator_params(axis="x", integer=True)

    reading = "No checkpoint has a finite loss."
    if not np.isnan(true).all():
        best = int(np.nanargmin(true))
        reading = (
            f"The lowest loss is {number(true[best])}, at {names(result, 'checkpoint')[best]}; "
            f"no checkpoint lies more than {number(result['off_plane'].max())} off the plane."
        )
    layout = {"nrows": 2, "sharex": True, "height_ratios": [2, 1]}
    return Panel("Loss of each checkpoint", reading, draw, _HEIGHT, layout=layout)
