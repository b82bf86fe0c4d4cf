"""Question e: how long it takes to leave zero, against the size of the perturbation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xarray as xr

from basinscope.reporting.style import BLUE, GREEN, ORANGE, legend, new_figure
from basinscope.runtime.progress import track
from basinscope.studies import drawing
from basinscope.studies.claims import Claim, below, exactly, over_seeds, within
from basinscope.studies.definition import Outcome, Plot
from basinscope.studies.grids import Grid, Results, experiment, medians, on_axes
from basinscope.studies.runs import Run, Store
from basinscope.studies.shortcuts.batched_descent import BatchedDescent
from basinscope.studies.shortcuts.networks import Net, family
from basinscope.studies.shortcuts.settings import Escape, Settings, Setup
from basinscope.studies.shortcuts.spectra import theorem
from basinscope.studies.shortcuts.sweeps import (
    RateSweep,
    at_best_rate,
    epoch_seconds,
    landmarks,
    sweep,
)

COLOURS = {2: BLUE, 3: ORANGE, 4: GREEN}
ESCAPED = 0.9  # of the loss at zero
SMALL = 0.1  # the laws are limits for small scales, so larger ones are left out of the fits


@dataclass(frozen=True)
class EscapeTime(Run, stored_as="Departure"):
    """The steps until the loss has fallen by a tenth, on (scale, seed); NaN if it never does."""

    setup: Setup
    shortcut: int
    units: int
    rate: float
    steps: int
    scales: tuple[float, ...]

    @property
    def net(self) -> Net:
        """At the scale 1."""
        return Net(self.units * self.shortcut, self.shortcut, scale=1.0)

    def seconds(self) -> float:
        stuck = self.setup.seeds * len(self.scales) * (self.shortcut - 2) / 3
        epoch = epoch_seconds(self.net, self.setup.examples, stuck) if stuck > 0 else 0
        return self.steps * epoch + 1

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        problem, offset = self.net.problem(self.setup)
        problem = problem.to(self.setup.device, torch.float64)
        draws = self.net.starts(self.setup.seeds).to(problem.inputs)
        starts = torch.cat([scale * draws for scale in self.scales])
        descent = BatchedDescent(
            self.net.build(), starts, torch.full_like(starts[:, 0], self.rate), problem
        )
        goal = ESCAPED * (descent.loss + offset) - offset
        first_gradient = descent.gradient_norm
        # No gradient means no step, now or ever.
        descent.drop(first_gradient == 0)
        steps = torch.full_like(goal, torch.nan)
        for step in track(range(1, self.steps + 1), "steps"):
            if not descent.step():
                break
            escaped = descent.loss < goal
            steps[escaped] = step
            descent.drop(escaped)
        measured = zip(steps.tolist(), first_gradient.tolist(), strict=True)
        results = [xr.Dataset({"steps": count, "first_gradient": norm}) for count, norm in measured]
        return on_axes(results, scale=list(self.scales), seed=range(self.setup.seeds))


def grids(settings: Settings) -> dict[str, Grid]:
    own = settings.escape

    def escape_time(shortcut: int) -> EscapeTime:
        return EscapeTime(
            settings.setup, shortcut, own.units, own.rate, own.steps, (0.0, *own.scales)
        )

    def trained(scale: float) -> RateSweep:
        return sweep(settings, family("2-shortcut", settings.depths[-1], scale))

    return {
        "steps": Grid(escape_time, shortcut=COLOURS),
        "final": Grid(trained, at_best_rate, scale=own.trained_scales),
    }


def slopes(values: xr.DataArray) -> np.ndarray:
    """Each seed's slope against log(1/scale), over the small scales at which all seeds escaped."""
    values = values.where((values.scale > 0) & (values.scale <= SMALL)).dropna("scale")
    if values.scale.size < 3:
        return np.full(values.seed.size, np.nan)
    return np.polyfit(-np.log(values.scale.values), values.transpose("scale", "seed").values, 1)[0]


def steps_per_e_fold(setup: Setup, escape: Escape) -> float:
    """Theorem 1's prediction for n = 2: the weights grow by 1 + rate·|λ_min| a step."""
    return float(1 / np.log1p(-escape.rate * theorem(setup)[-1]))


def judge(result: xr.Dataset, predicted: float) -> Claim:
    logarithmic = over_seeds(slopes(result.steps.sel(shortcut=2)) / predicted)
    third, fourth = (over_seeds(slopes(result.steps.sel(shortcut=n).pipe(np.log))) for n in (3, 4))
    gradient = exactly(float(result.first_gradient.sel(scale=0).max()))
    return Claim(
        "e",
        "Training never leaves exactly zero. From a perturbation ε it takes log(1/ε) steps for"
        " n = 2, and ε^−(n−2) steps above.",
        [
            within("Exponent of steps against 1/ε, n = 3", third, 0.8, 1.2),
            within("Exponent of steps against 1/ε, n = 4", fourth, 1.6, 2.4),
            within("Steps per unit of log(1/ε) over Theorem 1's, n = 2", logarithmic, 0.8, 1.25),
            below("Gradient norm at exactly zero", gradient, 1e-15),
        ],
    )


def draw(result: xr.Dataset, final: xr.Dataset, depth: int) -> Plot:
    figure, (steps, loss) = new_figure(1, 2)
    for n, colour in COLOURS.items():
        drawing.curve(steps, result.steps.sel(shortcut=n).drop_sel(scale=0), f"n = {n}", colour)
    steps.set(yscale="log", ylabel="steps to lower the loss by 10%")
    drawing.curve(loss, final.loss, f"n = 2, {depth} layers", BLUE)
    drawing.reference_lines(loss, landmarks(final))
    loss.set(ylabel="final training loss")
    for axes in (steps, loss):
        axes.set(xscale="log", xlabel="ε, as a multiple of Xavier's scale")
        legend(axes, ncols=2)
    reading = "A curve ends where a seed never escaped, or diverged; at ε = 0 none ever moves."
    return drawing.finished("escape", "Leaving zero", figure, reading)


def conclude(settings: Settings, found: Results) -> Outcome:
    result, final = found.values()
    predicted = steps_per_e_fold(settings.setup, settings.escape)
    numbers = medians(result, "steps") | medians(final, "loss", "rate", "at_edge")
    return Outcome(
        [judge(result, predicted)],
        [draw(result, final, settings.depths[-1])],
        found,
        numbers | {"predicted_steps_per_e_fold": predicted},
    )


EXPERIMENT = experiment("escape", grids, conclude)
