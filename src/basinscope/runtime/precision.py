"""The choice of a faster arithmetic than float32, by timing it and by measuring its error."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

import torch

from basinscope.runtime.checks import one_of
from basinscope.runtime.logs import UNSUPPORTED, attempt, gave_up
from basinscope.runtime.switches import arithmetic
from basinscope.runtime.timing import timed

T = TypeVar("T")
Precision = Literal["auto", "float32"]

FULL = "float32"
_REDUCED = {"cpu": ("bfloat16",), "cuda": ("tf32", "bfloat16")}
_SIDES = {"cpu": 384, "cuda": 2048}
_GAIN = 0.8  # Less would not repay the checks against float32.
_DOUBT = 1.5  # So short a timing only rules out what is clearly slower.
_TURNS, _LONG_SECONDS = 3, 0.25


def check_precision(precision: Precision) -> None:
    one_of("precision", precision, ("auto", FULL))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def fast_precisions(device: torch.device, work: float = 1) -> list[str]:
    """Those in which `work` products of matrices may take this device less than one in float32."""
    if device.type not in _REDUCED:
        return []
    matrix = torch.ones(_SIDES[device.type], _SIDES[device.type], device=device)

    def seconds(precision: str) -> float:
        computing = arithmetic(device, precision, wide=True)
        with attempt(f"multiplying in {precision}", *UNSUPPORTED), computing:
            return min(timed(device, lambda: matrix @ matrix) for _ in range(3))
        return math.inf

    limit = _DOUBT * seconds(FULL) / work
    return [precision for precision in _REDUCED[device.type] if seconds(precision) < limit]


def fastest_precision(
    device: torch.device,
    run: Callable[[str], T],
    error_of: Callable[[T], float],
    allowed: float,
    *,
    work: float = 1,
    least_seconds: float = 0,
) -> str:
    """The one in which `run` is fastest, of those whose result has no more error than `allowed`.

    `run(FULL)` is the way to beat. It is only called if the hardware offers another, which
    does `work` times its arithmetic. If it takes under `least_seconds`, it stays.
    """

    def holds(precision: str) -> bool:
        with attempt(f"computing in {precision}", *UNSUPPORTED):
            if (error := error_of(run(precision))) <= allowed:
                return True
            gave_up(f"computing in {precision}", f"its error is {error:.1e}, over {allowed:.1e}")
        return False

    if not (candidates := fast_precisions(device, work)):
        return FULL
    run(FULL)  # The first run of each also sets kernels up.
    times: dict[str, list[float]] = {each: [] for each in (FULL, *filter(holds, candidates))}
    while len(times) > 1 and len(times[FULL]) < _TURNS and sum(times[FULL]) < _LONG_SECONDS:
        for precision, seconds in times.items():  # In turns, since a machine's speed drifts.
            seconds.append(timed(device, partial(run, precision)))
    if min(times[FULL], default=0) <= least_seconds:
        return FULL
    return min(times, key=lambda each: min(times[each]) * (_GAIN if each == FULL else 1))
