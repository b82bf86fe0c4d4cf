"""Claim 4: shortcuts over one layer, and over three."""

import xarray as xr

from basinscope.reporting.style import legend, new_figure
from basinscope.studies.claims import Claim, below, over_seeds, ratio_over_seeds, within
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.runs import Run, Store
from basinscope.studies.shortcuts import drawing
from basinscope.studies.shortcuts.conditioning import at_start, starts
from basinscope.studies.shortcuts.networks import SHORTCUTS, family
from basinscope.studies.shortcuts.settings import Settings
from basinscope.studies.shortcuts.spectra import Start
from basinscope.studies.shortcuts.sweeps import by_depth, families
from basinscope.studies.shortcuts.trainability import NEAR_OPTIMAL, rate_ratio

FAMILIES = (*SHORTCUTS, "orthogonal")


def at_zero(settings: Settings) -> list[Start]:
    nets = (family("1-shortcut", depth, settings.scale) for depth in settings.depths)
    return [Start(settings.setup, net.at_zero) for net in nets]


def runs(settings: Settings) -> list[Run]:
    sweeps = [run for name in FAMILIES for run in by_depth(settings, name)]
    return [*sweeps, *at_zero(settings), *starts(settings, "orthogonal")]


def judge(result: xr.Dataset, single: xr.DataArray, orthogonal: xr.DataArray) -> Claim:
    rates = ratio_over_seeds(rate_ratio(result.own_rate, "1-shortcut", "orthogonal"))
    relative = single / orthogonal
    growth = ratio_over_seeds(relative.isel(depth=-1) / relative.isel(depth=0))
    apart = abs(result.gap.sel(family="1-shortcut") - result.gap.sel(family="orthogonal"))
    triple = result.sel(family="3-shortcut")
    progress = (triple.initial_loss - triple.loss) / (triple.initial_loss - triple.optimum)
    return Claim(
        "4",
        "1-shortcuts behave like orthogonal initialisation, and 3-shortcuts stall at zero.",
        [
            below(
                "Share of the way to the optimum that 3-shortcuts cover, mean over depths",
                over_seeds(progress.mean("depth", skipna=False)),
                0.1,
            ),
            within("Growth of the condition number, 1-shortcuts over orthogonal", growth, 0.5, 2),
            within("Best rate, 1-shortcuts over orthogonal", rates, 0.33, 3),
            below(
                "Largest difference of their gaps to the optimum",
                over_seeds(apart.max("depth", skipna=False)),
                NEAR_OPTIMAL,
            ),
        ],
    )


def draw(
    result: xr.Dataset, single: xr.DataArray, orthogonal: xr.DataArray, triple: xr.Dataset
) -> Plot:
    figure, ((loss, rate), (condition, stall)) = new_figure(2, 2)
    drawing.family_curves(loss, result.loss)
    drawing.landmarks(loss, float(result.optimum.max()))
    loss.set(yscale="log", ylabel="final training loss")
    legend(loss)
    drawing.family_curves(rate, result.own_rate)
    rate.set(yscale="log", ylabel="best learning rate")
    drawing.curve(condition, orthogonal, "orthogonal", drawing.FAMILY_COLOURS["orthogonal"])
    colour = drawing.FAMILY_COLOURS["1-shortcut"]
    drawing.curve(condition, single, "1-shortcut", colour, linestyle="--", marker="x", markersize=8)
    condition.set(yscale="log", ylabel="condition number at the start")
    for axes in (loss, rate, condition):
        drawing.depth_axis(axes, result.depth)
    drawing.curve(stall, triple.loss, "3-shortcut", drawing.FAMILY_COLOURS["3-shortcut"])
    drawing.landmarks(stall, float(triple.optimum))
    stall.set(xscale="log", yscale="log", xlabel="learning rate")
    stall.set(ylabel="final loss of the deepest 3-shortcuts")
    reading = "At the lower right, a loss that is still at its initial value has stalled at zero."
    return drawing.finished("lengths", "Shortcuts over one, two and three layers", figure, reading)


def conclude(settings: Settings, store: Store) -> Outcome:
    result = families(settings, store, FAMILIES)
    single = at_start(store, at_zero(settings)).condition.squeeze("seed", drop=True)
    orthogonal = at_start(store, starts(settings, "orthogonal")).condition
    triple = store.result(by_depth(settings, "3-shortcut")[-1])
    numbers = drawing.tables(result, "loss", "rate", "at_edge") | {
        "condition_of_1_shortcuts": drawing.medians(single),
        "loss_of_deepest_3_shortcuts_by_rate": drawing.medians(triple.loss),
    }
    plot = draw(result, single, orthogonal, triple)
    return Outcome([judge(result, single, orthogonal)], [plot], {"best": result}, numbers)


EXPERIMENT = Experiment("lengths", runs, conclude)
