"""Measurements at and between the ends of training runs, each stored as a run of its own."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import xarray as xr

import basinscope as bs
from basinscope.runtime.switches import ignoring_warnings
from basinscope.studies.optimizers.settings import Settings
from basinscope.studies.optimizers.tasks import Workload
from basinscope.studies.optimizers.training import Training
from basinscope.studies.runs import Run, Store


def _diverged(store: Store, *runs: Training) -> bool:
    return not all(np.isfinite(store.result(run).train_loss) for run in runs)


def _missing(*names: str) -> xr.Dataset:
    return xr.Dataset(dict.fromkeys(names, math.nan))


def _slice_seconds(
    task: Workload, examples: int, points: int, batchnorm: str = "recompute"
) -> float:
    passes = 2 if has_batchnorm(task) and batchnorm == "recompute" else 1
    return passes * points * task.seconds(min(examples, task.data.train))


def has_batchnorm(task: Workload) -> bool:
    return task.net.batchnorm and task.net.name in ("nin", "vgg", "resnet")


@dataclass(frozen=True)
class Line(Run, stored_as="Line"):
    """The training loss between two end points, and its barrier."""

    start: Training
    end: Training
    points: int
    examples: int
    batchnorm: str = "recompute"

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        if _diverged(store, self.start, self.end):
            alpha = np.linspace(0, 1, self.points)
            return _missing("barrier").assign(loss=xr.DataArray(alpha * math.nan, {"alpha": alpha}))
        objective = self.start.task.objective(batchnorm=self.batchnorm, examples=self.examples)
        ends = self.start.weights(store), self.end.weights(store)
        return bs.line(objective, *ends, points=self.points)[["loss", "barrier"]].drop_attrs()

    def seconds(self) -> float:
        return _slice_seconds(self.start.task, self.examples, self.points, self.batchnorm)


@dataclass(frozen=True)
class FunctionalDistance(Run, stored_as="Distance"):
    """How two end points differ as functions, on the test set."""

    first: Training
    second: Training

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        if _diverged(store, self.first, self.second):
            return _missing("distance", "disagreement")
        objective = self.first.task.objective(held_out=True, examples=self.first.task.data.test)
        ends = self.first.weights(store), self.second.weights(store)
        return bs.functional_distance(objective, *ends)[["distance", "disagreement"]].drop_attrs()

    def seconds(self) -> float:
        return 2 * self.first.task.seconds(self.first.task.data.test)


@dataclass(frozen=True)
class BasinProfile(Run, stored_as="Profile"):
    """The loss along the line from an end point to its initial point, and the basin's width."""

    run: Training
    points: int
    examples: int

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        if _diverged(store, self.run):
            return _missing("width", "relative_width")
        objective = self.run.task.objective(batchnorm="recompute", examples=self.examples)
        initial = self.run.initial_model()
        return bs.profile(objective, self.run.weights(store), initial, points=self.points, rise=0.1)

    def seconds(self) -> float:
        # Finding the basin's edges takes further points.
        return _slice_seconds(self.run.task, self.examples, self.points + 16)


@dataclass(frozen=True)
class LossSurface(Run, stored_as="Picture"):
    """Bilinear between four end points, or barycentric from the initial point to two."""

    runs: tuple[Training, ...]
    points: int
    examples: int

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        if _diverged(store, *self.runs):
            return xr.Dataset()
        first = self.runs[0]
        objective = first.task.objective(batchnorm="recompute", examples=self.examples)
        ends = [run.weights(store) for run in self.runs]
        if len(ends) == 4:
            return bs.bilinear(objective, *ends, points=self.points)
        return bs.barycentric(objective, first.initial_model(), *ends, points=self.points)

    def seconds(self) -> float:
        return _slice_seconds(self.runs[0].task, self.examples, self.points**2)


@dataclass(frozen=True)
class ExtremeEigenvalues(Run, stored_as="Curvature"):
    """The gradient's norm and the extreme eigenvalues, with batch norm as in training."""

    run: Training
    which: Literal["largest", "both"]
    examples: int
    tolerance: float
    products: int

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        if _diverged(store, self.run):
            return _missing("largest", "smallest", "gradient_norm").assign(resolved=False)
        objective = self.run.task.objective(batchnorm="batch", examples=self.examples)
        weights = self.run.weights(store)
        # Running out of products is recorded in the result, and the verdict allows for it.
        with ignoring_warnings(category=bs.BasinscopeWarning):
            found = bs.eigenvalues(
                objective,
                weights,
                which=self.which,
                tol=self.tolerance,
                floor=0.1,  # The smallest is only compared with a hundredth of the largest.
                max_products=self.products,
            )
        return xr.Dataset(
            {
                "largest": float(found.eigenvalue[0]),
                "smallest": float(found.eigenvalue[-1]) if self.which == "both" else math.nan,
                "resolved": bool(found.converged),
                "gradient_norm": float(bs.hessian(objective, weights).gradient.norm()),
            }
        )

    def seconds(self) -> float:
        task = self.run.task
        products = min(self.products, 80 if self.which == "both" else 12)
        return 3 * (products + 2) * task.seconds(min(self.examples, task.data.train), backward=True)


@dataclass(frozen=True)
class DistanceFromFork(Run, stored_as="Travel"):
    """How far two runs end from the checkpoint at which they parted."""

    stayed: Training
    switched: Training
    epoch: int

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        fork = self.stayed.weights(store, self.epoch)
        names = [name for name, _ in self.stayed.initial_model().named_parameters()]

        def travelled(run: Training) -> float:
            end = run.weights(store)
            return math.hypot(*(float((end[name] - fork[name]).norm()) for name in names))

        return xr.Dataset({"stayed": travelled(self.stayed), "switched": travelled(self.switched)})

    def seconds(self) -> float:
        return 0.0


def line(start: Training, end: Training, settings: Settings, batchnorm: str = "recompute") -> Line:
    return Line(start, end, settings.measuring.line_points, settings.measuring.examples, batchnorm)


def curvature(
    run: Training, which: Literal["largest", "both"], settings: Settings
) -> ExtremeEigenvalues:
    how = settings.measuring
    return ExtremeEigenvalues(
        run, which, how.curvature_examples, how.curvature_tolerance, how.products
    )


def profile(run: Training, settings: Settings) -> BasinProfile:
    return BasinProfile(run, settings.measuring.profile_points, settings.measuring.examples)


def widths(result: xr.Dataset) -> xr.Dataset:
    """What all profiles have in common: their points differ."""
    return result[["width", "relative_width"]]
