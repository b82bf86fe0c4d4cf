"""Exact Hessian spectra, at the start and along training."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from basinscope.curvature.spectra import spectrum
from basinscope.linalg.distribution import exact_condition
from basinscope.models import ShortcutNet, ZeroExpansion, half_squared_error
from basinscope.objective.objective import Objective
from basinscope.runtime.progress import track
from basinscope.studies.grids import Grid, Results, on_axes
from basinscope.studies.runs import Run, Store
from basinscope.studies.shortcuts.batched_descent import BatchedDescent, outputs
from basinscope.studies.shortcuts.data import WIDTH
from basinscope.studies.shortcuts.networks import Net, family
from basinscope.studies.shortcuts.settings import Settings, Setup
from basinscope.studies.shortcuts.sweeps import RateSweep, best_rate, epoch_seconds

# Beyond this, the 10th percentile is rounding error even in float64.
CONDITION_CAP = 1e12
# At the optimum all but 100 eigenvalues vanish in any linear network, so stop this far above it.
CLOSEST = 1e-3


@dataclass(frozen=True)
class InitialSpectrum(Run, stored_as="Start"):
    """The spectrum at the initial weights of one seed."""

    setup: Setup
    net: Net
    seed: int = 0

    def seconds(self) -> float:
        return spectrum_seconds(self.setup, self.net)

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        return spectrum_at(self.setup, self.net, self.net.starts(self.seed + 1)[-1])


@dataclass(frozen=True)
class Training(Run, stored_as="Training"):
    """Every seed's loss and gradient at each epoch, and its weights at some snapshots.

    The rate is the lowest of the best rates of `sweeps`. The snapshots are evenly spaced in log
    epoch, and with `follow_loss` in log loss too: most of the fall takes only a few epochs.
    """

    net: Net
    sweeps: tuple[RateSweep, ...]
    snapshots: int
    follow_loss: bool = False

    @property
    def setup(self) -> Setup:
        """That of the sweeps."""
        return self.sweeps[0].setup

    def _chosen_epochs(self, excess: np.ndarray) -> list[int]:
        clock = np.log1p(np.arange(len(excess)))
        if self.follow_loss:
            lowest = np.fmin.accumulate(np.median(excess, axis=1)).clip(CLOSEST)
            clock += np.log(lowest[0] / lowest)
        marks = np.linspace(0, clock[-1], self.snapshots + 1)
        return np.unique(np.searchsorted(clock, marks)).tolist()

    def seconds(self) -> float:
        return (
            2 * self.setup.epochs * epoch_seconds(self.net, self.setup.examples, self.setup.seeds)
        )

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        setup = self.setup
        rate = min(best_rate(store.result(sweep)) for sweep in self.sweeps)
        problem, offset = self.net.problem(setup)
        problem = problem.to(setup.device, torch.float64)
        starts = self.net.starts(setup.seeds).to(problem.inputs)
        descent = BatchedDescent(
            self.net.build(), starts, starts.new_full([setup.seeds], rate), problem
        )
        loss, gradient, weights = [], [], []
        for _ in range(setup.epochs + 1):
            loss.append(descent.loss + offset)
            gradient.append(descent.gradient_norm)
            weights.append(descent.weights)
            descent.step()
        kept = self._chosen_epochs(torch.stack(loss).cpu().numpy() - offset)
        weights = [weights[epoch] for epoch in kept]
        return xr.Dataset(
            {
                "loss": (("epoch", "seed"), torch.stack(loss).cpu().numpy()),
                "gradient_norm": (("epoch", "seed"), torch.stack(gradient).cpu().numpy()),
                "weights": (("snapshot", "seed", "weight"), torch.stack(weights).cpu().numpy()),
                "rate": rate,
            },
            coords={"epoch": range(setup.epochs + 1), "snapshot": kept, "seed": range(setup.seeds)},
        )


@dataclass(frozen=True)
class SpectraInTraining(Run, stored_as="Along"):
    """The spectrum at each snapshot of one seed's training."""

    training: Training
    seed: int

    def seconds(self) -> float:
        return self.training.snapshots * spectrum_seconds(self.training.setup, self.training.net)

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        setup, net = self.training.setup, self.training.net
        weights = store.result(self.training).weights.sel(seed=self.seed)
        epochs = weights.snapshot.values.tolist()
        points = (
            torch.from_numpy(weights.sel(snapshot=e).values) for e in track(epochs, "spectra")
        )
        return on_axes([spectrum_at(setup, net, point) for point in points], snapshot=epochs)


def initial_spectra(make: Callable[..., InitialSpectrum], **axes: Iterable[Any]) -> Grid:
    """Their summaries alone, since the number of eigenvalues grows with depth."""
    return Grid(make, lambda result: result.drop_vars("eigenvalue"), **axes)


def at_start(settings: Settings, families: Iterable[str]) -> Grid:
    """The spectra of dense linear networks, on (family, depth, seed)."""

    def make(name: str, depth: int, seed: int) -> InitialSpectrum:
        return InitialSpectrum(settings.setup, family(name, depth, settings.scale), seed)

    return initial_spectra(
        make, family=families, depth=settings.depths, seed=range(settings.setup.seeds)
    )


def followed(name: str, training: Training) -> dict[str, Grid]:
    """A training's curves and weights, and its spectra: `with_spectra` puts them together."""
    spectra = Grid(partial(SpectraInTraining, training), seed=range(training.setup.seeds))
    return {name: Grid(lambda: training), f"{name} spectra": spectra}


def with_spectra(name: str, found: Results) -> xr.Dataset:
    return xr.merge([found[name], found[f"{name} spectra"]], join="exact", compat="equals")


def theorem(setup: Setup, network: nn.Module | None = None) -> np.ndarray:
    """Theorem 1's eigenvalues, by default for one linear 2-shortcut unit."""
    problem, network = setup.problem(), cast(ShortcutNet, network or ShortcutNet(WIDTH, 1, 2))
    return ZeroExpansion(network, problem.inputs, problem.targets).eigenvalues().numpy()


def spectrum_at(setup: Setup, net: Net, weights: Tensor) -> xr.Dataset:
    """`eigenvalue(mode)`, `largest`, `index`, and `condition`, capped to keep it finite."""
    if not weights.isfinite().all():
        nothing = dict.fromkeys(["largest", "index", "condition"], np.nan)
        return xr.Dataset({"eigenvalue": ("mode", np.full(len(weights), np.nan)), **nothing})
    problem = net.problem(setup)[0]
    model = net.build().double()
    nn.utils.vector_to_parameters(weights.double(), model.parameters())
    objective = Objective(
        model,
        half_squared_error,
        (problem.inputs, problem.targets),
        forward=_forward,
        batchnorm="batch" if net.batchnorm else "keep",
        batch_size=len(problem.inputs),
        device=setup.device,
    )
    result = spectrum(objective)
    eigenvalues = result.eigenvalue.values
    return xr.Dataset(
        {
            "eigenvalue": ("mode", eigenvalues),
            "largest": np.abs(eigenvalues).max(),
            "index": float(result["index"]),
            "condition": capped_condition(eigenvalues),
        }
    )


def capped_condition(eigenvalues: np.ndarray) -> float:
    """The largest |λ| over the 10th percentile of |λ|, or CONDITION_CAP if that is less."""
    return min(exact_condition(eigenvalues, 1 / CONDITION_CAP), CONDITION_CAP)


def spectrum_seconds(setup: Setup, net: Net) -> float:
    """One product for each weight, and then the dense eigenvalues."""
    size = net.depth * (81 if net.pool else 100)
    product = 3 * (epoch_seconds(net, setup.examples, 1) - epoch_seconds(net, setup.examples, 0))
    return 0.1 + 2 * size * product + 9e-11 * size**3


def _forward(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    weights = torch.cat([parameter.flatten() for parameter in model.parameters()])
    return outputs(model, weights[None], batch[0])[0], batch[1]
