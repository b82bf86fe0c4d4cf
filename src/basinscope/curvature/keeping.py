"""Lets a job keep Hessian products, so that a resumed algorithm finds them done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

# Given all that determines some products, and the function that computes them.
Keeper = Callable[[list[object], Callable[[], Tensor]], Tensor]
_keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)


@contextmanager
def products_kept_by(keeper: Keeper) -> Iterator[None]:
    token = _keeper.set(keeper)
    try:
        yield
    finally:
        _keeper.reset(token)


def current_keeper() -> Keeper | None:
    return _keeper.get()
