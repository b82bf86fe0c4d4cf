"""Runs: units of work that are named by their settings, stored when done and never repeated."""

import dataclasses
import hashlib
import json
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import xarray as xr
from filelock import FileLock

from basinscope.formats.atomic import replacing
from basinscope.formats.results import load, save
from basinscope.formats.summaries import write_json
from basinscope.version import __version__


@dataclasses.dataclass(frozen=True)
class Run(ABC):
    """One piece of training or measuring. Its fields are everything that its result depends on.

    Two experiments that ask for runs with equal fields share one result.
    """

    @abstractmethod
    def compute(self, store: "Store", folder: Path) -> xr.Dataset:
        """Do the work. Checkpoints go in `folder`, which an interruption leaves as it was."""

    @abstractmethod
    def seconds(self) -> float:
        """An estimate of the time on one CPU core, without that of the runs it needs."""

    def needs(self) -> Iterable["Run"]:
        """The runs whose results or checkpoints this one reads."""
        return _runs_among(getattr(self, field.name) for field in dataclasses.fields(self))

    @property
    def key(self) -> str:
        """The name of the run's folder."""
        written = json.dumps(_identity(self), sort_keys=True)
        return f"{type(self).__name__.lower()}-{hashlib.sha256(written.encode()).hexdigest()[:16]}"


class NotStored(LookupError):
    """A read-only store was asked for a run that has not finished."""


@dataclasses.dataclass(frozen=True)
class Store:
    """The finished runs under `root`. Several processes may share it."""

    root: Path
    read_only: bool = False

    def has(self, run: Run) -> bool:
        """Whether the run has finished."""
        return (self.root / run.key / "result.nc").exists()

    def folder(self, run: Run) -> Path:
        """Where the run's checkpoints lie, after computing it if need be."""
        if not self.has(run):
            if self.read_only:
                raise NotStored(run.key)
            self._compute(run)
        return self.root / run.key

    def result(self, run: Run) -> xr.Dataset:
        """What the run measured, after computing it if need be."""
        return cast(xr.Dataset, load(self.folder(run) / "result.nc"))

    def cpu_seconds(self, run: Run) -> float:
        """The processor time that a finished run took, since it was last resumed."""
        record = self.root / run.key / "run.json"
        return json.loads(record.read_text())["cpu_seconds"] if record.exists() else 0.0

    def _compute(self, run: Run) -> None:
        for needed in run.needs():
            self.folder(needed)
        folder = self.root / run.key
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if self.has(run):  # another process finished it while this one waited
                return
            started = time.process_time()
            with _seeded(int(run.key[-8:], 16)):
                result = run.compute(self, folder)
            record = {
                "run": _identity(run),
                "cpu_seconds": time.process_time() - started,
                "versions": {"basinscope": __version__, "torch": torch.__version__},
            }
            write_json(record, folder / "run.json")
            # Written last: the result's presence is what marks a run as finished.
            save(result, folder / "result.nc")


def in_order(runs: Iterable[Run]) -> list[Run]:
    """The runs and all that they need, each once, and each after what it needs."""
    ordered: dict[str, Run] = {}

    def visit(run: Run) -> None:
        key = run.key
        if key not in ordered:
            for needed in run.needs():
                visit(needed)
            ordered[key] = run

    for run in runs:
        visit(run)
    return list(ordered.values())


def save_tensors(tensors: Mapping[str, Any], path: Path) -> None:
    """Write a checkpoint of tensors and plain containers, whole or not at all."""
    with replacing(path) as temporary:
        torch.save(tensors, temporary)


def load_tensors(path: Path) -> dict[str, Any]:
    """Read what `save_tensors` wrote, onto the CPU, running no code from the file."""
    return torch.load(path, map_location="cpu", weights_only=True)


def _identity(value: Any) -> Any:
    """Settings as JSON values that are equal exactly when the settings are."""
    if dataclasses.is_dataclass(value):
        fields = {f.name: _identity(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {type(value).__name__: fields} if isinstance(value, Run) else fields
    if isinstance(value, Mapping):
        return {str(name): _identity(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_identity(item) for item in value]
    if isinstance(value, np.generic):
        return _identity(value.item())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _runs_among(values: Iterable[Any]) -> Iterator[Run]:
    for value in values:
        if isinstance(value, Run):
            yield value
        elif isinstance(value, tuple):
            yield from _runs_among(value)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Make a run independent of which runs came before it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
