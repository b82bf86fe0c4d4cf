"""The points of an adaptive slice in a faster arithmetic, for as long as float32 bears it out."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from basinscope.runtime.logs import gave_up
from basinscope.runtime.precision import FULL
from basinscope.slices.adaptive import Cells, losses_of, relative_errors
from basinscope.slices.samples import Samples

SHARE_OF_TOLERANCE = 0.5
# The first round is checked closely, since noise would make the sampler ask for far more cells.
_CHECK_EVERY, _AT_FIRST = 24, 5
_UNSEEN = 2  # The worst of all cells is up to so many times the worst of those checked.


@dataclass
class CheckedPrecision:
    """Fills `samples`. Anchors, extremes and a few cells of each round are measured in float32.

    If those show too large an error, so are all the others, and the rest of the slice.
    """

    samples: Samples
    measure: Callable[[Cells, str], None]
    precision: str
    allowed: float
    floor: Callable[[float], float]  # As in `AdaptiveSampler`.
    anchors: Cells
    is_line: bool
    error: float = 0.0
    _floor: float = 0.0
    _reduced: set[int] = field(default_factory=set)

    def evaluate(self, cells: Cells) -> None:
        if self.precision == FULL:
            return self.measure(cells, FULL)
        is_anchor = np.isin(cells, self.anchors)
        self.measure(cells[is_anchor], FULL)
        self.measure(cells := cells[~is_anchor], self.precision)
        every = _CHECK_EVERY if self._reduced else _AT_FIRST
        self._reduced.update(cells.tolist())
        some = cells[len(cells) % every // 2 :: every].tolist()
        while checked := self._reduced & {*some, *self._extremes()}:
            self.error = max(self.error, _UNSEEN * self._error_at(checked))
            if self.error > self.allowed:
                gave_up(f"computing in {self.precision}", f"a loss may be off by {self.error:.1e}")
                self.measure(np.array(sorted(self._reduced), np.intp), FULL)
                self.precision, self.error, self._reduced = FULL, 0.0, set()

    def _extremes(self) -> list[int]:
        """The cells that diverged, the lowest, the highest, and a line's highest over its chord."""
        found: list[int] = []
        for losses in losses_of(self.samples).values():
            cells = np.flatnonzero(self.samples.evaluated)
            found += cells[~np.isfinite(losses[cells])].tolist()
            if len(cells := cells[np.isfinite(losses[cells])]):
                found += [cells[losses[cells].argmin()], cells[losses[cells].argmax()]]
            if self.is_line and len(self.anchors) == 2:
                cells = cells[(self.anchors[0] <= cells) & (cells <= self.anchors[1])]
                heights = losses[cells] - np.interp(cells, self.anchors, losses[self.anchors])
                found += cells[np.argsort(heights)[-1:]].tolist()
        return found

    def _error_at(self, chosen: set[int]) -> float:
        """By the sampler's own measure. The cells then have their exact values."""
        cells = np.array(sorted(chosen), np.intp)
        reduced = {name: losses[cells] for name, losses in losses_of(self.samples).items()}
        self.measure(cells, FULL)
        self._reduced -= chosen
        error = 0.0
        for name, losses in losses_of(self.samples).items():
            if (differs := np.isfinite(losses[cells]) | np.isfinite(reduced[name])).any():
                if not len(finite := losses[np.isfinite(losses)]):
                    return np.inf
                self._floor = self._floor or self.floor(np.abs(finite).min())
                errors = relative_errors(reduced[name], losses[cells], self._floor, np.ptp(finite))
                error = max(error, float(errors[differs].max()))
        return error
