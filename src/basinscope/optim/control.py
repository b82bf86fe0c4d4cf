"""Step-size control from the difference between a Runge-Kutta step and Euler's."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from basinscope.errors import BasinscopeError, BasinscopeWarning

STATE_KEY = "step_size_control"

_UNSTABLE = 1.0  # hλ = 2, where Heun's method stops contracting
_FIRST_STEP = 0.3  # a huge step can land where the gradient vanishes, for an error of only ½
_GAIN = 0.3  # one batch is a noisy witness, so follow it only part of the way
_FASTEST_GROWTH = 1.1
_FLOOR = 1e-12


@dataclass
class StepSizeControl:
    """Keeps ‖ḡ − g₁‖ / ‖g₁‖ near `tolerance` with a multiplier of at most 1 on the rate.

    Along a direction of curvature λ that error is hλ/2 for every method of order two or more.
    """

    tolerance: float
    multiplier: float = 1.0
    accepted: int = 0
    rejected: int = 0

    def judge(self, difference: float, gradient: float) -> bool:
        """Adapt to the norms of ḡ − g₁ and g₁, and say whether to take the step."""
        if gradient == 0:
            return True
        if not math.isfinite(gradient):  # at the present weights, so no fault of the rate
            self.rejected += 1
            return False
        error = difference / gradient if math.isfinite(difference) else math.inf
        factor = self.tolerance / error if error else math.inf
        first = min(self.tolerance, _FIRST_STEP)
        limit = max(_UNSTABLE, 2 * self.tolerance) if self.accepted else first
        if error > limit:
            self.rejected += 1
            self._scale(min(max(factor, 0.1), 0.5))
            return False
        self.accepted += 1
        self._scale(min(factor**_GAIN, _FASTEST_GROWTH))
        return True

    def _scale(self, factor: float) -> None:
        if self.multiplier * factor <= _FLOOR < self.multiplier:
            warnings.warn(
                f"Step-size control has cut the rate by {_FLOOR:g} and the stages still disagree. "
                "The closure must compute the same function each time: draw the batch outside it.",
                BasinscopeWarning,
                stacklevel=2,
            )
        self.multiplier = min(max(self.multiplier * factor, _FLOOR), 1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"multiplier": self.multiplier, "accepted": self.accepted, "rejected": self.rejected}

    def loaded(self, state: Mapping[str, Any] | None) -> "StepSizeControl":
        """A control with this tolerance and the saved state, or a fresh one if none was saved."""
        if state is None:
            return StepSizeControl(self.tolerance)
        try:
            saved = float(state["multiplier"]), int(state["accepted"]), int(state["rejected"])
            if 0 < saved[0] <= 1:
                return StepSizeControl(self.tolerance, *saved)
        except (KeyError, TypeError, ValueError):
            pass
        raise BasinscopeError(
            f"state_dict[{STATE_KEY!r}] is {state!r}; it must hold a multiplier in (0, 1] and the "
            "counts accepted and rejected. Delete the key to start again from the full rate."
        )


@contextmanager
def rates_scaled(base: Optimizer, multiplier: float) -> Iterator[None]:
    """Inside the block the base runs at `multiplier` times its rates; closures run outside it."""
    scheduled = [(group, group["lr"]) for group in base.param_groups] if multiplier != 1 else []
    try:
        for group, rate in scheduled:
            group["lr"] = rate * multiplier
        yield
    finally:
        for group, rate in scheduled:
            group["lr"] = rate
