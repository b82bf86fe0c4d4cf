"""Question e: are the end points minima, and would another batch order alone part them?"""

from dataclasses import replace

import numpy as np
import xarray as xr

from basinscope.reporting import style
from basinscope.studies.claims import Claim, above, below, over_seeds, ratio_over_seeds
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.optimizers import drawing
from basinscope.studies.optimizers.comparing import (
    Comparison,
    curvature,
    if_converged,
    in_thresholds,
    line,
    passed,
)
from basinscope.studies.optimizers.grids import Grid, geometric_mean, table
from basinscope.studies.optimizers.settings import Settings
from basinscope.studies.optimizers.training import Training
from basinscope.studies.runs import Run, Store


def _reordered(run: Training) -> Training:
    return replace(run, order_seed=run.seed, stored=())


def _grids(settings: Settings) -> dict[str, Grid]:
    everyone = Comparison(settings.nin, settings)
    contrasted = Comparison(settings.nin, settings, settings.contrasted)
    return {
        "curvature": everyone.each(lambda run: curvature(run, "both", settings)),
        "reordered": contrasted.each(_reordered),
        "order": contrasted.each(lambda run: line(run, _reordered(run), settings)),
        "optimizer": contrasted.lines(),
    }


def runs(settings: Settings) -> list[Run]:
    return [run for grid in _grids(settings).values() for run in grid]


def _plot(found: dict[str, xr.Dataset]) -> Plot:
    figure, axes = style.new_figure(2, 2, size=(10, 7))
    *ends, paths = axes.flat
    labels = {
        "gradient_norm": "norm of the gradient",
        "largest": "largest eigenvalue",
        "smallest": "smallest eigenvalue",
    }
    for panel, (name, label) in zip(ends, labels.items(), strict=True):
        drawing.dots(panel, drawing.rows_of(found["curvature"][name], "optimizer"), label)
    order = found["order"].loss.rename(optimizer="pair")
    order["pair"] = [f"{drawing.label_of(name)}, two orders" for name in order.pair.values]
    drawing.curves(paths, xr.concat([found["optimizer"].loss, order], "pair"), "alpha", "pair")
    paths.set(xlabel="α", ylabel="training loss")
    style.legend(paths, ncols=2)
    reading = (
        "A minimum has no gradient and no negative eigenvalue. Lower right: the barrier between "
        "optimizers, beside that between two batch orders of one optimizer."
    )
    return Plot("end-points", "The end points, and the batch-order control", figure, reading)


def conclude(settings: Settings, store: Store) -> Outcome:
    found = {name: grid.results(store) for name, grid in _grids(settings).items()}
    ends, rules = found["curvature"], settings.rules
    relative = ends.smallest / np.maximum(abs(ends.largest), abs(ends.smallest))
    share = geometric_mean(in_thresholds(found["order"], rules), "optimizer") / geometric_mean(
        in_thresholds(found["optimizer"], rules), "pair"
    )
    saddle = above(
        "Smallest eigenvalue over the largest in size, at the worst end point",
        over_seeds(relative.min("optimizer", skipna=False)),
        -rules.negative_curvature,
    )
    checks = [
        below(
            "Barrier from batch order alone over that between optimizers",
            ratio_over_seeds(share),
            rules.order_share,
        ),
        # Lanczos approaches from inside the spectrum: stopping early can only hide a saddle.
        saddle.unless(
            saddle.verdict == "reproduced" and not ends.resolved.all(),
            "some eigenvalues were not resolved",
        ),
    ]
    everyone = Comparison(settings.nin, settings).passed(store)
    claim = Claim(
        "e",
        "The end points are minima, and the optimizer, not the batch order, makes the barrier.",
        if_converged(checks, everyone, passed(found["reordered"], settings.nin)),
    )
    barriers = {f"barrier_by_{name}": found[name].barrier for name in ("order", "optimizer")}
    scalars = [*ends.items(), *barriers.items()]
    numbers = {str(name): table(1.0 * values, over_seeds) for name, values in scalars}
    return Outcome([claim], [_plot(found)], found, numbers)


EXPERIMENT = Experiment("end-points", runs, conclude)
