"""Question a's runs: one base and its Runge-Kutta variants over a grid of rates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from basinscope.studies.grids import on_axes
from basinscope.studies.optimizers.data import splits
from basinscope.studies.optimizers.tasks import Base, Method, Workload, clock
from basinscope.studies.rates import RateSearch, extended
from basinscope.studies.runs import Run, Store
from basinscope.training.loop import train

MARKS = np.linspace(0, 1, 11)  # the shares of a run at which it is scored


@dataclass(frozen=True)
class ProbeSweep(RateSearch, Run, stored_as="Sweep"):
    """Every variant gets the gradients of `task.epochs` plain epochs.

    The variants alternate, so that a change in the machine's load falls on all of them.
    """

    task: Workload
    base: Base
    rates: tuple[float, ...]
    tolerance: float
    seed: int

    def variants(self) -> dict[str, Method]:
        methods = {
            "plain": Method(self.base),
            "gradient": Method(self.base, "heun"),
            "update": Method(self.base, "heun", "update"),
            "controlled": Method(self.base, "heun", "update", self.tolerance),
        }
        if self.base == "sgd":  # its update is the raw gradient, so the probes are one method
            del methods["update"]
        return methods

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        return extended(self.rates, self._attempt, self.best_rates)

    def best_rates(self, result: xr.Dataset) -> list[float]:
        """Step-size control makes all high rates alike, so its best may lie at the top."""
        ends = result.validation_loss.isel(mark=-1).drop_sel(variant="controlled")
        return list(ends.fillna(np.inf).idxmin("rate").values)

    def _attempt(self, rates: Sequence[float]) -> xr.Dataset:
        variants = self.variants()
        runs = [self._run(method, rate) for rate, method in product(rates, variants.values())]
        result = on_axes(runs, rate=rates, variant=list(variants))
        if "update" not in variants:
            same = result.sel(variant=["gradient"]).assign_coords(variant=["update"])
            result = xr.concat([result, same], "variant")
        return result.sel(variant=["plain", "gradient", "update", "controlled"])

    def _run(self, method: Method, rate: float) -> xr.Dataset:
        task = replace(self.task, epochs=self.task.epochs // method.stages)
        model = task.model(self.seed)
        optimizer = method.optimizer(model, rate)
        recorder = _MarkRecorder(task, model, optimizer)
        train(
            model,
            optimizer,
            task.loss,
            splits(task.data).train,
            epochs=task.epochs,
            batch_size=task.batch_size,
            order_seed=self.seed,
            on_step=recorder.after_step,
            clip=task.clip,
        )
        return recorder.at_marks()

    def seconds(self) -> float:
        each = 1.5 * self.task.epochs * self.task.epoch_seconds
        scoring = len(MARKS) * self.task.scoring_seconds
        return len(self.rates) * len(self.variants()) * (each + scoring)


class _MarkRecorder:
    """Scores, training time and the probe's direction at each mark; its own time is left out."""

    def __init__(self, task: Workload, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._task, self._model, self._optimizer = task, model, optimizer
        self._marks = np.ceil(MARKS * task.epochs * task.steps - 1e-9).astype(int).tolist()
        self._rows: dict[int, dict[str, float]] = {}
        self._visited: list[Tensor] = []
        self._steps, self._seconds = 0, 0.0
        model.register_forward_pre_hook(self._before_stage)
        self._record()

    def _before_stage(self, model: nn.Module, _inputs: object) -> None:
        if model.training and self._steps + 1 in self._marks:
            self._visited.append(self._weights())

    def after_step(self) -> None:
        self._steps += 1
        if self._steps in self._marks:
            self._seconds += clock() - self._resumed
            self._record()

    def _record(self) -> None:
        angle = length = math.nan
        if len(self._visited) == 2:
            start, probed = self._visited
            angle, length = angle_and_length(probed - start, self._weights() - start)
        self._rows[self._steps] = self._task.scores(self._model) | {
            "seconds": self._seconds,
            "angle": angle,
            "probe_length": length,
            "multiplier": getattr(self._optimizer, "multiplier", 1.0),
        }
        self._visited.clear()
        self._resumed = clock()

    def _weights(self) -> Tensor:
        return parameters_to_vector(self._model.parameters()).detach().cpu().double()

    def at_marks(self) -> xr.Dataset:
        """NaN from where the run diverged."""
        rows = [self._rows.get(step, {}) for step in self._marks]
        columns = {name: ("mark", [row.get(name, math.nan) for row in rows]) for name in rows[0]}
        return xr.Dataset(columns, {"mark": MARKS})


def angle_and_length(probe: Tensor, step: Tensor) -> tuple[float, float]:
    """The angle between two moves in degrees, and the first's length over the second's."""
    cosine = probe @ step / (probe.norm() * step.norm())
    return float(cosine.clamp(-1, 1).acos().rad2deg()), float(probe.norm() / step.norm())
