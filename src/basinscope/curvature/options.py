"""Checks on the options that several measurements share."""

import time
from numbers import Real

from basinscope.errors import BasinscopeError


def require_zero_tol(value: float) -> None:
    if not isinstance(value, Real) or not 0 <= value < 1:
        raise BasinscopeError(f"zero_tol is {value!r}; it must be at least 0 and below 1.")


def deadline_after(seconds: float | None) -> float | None:
    if seconds is None:
        return None
    if not isinstance(seconds, Real) or not seconds >= 0:
        raise BasinscopeError(f"seconds is {seconds!r}; it must be 0 or more.")
    return time.monotonic() + seconds
