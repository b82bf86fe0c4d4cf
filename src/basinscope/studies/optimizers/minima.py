"""Claims 1 to 4 and question c: do optimizers reach different minima, on each kind of network?"""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import xarray as xr

import basinscope as bs
from basinscope.reporting import style
from basinscope.studies import drawing
from basinscope.studies.claims import Check, Claim, above, below, over_seeds, ratio_over_seeds
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.grids import Grid, Results, experiment, geometric_mean, tables
from basinscope.studies.optimizers import measuring
from basinscope.studies.optimizers.comparing import (
    Comparison,
    alike_check,
    barrier_check,
    if_converged,
    passed,
    seed_to_seed,
)
from basinscope.studies.optimizers.settings import Rules, Settings
from basinscope.studies.optimizers.training import trained
from basinscope.studies.runs import Run, Store


def _lines(comparison: Comparison) -> dict[str, Grid]:
    """The paper does not say what happens to batch norm between two points, so both ways."""
    if not measuring.has_batchnorm(comparison.family.task):
        return {"": comparison.lines()}
    kept = comparison.lines("keep")
    return {", batch norm recomputed": comparison.lines(), ", batch norm interpolated": kept}


def _profiles(comparison: Comparison) -> Grid:
    return comparison.each(
        partial(measuring.profile, settings=comparison.settings), measuring.widths
    )


def _pictures(comparison: Comparison) -> dict[str, measuring.LossSurface]:
    """With fewer than four optimizers, the second seed's ends fill the bilinear corners."""
    family, how = comparison.family, comparison.settings.measuring
    order = sorted(comparison.optimizers, key=lambda base: base not in ("sgd", "adam"))
    ends = [trained(family, base, seed) for seed in (1, 2) for base in order]
    return {
        name: measuring.LossSurface(tuple(ends[:count]), how.picture_points, how.examples)
        for name, count in (("barycentric", 2), ("bilinear", 4))
    }


def runs(name: str, settings: Settings) -> list[Run]:
    comparison = Comparison(getattr(settings, name), settings)
    grids = [*_lines(comparison).values(), comparison.distances(), _profiles(comparison)]
    return [*(run for grid in grids for run in grid), *_pictures(comparison).values()]


def _distance_check(net: str, distances: xr.Dataset, rules: Rules) -> Check:
    closest = over_seeds(distances.distance.min("pair", skipna=False))
    return above(
        f"{net}: functional distance of the closest pair", closest, rules.functional_distance
    )


def functions_claim(net: str, distances: xr.Dataset, ends: xr.Dataset, rules: Rules) -> Claim:
    closest = distances.min("pair", skipna=False)
    error = ends.test_error.mean("optimizer", skipna=False)
    checks = [
        _distance_check(net, distances, rules),
        above(
            f"{net}: disagreement of the closest pair over the test error",
            over_seeds(closest.disagreement / error),
            rules.disagreement_to_error,
        ),
    ]
    return Claim("2", "The minima differ as functions too.", checks)


def accuracy_claim(net: str, ends: xr.Dataset, rules: Rules) -> Claim:
    accuracy = 1 - ends.train_error
    others = accuracy.drop_sel(optimizer="sgd").min("optimizer", skipna=False)
    checks = [
        below(
            f"{net}: SGD's training accuracy less the lowest of the others",
            # Equal counts, summed over batches, differ by rounding; that must stay a tie.
            # Adding 0 keeps it from printing as -0.
            over_seeds((accuracy.sel(optimizer="sgd") - others).round(7) + 0),
            0,
        ),
        alike_check(
            f"{net}: test accuracy, best optimizer less worst",
            ends.test_error,
            rules.accuracy_alike,
        ),
    ]
    return Claim("3", "SGD has the lowest training accuracy; held-out accuracy is alike.", checks)


def width_claim(net: str, width: xr.DataArray) -> Claim:
    others = geometric_mean(width.drop_sel(optimizer="adam"), "optimizer")
    logarithm = width.copy(data=np.log(width.where(width > 0).values))
    rows = logarithm.transpose("optimizer", "seed").values
    between = np.mean([abs(a - b) for a, b in combinations(rows, 2)], axis=0)
    within = seed_to_seed(logarithm).mean("optimizer", skipna=False)
    checks = [
        above(
            f"{net}: width of Adam's basin over the others'",
            ratio_over_seeds(width.sel(optimizer="adam") / others),
            1,
        ),
        above(
            f"{net}: spread of log width between optimizers over that between seeds",
            ratio_over_seeds(between / within),
            1,
        ),
    ]
    statement = "Basin profiles are alike across seeds and differ by optimizer; Adam's are wider."
    return Claim("4", statement, checks)


def _overview(net: str, found: dict[str, xr.Dataset], profiles: Grid, store: Store) -> Plot:
    figure, axes = style.new_figure(2, 2, size=(11, 8.5))
    (training, paths), (basins, functions) = axes
    drawing.curves(training, found["ends"].loss, "optimizer")
    training.set(xlabel="epoch", ylabel="training loss")
    drawing.log_axis(training, "y")
    style.legend(training)
    drawing.curves(paths, found["lines"].loss, "pair")
    paths.set(xlabel="α, from the first optimizer's end to the second's", ylabel="training loss")
    style.legend(paths, fontsize=8)
    seeds = len(profiles.axes["seed"])
    for number, result in enumerate(map(store.result, profiles)):
        if "loss" in result:
            colour = style.COLOURS[number // seeds]
            basins.plot(result.distance, style.finite(result.loss), color=colour, alpha=0.7)
    basins.set(xlabel="distance from the end toward the initial point", ylabel="training loss")
    pairs = drawing.rows_of(found["distances"].disagreement, "pair")
    drawing.dots(functions, pairs, "share of test predictions that differ")
    reading = (
        "Top: training, and the loss between each pair of ends; bands span the seeds. Bottom: "
        "each basin's profile, coloured as in training, and how the ends differ as functions."
    )
    return Plot("minima", f"{net}: where the optimizers end", figure, reading)


def _drawn(comparison: Comparison, net: str, store: Store) -> dict[str, tuple[xr.Dataset, Plot]]:
    drawn = {}
    for name, picture in _pictures(comparison).items():
        result = store.result(picture)
        if "loss" not in result:
            continue
        names = [
            drawing.label_of(run.method.base) + (f", seed {run.seed}" if run.seed > 1 else "")
            for run in picture.runs
        ]
        result = result.assign_coords(anchor=names if name == "bilinear" else ["start", *names])
        reading = "Training loss on the surface through the named points, batch norm recomputed."
        drawn[name] = result, Plot(name, f"{net}: {name} picture", bs.plot(result), reading)
    return drawn


def conclude(name: str, settings: Settings, store: Store) -> Outcome:
    family, net, rules = getattr(settings, name), name.upper(), settings.rules
    comparison = Comparison(family, settings)
    lines = {how: grid.results(store) for how, grid in _lines(comparison).items()}
    profiles = _profiles(comparison)
    found = {
        "ends": comparison.each().results(store),
        "lines": next(iter(lines.values())),
        "distances": comparison.distances().results(store),
        "widths": profiles.results(store),
    }
    ends, converged = found["ends"], passed(found["ends"], family)
    barriers = [barrier_check(f"{net}: lowest barrier{how}", v, rules) for how, v in lines.items()]
    claims = [
        Claim("1", "Each pair of optimizers ends with a barrier between them.", barriers),
        functions_claim(net, found["distances"], ends, rules),
        accuracy_claim(net, ends, rules),
        width_claim(net, found["widths"].width),
    ]
    scalars = {**ends[["rate", "train_loss", "train_error", "test_error"]], "converged": converged}
    scalars |= {**found["distances"], **found["widths"]}
    scalars |= {f"barrier{how}": each.barrier for how, each in lines.items()}
    drawn = _drawn(comparison, net, store)
    return Outcome(
        [replace(claim, checks=if_converged([*claim.checks], converged)) for claim in claims],
        [_overview(net, found, profiles, store), *(plot for _, plot in drawn.values())],
        found | {name: result for name, (result, _) in drawn.items()},
        tables(scalars),
    )


NETS = [Experiment(n, partial(runs, n), partial(conclude, n)) for n in ("nin", "vgg", "lstm")]

_TASKS = ("regression", "transformer")


def _other_tasks(settings: Settings) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    for name in _TASKS:
        each = Comparison(getattr(settings, name), settings)
        grids |= {
            name: each.each(),
            f"{name} lines": each.lines(),
            f"{name} distances": each.distances(),
        }
    return grids


def _other_tasks_plot(pairs: Results, ends: Results) -> Plot:
    figure, axes = style.new_figure(len(pairs), 2, size=(10, 7.5))
    for (training, paths), name in zip(axes, pairs, strict=True):
        drawing.curves(training, ends[name].loss, "optimizer")
        training.set(xlabel="epoch", ylabel=f"{name}: training loss")
        drawing.log_axis(training, "y")
        drawing.curves(paths, pairs[name].loss, "pair")
        paths.set(
            xlabel="α, from the first optimizer's end to the second's", ylabel="training loss"
        )
        style.legend(training)
        style.legend(paths)
    reading = "Training, and the loss between each pair of ends; bands span the seeds."
    return Plot("other-tasks", "A regression and a transformer", figure, reading)


def conclude_other_tasks(settings: Settings, found: Results) -> Outcome:
    checks, pairs, numbers = [], {}, {}
    for name in _TASKS:
        pairs[name] = found[f"{name} lines"].merge(found[f"{name} distances"])
        converged = passed(found[name], getattr(settings, name))
        net, rules = name.capitalize(), settings.rules
        barrier = barrier_check(f"{net}: lowest barrier", pairs[name], rules)
        checks += if_converged([barrier, _distance_check(net, pairs[name], rules)], converged)
        scalars = {**found[name], **pairs[name], "converged": converged}
        numbers[name] = tables(
            scalars, "barrier", "distance", "converged", "rate", "train_loss", "test_loss"
        )
    statement = "Optimizers reach different minima in a regression and in a transformer too."
    return Outcome(
        [Claim("c", statement, checks)], [_other_tasks_plot(pairs, found)], pairs, numbers
    )


OTHER_TASKS = experiment("other-tasks", _other_tasks, conclude_other_tasks)
