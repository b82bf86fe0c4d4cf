"""Question d: test error beside training error, for the networks of claim 3."""

import numpy as np
import xarray as xr
from scipy import stats

from basinscope.reporting.style import MUTED, legend, new_figure
from basinscope.studies.claims import Claim, above, below, over_seeds
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.runs import Store
from basinscope.studies.shortcuts import drawing, trainability
from basinscope.studies.shortcuts.settings import Settings

MARKERS = {"linear": "s", "ReLU": "o"}


def rank_correlation(seed: xr.Dataset) -> float:
    """Of test with training error, without the networks that failed: they would inflate it."""
    learned = (seed.error < 0.5).values
    train, test = seed.error.values[learned], seed.test_error.values[learned]
    if min(len(set(train)), len(set(test))) < 3:
        return np.nan
    return float(stats.spearmanr(train, test).statistic)


def judge(result: xr.Dataset) -> Claim:
    correlations = [rank_correlation(result.sel(seed=seed)) for seed in result.seed]
    shortcut = result.sel(family="2-shortcut").isel(depth=-1)
    gain = shortcut.sel(kind="ReLU", drop=True) - shortcut.sel(kind="linear", drop=True)
    return Claim(
        "d",
        "Lower training error brings lower test error.",
        [
            above("Rank correlation among networks that learn", over_seeds(correlations), 0.5),
            below(
                "Test error of the deepest 2-shortcuts, ReLU less linear",
                over_seeds(gain.test_error),
                0,
            ).unless(not gain.error.mean() < 0, "its training error is not lower"),
        ],
    )


def draw(result: xr.Dataset) -> Plot:
    figure, (scatter, depth) = new_figure(1, 2)
    for name in trainability.FAMILIES:
        colour = drawing.FAMILY_COLOURS[name]
        for kind, marker in MARKERS.items():
            each = result.sel(family=name, kind=kind)
            label = f"{name}, {kind}"
            scatter.scatter(each.error, each.test_error, 14, colour, marker=marker, label=label)
        relu = result.sel(family=name, kind="ReLU")
        drawing.curve(depth, relu.test_error, f"{name}, test", colour)
        drawing.curve(depth, relu.error, f"{name}, training", colour, linestyle=":", marker="")
    scatter.axline((0, 0), slope=1, color=MUTED, linewidth=1)
    scatter.set(xlabel="training error", ylabel="test error")
    depth.set(ylabel="error with ReLU", ylim=(0, 1))
    drawing.depth_axis(depth, result.depth)
    for axes in (scatter, depth):
        legend(axes, fontsize=8.5, columnspacing=0.6, handletextpad=0.3, handlelength=1.2)
    reading = "The height above the diagonal is what fitting the training images did not buy."
    return drawing.finished("errors", "Test error against training error", figure, reading)


def conclude(settings: Settings, store: Store) -> Outcome:
    result = trainability.results(settings, store)[["error", "test_error", "loss", "test_loss"]]
    numbers = drawing.tables(result, "error", "test_error")
    return Outcome([judge(result)], [draw(result)], {"errors": result}, numbers)


EXPERIMENT = Experiment("generalisation", trainability.runs, conclude)
