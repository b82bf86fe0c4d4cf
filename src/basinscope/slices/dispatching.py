"""Measuring the points of a slice on Ray workers, each of which has a `Walker` of its own."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from basinscope.core import nested
from basinscope.core.batches import Frozen
from basinscope.core.fingerprints import fingerprint
from basinscope.core.measurement import Array, Measurement
from basinscope.core.objective import Objective
from basinscope.parallel.pools import Pool
from basinscope.slices.subspaces import Subspace
from basinscope.slices.walking import Walker

# Long enough to hide a round trip, short enough to lose nothing that matters.
_TASK_SECONDS = 0.5
_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)


@contextmanager
def on_workers(address: str | None) -> Iterator[None]:
    """Slices in this block use the Ray cluster at `address`, if one is given."""
    if address is None:
        yield
        return
    with Pool.at(address) as pool:
        token = _pool.set(pool)
        try:
            yield
        finally:
            _pool.reset(token)


def walker_for(objective: Objective, subspace: Subspace, expected: int) -> "Walker | Dispatcher":
    if (pool := _pool.get()) is None:
        return Walker(objective, subspace, expected)
    return Dispatcher(pool, objective, subspace, expected)


class Chunk(NamedTuple):
    first: int
    rows: Array


class Chunks:
    """Rows in order, in chunks that take about `_TASK_SECONDS` and shrink toward the end."""

    def __init__(self, rows: Array, start: int, pool: Pool) -> None:
        self._rows, self._next, self._pool = rows, start, pool
        self._returned: list[Chunk] = []
        self.seconds_per_row = _TASK_SECONDS

    def __len__(self) -> int:
        return len(self._rows) - self._next + len(self._returned)

    def take(self) -> Chunk | None:
        if self._returned:
            return self._returned.pop()
        if not len(self):
            return None
        size = min(_TASK_SECONDS / max(self.seconds_per_row, 1e-6), len(self) / self._pool.size / 2)
        chunk = Chunk(self._next, self._rows[self._next : self._next + max(int(size), 1)])
        self._next += len(chunk.rows)
        return chunk

    def put_back(self, item: Chunk) -> None:
        self._returned.append(item)


class Dispatcher:
    """Stands in for a `Walker`. The first point is measured here, which makes every choice."""

    def __init__(self, pool: Pool, objective: Objective, subspace: Subspace, expected: int) -> None:
        self._pool, self._objective = pool, objective
        self._subspace, self._expected = subspace, expected
        self._version: object = None

    def measure(self, rows: Array) -> Iterator[tuple[int, dict[str, Measurement]]]:
        chunks = Chunks(rows, int(self._version is None), self._pool)
        if self._version is None:
            yield from Walker(self._objective, self._subspace, self._expected).measure(rows[:1])
            self._version = object()
        if not len(chunks):
            return
        self._share()
        for chunk, (found, seconds) in self._pool.results(_measure, chunks, memory=self._bytes()):
            chunks.seconds_per_row = seconds / len(chunk.rows)
            yield from ((chunk.first + index, measurements) for index, measurements in found)

    def _splits(self) -> list[Frozen]:
        return [each for each in (self._objective.data, self._objective.held_out) if each]

    def _share(self) -> None:
        objective, splits = self._objective, self._splits()
        self._pool.share("model", objective.replica, (objective.replica.module, objective.task))
        names = [fingerprint([s.fingerprint, *(b.sizes for b in s.blocks)]) for s in splits]
        for name, split in zip(names, splits, strict=True):
            self._pool.share(name, 0, split.blocks)
        # The data has travelled apart, and only once.
        accounts = [replace(objective.evaluator(s).accounts, data=Frozen(())) for s in splits]
        assignment = Assignment(
            list(zip(names, accounts, strict=True)),
            objective.seed,
            objective.batchnorm,
            objective.replica.changes_batches,
            objective.choices.made,
            self._subspace,
            self._expected,
        )
        self._pool.share("slice", self._version, assignment)

    def _bytes(self) -> int:
        weights = nested.size_in_bytes([self._subspace.contents(), *[self._subspace.base] * 2])
        return weights + sum(
            nested.size_in_bytes(b.content) for s in self._splits() for b in s.blocks
        )


@dataclass
class Assignment:
    """What a worker needs for one slice, beside the model and the batches."""

    splits: list[tuple[str, Any]]  # The name of its batches, and its accounts.
    seed: int
    batchnorm: str
    changes_batches: bool
    choices: Mapping[str, Any]
    subspace: Subspace
    expected: int
    walker: Walker | None = None

    def begin(self, held: dict[str, Any]) -> Walker:
        splits = [Frozen(held[name]) for name, _ in self.splits]
        if "model" in held:
            module, task = held.pop("model")
            held["objective"] = self._rebuilt(module, task, splits[0])
        objective = held["objective"].with_data(*splits).variant(batchnorm=self.batchnorm)
        objective.replica.changes_batches = self.changes_batches
        objective.choices.made.update(self.choices)
        for split, (_, accounts) in zip((objective.data, objective.held_out), self.splits):  # noqa: B905
            objective.evaluator(split).accounts = replace(accounts, data=split)
        placed = nested.map_tensors(
            lambda tensor: tensor.to(objective.device), [self.subspace.base, self.subspace.terms]
        )
        self.subspace = Subspace(*placed)
        return Walker(objective, self.subspace, self.expected)

    def _rebuilt(self, module: torch.nn.Module, task: Any, data: Frozen) -> Objective:
        objective = Objective(
            module,
            task.loss,
            iter(data.cut()[:1]),
            seed=self.seed,
            forward=task.forward,
            penalty=task.penalty,
            metrics=task.metrics,
            device="cuda" if torch.cuda.is_available() else "cpu",
        )
        objective.model = objective.replica.module  # One copy is enough here.
        return objective


def _measure(held: dict[str, Any], chunk: Chunk) -> tuple[list[Any], float]:
    """Runs on a worker."""
    assignment = held["slice"]
    assignment.walker = assignment.walker or assignment.begin(held)
    start = time.perf_counter()
    found = list(assignment.walker.measure(np.array(chunk.rows)))
    return found, time.perf_counter() - start
