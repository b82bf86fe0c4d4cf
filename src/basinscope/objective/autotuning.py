"""Choosing the batch size and memory format by timing, and remembering what was chosen."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from basinscope.batches import nested
from basinscope.batches.frozen import FrozenData, count
from basinscope.objective.example_shares import close
from basinscope.objective.footprint import Footprint
from basinscope.objective.replica import Replica
from basinscope.runtime.devices import available_bytes
from basinscope.runtime.logs import attempt
from basinscope.runtime.timing import timed

T = TypeVar("T")


class TuningChoices:
    """Values are JSON. A key reads "what:where"; results record those that `reported` gives."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self.made, self._shared = dict(shared), shared  # Later calls repeat the choices.
        self._store: Callable[[str, Any], None] | None = None

    def remember(self, key: str, choose: Callable[[], T]) -> T:
        if key not in self.made:
            self.revise(key, choose())
        return self.made[key]

    def revise(self, key: str, value: Any) -> None:
        self.made[key] = self._shared[key] = value
        if self._store is not None:
            self._store(key, value)

    def reported(self, place: str) -> dict[str, Any]:
        """The choices made for everywhere, or for `place`."""
        split = ((*key.partition(":"), value) for key, value in self.made.items())
        return {what: value for what, _, where, value in split if where in ("", place)}

    @contextmanager
    def stored(
        self, earlier: Mapping[str, Any], store: Callable[[str, Any], None]
    ) -> Iterator[None]:
        """Adopt the `earlier` choices, and pass all others to `store`."""
        for key in self.made.keys() - earlier.keys():
            store(key, self.made[key])
        self.made.update(earlier)
        self._shared.update(earlier)
        self._store = store
        try:
            yield
        finally:
            self._store = None


_FIRST_SIZE = 32
_GAIN = 0.95  # A smaller gain is noise.
_LONG_BATCH_SECONDS = 0.5  # Overheads no longer matter past this.
_LIVE_ACTIVATIONS = 8


def largest_batch(footprint: Footprint, device: torch.device) -> int:
    room = available_bytes(device) // 2
    if device.type == "cpu":
        room = min(room, 2**30)
    return footprint.examples_within(room // _LIVE_ACTIVATIONS)


def _seconds_per_example(run: Callable[[Any], Any], batch: Any, device: torch.device) -> float:
    """The best of three runs, since the first sets kernels up; of one, if it is long."""
    best = float("inf")
    for _ in range(3):
        best = min(best, timed(device, lambda: run(batch)))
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
    with attempt("channels last", RuntimeError):  # A model that calls `.view` needs the plain one.
        same = all(map(close, expected, nested.tensors(replica.forward(batch)[0])))
        seconds = _seconds_per_example(replica.forward, batch, replica.device)
        return same and seconds < _GAIN * plain
    return False


def choose_size(
    run: Callable[[Any], Any], data: FrozenData, limit: int, device: torch.device
) -> int:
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
