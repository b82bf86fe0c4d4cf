"""Runs: units of work that are named by their settings, stored when done and never repeated."""

import dataclasses
import hashlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import xarray as xr

from basinscope.formats.results import load
from basinscope.formats.summaries import write_json
from basinscope.jobs.store import load_tensors, locked, save_tensors, write
from basinscope.runtime.switches import seeded
from basinscope.version import __version__

__all__ = ["Run", "Store", "load_tensors", "save_tensors"]


@dataclasses.dataclass(frozen=True)
class Run(ABC):
    """One piece of training or measuring. Its fields are everything that its result depends on.

    Two experiments that ask for runs with equal fields share one result.

    A subclass is a frozen dataclass with `compute` and `seconds`. Its `key` is made of its fields
    and a name, and seeds the generators of Python, NumPy and PyTorch. The name is the class's,
    unless it is declared as `class New(Run, stored_as="Old")`, which keeps the results and seeds
    of a class that was renamed. A field that is itself a run is computed first.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import xarray as xr
    >>> from basinscope.studies.runs import Run, Store
    >>> @dataclass(frozen=True)
    ... class Draw(Run, stored_as="Sample"):
    ...     size: int
    ...     def seconds(self):
    ...         return 0.0
    ...     def compute(self, store, folder):
    ...         return xr.Dataset({"x": ("draw", torch.randn(self.size).numpy())})
    >>> Draw(3).key[:7]
    'sample-'
    >>> list(Draw(3).needs())
    []
    >>> from pathlib import Path
    >>> Store(Path("here")).result(Draw(3)).equals(Store(Path("there")).result(Draw(3)))
    True
    """

    def __init_subclass__(cls, stored_as: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)
        if stored_as:
            cls._stored_as = stored_as  # type: ignore[attr-defined]

    @abstractmethod
    def compute(self, store: "Store", folder: Path) -> xr.Dataset:
        """Do the work. `Store` calls this once for each key.

        Parameters
        ----------
        store
            Has the results and checkpoints of the runs that this one needs.
        folder
            Where its own checkpoints go. An interruption leaves it as it was.

        Returns
        -------
        xarray.Dataset
            What the run measured.
        """

    @abstractmethod
    def seconds(self) -> float:
        """Estimate what the run costs, for the plan.

        Returns
        -------
        float
            Seconds on one CPU core, without those of the runs that it needs.
        """

    def needs(self) -> Iterable["Run"]:
        """List the runs whose results or checkpoints this one reads.

        Returns
        -------
        iterable of Run
            By default, those among its fields.
        """
        return _runs_among(getattr(self, field.name) for field in dataclasses.fields(self))

    @cached_property
    def key(self) -> str:
        """The name of the run's folder."""
        written = json.dumps(_identity(self), sort_keys=True)
        return f"{_stored_name(self).lower()}-{hashlib.sha256(written.encode()).hexdigest()[:16]}"


class NotStored(LookupError):
    """A read-only store was asked for a run that has not finished."""


@dataclasses.dataclass(frozen=True)
class Store:
    """The finished runs of a study. Several processes may share them.

    Parameters
    ----------
    root
        The folder that has a folder for each run.
    read_only
        Whether asking for an unfinished run raises `NotStored`, in place of computing it.

    Examples
    --------
    >>> from basinscope.studies.planning import plan_study
    >>> plan = plan_study("shortcuts", scale="smoke", out="study", experiments=["norms"])
    >>> store, run = plan.store, plan.steps[0].to_do[0]
    >>> store.has(run), store.result(run).loss.dims, store.has(run)
    (False, ('rate', 'seed'), True)
    >>> sorted(file.name for file in store.folder(run).iterdir())
    ['result.nc', 'run.json']
    >>> store.cpu_seconds(run) > 0
    True
    """

    root: Path
    read_only: bool = False

    def has(self, run: Run) -> bool:
        """Look a run up, without computing it.

        Parameters
        ----------
        run
            Any run.

        Returns
        -------
        bool
            Whether it has finished.
        """
        return (self.root / run.key / "result.nc").exists()

    def folder(self, run: Run) -> Path:
        """Where the run's checkpoints lie, after computing it if need be.

        Parameters
        ----------
        run
            Any run. Those that it needs are computed first.

        Returns
        -------
        pathlib.Path
            The run's folder, with whatever its `compute` wrote there.
        """
        if not self.has(run):
            if self.read_only:
                raise NotStored(run.key)
            self._compute(run)
        return self.root / run.key

    def result(self, run: Run) -> xr.Dataset:
        """What the run measured, after computing it if need be.

        Parameters
        ----------
        run
            Any run. Those that it needs are computed first.

        Returns
        -------
        xarray.Dataset
            What its `compute` returned.
        """
        return cast(xr.Dataset, load(self.folder(run) / "result.nc"))

    def cpu_seconds(self, run: Run) -> float:
        """Read what a run has cost.

        Parameters
        ----------
        run
            Any run.

        Returns
        -------
        float
            The processor time that it took since it was last resumed, or 0 if it is unfinished.
        """
        record = self.root / run.key / "run.json"
        return json.loads(record.read_text())["cpu_seconds"] if record.exists() else 0.0

    def _compute(self, run: Run) -> None:
        for needed in run.needs():
            self.folder(needed)
        folder = self.root / run.key
        with locked(folder / ".lock", folder, wait=True):
            if self.has(run):  # another process finished it while this one waited
                return
            started, seed = time.process_time(), int(run.key[-8:], 16)
            # Seeded on every device, so that a run does not depend on which came before it.
            devices = map(torch.device, range(torch.accelerator.device_count()))
            with seeded(seed, *devices, lock=False):  # A run may wait for another thread's run.
                result = run.compute(self, folder)
            record = {
                "run": _identity(run),
                "cpu_seconds": time.process_time() - started,
                "versions": {"basinscope": __version__, "torch": torch.__version__},
            }
            write_json(record, folder / "run.json")
            # Written last: the result's presence is what marks a run as finished.
            write(result, folder / "result.nc")


def in_order(runs: Iterable[Run], skip: Callable[[Run], bool] = lambda _: False) -> list[Run]:
    """The runs and all that they need, each once, and each after what it needs.

    A run to `skip` is left out, and so is what it alone needs.
    """
    ordered: dict[str, Run] = {}

    def visit(run: Run) -> None:
        key = run.key
        if key not in ordered and not skip(run):
            for needed in run.needs():
                visit(needed)
            ordered[key] = run

    for run in runs:
        visit(run)
    return list(ordered.values())


def _stored_name(run: Run) -> str:
    # Not inherited: a subclass computes something else, and must not share its parent's results.
    return vars(type(run)).get("_stored_as") or type(run).__name__


def _identity(value: Any) -> Any:
    """Settings as JSON values that are equal exactly when the settings are."""
    if isinstance(value, float | int | str | None) and not isinstance(value, np.generic):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if dataclasses.is_dataclass(value):
        fields = {f.name: _identity(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {_stored_name(value): fields} if isinstance(value, Run) else fields
    if isinstance(value, Mapping):
        return {str(name): _identity(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_identity(item) for item in value]
    return _identity(value.item()) if isinstance(value, np.generic) else value


def _runs_among(values: Iterable[Any]) -> Iterator[Run]:
    for value in values:
        if isinstance(value, Run):
            yield value
        elif isinstance(value, tuple):
            yield from _runs_among(value)
