"""A uniform sample of a stream of batches, in bounded memory."""

import dis
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator
from math import ceil
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from basinscope.batches import nested
from basinscope.batches.frozen import count, even_sizes, rebatched
from basinscope.batches.rows import features, order_shows
from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.runtime.logs import logger
from basinscope.runtime.progress import task

# So many times the examples that are wanted are held at once; past these bytes, twice as many.
POOL, _POOL_BYTES = 8, 2**30
# A stream without a length, or past it, is taken to be endless after so many batches, or seconds.
ENDLESS_BATCHES, ENDLESS_SECONDS = 100_000, 60
# One that is known to have no end is first tested for drift after so many.
_EARLY_BATCHES, _EARLY_SECONDS = 500, 5.0
_DRIFTS = 1e-4  # The level of a test that ends in a refusal.


def never_ends(data: Any) -> bool:
    """Whether it is a cycle, or comes from a generator that has no way to return."""
    data = data.dataset if type(data) is DataLoader else data
    iterate = getattr(type(data), "__iter__", None)
    if code := getattr(data, "gi_code", None) or getattr(iterate, "__code__", None):
        return not {"RETURN_VALUE", "RETURN_CONST"} & {op.opname for op in dis.Bytecode(code)}
    return isinstance(data, itertools.cycle)


def sample_of(
    batches: Iterable[Any],
    name: str,
    examples: int,
    seed: int,
    length: int | None,
    is_endless: bool = False,
) -> list[Any]:
    """At least `examples` from all over the stream, in its order; all of a short one."""
    with task(f"Reading {name}", length) as advance:
        reservoir, began = _Reservoir(examples, seed), time.monotonic()
        next_notice: float = _EARLY_SECONDS
        for number, batch in enumerate(batches, start=1):
            reservoir.offer(batch)
            advance()
            if number <= (length or 0) or reservoir.head is None:
                continue
            seconds = time.monotonic() - began
            is_late = seconds > ENDLESS_SECONDS
            is_due = is_late or number % ENDLESS_BATCHES == 0
            if is_endless and (number >= _EARLY_BATCHES or seconds > _EARLY_SECONDS):
                # A constant column may be the first class of sorted epochs, which need the wait.
                is_due, is_endless = is_due or _all_vary(reservoir.head), False
            if is_due and (sample := _of_endless(reservoir.head, reservoir.sample())) is not None:
                warnings.warn(
                    f"{name} has not ended after {number:,} batches, so it is taken to be endless "
                    "and sampled from those. Give it a length to have all of it sampled, or cut "
                    "it with itertools.islice.",
                    BasinscopeWarning,
                    stacklevel=2,
                )
                return sample
            if is_late:
                raise BasinscopeError(
                    f"{name} has not ended after {number:,} batches, and its examples change "
                    "along the way, so these cannot stand for the rest. Give it a length, "
                    "shuffle it, or cut it with itertools.islice."
                )
            if seconds > next_notice:
                next_notice = seconds + 2 * _EARLY_SECONDS
                logger.warning(
                    f"Reading {name} to its end, for up to {ENDLESS_SECONDS} s: {number:,} batches "
                    "so far. If it has no end, cut it with itertools.islice."
                )
    return reservoir.sample()


def head_of(batches: Iterable[Any], examples: int) -> Iterator[Any]:
    """The first batches, as many as fill the pool."""
    drawn = 0
    for batch in batches:
        yield batch
        if (drawn := drawn + count(batch)) >= POOL * examples:
            return


def _all_vary(batches: list[Any]) -> bool:
    return all(map(nested.rows, batches)) and bool(np.ptp(features(batches), axis=0).all())


def _of_endless(head: list[Any], sample: list[Any]) -> list[Any] | None:
    """None if the examples drift. The head is preferred, since it does not depend on the clock."""
    if not all(map(nested.rows, head + sample)):
        return sample
    table, (first, drawn) = features(head + sample), (sum(map(count, b)) for b in (head, sample))
    if order_shows(table[first:], [even_sizes(drawn, ceil(drawn / 4))], _DRIFTS):
        return None
    return sample if order_shows(table, [[first, drawn]]) else head


class _Reservoir:
    """Each row, or each batch that has no rows, gets a random key. The lowest keys stay."""

    def __init__(self, examples: int, seed: int) -> None:
        self.head: list[Any] | None = None  # The start of a stream that outgrew the pool.
        self._wanted, self._random = examples, np.random.default_rng(seed)
        self._held: list[tuple[Any, np.ndarray]] = []
        self._examples, self._bytes, self._batch_size, self._bar = 0, 0, 1, 1.0

    def offer(self, batch: Any) -> None:
        pool = POOL if self._bytes < _POOL_BYTES else 2
        if self._examples >= pool * self._wanted:
            self.head = self.head or self.sample()
            self._thin()
        size = nested.rows(batch) or 1
        self._batch_size = max(self._batch_size, size)
        self._keep(batch, self._random.random(size))

    def sample(self) -> list[Any]:
        batches = (batch for batch, _ in self._held)
        return list(batches if self.head is None else rebatched(batches, self._batch_size))

    def _keep(self, batch: Any, keys: np.ndarray) -> None:
        if len(kept := np.flatnonzero(keys < self._bar)):
            part = batch if len(kept) == len(keys) else nested.take(batch, torch.from_numpy(kept))
            self._held.append((part, keys[kept]))
            self._examples += count(part)
            self._bytes += nested.size_in_bytes(part)

    def _thin(self) -> None:
        """Down to half, so that the work is spread over many batches."""
        keys = np.sort(np.concatenate([keys for _, keys in self._held]))
        self._bar = keys[ceil(len(keys) / 2)] if len(keys) > 1 else self._bar
        held, self._held, self._examples, self._bytes = self._held, [], 0, 0
        for batch, own in held:
            self._keep(batch, own)
