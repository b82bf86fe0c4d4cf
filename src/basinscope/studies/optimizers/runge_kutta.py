"""Claim 8 and question a: which Runge-Kutta methods improve on their base, and why Adam's fail."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import xarray as xr

from basinscope.reporting import style
from basinscope.studies import drawing
from basinscope.studies.claims import Check, Claim, above, below, over_seeds, ratio_over_seeds
from basinscope.studies.definition import Outcome, Plot
from basinscope.studies.grids import Grid, Results, experiment, geometric_mean, stacked, table
from basinscope.studies.optimizers.probe_sweeps import ProbeSweep
from basinscope.studies.optimizers.settings import Bases, Rules, Settings
from basinscope.studies.optimizers.tasks import Base, Method
from basinscope.studies.optimizers.training import Training, trained

_BASES: Bases = ("sgd", "adam")
_VARIANTS = {
    "plain": "plain",
    "gradient": "Heun, gradient probe",
    "update": "Heun, update probe",
    "controlled": "Heun with step size control",
}


def at_equal_gradients(settings: Settings, bases: Bases = _BASES) -> dict[str, Grid]:
    """The plain runs, and those with twice the rate for half the epochs."""
    family, seeds = settings.nin, settings.seed_range
    half = replace(family.task, epochs=max(1, family.task.epochs // 2))

    def augmented(base: Base, tableau: str, seed: int) -> Training:
        rate = trained(family, base, seed).rate
        return Training(half, Method(base, tableau), rate, seed, rate_factor=2.0)

    return {
        "plain": Grid(partial(trained, family), base=bases, seed=seeds),
        "augmented": Grid(
            augmented, base=bases, tableau=dict.fromkeys(settings.tableaus), seed=seeds
        ),
    }


def _check(ratio: xr.DataArray, base: str, tableau: str, rules: Rules) -> Check:
    what = f"Final training loss of {tableau} over plain {drawing.label_of(base)}'s"
    estimate = ratio_over_seeds(ratio.sel(base=base, tableau=tableau))
    if base == "adam":
        return above(what, estimate, 1)
    return (
        above(what, estimate, rules.no_gain) if tableau == "midpoint" else below(what, estimate, 1)
    )


def _plot(plain: xr.Dataset, augmented: xr.Dataset) -> Plot:
    figure, (axes,) = style.new_figure(1, plain.sizes["base"], sharey=True, squeeze=False)
    spent = augmented.loss.assign_coords(epoch=2 * augmented.epoch)
    for panel, base in zip(axes, plain.base.values, strict=True):
        drawing.curves(panel, spent.sel(base=base), "tableau")
        alone = plain.loss.sel(base=base).median("seed")
        panel.plot(alone.epoch, alone, color=style.INK, label="plain")
        panel.set(title=drawing.label_of(base), xlabel="gradients, in epochs")
    axes[0].set_ylabel("training loss")
    drawing.log_axis(axes[0], "y")
    drawing.shared_legend(axes[0])
    reading = "A method helps where its curve lies below the plain optimizer's."
    return Plot("runge-kutta", "Runge-Kutta methods at twice the rate", figure, reading)


def conclude(settings: Settings, found: Results) -> Outcome:
    plain, augmented = found.values()
    ratio = augmented.train_loss / plain.train_loss
    tableaus = sorted(ratio.tableau.values, key=lambda name: name != "heun")
    cases = product(plain.base.values, tableaus)
    claim = Claim(
        "8",
        "Heun and Ralston improve on SGD, midpoint does not; plain Adam beats Adam with any.",
        [_check(ratio, base, tableau, settings.rules) for base, tableau in cases],
    )
    numbers = {
        "train_loss_over_plain": table(ratio, ratio_over_seeds),
        "test_error_less_plain": table(augmented.test_error - plain.test_error),
    }
    return Outcome([claim], [_plot(plain, augmented)], found, numbers)


EXPERIMENT = experiment("runge-kutta", at_equal_gradients, conclude)


def sweeps(settings: Settings) -> dict[str, Grid]:
    probes, seeds = settings.probes, settings.seed_range
    epochs = dict(zip(probes.batch_sizes, probes.epochs, strict=True))

    def sweep(base: Base, batch: int, seed: int) -> ProbeSweep:
        task = replace(probes.task, batch_size=batch, epochs=epochs[batch])
        rates = tuple(sorted(set(probes.rates[base])))
        return ProbeSweep(task, base, rates, probes.tolerance, seed)

    return {base: Grid(partial(sweep, base), batch=epochs, seed=seeds) for base in probes.bases}


def at_share(curves: xr.Dataset, share: xr.DataArray) -> xr.Dataset:
    """Each run after that share of its steps, linear between the marks."""
    position = share.fillna(1) * (curves.sizes["mark"] - 1)
    lower = position.astype(int).clip(max=curves.sizes["mark"] - 2)
    before, after = (curves.drop_vars("mark").isel(mark=lower + k) for k in (0, 1))
    return before + (position - lower) * (after - before)


def best(ends: xr.Dataset) -> xr.Dataset:
    """Each seed at the rate with the lowest validation loss."""
    chosen = ends.validation_loss.fillna(np.inf).argmin("rate")
    return ends.isel(rate=chosen).reset_coords("rate")


def compared(curves: xr.Dataset) -> xr.Dataset:
    """The variants of one base, each at its best rate, under both budgets."""
    ends = curves.isel(mark=-1, drop=True)
    # The same work at every rate, so the median sheds most of the machine's noise.
    seconds = ends.seconds.median("rate")
    equal_time = at_share(curves, seconds.min("variant") / seconds)
    result = stacked({"gradients": best(ends), "time": best(equal_time)}, "budget")
    along_best = curves.sel(rate=result.rate.sel(budget="gradients", drop=True)).drop_vars("rate")
    return result.assign(
        seconds=seconds,
        angle=along_best.angle.mean("mark"),
        probe_length=geometric_mean(along_best.probe_length.isel(mark=slice(1, None)), "mark"),
        useful_rates=_useful_rates(ends),
    )


def _useful_rates(ends: xr.Dataset) -> xr.DataArray:
    """How many rates end within 10% of the plain optimizer's best validation loss."""
    bar = 1.1 * ends.validation_loss.sel(variant="plain", drop=True).min("rate")
    return (ends.validation_loss <= bar).sum("rate")


def _over_plain(values: xr.DataArray) -> xr.DataArray:
    return (values / values.sel(variant="plain", drop=True)).drop_sel(variant="plain")


def probes_claim(results: xr.Dataset, settings: Settings) -> Claim:
    adam = results.sel(base="adam", budget="gradients")

    def update_over(other: str) -> xr.DataArray:
        ratio = adam.test_loss.sel(variant="update") / adam.test_loss.sel(variant=other)
        return geometric_mean(ratio, "batch")

    angle = adam.angle.sel(variant="gradient").mean("batch", skipna=False)
    return Claim(
        "a",
        "Runge-Kutta fails Adam because the probe looks the wrong way, and helps it once the "
        "probe follows the update.",
        [
            below(
                "Test loss of Heun-Adam with the update probe over plain Adam's, equal gradients",
                ratio_over_seeds(update_over("plain")),
                1,
            ),
            below(
                "Test loss of Heun-Adam with the update probe over that with the gradient probe",
                ratio_over_seeds(update_over("gradient")),
                1,
            ),
            above(
                "Degrees between the gradient probe and Adam's step",
                over_seeds(angle),
                settings.rules.probe_angle,
            ),
        ],
        note="Each figure is a mean over the batch sizes, at rates chosen on validation loss.",
    )


def _rates_plot(curves: Results) -> Plot:
    batches = next(iter(curves.values())).batch.values
    size = (3.3 * len(batches) + 1.5, 2.5 * len(curves) + 0.6)
    figure, axes = style.new_figure(len(curves), len(batches), squeeze=False, size=size)
    for row, (base, sweep) in zip(axes, curves.items(), strict=True):
        loss = sweep.train_loss.assign_coords(variant=list(_VARIANTS.values()))
        for panel, batch in zip(row, batches, strict=True):
            start = float(loss.isel(mark=0).max())
            ends = loss.isel(mark=-1).sel(batch=batch).fillna(np.inf).clip(max=1.1 * start)
            ends = ends.where(loss.isel(mark=0, drop=True).sel(batch=batch).notnull())  # If tried.
            drawing.curves(panel, ends, "variant", marker="o")
            drawing.log_axis(panel, "x")
            panel.set_title(f"{drawing.label_of(base)}, batch {batch}", fontsize=11)
        row[0].set_ylabel("training loss")
    for panel in axes[-1]:
        panel.set_xlabel("learning rate")
    drawing.shared_legend(axes[0, 0])
    reading = (
        "Training loss after equal numbers of gradients; bands span the seeds, and runs that "
        "diverged lie along the top. For plain SGD the two probes are the same method."
    )
    return Plot("rates", "Heun's method across learning rates", figure, reading)


def _probes_plot(results: xr.Dataset) -> Plot:
    figure, axes = style.new_figure(1, 3, size=(11, 4.4), sharey=True)
    both = results.sel(variant=["gradient", "update"])
    ratio = _over_plain(results.test_loss).sel(variant=both.variant)
    panels = {
        "test loss over plain, equal gradients": ratio.sel(budget="gradients"),
        "test loss over plain, equal time": ratio.sel(budget="time"),
        "degrees from probe to step": both.angle,
    }
    cases = [(base, batch) for base in results.base.values for batch in results.batch.values]
    for panel, (quantity, values) in zip(axes, panels.items(), strict=True):
        for number, variant in enumerate(both.variant.values):
            x = style.finite(values.sel(variant=variant).transpose("base", "batch", "seed"))
            y = np.arange(len(cases)).repeat(x.shape[-1]) + 0.3 * number - 0.15
            look = {"color": style.COLOURS[number + 1], "alpha": 0.7, "markersize": 5}
            panel.plot(x.ravel(), y, "o", label=_VARIANTS[variant], **look)
        panel.axvline(0 if values is panels["degrees from probe to step"] else 1, color=style.MUTED)
        panel.set_xlabel(quantity)
    names = [f"{drawing.label_of(base)}, batch {batch}" for base, batch in cases]
    axes[0].set_yticks(range(len(cases)), names)
    axes[0].invert_yaxis()
    drawing.shared_legend(axes[0])
    reading = "One dot a seed, each at its best rate; left of 1, Heun's method beats its base."
    return Plot("probes", "The two probes against the plain optimizer", figure, reading)


def conclude_probes(settings: Settings, curves: Results) -> Outcome:
    results = stacked({base: compared(each) for base, each in curves.items()}, "base")
    results = results.transpose("budget", "base", "batch", "variant", "seed")
    probed = results.sel(variant=["gradient", "update"])
    numbers = {
        "test_loss_over_plain": table(_over_plain(results.test_loss), ratio_over_seeds),
        "train_loss_over_plain": table(_over_plain(results.train_loss), ratio_over_seeds),
        "time_over_plain": table(_over_plain(results.seconds), ratio_over_seeds),
        "rate": table(results.rate.sel(budget="gradients"), ratio_over_seeds),
        "useful_rates": table(results.useful_rates),
        "angle": table(probed.angle),
        "probe_length_over_step": table(probed.probe_length, ratio_over_seeds),
    }
    plots = [_rates_plot(curves), _probes_plot(results)]
    return Outcome([probes_claim(results, settings)], plots, {"best": results, **curves}, numbers)


PROBES = experiment("probes", sweeps, conclude_probes)
