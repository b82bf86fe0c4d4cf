"""Figures of what a `Monitor` recorded during training."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from basinscope.findings.alarms import SHARPNESS_NOTE
from basinscope.findings.words import number, percent
from basinscope.objective.provenance import options_of
from basinscope.reporting import style
from basinscope.reporting.alarms import alarm_panels
from basinscope.reporting.overlays import Chart, Row, Series, overlay
from basinscope.reporting.panel import Panel

_DOTS = {"marker": "o", "ms": 2.5}
_PROGRESS = {"loss": "loss", "gradient_norm": "gradient\nnorm", "distance": "distance\nfrom start"}


def monitor_panels(result: xr.Dataset) -> list[Panel]:
    if not result.sizes["step"]:
        return [Panel("Sharpness during training", "No step has been recorded yet.", _draw_nothing)]
    critical = _critical_panels(result)
    has_sharpness = not critical or result["sharpness"].notnull().any()
    sharpness = [_sharpness_panel(result)] if has_sharpness else []
    return [*alarm_panels(result), *sharpness, *critical, _progress_panel(result)]


def _draw_nothing(axes: Axes) -> None:
    style.note(axes, "not measured")


def _sharpness_panel(result: xr.Dataset) -> Panel:
    if SHARPNESS_NOTE in result.attrs and result["sharpness"].notnull().any():
        result = result.dropna("step", subset=["sharpness"])  # Or no line would join the few.
    steps = result["step"].values
    sharpness, limit = style.finite(result["sharpness"]), style.finite(result["stability_limit"])
    note, measured = result.attrs.get(SHARPNESS_NOTE, ""), np.isfinite(sharpness)
    if note and not measured.any():
        return Panel("Sharpness during training", note, _draw_nothing, 4.1)
    preconditioned = options_of(result).get("preconditioner")
    low, high = (style.finite(result.get(f"population_{end}", np.nan)) for end in ("low", "high"))
    has_interval = np.isfinite(low).any()

    def draw(axes: Axes) -> None:
        axes.plot(steps, sharpness, marker="o", ms=3 if len(steps) <= 101 else 0, label="sharpness")
        if has_interval:
            style.band(axes, steps, low, high, style.BLUE, label="95%, on all such data")
        else:
            error = style.finite(result["sharpness_error"])
            style.band(axes, steps, sharpness - error, sharpness + error, style.BLUE)
        if np.isfinite(limit).any():
            axes.plot(steps, limit, color=style.ORANGE, ls="--", label="stability limit")
        style.scale_for(axes, [sharpness, limit])
        style.legend(axes)
        label = "largest eigenvalue, preconditioned" if preconditioned else "largest eigenvalue"
        axes.set(xlabel="step", ylabel=label)
        axes.locator_params(axis="x", integer=True)

    change = _change(result["sharpness"][measured if measured.any() else slice(None)])
    reading = f"Preconditioned sharpness {change}" if preconditioned else f"Sharpness {change}"
    compared = np.isfinite(sharpness) & (limit > 0)
    if compared.any():
        last = sharpness[compared][-1] / limit[compared][-1]
        reading += (
            f", and ends at {percent(last)} of the stability limit; it is above the limit "
            f"at {(sharpness > limit).sum()} of {compared.sum()} recorded steps"
        )
    if has_interval and np.isfinite(low[-1]):
        reading += f". On all such data it ends between {number(low[-1])} and {number(high[-1])}"
    own = Series(steps, sharpness, (low, high) if has_interval else None)
    if preconditioned:
        own = own._replace(label="preconditioned", look={"marker": "o", "ms": 3})
    series = [own, Series(steps, limit, label="stability limit", look={"ls": "--"})]
    chart = Chart("Sharpness during training", "step", [Row("largest eigenvalue", series)])
    return Panel(chart.title, f"{reading}. {note}".strip(), draw, 4.1, chart=chart)


def _critical_panels(result: xr.Dataset) -> list[Panel]:
    if "critical_sharpness" not in result or result["critical_sharpness"].isnull().all():
        return []
    found = result.dropna("step", subset=["critical_sharpness"])
    steps, sharpness, scale = found["step"], found["critical_sharpness"], found["critical_scale"]
    series = [
        Series(steps, sharpness, label="along the step", look=_DOTS),
        Series(steps, sharpness * scale, label="2 ÷ learning rate", look={"ls": "--"}),
    ]
    reading = (
        f"Critical sharpness {_change(sharpness)}. Steps would have raised the loss at a median of "
        f"{number(scale.median())} times their length; above the dashed line they did."
    )
    if result["sharpness"].isnull().all():
        reading += f" {result.attrs.get(SHARPNESS_NOTE, '')}"
    chart = Chart("Critical sharpness", "step", [Row("critical sharpness", series)])
    return [_panel_of(chart, reading.strip())]


def _progress_panel(result: xr.Dataset) -> Panel:
    rows = []
    for name, label in _PROGRESS.items():
        known = result[name].dropna("step")
        rows.append(Row(label, [Series(known["step"], known, look=_DOTS)]))
    reading = (
        f"By step {int(result['step'][-1]):,} the loss {_change(result['loss'])}, and the weights "
        f"are {number(result['distance'][-1])} from their start."
    )
    return _panel_of(Chart("Progress of training", "step", rows), reading)


def _panel_of(chart: Chart, reading: str) -> Panel:
    def draw(*column: Axes) -> None:
        overlay({"": chart}, {"": style.BLUE}, *column)
        column[-1].locator_params(axis="x", integer=True)

    layout = {"nrows": len(chart.rows), "sharex": True}
    return Panel(chart.title, reading, draw, 4.1, layout=layout, chart=chart)


def _change(values: xr.DataArray) -> str:
    return f"goes from {number(values[0])} to {number(values[-1])}"
