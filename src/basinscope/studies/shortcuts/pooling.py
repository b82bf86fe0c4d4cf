"""Question c: convolutions, with average or max pooling half-way."""

from dataclasses import replace

import xarray as xr

from basinscope.reporting.style import legend, new_figure
from basinscope.studies.claims import Check, Claim, below, exactly, over_seeds, within
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.runs import Run, Store
from basinscope.studies.shortcuts import drawing
from basinscope.studies.shortcuts.conditioning import at_start
from basinscope.studies.shortcuts.networks import Net, family
from basinscope.studies.shortcuts.settings import Settings
from basinscope.studies.shortcuts.spectra import CONDITION_CAP, Start
from basinscope.studies.shortcuts.sweeps import Sweep, joined, trained

FAMILIES = ("2-shortcut", "Xavier")
POOLS = {"average": "-", "max": "--"}


def network(settings: Settings, pool: str, name: str, depth: int) -> Net:
    return replace(family(name, depth, settings.scale, settings.pooling.mid), pool=pool)


def sweeps(settings: Settings, pool: str, name: str) -> list[Sweep]:
    nets = (network(settings, pool, name, depth) for depth in settings.pooling.depths)
    return [Sweep(settings.setup, net, settings.pooling.rates) for net in nets]


def at_zero(settings: Settings, pool: str) -> list[Start]:
    nets = (network(settings, pool, "2-shortcut", d) for d in settings.pooling.spectrum_depths)
    return [Start(settings.setup, net.at_zero) for net in nets]


def runs(settings: Settings) -> list[Run]:
    trainings = [run for pool in POOLS for name in FAMILIES for run in sweeps(settings, pool, name)]
    return [*trainings, *(run for pool in POOLS for run in at_zero(settings, pool))]


def checks(pool: str, loss: xr.DataArray, condition: xr.DataArray) -> list[Check]:
    growth = exactly(float(condition[-1] / condition[0]))
    singular = bool((condition >= CONDITION_CAP).any())
    shortcut, plain = (loss.sel(family=name) for name in FAMILIES)
    harm = over_seeds(shortcut.isel(depth=-1) - shortcut.isel(depth=0))
    lead = over_seeds((shortcut - plain).isel(depth=-1))
    return [
        within(f"Growth of the condition number at zero, {pool}", growth, 0.8, 1.25).unless(
            singular, "the Hessian is singular"
        ),
        below(f"Final loss, deepest less shallowest, {pool}", harm, 0.01),
        below(f"Final loss of the deepest, less the plain network's, {pool}", lead, 0),
    ]


def judge(result: xr.Dataset, spectra: xr.Dataset) -> Claim:
    return Claim(
        "c",
        "With convolutions and either pooling, depth still harms neither the condition number of"
        " 2-shortcuts at zero nor their training.",
        [
            check
            for pool in POOLS
            for check in checks(pool, result.loss.sel(pool=pool), spectra.condition.sel(pool=pool))
        ],
    )


def draw(result: xr.Dataset, spectra: xr.Dataset) -> Plot:
    figure, (condition, loss) = new_figure(1, 2)
    for pool, style in POOLS.items():
        colours = drawing.FAMILY_COLOURS
        values = spectra.condition.sel(pool=pool)
        drawing.curve(condition, values, pool, colours["2-shortcut"], linestyle=style)
        for name in FAMILIES:
            values = result.loss.sel(pool=pool, family=name)
            drawing.curve(loss, values, f"{name}, {pool}", colours[name], linestyle=style)
    condition.set(ylabel="condition number at zero", ylim=(0, 1.1 * spectra.condition.max()))
    loss.set(ylabel="final training loss")
    for axes, depths in ((condition, spectra.depth), (loss, result.depth)):
        drawing.depth_axis(axes, depths)
        legend(axes, ncols=2)
    reading = "Flat lines on the left mean that the theorem's conclusion carries over."
    return drawing.finished("pooling", "Convolution and pooling", figure, reading)


def conclude(settings: Settings, store: Store) -> Outcome:
    by_pool = {
        pool: joined("family", {n: trained(store, sweeps(settings, pool, n)) for n in FAMILIES})
        for pool in POOLS
    }
    result = joined("pool", by_pool)
    spectra = joined("pool", {pool: at_start(store, at_zero(settings, pool)) for pool in POOLS})
    spectra = spectra.squeeze("seed", drop=True)
    numbers = drawing.tables(result, "loss", "test_error", "rate", "at_edge")
    numbers["at_zero"] = drawing.tables(spectra, "condition", "largest", "index")
    datasets = {"best": result, "zero": spectra}
    return Outcome([judge(result, spectra)], [draw(result, spectra)], datasets, numbers)


EXPERIMENT = Experiment("pooling", runs, conclude)
