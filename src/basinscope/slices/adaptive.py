"""Adaptive sampling: evaluate only the points of a slice that interpolation cannot supply.

Each round evaluates the cells that the fit is least sure of, and some at random. Since the fit had
not seen them, they test it. Sampling ends when the latest tests pass and no cell is in doubt.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import RBFInterpolator
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from basinscope.objective.measurement import Array
from basinscope.slices.samples import Samples

Cells = NDArray[np.intp]

_FIRST_SIDE = 7
_GROWTH = 0.07
_RANDOM_EVERY = 6
_CLEAN_ROUNDS = 2
_DOUBTS_IN_TOLERANCE = 3.0
# A slice that needs more than this is evaluated whole: the fit's cost is cubic.
_MOST_SHARE, _MOST_FITTED = 0.6, 2000
_FLAT = 1e-5  # Losses this close differ by rounding, and say nothing of what lies between.
_NEIGHBOURS = 4  # For each axis.
_CELLS_AT_ONCE = 4096


class Fit:
    """A smooth fit to `losses` at `known`: `values` and `doubts` (relative errors) at `wanted`.

    Cubic radial bases are the mean of a Gaussian process. Its standard deviation says how the error
    grows away from the samples, and nearby leave-one-out errors (Rippa, 1999) give it a scale.
    `guide` is a rough version of the loss at `known` and then at `wanted`. The fit takes the
    multiple of it that leaves the smoothest rest. Nearer zero than `floor`, an error counts
    relative to that and not to the loss.
    """

    def __init__(
        self, known: Array, losses: Array, wanted: Array, floor: float, guide: Array | None = None
    ) -> None:
        self.floor, self.spread = floor, float(np.ptp(losses))
        # asinh(loss / knee) is a logarithm for losses that span decades, and stays smooth at zero.
        knee = max(-float(losses.min()), floor)
        count = len(known)
        drift = np.empty((count + len(wanted), 0)) if guide is None else guide[:, None]
        drift = np.arcsinh(drift / knee)
        basis = _basis(known, known, drift[:count])
        corner = np.zeros((basis.shape[1] - count,) * 2)
        inverse = np.linalg.inv(np.block([[basis], [basis[:, count:].T, corner]]))
        weights = inverse[:, :count] @ np.arcsinh(losses / knee)
        heights, variances = np.empty(len(wanted)), np.empty(len(wanted))
        for start in range(0, len(wanted), _CELLS_AT_ONCE):
            part = slice(start, start + _CELLS_AT_ONCE)
            rows = _basis(wanted[part], known, drift[count:][part])
            heights[part], variances[part] = rows @ weights, -(rows @ inverse * rows).sum(axis=1)
        self.values = knee * np.sinh(heights.clip(-700, 700))
        if losses.min() >= 0:
            self.values = self.values.clip(0)

        surprises = weights[:count] ** 2 / np.abs(np.diag(inverse)[:count]).clip(1e-300)
        gaps, nearest = KDTree(known).query(wanted, k=min(_NEIGHBOURS * known.shape[1], count))
        roughness = (surprises[nearest] / gaps).sum(axis=1) / (1 / gaps).sum(axis=1)
        slopes = np.hypot(knee, self.values) / _scale(self.values, floor, self.spread)
        self.doubts = np.sqrt(roughness * variances.clip(0)) * slopes
        self.gaps = gaps[:, 0]


@dataclass(frozen=True)
class AdaptiveSampler:
    """Fills a grid on `axes` to within a relative error of `tolerance`."""

    axes: Sequence[Array]
    tolerance: float
    floor: Callable[[float], float]  # That of `Fit`, given the loss that is nearest zero.
    seed: int = 0

    def run(
        self,
        samples: Samples,
        evaluate: Callable[[Cells], None],
        first: Iterable[int] = (),
        rough: Callable[[], Samples] | None = None,
        rounding: Callable[[], float] = lambda: 0.0,
    ) -> None:
        """Evaluate the cells that are needed, `first` among them, and interpolate the others.

        `rough` fills the grid from fewer examples, as a guide. It is called if much is left to do.
        `rounding` is the error of the evaluated cells so far, which leaves less for interpolation.
        """
        guides: dict[str, Array] = {}
        floor = 0.0
        places, anchors = self._places(), np.fromiter(first, np.intp)
        generator = np.random.default_rng(self.seed)
        evaluate(np.union1d(self._coarse_cells(), anchors))
        rounds: list[tuple[float, float]] = []  # The `_misses` of the latest.
        while len(missing := np.flatnonzero(~samples.evaluated)):
            losses = losses_of(samples)
            usable = np.flatnonzero(np.isfinite(list(losses.values())).all(axis=0))
            if not _can_fit(places, usable, losses):
                evaluate(missing)
                break
            if len(unsafe := _near_divergence(places, samples.evaluated, usable)):
                evaluate(unsafe)
                continue
            both = np.concatenate([usable, missing])
            sizes = np.abs(losses["loss"][usable])
            floor = floor or self.floor(sizes.min()) or _FLAT * sizes.max()
            known, wanted = places[usable], places[missing]
            fits = {
                n: Fit(known, v[usable], wanted, floor, _part(guides.get(n), both))
                for n, v in losses.items()
            }
            doubts = np.max([fit.doubts for fit in fits.values()], axis=0)
            if rough is not None and np.median(doubts) > self.tolerance:
                guides, rough = losses_of(rough()), None
                continue
            allowed = self.tolerance - rounding()
            passed = [error for error, strict in rounds if strict <= allowed]
            is_clean = len(passed) == len(rounds) >= _CLEAN_ROUNDS
            if not is_clean or _DOUBTS_IN_TOLERANCE * doubts.max() > allowed:
                count = max(round(_GROWTH * len(usable)), 3 * len(self.axes) ** 2)
                fresh = _doubtful(places[missing], doubts, fits["loss"].gaps, count, generator)
            elif not len(fresh := _extremes(places, missing, losses, fits, anchors)):
                samples.interpolation_error = max(passed)
                _fill(samples, places, usable, fits)
                return
            else:
                count = 0
            evaluate(missing[fresh])
            kept = rounds[1 - _CLEAN_ROUNDS :] if count else rounds
            rounds = [*kept, _misses(fits, fresh, samples, missing[fresh])]
        samples.interpolation_error = 0.0

    def _places(self) -> Array:
        scaled = [(axis - axis[0]) / np.ptp(axis) for axis in self.axes]
        return np.column_stack([grid.ravel() for grid in np.meshgrid(*scaled, indexing="ij")])

    def _coarse_cells(self) -> Cells:
        picks = [
            np.linspace(0, len(axis) - 1, _FIRST_SIDE).round().astype(int) for axis in self.axes
        ]
        return np.unique(np.ravel_multi_index(np.ix_(*picks), [len(axis) for axis in self.axes]))


def losses_of(samples: Samples) -> dict[str, Array]:
    return {n: samples.scalars[n] for n in ("loss", "held_out_loss") if n in samples.scalars}


def _part(guide: Array | None, cells: Cells) -> Array | None:
    """One that diverged or is flat says nothing."""
    if guide is None or not np.isfinite(part := guide[cells]).all():
        return None
    return part if np.ptp(part) > _FLAT * np.abs(part).max() else None


def _can_fit(places: Array, usable: Cells, losses: dict[str, Array]) -> bool:
    if not _FIRST_SIDE - 2 <= len(usable) <= min(_MOST_FITTED, _MOST_SHARE * len(places)):
        return False
    if np.linalg.matrix_rank(places[usable] - places[usable[0]]) < places.shape[1]:
        return False
    known = [values[usable] for values in losses.values()]
    return all(np.ptp(values) > _FLAT * np.abs(values).max() for values in known)


def _near_divergence(places: Array, evaluated: NDArray[np.bool_], usable: Cells) -> Cells:
    """Cells beside a point that diverged, which no fit can speak for."""
    done, missing = np.flatnonzero(evaluated), np.flatnonzero(~evaluated)
    if len(usable) == len(done):
        return missing[:0]
    _, nearest = KDTree(places[done]).query(places[missing], k=2 ** places.shape[1])
    return np.asarray(missing[~np.isin(done[nearest], usable).all(axis=1)])


def _doubtful(
    places: Array, doubts: Array, gaps: Array, count: int, generator: np.random.Generator
) -> Cells:
    """The most doubtful cells, each of which calms those around it, and a few at random."""
    roughness, chosen = (doubts + 1e-12) / gaps**1.5, []
    for number in range(min(count, len(places))):
        if number % _RANDOM_EVERY == 2:
            chosen.append(int(generator.choice(len(gaps), p=gaps**2 / (gaps**2).sum())))
        else:
            chosen.append(int((roughness * gaps**1.5).argmax()))
        gaps = np.minimum(gaps, np.linalg.norm(places - places[chosen[-1]], axis=1))
    return np.array(chosen)


def _extremes(
    places: Array, missing: Cells, losses: dict[str, Array], fits: dict[str, Fit], anchors: Cells
) -> Cells:
    """The lowest and highest cells, and a line's highest above its chord, must be measured."""
    cells = []
    for name, fit in fits.items():
        whole = losses[name].copy()
        whole[missing] = fit.values
        whole[~np.isfinite(whole)] = np.nan
        cells += [np.nanargmin(whole), np.nanargmax(whole)]
        ends = np.unique(anchors)
        if places.shape[1] == 1 and len(ends) == 2 and np.isfinite(whole[ends]).all():
            between = np.arange(ends[0], ends[1] + 1)
            chord = np.interp(places[between, 0], places[ends, 0], whole[ends])
            cells.append(between[np.nanargmax(whole[between] - chord)])
    return np.flatnonzero(np.isin(missing, cells))


def _misses(
    fits: dict[str, Fit], fresh: Cells, samples: Samples, cells: Cells
) -> tuple[float, float]:
    """The worst error relative to the loss; and to the slice's spread, where that is less."""
    pairs = [
        (fit.values[fresh], samples.scalars[name][cells], fit.floor, fit.spread)
        for name, fit in fits.items()
    ]
    plain = max(relative_errors(a, b, floor).max() for a, b, floor, _ in pairs)
    return float(plain), float(max(relative_errors(*each).max() for each in pairs))


def _fill(samples: Samples, places: Array, usable: Cells, fits: dict[str, Fit]) -> None:
    """Losses by the fit that was tested; other values linearly, within their measured range."""
    missing = ~samples.evaluated
    for name, values in samples.scalars.items():
        if name in fits:
            values[missing] = fits[name].values
        elif np.isfinite(known := values[usable]).all():
            guess = RBFInterpolator(places[usable], known, kernel="linear", degree=1)
            values[missing] = guess(places[missing]).clip(known.min(), known.max())


def relative_errors(expected: Array, found: Array, floor: float, spread: float = np.inf) -> Array:
    """Relative to the loss, or to the `spread` of the slice if that is less. NaN is infinite."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(expected - found) / _scale(found, floor, spread)
    return np.asarray(np.where(np.isnan(errors), np.inf, errors))


def _scale(losses: Array, floor: float, spread: float) -> Array:
    return np.asarray(np.minimum(np.maximum(np.abs(losses), floor), spread))


def _basis(places: Array, known: Array, drift: Array) -> Array:
    distances = cdist(places, known)
    return np.column_stack([distances * distances * distances, np.ones(len(places)), places, drift])
