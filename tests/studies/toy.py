"""A study small enough to read: draws of a random walk, and longer walks branched from them."""

from dataclasses import dataclass, field
from typing import Literal

import torch
import xarray as xr

from basinscope.reporting.style import new_figure
from basinscope.studies.claims import Claim, above, over_seeds
from basinscope.studies.definition import Experiment, Outcome, Plot, Study
from basinscope.studies.runs import Run, load_tensors, save_tensors
from basinscope.studies.settings import Count, Positive

computed = []
failing = set()


@dataclass(frozen=True)
class Stride:
    length: Positive
    shape: Literal["normal", "uniform"] = "normal"


@dataclass(frozen=True)
class Settings:
    seeds: Count = 3
    drift: float = 10.0
    verbose: bool = False
    limit: int | None = None
    window: tuple[int, int] = (0, 1)
    rates: dict[str, tuple[Positive, ...]] = field(
        default_factory=lambda: {"a": (1.0,), "b": (2.0,)}
    )
    stride: Stride = Stride(1.0)
    extras: tuple[Stride, ...] = ()


@dataclass(frozen=True)
class Walk(Run):
    seed: int
    drift: float
    parent: "Walk | None" = None

    def seconds(self):
        return 100.0

    def compute(self, store, folder):
        if self in failing:
            raise KeyboardInterrupt
        computed.append(self)
        start = load_tensors(store.folder(self.parent) / "end.pt")["x"] if self.parent else 0
        end = start + self.drift + torch.randn(())
        save_tensors({"x": end}, folder / "end.pt")
        return xr.Dataset({"end": float(end)})


def short(settings):
    return [Walk(seed, settings.drift) for seed in range(settings.seeds)]


def long(settings):
    return [Walk(walk.seed, settings.drift, walk) for walk in short(settings)]


def experiment(claim, runs):
    def conclude(settings, store):
        ends = xr.concat([store.result(run) for run in runs(settings)], "seed")
        figure, axes = new_figure(size=(2, 2))
        axes.plot(ends.end)
        return Outcome(
            [Claim(claim, "Walks <drift> up.", [above("End", over_seeds(ends.end), 0)])],
            [Plot("ends", f"Ends of {runs.__name__} walks", figure, "One a seed.")],
            {"ends": ends},
            {"ends": ends.end, "nothing": float("nan")},
        )

    return Experiment(runs.__name__, runs, conclude)


STUDY = Study("toy", "Walks", {"cpu": Settings()}, [experiment("1", short), experiment("a", long)])
