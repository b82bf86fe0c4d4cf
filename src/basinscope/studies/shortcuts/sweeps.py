"""Train a network under every seed at every rate, and choose the rate."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from basinscope.runtime.progress import track
from basinscope.studies.grids import Grid, on_axes
from basinscope.studies.rates import RateSearch, extended
from basinscope.studies.runs import Run, Store
from basinscope.studies.shortcuts.batched_descent import BatchedDescent, losses, outputs
from basinscope.studies.shortcuts.data import SILENT_LOSS, Problem, error_rate
from basinscope.studies.shortcuts.networks import Net, family
from basinscope.studies.shortcuts.settings import Settings, Setup

_BATCH_ENTRIES = 2**25  # of all layers' outputs at once; autograd keeps a few times as many
_TIE = 1e-6


@dataclass(frozen=True)
class RateSweep(RateSearch, Run, stored_as="Sweep"):
    """Final losses, errors and weight norms on (rate, seed); NaN where training diverged."""

    setup: Setup
    net: Net
    rates: tuple[float, ...]

    def seconds(self) -> float:
        count = self.setup.seeds * len(self.rates)
        return self.setup.epochs * epoch_seconds(self.net, self.setup.examples, 0.7 * count)

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        result = extended(self.rates, self._attempt, self.best_rates)
        return result.assign(optimum=self.setup.problem(maps=bool(self.net.pool)).optimum())

    def best_rates(self, result: xr.Dataset) -> list[float]:
        return [best_rate(result), *own_rates(result).values]

    def ends_at_an_edge(self, result: xr.Dataset) -> bool:
        """A network that stalls at every rate, those beyond its grid too, has no best."""
        stalls = result.sizes["rate"] > len(self.rates) and own_rates(result).isnull().all()
        return not stalls and super().ends_at_an_edge(result)

    def _attempt(self, grid: Sequence[float]) -> xr.Dataset:
        setup, net = self.setup, self.net
        dtype = torch.float64 if net.linear and not net.pool else torch.float32
        problem = net.problem(setup)[0].to(setup.device, dtype)
        real = setup.problem(maps=bool(net.pool)).to(setup.device, dtype)
        starts = net.starts(setup.seeds).to(problem.inputs).repeat(len(grid), 1)
        rates = starts.new_tensor(grid).repeat_interleave(setup.seeds)
        template, scores = net.build(), []
        size = max(1, _BATCH_ENTRIES // (net.depth * problem.inputs.numel()))
        for some_starts, some_rates in zip(starts.split(size), rates.split(size), strict=True):
            descent = BatchedDescent(template, some_starts, some_rates, problem)
            for _ in track(range(setup.epochs), "epochs"):
                if not descent.step():
                    break
            ends = zip(some_starts, descent.weights, strict=True)
            scores += [_scores(template, start, end, real) for start, end in ends]
        return on_axes(scores, rate=grid, seed=range(setup.seeds))


def epoch_seconds(net: Net, examples: int, networks: float) -> float:
    """The time of one epoch of a batch, fitted to measurements on one core of an AMD EPYC."""
    if net.pool:
        per_layer = 25e-6 if net.bare else 150e-9 * examples
        activations = 0 if net.linear else networks * 3e-7 * examples
        return net.depth * (150e-6 + networks * per_layer) + activations
    per_layer = 2e-6 if net.linear else (90e-9 if net.batchnorm else 45e-9) * examples
    return 150e-6 + net.depth * (35e-6 + networks * per_layer)


def sweep(settings: Settings, net: Net) -> RateSweep:
    """The sweep of a dense network over the rates that suit it."""
    rates = settings.linear_rates if net.linear else settings.nonlinear_rates
    return RateSweep(settings.setup, net, rates)


def by_depth(
    settings: Settings, families: Iterable[str], mid: str, network: Callable[..., Net] = family
) -> Grid:
    """Dense networks at their best rates, on (family, depth, seed)."""

    def make(name: str, depth: int) -> RateSweep:
        return sweep(settings, network(name, depth, settings.scale, mid))

    return Grid(make, at_best_rate, family=families, depth=settings.depths_with(mid))


def best_rate(result: xr.Dataset) -> float:
    """The rate with the lowest mean final training loss, as in the paper; of equals, the largest.

    A rate at which any seed diverged is never chosen, unless that happened at all of them.
    """
    mean = result.loss.mean("seed", skipna=False).fillna(np.inf)
    if np.isinf(mean).all():
        return float(result.rate.min())
    return float(result.rate[mean <= mean.min() + _TIE].max())


def own_rates(result: xr.Dataset) -> xr.DataArray:
    """Each seed's own best rate, or NaN if it learned at none."""
    lowest = result.loss.min("rate")
    rates = result.rate.where(result.loss <= lowest + _TIE).max("rate")
    return rates.where(lowest < 0.99 * SILENT_LOSS)


def at_best_rate(result: xr.Dataset) -> xr.Dataset:
    """The seeds' results at the best rate, with three more variables.

    `gap` is 0 at the linear optimum and 1 for a silent network. `own_rate` is each seed's own
    best rate, or NaN if it learned at none. `at_edge` says that the grid may be too narrow.
    """
    rate = best_rate(result)
    best = result.sel(rate=rate).reset_coords("rate")
    return best.assign(
        gap=(best.loss - best.optimum) / (SILENT_LOSS - best.optimum),
        own_rate=own_rates(result),
        at_edge=float(rate in (result.rate[0], result.rate[-1])),
    )


def landmarks(result: xr.Dataset) -> dict[str, float]:
    """The losses of the best linear map and of a network whose output is zero."""
    return {"linear optimum": float(result.optimum.max()), "zero output": SILENT_LOSS}


def _scores(template: nn.Module, start: Tensor, end: Tensor, problem: Problem) -> xr.Dataset:
    fitted = len(problem.inputs)
    both = outputs(template, end[None], torch.cat([problem.inputs, problem.test_inputs]), fitted)
    train, test = both[:, :fitted], both[:, fitted:]
    parameters = list(template.parameters())
    pieces = zip(parameters, end.split([p.numel() for p in parameters]), strict=True)
    scores = {
        "loss": losses(train, problem.targets),
        "test_loss": losses(test, problem.test_targets),
        "error": error_rate(train, problem.targets),
        "test_error": error_rate(test, problem.test_targets),
        "weight_norm": torch.stack([piece.norm() for p, piece in pieces if p.ndim > 1]).mean(),
    }
    diverged = not scores["loss"].isfinite()
    initial = losses(outputs(template, start[None], problem.inputs), problem.targets)
    final = {name: np.nan if diverged else float(score) for name, score in scores.items()}
    return xr.Dataset({"initial_loss": float(initial), **final})
