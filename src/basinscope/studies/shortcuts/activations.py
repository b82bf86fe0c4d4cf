"""Question a: each activation in each position, and the standard residual blocks."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import xarray as xr

from basinscope.models.shortcut_net import ShortcutNet
from basinscope.models.shortcut_theorem import ZeroExpansion
from basinscope.reporting.style import BLUE, ORANGE, finite, legend, new_figure
from basinscope.studies.claims import Claim, below, exactly, over_seeds
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.runs import Run, Store
from basinscope.studies.shortcuts import drawing
from basinscope.studies.shortcuts.data import SILENT_LOSS
from basinscope.studies.shortcuts.networks import Net, family
from basinscope.studies.shortcuts.settings import Settings
from basinscope.studies.shortcuts.spectra import Start
from basinscope.studies.shortcuts.sweeps import Sweep, at_best_rate, joined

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


def sweep(settings: Settings, net: Net) -> Sweep:
    return Sweep(settings.setup, net, settings.activations.rates)


def at_zero(settings: Settings, net: Net) -> list[Start]:
    depths = settings.activations.spectrum_depths
    return [Start(settings.setup, replace(net.at_zero, depth=depth)) for depth in depths]


def runs(settings: Settings) -> list[Run]:
    nets = designs(settings).values()
    spectra = [run for net in nets for run in at_zero(settings, net)]
    return [*(sweep(settings, net) for net in nets), *spectra]


def theorem_error(store: Store, run: Start) -> float:
    """The largest difference between a measured eigenvalue and Theorem 1's; NaN if not covered."""
    model, problem = cast(ShortcutNet, run.net.build()), run.setup.problem()
    if ZeroExpansion.objections(model):
        return np.nan
    predicted = ZeroExpansion(model, problem.inputs, problem.targets).eigenvalues().numpy()
    return float(np.abs(store.result(run).eigenvalue.values - predicted).max())


def measured(settings: Settings, store: Store, net: Net) -> xr.Dataset:
    starts = at_zero(settings, net)
    spectra = {run.net.depth: store.result(run)[["condition", "largest"]] for run in starts}
    zero = joined("depth", spectra)
    return at_best_rate(store.result(sweep(settings, net))).assign(
        condition=zero.condition,
        largest=zero.largest,
        covered=float(not ZeroExpansion.objections(net.build())),
        theorem_error=theorem_error(store, starts[-1]),
    )


def judge(result: xr.Dataset) -> Claim:
    covered, block = result.covered == 1, result.design.isin(list(BLOCKS))
    groups = {
        "placements that the theorem covers": covered,
        "placements that it does not": ~covered & ~block,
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
    drawing.landmarks(axes, float(result.optimum.max()), horizontal=False)
    axes.set_yticks(rows, [label.replace("_", " ") for label in result.design.values])
    axes.set(xscale="log", xlabel="final training loss")
    axes.invert_yaxis()
    legend(axes, ncols=2)
    reading = "Each dot is a seed; those left of the dotted line have learned something."
    return drawing.finished("placements", "Where the activation stands", figure, reading)


def conclude(settings: Settings, store: Store) -> Outcome:
    nets = designs(settings)
    result = joined("design", {name: measured(settings, store, net) for name, net in nets.items()})
    numbers = drawing.tables(
        result, "loss", "test_error", "rate", "at_edge", "condition", "largest"
    )
    numbers["outside_the_theorem"] = {
        name: ZeroExpansion.objections(net.build()) for name, net in nets.items()
    }
    return Outcome([judge(result)], [draw(result)], {"designs": result}, numbers)


EXPERIMENT = Experiment("activations", runs, conclude)
