"""Evaluating many points. Every slice comes through here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from basinscope.core.measurement import Array, Measurement, named_scalars
from basinscope.core.objective import Objective
from basinscope.core.weights import Point, Weights, distinct_names
from basinscope.progress import task
from basinscope.slices.subspaces import Subspace


@dataclass
class Samples:
    """Measurements at a sequence of points."""

    keep_units: bool = False  # Each example's loss at each point, for paired errors.
    scalars: dict[str, list[float]] = field(default_factory=dict)
    units: dict[str, list[Array]] = field(default_factory=dict)
    shares: dict[str, Array] = field(default_factory=dict)

    def add(self, measurements: Mapping[str, Measurement]) -> None:
        for name, value in named_scalars(measurements).items():
            self.scalars.setdefault(name, []).append(value)
        for prefix, measurement in measurements.items() if self.keep_units else ():
            self.units.setdefault(prefix, []).append(measurement.values)
            self.shares[prefix] = measurement.shares

    def dataset(self, **coordinates: Array) -> xr.Dataset:
        """The scalars on a grid whose last axis varied fastest."""
        shape = [len(values) for values in coordinates.values()]
        variables = {
            name: (tuple(coordinates), np.reshape(values, shape))
            for name, values in self.scalars.items()
            if len(values) == len(self.scalars["loss"])
        }
        return xr.Dataset(variables, coordinates)


def _measure_each(
    objective: Objective, points: Iterable[Point | None], total: int, what: str, keep_units: bool
) -> Samples:
    samples = Samples(keep_units)
    with task(what, total) as advance:
        for point in points:
            samples.add(objective.measure(point))
            advance()
    return samples


def sample_points(
    objective: Objective,
    points: Iterable[Point],
    total: int,
    what: str,
    *,
    keep_units: bool = False,
) -> Samples:
    """Measure at whole points, which may be made one at a time."""
    return _measure_each(objective, points, total, what, keep_units)


def sample(
    objective: Objective,
    subspace: Subspace,
    coefficients: Array,
    what: str,
    *,
    keep_units: bool = False,
) -> Samples:
    """Measure at each row of `coefficients`, writing only the tensors that move."""

    def moves() -> Iterable[None]:
        objective.replica.load(subspace.base)
        for row in coefficients:
            subspace.write(objective.replica.tensors, row.tolist())
            yield None

    return _measure_each(objective, moves(), len(coefficients), what, keep_units)


def anchors_of(
    objective: Objective, weights: Sequence[Weights], defaults: Iterable[str]
) -> dict[str, Point]:
    """Named points, each checked against the model; the loss at the first must be finite."""
    points = dict(
        zip(distinct_names(weights, defaults), map(objective.point, weights), strict=True)
    )
    name, start = next(iter(points.items()))
    objective.require_finite(start, name)
    return points


def with_anchors(
    result: xr.Dataset,
    objective: Objective,
    anchors: Mapping[str, Point],
    **positions: Sequence[float],
) -> xr.Dataset:
    """`result` with each anchor's position and loss, measured unless the grid has it."""
    losses = []
    for index, point in enumerate(anchors.values()):
        place = {dim: values[index] for dim, values in positions.items()}
        if all(value in result[dim].values for dim, value in place.items()):
            losses.append(float(result["loss"].sel(place)))
        else:
            losses.append(objective.variant(held_out=False).measure(point)[""].loss)
    placed = {f"anchor_{dim}": ("anchor", np.array(at, float)) for dim, at in positions.items()}
    return (
        result.assign_coords(anchor=list(anchors))
        .assign(placed)
        .assign(anchor_loss=("anchor", losses))
    )
