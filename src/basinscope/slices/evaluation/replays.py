"""Measuring points of a subspace by traced programs, in place of the model's own code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basinscope.batches import nested
from basinscope.batches.frozen import count
from basinscope.graph.tracing import NotTraceableError, batch_form, trace, trying_users_code
from basinscope.objective.evaluator import Evaluator, joined
from basinscope.objective.example_shares import close
from basinscope.objective.landscape import HELD_OUT, Landscape
from basinscope.objective.measurement import Array, Measurement
from basinscope.runtime.switches import quiet_vmap
from basinscope.slices.evaluation.programs import Program
from basinscope.slices.subspaces import Subspace

CACHE_BYTES = 256 * 2**20
# Each shape of batch needs its own trace and check.
_MOST_FORMS = 12
ROUNDINGS = 8  # Of the weights at one point. More hardly lower the error.

Outputs = list[Tensor]


def evaluators_of(landscape: Landscape) -> dict[str, Evaluator]:
    held_out = {HELD_OUT: landscape.evaluator(landscape.held_out)} if landscape.held_out else {}
    return {"": landscape.evaluator(), **held_out}


class Replay:
    """Programs for all the batches of an objective. Building it may raise `REPLAY_ERRORS`.

    Its batches are `growth` times as large as the evaluator's.
    """

    def __init__(self, landscape: Landscape, subspace: Subspace, growth: float = 1) -> None:
        self._landscape, self._subspace = landscape, subspace
        self._replica = replica = landscape.replica
        self._evaluators = evaluators_of(landscape)
        self.recomputes = landscape.evaluator().mode == "recompute"
        self._linear = {
            name: terms
            for name, terms in subspace.terms.items()
            if terms[0].is_floating_point() and not name.endswith("running_var")
        }
        layers = replica.live_norms(landscape.resting) if self.recomputes else []
        statistics = {id(buffer) for layer in layers for buffer in layer.buffers()}
        self._moving = {
            name: tensor
            for name, tensor in replica.tensors.items()
            if name in subspace.terms or id(tensor) in statistics
        }
        evaluators = self._evaluators.values()
        self._weighted_batches = {each: each.resized_batches(growth) for each in evaluators}
        self._batches = [
            (evaluator, weighted_batch.batch)
            for evaluator, weighted_batches in self._weighted_batches.items()
            for weighted_batch in weighted_batches
        ]
        forms = [batch_form(batch) for _, batch in self._batches]
        numbers = {form: number for number, form in enumerate(forms)}
        self._forms = [numbers[form] for form in forms]
        examples = dict(zip(self._forms, self._batches, strict=True))
        if len(examples) > _MOST_FORMS:
            raise NotTraceableError("the batches have too many shapes")
        self._examples = sum(count(batch) for _, batch in self._batches)
        self._programs = {form: self._program(*example) for form, example in examples.items()}
        self.fast_paths = set().union(*(each.fast_paths for each in self._programs.values()))
        self.widest = max(program.widest for program in self._programs.values())
        self.widest_made = max(program.widest_made for program in self._programs.values())
        self._names = list(dict.fromkeys(n for p in self._programs.values() for n in p.names))
        needed = {name: subspace.terms[name] for name in self._names if name in subspace.terms}
        self._needed = subspace if self.recomputes else Subspace(subspace.base, needed)
        self._cached: dict[int, Outputs] = {}
        self.cached_bytes = 0

    def _program(self, evaluator: Evaluator, batch: Any) -> Program:
        with self._replica.running(evaluator.mode, evaluator.resting):
            traced = trace(evaluator.outputs, batch, self._moving, self._replica.device)
        # The other half is for what frozen layers give.
        return Program(traced, self._linear, CACHE_BYTES / 2 * count(batch) / self._examples)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.inference_mode(), self._replica.arithmetic(self._replica.precision):
            yield

    def fill_cache(self) -> None:
        """Do the work that no point changes, and keep it while there is room."""
        with self._running():
            for index, (_, batch) in enumerate(self._batches):
                found = self._by_data(index)
                known = {_storage(tensor)[0] for tensor in nested.tensors(batch)}
                size = sum(size for at, size in set(map(_storage, found)) if at not in known)
                if self.cached_bytes + size <= CACHE_BYTES:
                    self._cached[index] = found
                    self.cached_bytes += size

    def agrees(self, row: Sequence[float]) -> bool:
        """Whether a batch of each shape gives what the model gives, at a point not traced."""
        self._subspace.write(self._replica.tensors, row)
        # The last of each shape was traced, so this takes the first.
        for index in map(self._forms.index, self._programs):
            evaluator, batch = self._batches[index]
            running = self._replica.running(evaluator.mode, evaluator.resting)
            with torch.no_grad(), running, trying_users_code():
                expected = evaluator.outputs(batch)
            found = self.run_batch(index, row)
            if not expected[0].isfinite().any() or not same_outputs(expected, found):
                return False
        return True

    def run_batch(self, index: int, row: Sequence[float]) -> Outputs:
        """One batch, with the weights that the replica has now."""
        with self._running():
            return next(self._run(self._tensor(row), self._moving, [index]))

    def measure(self, rows: Array, together: int = 1) -> list[dict[str, Measurement]]:
        """One row; or up to `together`, padded so that no value depends on how many there are."""
        if together == 1:
            self._needed.write(self._replica.tensors, rows[0].tolist())
            if self.recomputes:
                with trying_users_code():
                    self._landscape.settle()
            with self._running():
                columns = [t[None] for t in self._totals(self._tensor(rows[0]), self._moving)]
        else:
            padded = rows[[*range(len(rows)), *[0] * (together - len(rows))]]
            with self._running(), quiet_vmap():
                columns = torch.vmap(self._totals)(self._tensor(padded), self._stacked(padded))
        arrays = [column[: len(rows)].cpu().numpy() for column in columns]
        width = len(arrays) // len(self._evaluators)
        found = [
            evaluator.summaries(
                self._weighted_batches[evaluator], *arrays[i * width : (i + 1) * width]
            )
            for i, evaluator in enumerate(self._evaluators.values())
        ]
        return [dict(zip(self._evaluators, each, strict=True)) for each in zip(*found, strict=True)]

    def _tensor(self, rows: Any) -> Tensor:
        return torch.tensor(rows, dtype=self._replica.dtype, device=self._replica.device)

    def _stacked(self, rows: Array) -> dict[str, Tensor]:
        """The moving weights of each row, along a first axis."""
        factors, stacked = self._tensor(rows).T, {}
        for name in self._names:
            terms = self._subspace.terms[name]
            if name in self._linear:
                columns = factors.view(*factors.shape, *[1] * terms[0].ndim)
                stacked[name] = columns[0] * terms[0]
                for column, term in zip(columns[1:], terms[1:], strict=False):
                    stacked[name].addcmul_(column, term)
            else:
                alone = Subspace({name: terms[0]}, {name: terms})
                stacked[name] = torch.stack([alone.at(row)[name] for row in rows])
        return stacked

    def _totals(self, coefficients: Tensor, weights: dict[str, Tensor]) -> Outputs:
        found = self._run(coefficients, weights, range(len(self._batches)))
        return [
            total
            for evaluator in self._evaluators.values()
            for total in joined(islice(found, len(self._weighted_batches[evaluator])))
        ]

    def _run(
        self, coefficients: Tensor, weights: dict[str, Tensor], indices: Sequence[int]
    ) -> Iterator[Outputs]:
        for form, alike in groupby(indices, self._forms.__getitem__):
            program, batches = self._programs[form], list(alike)
            by_point = program.by_point(coefficients, *map(weights.get, program.names))
            is_rounded = self._replica.precision == "bfloat16"
            versions = program.in_bfloat16(by_point) if is_rounded else repeat(by_point)
            parts = np.array_split(batches, min(len(batches), ROUNDINGS))
            for part, version in zip(parts, versions, strict=False):
                for index in part.tolist():
                    yield program.rest(*self._by_data(index), *version)

    def _by_data(self, index: int) -> Outputs:
        if index in self._cached:
            return self._cached[index]
        program = self._programs[self._forms[index]]
        return list(program.by_data(*nested.tensors(self._batches[index][1])))


def same_outputs(expected: Sequence[Tensor], found: Sequence[Tensor]) -> bool:
    """Counts of right answers may differ by one, where rounding breaks a tie."""
    return all(
        close(a, b) and torch.equal(a.isfinite(), b.isfinite())
        if a.is_floating_point()
        else bool((a - b).abs().max() <= 1)
        for a, b in zip(expected, found, strict=True)
    )


def _storage(tensor: Tensor) -> tuple[int, int]:
    return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
