"""Claim 5: the size of the learned weights, against depth."""

import numpy as np
import xarray as xr

from basinscope.reporting.style import COLOURS, legend, new_figure
from basinscope.studies.claims import Claim, below, over_seeds
from basinscope.studies.definition import Experiment, Outcome
from basinscope.studies.runs import Store
from basinscope.studies.shortcuts import drawing
from basinscope.studies.shortcuts.settings import Settings
from basinscope.studies.shortcuts.sweeps import Sweep, by_depth, joined, trained
from basinscope.studies.shortcuts.trainability import KINDS


def runs(settings: Settings) -> list[Sweep]:
    return [run for mid in KINDS.values() for run in by_depth(settings, "2-shortcut", mid)]


def exponent(norm: xr.DataArray) -> xr.DataArray:
    """The least-squares slope of log norm against log depth."""
    depth = norm.depth.pipe(np.log)
    depth = depth - depth.mean()
    return (depth * norm.pipe(np.log)).sum("depth", skipna=False) / (depth**2).sum()


def judge(norm: xr.DataArray) -> Claim:
    slopes = {kind: over_seeds(exponent(norm.sel(kind=kind))) for kind in KINDS}
    return Claim(
        "5",
        "The norms of the learned weights shrink as depth grows.",
        [below(f"Exponent of norm against depth, {kind}", slopes[kind], 0) for kind in KINDS],
    )


def conclude(settings: Settings, store: Store) -> Outcome:
    sweeps = {kind: by_depth(settings, "2-shortcut", mid) for kind, mid in KINDS.items()}
    result = joined("kind", {kind: trained(store, each) for kind, each in sweeps.items()})
    figure, axes = new_figure()
    for kind, colour in zip(KINDS, COLOURS, strict=False):
        drawing.curve(axes, result.weight_norm.sel(kind=kind), kind, colour)
    axes.set(yscale="log", ylabel="mean Frobenius norm of a matrix")
    drawing.depth_axis(axes, result.depth)
    legend(axes)
    reading = "A falling curve means that a deeper 2-shortcut network ends closer to zero."
    return Outcome(
        [judge(result.weight_norm)],
        [drawing.finished("norms", "Size of the learned weights", figure, reading)],
        {"norms": result[["weight_norm"]]},
        drawing.tables(result, "weight_norm"),
    )


EXPERIMENT = Experiment("norms", runs, conclude)
