"""The interface through which a measurement stores its work as it goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import xarray as xr
from torch import Tensor

from basinscope.weights.points import Point

T = TypeVar("T")


class Job:
    """Where a call keeps its work and runs its tasks. This one stores nothing; see `StoredJob`."""

    stores = False

    def __init__(self, pool: Any = None) -> None:
        self.pool = pool  # Of Ray workers, if there are any.

    def recall(self, key: str) -> Any:
        """The JSON value that was recorded under `key`, or None."""

    def record(self, key: str, value: Any) -> None:
        """Keep a JSON value for a resume."""

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        """A JSON value, computed once however often the job is resumed."""
        return compute()

    def stage(self, name: str, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """A result, likewise."""
        return compute()

    def recall_tensors(self, name: str) -> Point | None:
        """The tensors last recorded under `name`, on the CPU."""

    def record_tensors(self, name: str, tensors: Point) -> None:
        """Keep named tensors for a resume, in place of earlier ones."""

    def tensors(self, name: str, compute: Callable[[], Point]) -> Point:
        """Named tensors, computed once. Those that were read back are on the CPU."""
        return compute()

    def products(self, identity: list[object], multiply: Callable[[], Tensor]) -> Tensor:
        """Hessian-vector products, given all that determines them."""
        return multiply()

    def withdraw_overwritten(self) -> None:
        """Remove the result that this job replaces, before a file of the new one is written."""

    @contextmanager
    def showing(self, view: Callable[[Any], Any]) -> Iterator[None]:
        """`view` makes a partial result out of the one from further in, or out of None."""
        yield

    def preview(self, *, now: bool = False) -> None:
        """Replace the output by what is known so far, unless that was done a moment ago."""
