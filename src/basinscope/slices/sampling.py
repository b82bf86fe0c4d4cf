"""Evaluating many points. Every slice comes through here."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import xarray as xr

from basinscope.core.checks import positive_number
from basinscope.core.fingerprints import fingerprint
from basinscope.core.measurement import Array
from basinscope.core.objective import Objective
from basinscope.core.weights import Point
from basinscope.progress import task
from basinscope.slices.adaptive import Cells, Sampler
from basinscope.slices.dispatching import walker_for
from basinscope.slices.jobs import current_job
from basinscope.slices.samples import Samples, unpacked
from basinscope.slices.subspaces import Subspace

# What an adaptive slice usually evaluates, for the progress bar and for weighing set-up costs.
ADAPTIVE_SHARE = 0.2


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None:
        positive_number("tolerance", tolerance)


def sample_points(
    objective: Objective,
    points: Iterable[Point],
    total: int,
    what: str,
    *,
    keep_units: bool = False,
) -> Samples:
    """Measure at whole points, which may be made one at a time."""
    samples, job = Samples(total, keep_units=keep_units), current_job()
    with task(what, total) as advance:
        for index, point in enumerate(points):
            if not job.stores:
                samples.put(index, objective.measure(point))
            else:
                key = _key(objective, keep_units, point.values())
                record = job.remember(key, lambda p=point: samples.packed(objective.measure(p)))  # type: ignore[misc]
                samples.put(index, unpacked(record))
            advance()
    return samples


def sample(
    objective: Objective,
    subspace: Subspace,
    coefficients: Array,
    what: str,
    *,
    keep_units: bool = False,
    axes: Mapping[str, Array] | None = None,
    tolerance: float | None = None,
    first: Iterable[int] = (),
    partial: Callable[[xr.Dataset], xr.Dataset] | None = None,
) -> Samples:
    """Measure at each row of `coefficients`, or with `tolerance` at those that are needed.

    The rows are the cells of a grid on `axes`, and those in `first` are always evaluated.
    `partial` labels an unfinished grid, which a job then shows in its output.
    """
    samples, job = Samples(len(coefficients), keep_units=keep_units), current_job()
    total = expected_points(len(coefficients), tolerance)
    _audit_at(objective, subspace.base)
    walker = walker_for(objective, subspace, total)
    prefix = _key(objective, keep_units, subspace.contents()) if job.stores else ""

    def key(cell: int) -> str:
        return f"{prefix} {coefficients[cell].tolist()}"

    def evaluate(cells: Cells) -> None:
        for cell in cells if job.stores else ():
            if (record := job.recall(key(cell))) is not None:
                samples.put(cell, unpacked(record))
                advance()
        missing = cells[~samples.evaluated[cells]]
        for index, measurements in walker.measure(coefficients[missing]) if len(missing) else ():
            if job.stores:
                job.record(key(missing[index]), samples.packed(measurements))
            samples.put(missing[index], measurements)
            advance()
            job.preview()

    def view(_: None) -> xr.Dataset | None:
        return partial(samples.dataset(**axes)) if partial and axes else None

    with task(what, total) as advance, job.showing(view) if partial else nullcontext():
        if tolerance is None or axes is None:
            evaluate(np.arange(len(coefficients)))
        else:
            Sampler(list(axes.values()), tolerance, objective.seed).run(samples, evaluate, first)
    return samples


def expected_points(cells: int, tolerance: float | None) -> int:
    return cells if tolerance is None else min(cells, max(round(ADAPTIVE_SHARE * cells), 200))


def _audit_at(objective: Objective, point: Point) -> None:
    """Otherwise the first cell would decide, and a resume starts at another one."""
    objective.replica.load(point)
    for split in filter(None, (objective.data, objective.held_out)):
        objective.evaluator(split).accounts  # noqa: B018


def _key(objective: Objective, keep_units: bool, weights: Iterable[Any]) -> str:
    held_out = objective.held_out.fingerprint if objective.held_out else ""
    return fingerprint(
        [objective.data.fingerprint, held_out, objective.batchnorm, keep_units, *weights]
    )
