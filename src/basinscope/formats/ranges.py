"""Ranges written `min:max:count`, as in tomgoldstein/loss-landscape."""

import math

from basinscope.errors import BasinscopeError


def parse_range(text: str) -> tuple[float, float, int]:
    """Read `min:max:count`, such as `-1:1:51`. Both ends are among the points."""
    try:
        low, high, count = map(float, text.split(":"))
    except ValueError:
        raise BasinscopeError(
            f"The range {text!r} is not three numbers min:max:count. Write it like -1:1:51."
        ) from None
    if not (low < high and math.isfinite(high - low)):
        raise BasinscopeError(f"In the range {text!r}, min must be below max, and both finite.")
    if not (count.is_integer() and count >= 2):
        raise BasinscopeError(f"In the range {text!r}, count must be a whole number, 2 or more.")
    return low, high, int(count)
