"""Choosing the batch size and memory format by timing them."""

import time
from collections.abc import Callable
from typing import Any

import torch

from basinscope.core import nested
from basinscope.core.batches import Frozen, count
from basinscope.core.devices import synchronise
from basinscope.core.memory import available_bytes
from basinscope.core.replica import Replica
from basinscope.core.weighting import close

_FIRST_SIZE = 32
_GAIN = 0.95  # A smaller gain is noise.
_LONG_BATCH_SECONDS = 0.5  # Overheads no longer matter past this.
_LIVE_ACTIVATIONS = 8


def largest_batch(bytes_per_example: int, device: torch.device) -> int:
    room = available_bytes(device) // 2
    if device.type == "cpu":
        room = min(room, 2**30)
    return max(room // (_LIVE_ACTIVATIONS * bytes_per_example), 1)


def _seconds_per_example(run: Callable[[Any], Any], batch: Any, device: torch.device) -> float:
    """The best of three runs, since the first sets kernels up; of one, if it is long."""
    best = float("inf")
    for _ in range(3):
        synchronise(device)
        start = time.perf_counter()
        run(batch)
        synchronise(device)
        best = min(best, time.perf_counter() - start)
        if best > _LONG_BATCH_SECONDS:
            break
    return best / count(batch)


def channels_last_is_faster(replica: Replica, batch: Any) -> bool:
    """And gives the same outputs."""
    if not replica.kernels():
        return False
    replica.set_channels_last(False)
    expected = nested.tensors(replica.forward(batch)[0])
    plain = _seconds_per_example(replica.forward, batch, replica.device)
    replica.set_channels_last(True)
    try:
        same = all(map(close, expected, nested.tensors(replica.forward(batch)[0])))
        seconds = _seconds_per_example(replica.forward, batch, replica.device)
    except RuntimeError:  # A model that calls `.view` needs the plain format.
        return False
    return same and seconds < _GAIN * plain


def choose_size(run: Callable[[Any], Any], data: Frozen, limit: int, device: torch.device) -> int:
    """Grow the batch fourfold for as long as that pays."""
    limit = min(limit, data.blocks[0].examples)
    size = min(_FIRST_SIZE, limit)
    if size == limit:
        return max(size, 1)
    best = _seconds_per_example(run, data.head(size), device)
    while size < limit and best * size < _LONG_BATCH_SECONDS:
        larger = min(4 * size, limit)
        try:
            seconds = _seconds_per_example(run, data.head(larger), device)
        except torch.OutOfMemoryError:
            break
        if seconds > _GAIN * best:
            break
        size, best = larger, seconds
    return size
