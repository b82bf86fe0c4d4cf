"""Training runs, the choice of their rates, and the test of their convergence."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.optim.lr_scheduler import LambdaLR

from basinscope.jobs.store import SavePacer
from basinscope.studies.grids import on_axes
from basinscope.studies.optimizers.data import Pair, splits
from basinscope.studies.optimizers.settings import Convergence, Family
from basinscope.studies.optimizers.tasks import Base, Method, Workload, clock
from basinscope.studies.rates import RateSearch, extended
from basinscope.studies.runs import Run, Store, load_tensors, save_tensors
from basinscope.training.loop import train

TUNING_SEED = 0
_SECONDS_BETWEEN_SAVES = 60.0


@dataclass(frozen=True)
class Training(Run, stored_as="Training"):
    """One network trained to the end. `rate` is a number, or a run whose result has a `rate`.

    With a `parent` it starts from that run's weights and a fresh optimizer: at `branch_epoch`
    of the same schedule, or, if that is None, from the parent's end with a schedule of its own.
    """

    task: Workload
    method: Method
    rate: float | Run
    seed: int
    order_seed: int = 0
    rate_factor: float = 1.0
    stored: tuple[int, ...] = ()
    parent: "Training | None" = None
    branch_epoch: int | None = None
    weights_from: tuple[float, float] | None = None
    shuffled_labels: bool = False

    def initial_model(self) -> nn.Module:
        model = self.task.model(self.seed)
        if self.weights_from:
            generator = torch.Generator().manual_seed(self.seed)
            for weight in (p.detach() for p in model.parameters() if p.ndim > 1):
                weight.copy_(torch.normal(*self.weights_from, weight.shape, generator=generator))
        return model

    def weights(self, store: Store, epoch: int | None = None) -> dict[str, Tensor]:
        """The weights at the end, or at one of the `stored` epochs."""
        return load_tensors(store.folder(self) / _file(epoch))

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        rate = store.result(self.rate).rate if isinstance(self.rate, Run) else self.rate
        model = self.initial_model()
        progress = _RunningTraining(self, model, float(rate) * self.rate_factor, folder)
        if self.parent:
            model.load_state_dict(self.parent.weights(store, self.branch_epoch))
        progress.finish()
        save_tensors(model.state_dict(), folder / _file(None))
        for epoch in self.stored:  # a run that diverged never got there
            if not (folder / _file(epoch)).exists():
                save_tensors(model.state_dict(), folder / _file(epoch))
        (folder / "progress.pt").unlink(missing_ok=True)
        return progress.result()

    def data(self) -> Pair:
        inputs, targets = splits(self.task.data).train
        if self.shuffled_labels:
            generator = torch.Generator().manual_seed(self.seed)
            targets = targets[torch.randperm(len(targets), generator=generator)]
        return inputs, targets

    def seconds(self) -> float:
        epochs = self.task.epochs - (self.branch_epoch or 0)
        training = epochs * self.method.stages * self.task.epoch_seconds
        return training + 2 * self.task.scoring_seconds


def _file(epoch: int | None) -> str:
    return "final.pt" if epoch is None else f"epoch-{epoch}.pt"


class _RunningTraining:
    """A run under way. It saves itself every minute, and continues from such a save exactly."""

    def __init__(self, run: Training, model: nn.Module, rate: float, folder: Path) -> None:
        self._run, self._model, self._rate, self._folder = run, model, rate, folder
        self._optimizer = run.method.optimizer(model, rate)
        self._origin = self._flat()
        self._initial_loss = run.task.scores(model)["train_loss"]
        self._log: dict[str, Any] = {"epoch": run.branch_epoch or 0, "seconds": 0.0, "rows": []}

    def finish(self) -> None:
        run, task = self._run, self._run.task
        if (self._folder / "progress.pt").exists():
            saved = load_tensors(self._folder / "progress.pt")
            self._model.load_state_dict(saved["model"])
            self._optimizer.load_state_dict(saved["optimizer"])
            self._log = saved["log"]
        data = run.data()
        self._counted, self._saves = clock(), SavePacer(_SECONDS_BETWEEN_SAVES)
        history = train(
            self._model,
            self._optimizer,
            task.loss,
            data,
            epochs=task.epochs,
            batch_size=task.batch_size,
            order_seed=run.order_seed,
            start_epoch=self._log["epoch"],
            on_epoch=lambda history: self._after_epoch(history.epoch, history.losses[-1]),
            scheduler=LambdaLR(self._optimizer, _schedule(task, self._log["epoch"])),
            clip=task.clip,
        )
        self._diverged = history.diverged

    def _after_epoch(self, epoch: int, loss: float) -> None:
        now = clock()
        self._log["rows"].append((loss, float((self._flat() - self._origin).norm())))
        self._log |= {"epoch": epoch, "seconds": self._log["seconds"] + now - self._counted}
        self._counted = now
        state = self._model.state_dict()
        if epoch in self._run.stored:
            save_tensors(state, self._folder / _file(epoch))
        if self._saves.due():
            saved = {"model": state, "optimizer": self._optimizer.state_dict(), "log": self._log}
            save_tensors(saved, self._folder / "progress.pt")
            self._saves.saved()

    def _flat(self) -> Tensor:
        return parameters_to_vector(self._model.parameters()).detach()

    def result(self) -> xr.Dataset:
        task, first = self._run.task, self._run.branch_epoch or 0
        rows = np.full((task.epochs, 2), math.nan)
        rows[first : self._log["epoch"]] = np.reshape(self._log["rows"], (-1, 2))
        scores = task.scores(self._model)
        return xr.Dataset(
            {
                "loss": ("epoch", rows[:, 0]),
                "distance": ("epoch", rows[:, 1]),
                "initial_loss": self._initial_loss,
                "rate": self._rate,
                "seconds": self._log["seconds"],
                **(dict.fromkeys(scores, math.nan) if self._diverged else scores),
            },
            {"epoch": np.arange(1, task.epochs + 1)},
        )


def _schedule(task: Workload, first_epoch: int) -> Callable[[int], float]:
    total = task.epochs * task.steps
    left = total - first_epoch * task.steps
    return lambda step: min(1.0, (left - step) / max(task.cooldown * total, 1))


def at_rates(run: Training, rates: Sequence[float], store: Store) -> xr.Dataset:
    """The results of the same training at each of `rates`."""
    results = [store.result(replace(run, rate=rate)).drop_vars("rate") for rate in rates]
    return on_axes(results, rate=rates)


def converged(result: xr.Dataset, task: Workload, test: Convergence) -> xr.DataArray:
    """Which of the runs in `result` pass the test."""
    end = max(1, int(task.epochs * (1 - task.cooldown)))
    window = np.ceil(test.window * result.loss.count("epoch"))  # a branch has fewer epochs
    earlier, lowest = (
        result.loss.where(result.epoch <= n).min("epoch") for n in (end - window, end)
    )
    levelled = earlier - lowest <= (test.relative * lowest).clip(min=test.absolute)
    stopped = levelled | (result.train_loss <= test.absolute)
    return stopped & (result.train_loss <= test.fitted * result.initial_loss)


@dataclass(frozen=True)
class RateTuning(RateSearch, Run, stored_as="Tuning"):
    """The candidate with the best validation score, among those that converged if any did.

    The score is the error rate, or the loss of a regression. Without the restriction, a small
    training set would favour the rate that trains least.
    """

    candidates: tuple[Training, ...]
    test: Convergence

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        first = self.candidates[0]

        def attempt(rates: Sequence[float]) -> xr.Dataset:
            results = at_rates(first, rates, store)
            regression = first.task.data.kind == "regression"
            score = results.validation_loss if regression else results.validation_error
            passed = converged(results, first.task, self.test)
            return xr.Dataset({"score": score.fillna(np.inf), "converged": passed})

        def best(table: xr.Dataset) -> list[float]:
            return [float(table.rate[np.lexsort((table.score.values, ~table.converged.values))[0]])]

        table = extended([cast(float, run.rate) for run in self.candidates], attempt, best)
        columns = {"candidate_rate": table.rate, **table.data_vars}
        found = xr.Dataset({name: ("candidate", each.values) for name, each in columns.items()})
        return found.assign(rate=best(table)[0])

    def rates_of(self, result: xr.Dataset) -> Sequence[float]:
        return list(result.candidate_rate.values)

    def best_rates(self, result: xr.Dataset) -> list[float]:
        return [float(result.rate)]

    def seconds(self) -> float:
        return 0.0


def stored_epochs(family: Family) -> tuple[int, ...]:
    epochs = family.task.epochs
    return tuple(sorted({max(1, min(round(s * epochs), epochs - 1)) for s in family.stored}))


def tuned_rate(family: Family, base: Base) -> float | RateTuning:
    """Chosen with a seed of its own, so that the reported seeds carry no winner's luck."""
    rates = family.rates[base]
    if len(rates) == 1:
        return rates[0]
    task = replace(family.task, epochs=family.tuning_epochs or family.task.epochs)
    candidates = tuple(Training(task, Method(base), rate, TUNING_SEED) for rate in rates)
    return RateTuning(candidates, family.convergence)


def trained(family: Family, base: Base, seed: int) -> Training:
    """The run that the claims share: `seed` picks the initial point; all have one batch order."""
    rate = tuned_rate(family, base)
    return Training(family.task, Method(base), rate, seed, stored=stored_epochs(family))
