"""Results that are a few numbers: each is a bar with its 95% interval."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from basinscope.findings.words import number, percent, with_error
from basinscope.reporting.bars import Bar, Group, bars_panel
from basinscope.reporting.panel import Z_95, Panel, names, scalar
from basinscope.reporting.spectra import matrix_name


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


def _bar(result: xr.Dataset, name: str, label: str = "") -> Bar:
    return Bar(label, scalar(result, name), Z_95 * scalar(result, f"{name}_se"))


def _estimate(result: xr.Dataset, name: str, form: Callable[[Any], str] = number) -> str:
    return with_error(scalar(result, name), scalar(result, f"{name}_se"), form)
