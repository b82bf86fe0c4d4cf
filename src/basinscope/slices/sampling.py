"""Evaluating the loss at the points of a slice, with progress and resuming."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import xarray as xr

from basinscope.batches.fingerprints import fingerprint
from basinscope.objective.landscape import Landscape
from basinscope.objective.measurement import Array
from basinscope.objective.threshold import default_threshold
from basinscope.runtime.checks import positive_number
from basinscope.runtime.precision import (
    FULL,
    Precision,
    check_precision,
    fastest_precision,
    name_of,
)
from basinscope.runtime.progress import task
from basinscope.slices.adaptive import AdaptiveSampler, Cells
from basinscope.slices.evaluation.on_ray import RayPointEvaluator, evaluator_for
from basinscope.slices.evaluation.point_evaluator import PointEvaluator
from basinscope.slices.reduced_precision import SHARE_OF_TOLERANCE, CheckedPrecision
from basinscope.slices.samples import Samples, unpacked
from basinscope.slices.subspaces import Subspace
from basinscope.weights.points import Point

# What an adaptive slice usually evaluates, for the progress bar and for weighing set-up costs.
ADAPTIVE_SHARE = 0.2
# A plane on many examples is first sampled on this share of them, within these bounds.
_GUIDE_SHARE, _LEAST_FOR_A_GUIDE, _MOST_FOR_A_GUIDE = 1 / 8, 256, 1024
# Fewer points or seconds would not repay the checks of a reduced precision.
_LEAST_TO_REDUCE, _LEAST_SECONDS, _GROSS = 50, 4.0, 2


def accuracy_options(tolerance: float | None, precision: Precision) -> dict[str, Any]:
    """Both checked, as a job records them. The default precision is left out."""
    if tolerance is not None:
        positive_number("tolerance", tolerance)
    check_precision(precision)
    is_default = precision == "auto" or tolerance is None
    return {"tolerance": tolerance} | ({} if is_default else {"precision": precision})


def sample_points(
    landscape: Landscape,
    points: Iterable[Point],
    total: int,
    what: str,
    *,
    keep_units: bool = False,
) -> Samples:
    """Measure at each of some sets of weights, which may be made one at a time."""
    samples, job = Samples(total, keep_units=keep_units), landscape.job
    with task(what, total) as advance:
        for index, point in enumerate(points):
            if not job.stores:
                samples.put(index, landscape.measure(point))
            else:
                key = _key(landscape, keep_units, point.values())
                record = job.remember(key, lambda p=point: samples.packed(landscape.measure(p)))  # type: ignore[misc]
                samples.put(index, unpacked(record))
            advance()
    return samples


def sample(
    landscape: Landscape,
    subspace: Subspace,
    coefficients: Array,
    what: str,
    *,
    keep_units: bool = False,
    axes: Mapping[str, Array] | None = None,
    tolerance: float | None = None,
    precision: Precision = "auto",
    first: Iterable[int] = (),
    partial: Callable[[xr.Dataset], xr.Dataset] | None = None,
) -> Samples:
    """Measure at each row of `coefficients`, or with `tolerance` at those that are needed.

    The rows are the cells of a grid on `axes`, and those in `first` are always evaluated.
    `partial` labels an unfinished grid, which a job then shows in its output.
    """
    samples, job = Samples(len(coefficients), keep_units=keep_units), landscape.job
    total = expected_points(len(coefficients), tolerance)
    _settle_batch_shares(landscape, subspace.base)
    evaluator = evaluator_for(landscape, subspace, total)
    prefix = _key(landscape, keep_units, subspace.contents()) if job.stores else ""

    def key(cell: int, precision: str = FULL) -> str:
        words = f"{prefix} {coefficients[cell].tolist()}"
        return words if precision == FULL else f"{words} {precision}"

    def measure(cells: Cells, precision: str = FULL) -> None:
        missing = []
        for cell in cells:
            if job.stores and (record := job.recall(key(cell, precision))) is not None:
                advance(samples.put(cell, unpacked(record)))
            else:
                missing.append(cell)
        rows = coefficients[missing]
        for index, measurements in evaluator.measure(rows, precision) if missing else ():
            if job.stores:
                job.record(key(missing[index], precision), samples.packed(measurements))
            advance(samples.put(missing[index], measurements))
            job.preview()

    def view(_: None) -> xr.Dataset | None:
        return partial(samples.dataset(**axes)) if partial and axes else None

    few = min(int(_GUIDE_SHARE * landscape.examples), _MOST_FOR_A_GUIDE)

    def rough() -> Samples:
        subset, name = landscape.variant(examples=few), f"{what}, on {few} examples"
        return sample(
            subset,
            subspace,
            coefficients,
            name,
            axes=axes,
            tolerance=tolerance,
            precision=precision,
        )

    def floor(lowest: float) -> float:
        return default_threshold(landscape, subspace.base, lowest) / 2

    with task(what, total) as advance, job.showing(view) if partial else nullcontext():
        if tolerance is None or axes is None:
            measure(np.arange(len(coefficients)))
            return samples
        # A job that an earlier release began without a guide goes on without one.
        guided = len(axes) > 1 and few >= _LEAST_FOR_A_GUIDE
        guided = guided and job.remember(f"{prefix} guided", lambda: not job.recall(key(0)))
        anchors, allowed = np.unique(np.fromiter(first, np.intp)), SHARE_OF_TOLERANCE * tolerance
        chosen = FULL
        if precision == "auto" and total >= _LEAST_TO_REDUCE:
            row = coefficients[anchors[:1]] if len(anchors) else coefficients[:1]
            chosen = job.remember(
                f"{prefix} precision",
                lambda: (
                    FULL
                    if job.recall(key(0))
                    else _fastest_precision(landscape, evaluator, row, allowed, total)
                ),
            )
        points = CheckedPrecision(samples, measure, chosen, allowed, floor, anchors, len(axes) == 1)
        sampler = AdaptiveSampler(list(axes.values()), tolerance, floor, landscape.seed)
        guide = rough if guided else None
        sampler.run(samples, points.evaluate, anchors, guide, rounding=lambda: points.error)
    samples.interpolation_error = (samples.interpolation_error or 0.0) + points.error
    is_reduced = points.precision != FULL
    samples.precision = points.precision if is_reduced else name_of(landscape.layout.dtype)
    return samples


def _fastest_precision(
    landscape: Landscape,
    evaluator: "PointEvaluator | RayPointEvaluator",
    row: Array,
    allowed: float,
    points: int,
) -> str:
    """From one point. The slice's own checks follow, so this only rules out a gross error."""
    if landscape.job.pool is not None or landscape.layout.dtype != torch.float32:
        return FULL
    losses: dict[str, float] = {}

    def run(precision: str) -> float:
        ((_, found),) = evaluator.measure(row, precision)
        return losses.setdefault(precision, found[""].loss)

    def error_of(loss: float) -> float:
        return abs(loss - losses[FULL]) / (_GROSS * abs(losses[FULL]) or 1)

    return fastest_precision(
        landscape.device, run, error_of, allowed, least_seconds=_LEAST_SECONDS / points
    )


def expected_points(cells: int, tolerance: float | None) -> int:
    return cells if tolerance is None else min(cells, max(round(ADAPTIVE_SHARE * cells), 200))


def _settle_batch_shares(landscape: Landscape, point: Point) -> None:
    """Work out at `point` how batches add up: a resume starts at another cell than the first."""
    landscape.replica.load(point)
    for split in filter(None, (landscape.data, landscape.held_out)):
        landscape.evaluator(split).batch_shares  # noqa: B018


def _key(landscape: Landscape, keep_units: bool, weights: Iterable[Any]) -> str:
    data, held_out = (
        landscape.evaluator(split).arrangement if split else ""
        for split in (landscape.data, landscape.held_out)
    )
    return landscape.task_name + fingerprint(
        [data, held_out, landscape.batchnorm, keep_units, *weights]
    )
