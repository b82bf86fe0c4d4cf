"""Questions a and b: each activation in each position, and when tanh parts from the identity."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from basinscope.models import ZeroExpansion
from basinscope.reporting.style import BLUE, GREEN, ORANGE, PINK, finite, legend, new_figure
from basinscope.studies import drawing
from basinscope.studies.claims import Claim, above, below, exactly, over_seeds, ratio_over_seeds
from basinscope.studies.definition import Outcome, Plot
from basinscope.studies.grids import Grid, Results, experiment, medians, stacked
from basinscope.studies.shortcuts.data import SILENT_LOSS
from basinscope.studies.shortcuts.networks import Net, family
from basinscope.studies.shortcuts.settings import Settings
from basinscope.studies.shortcuts.spectra import (
    InitialSpectrum,
    Training,
    followed,
    initial_spectra,
    theorem,
    with_spectra,
)
from basinscope.studies.shortcuts.sweeps import RateSweep, at_best_rate, landmarks, sweep

BLOCKS: dict[str, dict[str, Any]] = {
    "post-activation": {"mid": "relu", "after": "relu"},
    "post-activation, batch norm": {"mid": "relu", "after": "relu", "batchnorm": "after"},
    "pre-activation": {"pre": "relu", "mid": "relu"},
    "pre-activation, batch norm": {"pre": "relu", "mid": "relu", "batchnorm": "before"},
}


def designs(settings: Settings) -> dict[str, Net]:
    plain = family("2-shortcut", settings.activations.depth, settings.scale)
    changes: dict[str, dict[str, Any]] = {
        f"{position} {name}": {position: name}
        for position in ("pre", "mid", "post")
        for name in settings.activations.names
        if name != "identity"
    }
    changes = {"identity": {}} | changes | BLOCKS
    return {label: replace(plain, **change) for label, change in changes.items()}


def grids(settings: Settings) -> dict[str, Grid]:
    setup, own, nets = settings.setup, settings.activations, designs(settings)

    def at_zero(design: str, depth: int = own.spectrum_depths[-1]) -> InitialSpectrum:
        return InitialSpectrum(setup, replace(nets[design].at_zero, depth=depth))

    return {
        "best": Grid(
            lambda name: RateSweep(setup, nets[name], own.rates), at_best_rate, design=nets
        ),
        "zero": initial_spectra(at_zero, design=nets, depth=own.spectrum_depths),
    } | {name: Grid(partial(at_zero, name)) for name in nets}


def theorem_error(settings: Settings, net: Net, deepest: xr.Dataset) -> float:
    """The largest difference between a measured eigenvalue and Theorem 1's."""
    model = replace(net, depth=settings.activations.spectrum_depths[-1]).build()
    return float(np.abs(deepest.eigenvalue.values - theorem(settings.setup, model)).max())


def judge(result: xr.Dataset) -> Claim:
    covered, block = result.covered == 1, result.design.isin(list(BLOCKS))
    groups = {
        "placements that the theorem covers": covered,
        "placements outside the theorem": ~covered & ~block,
        "standard blocks": block,
    }
    worst = {
        name: over_seeds(result.loss.sel(design=members).max("design", skipna=False))
        for name, members in groups.items()
        if members.any()
    }
    error = exactly(float(result.theorem_error.max()))
    return Claim(
        "a",
        "2-shortcuts learn from near zero wherever the activation stands, and so do the standard"
        " blocks.",
        [
            *(below(f"Worst final loss of the {name}", worst[name], SILENT_LOSS) for name in worst),
            below("Largest error of Theorem 1's eigenvalues, where it applies", error, 1e-10),
        ],
        f"A network has learned if its loss is below {SILENT_LOSS}, that of a zero output.",
    )


def draw(result: xr.Dataset) -> Plot:
    figure, axes = new_figure(size=(8, 1.4 + 0.27 * result.design.size))
    rows = np.arange(result.design.size)
    for covered, label, colour in ((1, "Theorem 1 applies", BLUE), (0, "it does not", ORANGE)):
        chosen = result.covered.values == covered
        loss = finite(result.loss.transpose("design", "seed"))[chosen]
        axes.scatter(loss, rows[chosen].repeat(loss.shape[1]), 18, colour, alpha=0.6, label=label)
    drawing.reference_lines(axes, landmarks(result), horizontal=False)
    axes.set_yticks(rows, [label.replace("_", " ") for label in result.design.values])
    axes.set(xscale="log", xlabel="final training loss")
    axes.invert_yaxis()
    legend(axes, ncols=2)
    reading = "Each dot is a seed; those left of the dotted line have learned something."
    return drawing.finished("placements", "Where the activation stands", figure, reading)


def conclude(settings: Settings, found: Results) -> Outcome:
    nets = designs(settings)
    objections = {name: ZeroExpansion.objections(net.build()) for name, net in nets.items()}
    errors = [
        np.nan if objections[name] else theorem_error(settings, net, found[name])
        for name, net in nets.items()
    ]
    result = found["best"].merge(found["zero"][["condition", "largest"]])
    result["covered"] = "design", [float(not reasons) for reasons in objections.values()]
    result["theorem_error"] = "design", errors
    numbers = medians(result, "loss", "test_error", "rate", "at_edge", "condition", "largest")
    numbers["outside_the_theorem"] = objections
    return Outcome([judge(result)], [draw(result)], {"designs": result}, numbers)


EXPERIMENT = experiment("activations", grids, conclude)

COLOURS = {"identity": BLUE, "tanh": ORANGE}


def tanh_grids(settings: Settings) -> dict[str, Grid]:
    depth = settings.paths.tanh_depth
    nets = {mid: family("2-shortcut", depth, settings.scale, mid) for mid in COLOURS}
    sweeps = tuple(sweep(settings, net) for net in nets.values())
    linear, bent = (
        followed(mid, Training(net, sweeps, settings.paths.tanh_snapshots))
        for mid, net in nets.items()
    )
    return linear | bent


def apart(values: xr.DataArray, dimension: str) -> xr.DataArray:
    """‖tanh's − the identity's‖ / ‖the identity's‖."""
    linear = values.sel(mid="identity", drop=True)
    difference = values.sel(mid="tanh", drop=True) - linear
    return ((difference**2).sum(dimension, skipna=False) / (linear**2).sum(dimension)) ** 0.5


def judge_tanh(result: xr.Dataset) -> Claim:
    loss = result.loss.sel(mid="identity", epoch=result.snapshot)
    early = result.weights_apart.where(loss > 0.99 * loss.isel(snapshot=0)).max("snapshot")
    start, end = result.spectra_apart.isel(snapshot=0), result.weights_apart.isel(snapshot=-1)
    return Claim(
        "b",
        "tanh and the identity train alike near zero, and part once training has left it.",
        [
            above("Relative distance between their final weights", ratio_over_seeds(end), 0.1),
            below("The same until the loss has fallen by 1%", ratio_over_seeds(early), 0.01),
            below("Relative distance between their initial spectra", ratio_over_seeds(start), 0.01),
        ],
    )


def draw_tanh(result: xr.Dataset) -> Plot:
    figure, grid = new_figure(2, 2)
    distance, *others = grid.flat
    drawing.curve(distance, result.weights_apart.where(result.snapshot > 0), "weights", GREEN)
    drawing.curve(distance, result.spectra_apart, "spectra", PINK)
    distance.set(yscale="log", ylabel="relative distance, tanh from identity")
    labels = {"loss": "training loss", "largest": "largest |eigenvalue|", "index": "index"}
    for axes, (name, label) in zip(others, labels.items(), strict=True):
        for mid, colour in COLOURS.items():
            drawing.curve(axes, result[name].sel(mid=mid), mid, colour)
        axes.set(ylabel=label, yscale="log" if name == "loss" else "linear")
    for axes in grid.flat:
        drawing.epoch_axis(axes)
    for axes in grid[0]:
        legend(axes)
    reading = "The two share their start and rate, so all that separates them is tanh's bend."
    return drawing.finished("parting", "tanh against the identity", figure, reading)


def conclude_tanh(settings: Settings, found: Results) -> Outcome:
    both = stacked({mid: with_spectra(mid, found) for mid in COLOURS}, "mid")
    result = both.drop_vars(["weights", "eigenvalue"]).assign(
        weights_apart=apart(both.weights, "weight"), spectra_apart=apart(both.eigenvalue, "mode")
    )
    numbers = medians(result, "rate", "weights_apart", "spectra_apart")
    numbers["final"] = medians(result.isel(epoch=-1, snapshot=-1), "loss", "largest", "index")
    return Outcome([judge_tanh(result)], [draw_tanh(result)], {"paths": result}, numbers)


TANH = experiment("tanh", tanh_grids, conclude_tanh)
