"""Claims 6 and 7: what changes without batch norm, from the usual start and from absurd ones."""

from dataclasses import replace

import xarray as xr

from basinscope.reporting import style
from basinscope.studies import drawing
from basinscope.studies.claims import Check, Claim, above, below, over_seeds, ratio_over_seeds
from basinscope.studies.definition import Outcome, Plot
from basinscope.studies.grids import Grid, Results, experiment, stacked, tables
from basinscope.studies.optimizers.comparing import Comparison, seed_to_seed
from basinscope.studies.optimizers.settings import Family, Settings
from basinscope.studies.optimizers.training import Training, trained


def _families(settings: Settings) -> dict[str, Family]:
    """NIN with batch norm, at the rates of the other claims, and without it."""
    nin, factor = settings.nin, settings.rates_without_batchnorm
    task = replace(nin.task, epochs=settings.batchnorm_epochs or nin.task.epochs)
    present, absent = (replace(task, net=replace(task.net, batchnorm=b)) for b in (True, False))
    lower = {base: tuple(factor * rate for rate in rates) for base, rates in nin.rates.items()}
    return {
        "with": replace(nin, task=present, tuning_epochs=nin.tuning_epochs or nin.task.epochs),
        "without": replace(nin, task=absent, rates=lower),
    }


def _learned(ends: xr.Dataset, settings: Settings) -> xr.DataArray:
    """As in the paper, a run need not converge. But it must have left the plateau."""
    return ends.train_loss <= settings.rules.trained_loss * ends.initial_loss


def _comparisons(settings: Settings) -> dict[str, Comparison]:
    families = _families(settings)
    if epochs := settings.epochs_without_batchnorm:
        absent = families["without"]
        families["without"] = replace(absent, task=replace(absent.task, epochs=epochs))
    return {name: Comparison(f, settings, settings.contrasted) for name, f in families.items()}


def _grids(settings: Settings) -> dict[str, Grid]:
    both = _comparisons(settings).items()
    ends = {f"ends {name}": each.each() for name, each in both}
    return ends | {f"lines {name}": each.lines() for name, each in both}


def shape_of(lines: xr.Dataset) -> xr.Dataset:
    """A barrier's breadth and bumpiness, neither of which depends on its height.

    Breadth is its area over its height. Bumpiness is how much the slope changes in all, over how
    much it must change to rise to that height in the middle and fall again: 1 for a tent.
    """
    start, end = (lines.loss.isel(alpha=index, drop=True) for index in (0, -1))
    excess = lines.loss - (start + lines.alpha * (end - start))
    height = excess.max("alpha", skipna=False)
    bending = abs(excess.diff("alpha", n=2)).sum("alpha", skipna=False) * (lines.sizes["alpha"] - 1)
    breadth = excess.clip(min=0).integrate("alpha") / height
    return xr.Dataset({"breadth": breadth, "bumpiness": bending / (4 * height)})


def _plot(ends: xr.Dataset, lines: xr.Dataset) -> Plot:
    figure, (paths, errors) = style.new_figure(1, 2)
    named = {"batchnorm": [f"{name} batch norm" for name in lines.batchnorm.values]}
    drawing.curves(paths, lines.loss.isel(pair=0).assign_coords(named), "batchnorm")
    paths.set(xlabel=f"α, {drawing.label_of(lines.pair.values[0])}", ylabel="training loss")
    style.legend(paths)
    groups = {
        f"{drawing.label_of(base)}, {name}": ends.test_error.sel(batchnorm=name, optimizer=base)
        for name in ends.batchnorm.values
        for base in ends.optimizer.values
    }
    drawing.dots(errors, groups, "test error, one dot an initial point")
    reading = "The barrier's shape, and how far the initial points' results scatter."
    return Plot("batchnorm", "With and without batch norm", figure, reading)


def conclude(settings: Settings, found: Results) -> Outcome:
    both = _comparisons(settings)
    ends = stacked({name: found[f"ends {name}"] for name in both}, "batchnorm")
    lines = stacked({name: found[f"lines {name}"] for name in both}, "batchnorm")
    measures = shape_of(lines).mean("pair", skipna=False)
    measures["scatter"] = seed_to_seed(ends.test_error).mean("optimizer", skipna=False)
    without, present = (measures.sel(batchnorm=name, drop=True) for name in ("without", "with"))
    ratio = without / present
    checks = [
        above(
            "Test error's change from one initial point to the next, without batch norm less with",
            over_seeds(without.scatter - present.scatter),
            0,
        ),
        above("Barrier's breadth, without over with", ratio_over_seeds(ratio.breadth), 1),
        above("Barrier's bumpiness, without over with", ratio_over_seeds(ratio.bumpiness), 1),
    ]
    learned = _learned(ends, settings)
    untrained = int((~learned).sum())
    reason = f"{untrained} of {learned.size} runs did not train"
    claim = Claim(
        "6",
        "Without batch norm, results depend more on the initial point, and barriers are wider "
        "and bumpier.",
        [check.unless(untrained > 0, reason) for check in checks],
    )
    scalars = {**measures, **ends[["rate", "train_loss", "test_error"]], "barrier": lines.barrier}
    return Outcome([claim], [_plot(ends, lines)], {"ends": ends, "lines": lines}, tables(scalars))


EXPERIMENT = experiment("batchnorm", _grids, conclude)


def from_each_start(
    settings: Settings, nets: tuple[str, ...] = ("with", "without")
) -> dict[str, Grid]:
    """Adam, whose steps stay bounded however large the gradient, at each net's usual rate."""
    starts = {"usual": None} | {"N({:g}, {:g})".format(*each): each for each in settings.bad_starts}

    def make(batchnorm: str, start: str, seed: int) -> Training:
        usual = trained(_families(settings)[batchnorm], "adam", seed)
        return replace(usual, weights_from=starts[start], stored=()) if starts[start] else usual

    return {"ends": Grid(make, batchnorm=nets, start=starts, seed=settings.seed_range)}


def plateau_check(ends: xr.Dataset, settings: Settings) -> Check:
    accuracy = 1 - ends.train_error.sel(batchnorm="without").drop_sel(start="usual")
    return below(
        "Highest training accuracy from a bad start, without batch norm",
        over_seeds(accuracy.max("start", skipna=False)),
        settings.rules.plateau_accuracy,
    )


def bad_starts_claim(ends: xr.Dataset, settings: Settings) -> Claim:
    bad, usual = ends.drop_sel(start="usual"), ends.sel(start="usual", batchnorm="with", drop=True)
    normalised, plateau = bad.sel(batchnorm="with"), settings.rules.plateau_accuracy
    quarter = ends.sizes["epoch"] // 4
    lag = (normalised.loss / usual.loss).isel(epoch=quarter).min("start", skipna=False)
    worse = (normalised.test_error - usual.test_error).min("start", skipna=False)
    checks = [
        plateau_check(ends, settings),
        above(
            "Lowest training accuracy from a bad start, with batch norm",
            over_seeds((1 - normalised.train_error).min("start", skipna=False)),
            plateau,
        ),
        above("Its loss a quarter of the way, over the usual start's", ratio_over_seeds(lag), 1),
        above("Its test error less the usual start's", over_seeds(worse), 0).unless(
            not _learned(usual, settings).all(), "the usual start did not train"
        ),
    ]
    statement = (
        "From a bad start, a net without batch norm stays on a plateau; with it, the net trains "
        "slowly to a worse result."
    )
    return Claim("7", statement, checks)


def bad_starts_plot(ends: xr.Dataset) -> Plot:
    figure, (axes,) = style.new_figure(1, ends.sizes["batchnorm"], squeeze=False)
    named = ends.loss.assign_coords(start=[name.replace("-", "−") for name in ends.start.values])
    for panel, name in zip(axes, ends.batchnorm.values, strict=True):
        drawing.curves(panel, named.sel(batchnorm=name), "start")
        panel.set(title=f"{name} batch norm", xlabel="epoch", ylabel="training loss")
        drawing.log_axis(panel, "y")
    drawing.shared_legend(axes[0])
    reading = "Adam from each distribution of initial weights; a loss of 2.3 is guessing."
    return Plot("bad-starts", "Training from bad initial weights", figure, reading)


def conclude_bad_starts(settings: Settings, found: Results) -> Outcome:
    ends = found["ends"]
    numbers = tables(ends, "train_loss", "train_error", "test_error")
    return Outcome([bad_starts_claim(ends, settings)], [bad_starts_plot(ends)], found, numbers)


BAD_STARTS = experiment("bad-starts", from_each_start, conclude_bad_starts)
