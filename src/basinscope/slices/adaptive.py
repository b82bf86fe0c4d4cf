"""Choosing the points of a slice that interpolation cannot supply.

The loss is fitted by cubic radial bases after the map asinh(loss / floor), in which a difference
is a relative error for large losses and an absolute one near zero. Each round evaluates the cells
that the fit is least sure of, and some at random. Since the fit had not seen them, they test it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import RBFInterpolator
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from basinscope.core.measurement import Array
from basinscope.slices.samples import Samples

Cells = NDArray[np.intp]

FLOOR = 0.01  # Under this loss, the tolerance is on tolerance·FLOOR instead of on the ratio.
_FIRST_SIDE = 7
_GROWTH = 0.12
_CLEAN_ROUNDS = 2
_MARGIN = 0.7  # Fresh points must come this far inside the tolerance, to cover the unseen rest.
_MOST_FITTED = 3000  # The fit's cost is cubic, so a surface that needs more is evaluated whole.


@dataclass(frozen=True)
class Sampler:
    axes: Sequence[Array]
    tolerance: float
    seed: int = 0

    def run(
        self, samples: Samples, evaluate: Callable[[Cells], None], first: Iterable[int] = ()
    ) -> None:
        """Evaluate the cells that are needed, `first` among them, and interpolate the others."""
        places = self._places()
        generator = np.random.default_rng(self.seed)
        evaluate(np.union1d(self._coarse_cells(), np.fromiter(first, np.intp)))
        recent: list[float] = []
        while not samples.evaluated.all():
            heights, done = _heights(samples), np.flatnonzero(samples.evaluated)
            usable = done[np.isfinite(heights[done]).all(axis=1)]
            if not _FIRST_SIDE - 2 <= len(usable) <= _MOST_FITTED or _is_degenerate(places[usable]):
                evaluate(np.flatnonzero(~samples.evaluated))
            elif len(unsafe := _near_divergence(places, samples.evaluated, done, usable)):
                evaluate(unsafe)
            elif (
                len(recent) >= _CLEAN_ROUNDS
                and max(recent[-_CLEAN_ROUNDS:]) < _MARGIN * self.tolerance
            ):
                samples.interpolation_error = max(recent[-_CLEAN_ROUNDS:])
                _fill(samples, places, usable)
                return
            else:
                fresh = _next_cells(places, samples.evaluated, usable, heights, generator)
                expected = _fitted(places[usable], heights[usable], places[fresh])
                evaluate(fresh)
                misses = np.nan_to_num(_relative(expected, _heights(samples)[fresh]), nan=np.inf)
                recent.append(float(misses.max()))
        samples.interpolation_error = 0.0

    def _places(self) -> Array:
        scaled = [(axis - axis[0]) / np.ptp(axis) for axis in self.axes]
        return np.column_stack([grid.ravel() for grid in np.meshgrid(*scaled, indexing="ij")])

    def _coarse_cells(self) -> Cells:
        picks = [
            np.linspace(0, len(axis) - 1, _FIRST_SIDE).round().astype(int) for axis in self.axes
        ]
        return np.unique(np.ravel_multi_index(np.ix_(*picks), [len(axis) for axis in self.axes]))


def _controlled(samples: Samples) -> list[str]:
    return [name for name in ("loss", "held_out_loss") if name in samples.scalars]


def _heights(samples: Samples) -> Array:
    return np.column_stack([np.arcsinh(samples.scalars[n] / FLOOR) for n in _controlled(samples)])


def _relative(expected: Array, found: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(
            abs(np.sinh(expected) - np.sinh(found)) / np.maximum(abs(np.sinh(found)), 1)
        )


def _is_degenerate(places: Array) -> bool:
    return bool(np.linalg.matrix_rank(places - places[0]) < places.shape[1])


def _fitted(known: Array, values: Array, wanted: Array, kernel: str = "cubic") -> Array:
    return np.asarray(RBFInterpolator(known, values, kernel=kernel, degree=1)(wanted))


def _near_divergence(
    places: Array, evaluated: NDArray[np.bool_], done: Cells, usable: Cells
) -> Cells:
    """Cells beside a point that diverged, which no fit can speak for."""
    open_cells = np.flatnonzero(~evaluated)
    if len(usable) == len(done):
        return open_cells[:0]
    _, nearest = KDTree(places[done]).query(places[open_cells], k=2 ** places.shape[1])
    return np.asarray(open_cells[~np.isin(done[nearest], usable).all(axis=1)])


def _leave_one_out(known: Array, values: Array) -> Array:
    """How far each sample lies from the fit to the others, by Rippa's (1999) formula."""
    linear = np.column_stack([np.ones(len(known)), known])
    corner = np.zeros((linear.shape[1],) * 2)
    inverse = np.linalg.inv(np.block([[cdist(known, known) ** 3, linear], [linear.T, corner]]))
    inverse = inverse[: len(known), : len(known)]
    return np.asarray(np.abs(inverse @ values / np.diag(inverse)[:, None]).max(axis=1))


def _next_cells(
    places: Array,
    evaluated: NDArray[np.bool_],
    usable: Cells,
    heights: Array,
    generator: np.random.Generator,
) -> Cells:
    """Where the error of nearby samples times the distance to them is largest, and a few others."""
    open_cells = np.flatnonzero(~evaluated)
    count = min(max(round(_GROWTH * len(usable)), 3 * places.shape[1] ** 2), len(open_cells))
    errors = _leave_one_out(places[usable], heights[usable])
    gaps, nearest = KDTree(places[usable]).query(places[open_cells], k=2 * places.shape[1])
    local = (errors[nearest] / gaps**2).sum(axis=1) / (1 / gaps**2).sum(axis=1) + 1e-9
    gap, chosen = gaps[:, 0], []
    for number in range(count):
        at_random = number % 4 == 3
        pick = (
            generator.choice(len(gap), p=gap / gap.sum()) if at_random else (local * gap).argmax()
        )
        chosen.append(open_cells[pick])
        gap = np.minimum(gap, np.linalg.norm(places[open_cells] - places[chosen[-1]], axis=1))
    return np.array(chosen)


def _fill(samples: Samples, places: Array, usable: Cells) -> None:
    """Losses by the fit that was tested; other values linearly, within their measured range."""
    missing, losses = ~samples.evaluated, _controlled(samples)
    fit = FLOOR * np.sinh(_fitted(places[usable], _heights(samples)[usable], places[missing]))
    for name, values in samples.scalars.items():
        known = usable[np.isfinite(values[usable])]
        if name in losses:
            least = 0 if values[usable].min() >= 0 else -np.inf
            values[missing] = fit[:, losses.index(name)].clip(least)
        elif len(known) == len(usable):
            guess = _fitted(places[known], values[known], places[missing], "linear")
            values[missing] = guess.clip(values[known].min(), values[known].max())
