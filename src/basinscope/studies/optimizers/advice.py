"""Question d: is the rate from `find_learning_rate` as good as a grid search, and cheaper?"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import xarray as xr

import basinscope as bs
from basinscope.curvature.stability import group_rule
from basinscope.reporting import style
from basinscope.runtime.switches import ignoring_warnings
from basinscope.studies import drawing
from basinscope.studies.claims import Claim, below, ratio_over_seeds
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.grids import Grid, stacked, tables
from basinscope.studies.optimizers.data import splits
from basinscope.studies.optimizers.settings import Settings
from basinscope.studies.optimizers.tasks import Method, Workload, clock
from basinscope.studies.optimizers.training import Training, at_rates
from basinscope.studies.rates import AT_AN_EDGE, edges, extended
from basinscope.studies.runs import Run, Store


@dataclass(frozen=True)
class TriedRate(Run, stored_as="TriedRate"):
    """The rate that short trials advise. They see the training split alone."""

    task: Workload
    method: Method
    seed: int
    budget: float

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        task, model = self.task, self.task.model(self.seed)
        started = clock()
        with ignoring_warnings(category=bs.BasinscopeWarning):  # The outcome is recorded.
            found = bs.find_learning_rate(
                bs.Objective(model, task.loss, splits(task.data).train, seed=self.seed),
                self.method.optimizer(model, 1.0),
                steps=task.epochs * task.steps,
                batch_size=task.batch_size,
                budget=self.budget,
                schedule=lambda done: min(1, (1 - done) / task.cooldown) if task.cooldown else 1,
                clip=task.clip,
            )
        return (
            found[["rate", "critical_rate", "outcome"]]
            .drop_attrs()
            .assign(seconds=clock() - started)
        )

    def seconds(self) -> float:
        return self.budget * self.task.epochs * self.task.epoch_seconds


@dataclass(frozen=True)
class LimitRate(Run, stored_as="AdvisedRate"):
    """For comparison: `safety` times the largest rate that is stable at the initial point."""

    task: Workload
    method: Method
    seed: int
    safety: float
    examples: int

    def compute(self, store: Store, folder: Path) -> xr.Dataset:
        model = self.task.model(self.seed)
        objective = self.task.objective(batchnorm="batch", examples=self.examples)
        started = clock()
        sharpness = float(bs.eigenvalues(objective, model, tol=0.05).eigenvalue[0])
        seconds = clock() - started
        rule = group_rule(self.method.optimizer(model, 1.0).param_groups[0])
        rate = self.safety * rule.largest_rate(sharpness)
        return xr.Dataset({"rate": rate, "sharpness": sharpness, "seconds": seconds})

    def seconds(self) -> float:
        return 30 * self.task.seconds(min(self.examples, self.task.data.train), backward=True)


def _grids(settings: Settings) -> dict[str, Grid]:
    own, seeds = settings.advice, settings.seed_range
    method = Method(own.base)
    advice = partial(TriedRate, own.task, method, budget=own.budget)
    limit = partial(LimitRate, own.task, method, safety=own.safety, examples=own.examples)

    def training(rate: float | Run, seed: int) -> Training:
        return Training(own.task, method, rate, seed, order_seed=seed)

    return {
        "advice": Grid(advice, seed=seeds),
        "advised": Grid(lambda seed: training(advice(seed), seed), seed=seeds),
        "grid": Grid(training, candidate=sorted(set(own.grid)), seed=seeds),
        "limit": Grid(limit, seed=seeds),
        "from_limit": Grid(lambda seed: training(limit(seed), seed), seed=seeds),
    }


def _plot(grid: xr.Dataset, advised: xr.Dataset, from_limit: xr.Dataset) -> Plot:
    figure, axes = style.new_figure(1, 2)
    for panel, name in zip(axes, ("train_loss", "test_loss"), strict=True):
        searched = grid[name].expand_dims(how=["grid search"])
        drawing.curves(panel, searched, "how", marker="o")
        star = {"color": style.ORANGE, "markersize": 12, "label": "advised by trials"}
        panel.plot(advised.rate, style.finite(advised[name]), "*", **star)
        cross = {"color": style.MUTED, "label": "from the stability limit"}
        panel.plot(from_limit.rate, style.finite(from_limit[name]), "x", **cross)
        panel.set(xlabel="learning rate", ylabel=f"final {name.replace('_', ' ')}")
        drawing.log_axis(panel, "x")
    drawing.shared_legend(axes[0])
    reading = "The advice is good where its stars, one a seed, lie near the bottom of the curve."
    return Plot("advice", "The advised rate against a grid search", figure, reading)


def _best_rates(grid: xr.Dataset) -> list[float]:
    return list(grid.validation_loss.fillna(np.inf).idxmin("rate").values)


def _searched(grid: Grid, store: Store) -> xr.Dataset:
    rates, seeds = grid.axes.values()

    def attempt(some: Sequence[float]) -> xr.Dataset:
        return stacked({s: at_rates(grid.make(some[0], s), some, store) for s in seeds}, "seed")

    return extended(rates, attempt, _best_rates).transpose("rate", ...)


def conclude(settings: Settings, store: Store) -> Outcome:
    found = {
        name: _searched(grid, store) if name == "grid" else grid.results(store)
        for name, grid in _grids(settings).items()
    }
    at_an_edge = any(edges(list(found["grid"].rate.values), _best_rates(found["grid"])))
    found["grid"] = found["grid"].rename(rate="candidate")
    found["grid"]["rate"] = found["grid"].candidate.broadcast_like(found["grid"].train_loss)
    advice, advised, grid, limit, from_limit = found.values()
    best = grid.isel(candidate=grid.validation_loss.fillna(np.inf).argmin("candidate"))
    compute = (advice.seconds + advised.seconds) / grid.seconds.sum("candidate")
    rules = settings.rules
    checks = [
        below(
            f"Final {split} loss at the advised rate over the grid search's",
            ratio_over_seeds(advised[name] / best[name]),
            rules.advice_loss,
        ).unless(at_an_edge, AT_AN_EDGE)
        for split, name in (("test", "test_loss"), ("training", "train_loss"))
    ]
    cost = "Time to find the rate and train once, over the grid search's"
    claim = Claim(
        "d",
        "A rate advised by short trials trains as well as a grid search, for far less compute.",
        [*checks, below(cost, ratio_over_seeds(compute), rules.advice_compute)],
    )
    shown = ("rate", "train_loss", "test_loss", "test_error", "seconds")
    ends = {"advised": advised, "best_of_grid": best, "grid": grid, "from_limit": from_limit}
    numbers = {how: tables(each, *shown) for how, each in ends.items()}
    numbers["advice"] = tables(advice, "critical_rate", "seconds")
    numbers["advice"]["outcomes"] = advice.outcome.values.tolist()
    numbers["limit"] = tables(limit, "sharpness", "seconds")
    return Outcome([claim], [_plot(grid, advised, from_limit)], found, numbers)


EXPERIMENT = Experiment("advice", lambda settings: [*chain(*_grids(settings).values())], conclude)
