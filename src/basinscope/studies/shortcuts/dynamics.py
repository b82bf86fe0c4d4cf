"""Claim 2: the condition number and the index during training."""

import numpy as np
import xarray as xr

from basinscope.reporting.style import BLUE, ORANGE, legend, new_figure
from basinscope.studies.claims import Check, Claim, above, over_seeds, ratio_over_seeds, within
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.runs import Store
from basinscope.studies.shortcuts import drawing
from basinscope.studies.shortcuts.networks import PLAIN, family
from basinscope.studies.shortcuts.settings import Settings
from basinscope.studies.shortcuts.spectra import Along, Training, along, followed
from basinscope.studies.shortcuts.sweeps import joined, sweep

FAMILIES = ("2-shortcut", *PLAIN)
# At the optimum all but 100 eigenvalues vanish in any of these networks, so stop short of it.
CLOSEST = 1e-3


def training(settings: Settings, name: str) -> Training:
    net = family(name, settings.paths.depth, settings.scale)
    return Training(net, (sweep(settings, net),), settings.paths.snapshots)


def runs(settings: Settings) -> list[Along]:
    return [run for name in FAMILIES for run in along(training(settings, name))]


def mean_difference(excess: np.ndarray, values: np.ndarray) -> float:
    """The second row of `values` less the first, averaged over the losses that both pass through.

    Comparing at equal epochs would count against whichever network converges first.
    """
    high, low = excess[:, 0].min(), max(excess.min(axis=1).max(), CLOSEST)
    if not (np.isfinite(values).all() and low < high):
        return np.nan
    levels = np.linspace(np.log(low), np.log(high), 25)
    curves = []
    for losses, row in zip(excess.clip(1e-300), values, strict=True):
        order = np.argsort(losses)
        curves.append(np.interp(levels, np.log(losses[order]), row[order]))
    return float(np.mean(curves[1] - curves[0]))


def against(result: xr.Dataset, name: str) -> list[Check]:
    pair = result.sel(family=["2-shortcut", name]).transpose("seed", "family", ...)
    condition, index = (
        [mean_difference(*rows) for rows in zip(pair.excess.values, values.values, strict=True)]
        for values in (np.log(pair.condition), pair["index"])
    )
    ratio = ratio_over_seeds(np.exp(condition))
    return [
        above(f"Condition number at equal loss, {name} over 2-shortcuts", ratio, 1),
        above(f"Index at equal loss, {name} less 2-shortcuts", over_seeds(index), 0),
    ]


def drop_over_peak(shortcut: xr.Dataset) -> xr.DataArray:
    """The epoch of the index's fastest fall, over the epoch of the largest gradient."""
    epochs = shortcut.snapshot.astype(float)
    fall = -shortcut["index"].diff("snapshot") / epochs.diff("snapshot")
    middles = epochs.rolling(snapshot=2).mean()[1:]
    steepest = fall.assign_coords(snapshot=middles.values).idxmax("snapshot", skipna=False)
    return steepest / shortcut.gradient_norm.idxmax("epoch", skipna=False)


def judge(result: xr.Dataset) -> Claim:
    timing = ratio_over_seeds(drop_over_peak(result.sel(family="2-shortcut")))
    return Claim(
        "2",
        "During training 2-shortcuts keep a lower condition number and index, and the index drops"
        " when the gradient peaks.",
        [
            *(check for name in PLAIN for check in against(result, name)),
            within("Epoch of the index's fastest fall over the gradient's peak", timing, 0.5, 2),
        ],
    )


def draw(result: xr.Dataset) -> Plot:
    figure, ((condition, index), (loss, peak)) = new_figure(2, 2)
    for name in FAMILIES:
        for seed in result.seed.values:
            path = result.sel(family=name, seed=seed)
            path = path.isel(snapshot=path.excess > CLOSEST / 10)
            look = {"color": drawing.FAMILY_COLOURS[name], "marker": ".", "linewidth": 0.8}
            condition.plot(path.excess, path.condition, label=None if seed else name, **look)
            index.plot(path.excess, path["index"], **look)
    for axes in (condition, index):
        axes.set(xscale="log", xlabel="loss above the optimum")
        axes.invert_xaxis()
    condition.set(yscale="log", ylabel="condition number")
    index.set(ylabel="index")
    legend(condition)
    drawing.family_curves(loss, result.loss)
    loss.set(yscale="log", ylabel="training loss")
    shortcut = result.sel(family="2-shortcut")
    gradient = shortcut.gradient_norm / shortcut.gradient_norm.max("epoch")
    drawing.curve(peak, shortcut["index"], "index", BLUE)
    drawing.curve(peak, gradient, "gradient norm, over its peak", ORANGE)
    peak.set(ylabel="2-shortcuts")
    legend(peak)
    for axes in (loss, peak):
        drawing.epoch_axis(axes)
    reading = "Above, each seed trains from left to right; lower is easier for gradient descent."
    return Plot("training", "Curvature during training", figure, reading)


def conclude(settings: Settings, store: Store) -> Outcome:
    paths = {name: followed(store, training(settings, name)) for name in FAMILIES}
    result = joined("family", paths).drop_vars(["weights", "eigenvalue"])
    loss = result.loss.sel(epoch=result.snapshot).drop_vars("epoch")
    result["excess"] = loss - settings.setup.problem().optimum()
    numbers = drawing.tables(result, "rate", "excess", "condition", "index")
    numbers["gradient_peak_epoch"] = drawing.medians(result.gradient_norm.idxmax("epoch"))
    return Outcome([judge(result)], [draw(result)], {"paths": result}, numbers)


EXPERIMENT = Experiment("dynamics", runs, conclude)
