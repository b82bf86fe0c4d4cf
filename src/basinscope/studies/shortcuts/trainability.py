"""Claim 3: the final loss and the best learning rate, against depth."""

import numpy as np
import xarray as xr

from basinscope.reporting.style import legend, new_figure
from basinscope.studies.claims import Check, Claim, above, below, over_seeds, ratio_over_seeds
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.runs import Store
from basinscope.studies.shortcuts import drawing
from basinscope.studies.shortcuts.networks import PLAIN
from basinscope.studies.shortcuts.settings import Settings
from basinscope.studies.shortcuts.sweeps import Sweep, by_depth, families, joined

FAMILIES = ("2-shortcut", *PLAIN)
KINDS = {"linear": "identity", "ReLU": "relu"}
NEAR_OPTIMAL = 0.05
# One or two ReLU units of this width are too few to cancel their own input.
FEWEST_RELU_LAYERS = 8


def runs(settings: Settings) -> list[Sweep]:
    return [
        run for mid in KINDS.values() for name in FAMILIES for run in by_depth(settings, name, mid)
    ]


def results(settings: Settings, store: Store) -> xr.Dataset:
    """Everything at its best rate, on (kind, family, depth, seed)."""
    kinds = {kind: families(settings, store, FAMILIES, mid) for kind, mid in KINDS.items()}
    return joined("kind", kinds)


def rate_ratio(own_rate: xr.DataArray, first: str, second: str) -> xr.DataArray:
    """Each seed's ratio of best rates, as a geometric mean over the depths where both learn."""
    ratio = own_rate.sel(family=first) / own_rate.sel(family=second)
    return np.e ** xr.ufuncs.log(ratio).mean("depth")


def higher_rate(result: xr.Dataset, kind: str, name: str) -> Check:
    ratio = rate_ratio(result.own_rate.sel(kind=kind), "2-shortcut", name)
    return above(f"Best rate, 2-shortcuts over {name}, {kind}", ratio_over_seeds(ratio), 1)


def judge(result: xr.Dataset) -> Claim:
    gap = result.gap.sel(family="2-shortcut")
    linear = gap.sel(kind="linear").max("depth", skipna=False)
    fewest = min(FEWEST_RELU_LAYERS, int(gap.depth.max()))
    relu = gap.sel(kind="ReLU", depth=slice(fewest, None)).max("depth", skipna=False)
    return Claim(
        "3",
        "2-shortcuts reach a near-optimal loss at any depth and take higher learning rates, with"
        " ReLU in the middle too.",
        [
            below("Largest gap at any depth, linear", over_seeds(linear), NEAR_OPTIMAL),
            below(f"Largest gap from {fewest} layers up, ReLU", over_seeds(relu), NEAR_OPTIMAL),
            *(higher_rate(result, kind, name) for kind in KINDS for name in PLAIN),
        ],
        "The gap is 0 at the best linear map and 1 for a network whose output is zero.",
    )


def draw(result: xr.Dataset) -> Plot:
    figure, rows = new_figure(2, 2)
    for kind, (loss, rate) in zip(KINDS, rows, strict=True):
        drawing.family_curves(loss, result.loss.sel(kind=kind))
        drawing.landmarks(loss, float(result.optimum.max()))
        loss.set(ylabel=f"final training loss, {kind}")
        drawing.family_curves(rate, result.own_rate.sel(kind=kind))
        rate.set(yscale="log", ylabel=f"best learning rate, {kind}")
    for axes in rows.flat:
        drawing.depth_axis(axes, result.depth)
    legend(rows[0, 0])
    reading = "A network on the dotted line has learned nothing, and has no best rate."
    return drawing.finished("depth", "Final loss and best rate", figure, reading)


def conclude(settings: Settings, store: Store) -> Outcome:
    result = results(settings, store)
    numbers = drawing.tables(result, "loss", "rate", "at_edge")
    numbers["optimum"] = settings.setup.problem().optimum()
    return Outcome([judge(result)], [draw(result)], {"best": result}, numbers)


EXPERIMENT = Experiment("trainability", runs, conclude)
