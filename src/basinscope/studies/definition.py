"""What a study is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import xarray as xr
from matplotlib.figure import Figure

from basinscope.studies.claims import Claim
from basinscope.studies.runs import Run, Store

S = TypeVar("S")


@dataclass(frozen=True)
class Plot:
    """A figure, the name of its file, and one sentence on how to read it."""

    name: str
    title: str
    figure: Figure
    reading: str


@dataclass(frozen=True)
class Outcome:
    """What an experiment found. `numbers` go into its summary, `datasets` into `.nc` files."""

    claims: Sequence[Claim] = ()
    plots: Sequence[Plot] = ()
    datasets: Mapping[str, xr.Dataset] = field(default_factory=dict)
    numbers: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Experiment(Generic[S]):
    """The runs that some settings call for, and the conclusion drawn from their results.

    `conclude` is called whenever the report is written, so anything slow belongs in a run.
    """

    name: str
    runs: Callable[[S], Iterable[Run]]
    conclude: Callable[[S, Store], Outcome]


@dataclass(frozen=True)
class Study(Generic[S]):
    """Experiments that share their runs, and their settings at each scale."""

    name: str
    title: str
    scales: Mapping[str, S]
    experiments: Sequence[Experiment[S]]
