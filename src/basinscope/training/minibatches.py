"""Shuffled minibatches from frozen data, and examples that are set aside from them."""

import statistics
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from basinscope.batches import nested
from basinscope.batches.frozen import FrozenData, count
from basinscope.errors import BasinscopeError, BasinscopeWarning

# A step's examples. There are several parts only where their shapes keep them from being joined.
Minibatch = list[Any]
_PIECES = 4  # Of each batch, where sorted batches have shapes that keep their rows from mixing.


@dataclass(frozen=True)
class Examples:
    """Some units of frozen data: examples if all have one shape, and otherwise batches."""

    data: FrozenData
    in_units: FrozenData  # The same examples, with these as its units.
    units: Tensor
    pieces: int = 1  # How many units each frozen batch has become.

    @classmethod
    def shuffled(cls, data: FrozenData, seed: int) -> "Examples":
        in_units, size, pieces = data, None, 1
        if data.divisible and not data.has_one_shape:
            # The copies of a row would tie all their batches into one part.
            data = data.without_copies()
            if data.is_ordered:
                data, pieces = data.shuffled()[0], _PIECES
                size = max(max(data.blocks[0].sizes) // pieces, 2)
            in_units = data.whole(size)
        return cls(data, in_units, in_units.split([1], seed)[0], pieces)

    @cached_property
    def _batches(self) -> list[Any] | None:
        return None if self.data.has_one_shape else self.in_units.cut()

    def __len__(self) -> int:
        if self._batches is None:
            return len(self.units)
        return sum(count(self._batches[unit]) for unit in self.units.tolist())

    def split(self, share: float, seed: int) -> tuple["Examples", "Examples"]:
        """About `share` of all the units, and the rest. Neither is empty."""
        distinct = self.in_units.distinct
        if distinct < 2:
            raise BasinscopeError(
                "data has one example, or one batch that cannot be cut, so none can be set aside "
                "to judge the trials. Give the objective more data, or held_out=."
            )
        edge = min(max(round(share * distinct), 1), distinct - 1)
        first, second = self.in_units.split([edge / distinct, 1 - edge / distinct], seed)
        return replace(self, units=first), replace(self, units=second)

    def batches(self, size: int) -> Iterator[Any]:
        """Each example once, in batches of at most about `size`, as far as they can be cut."""
        if self._batches is None:
            groups = self.units.tensor_split(max(len(self.units) // size, 1))
            yield from map(self._rows, groups)
            return
        for batch in (self._batches[unit] for unit in self.units.tolist()):
            if not self.data.divisible:
                yield batch
                continue
            rows = torch.arange(count(batch), device="cpu")
            for part in rows.tensor_split(max(round(len(rows) / size), 1)):
                yield nested.take(batch, part)

    def minibatches(self, size: int, seed: int) -> Iterator[Minibatch]:
        """Epoch after epoch without end, in an order that depends on `seed` alone."""
        generator = torch.Generator().manual_seed(seed)
        size = min(size, len(self))
        parts: Minibatch = []
        while True:
            order = self.units[torch.randperm(len(self.units), generator=generator, device="cpu")]
            if self._batches is None:
                starts = range(0, len(order) - size + 1, size)
                yield from ([self._rows(order[start : start + size])] for start in starts)
                continue
            for batch in replace(self, units=order).batches(size):
                parts.append(batch)
                if not self.data.divisible or sum(map(count, parts)) + count(batch) / 2 >= size:
                    yield parts
                    parts = []

    def steps_for(self, batches: list[Any], size: int) -> float:
        """How many minibatches of `size` hold as much as `batches`."""
        if not self.data.divisible:
            return len(batches)
        return sum(map(count, batches)) / min(size, len(self))

    def _rows(self, rows: Tensor) -> Any:
        return next(self.data.gather(rows))[1]


def warn_of_other_batch_size(data: FrozenData, size: int) -> None:
    """A batch that cannot be cut is one step, whatever it holds."""
    if data.divisible:
        return
    usual = statistics.median_high(map(count, data.cut()))
    if usual not in (1, size):  # An object that shows no examples counts as one.
        warnings.warn(
            f"batch_size is {size}, but the batches of data hold {usual} examples and cannot be "
            "cut, so the trials take them as they are. Build the loader with the planned size.",
            BasinscopeWarning,
            stacklevel=3,
        )
