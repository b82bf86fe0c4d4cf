"""Trying other weights on other examples: disjoint parts of the data, and paired gains."""

from dataclasses import dataclass

import numpy as np

from basinscope.batches.frozen import FrozenData, count
from basinscope.linalg.sampling import t_factor
from basinscope.objective.landscape import Landscape
from basinscope.objective.measurement import Measurement, error_with_copies

_LEAST_IN_A_PART = 2  # Batch norm needs two examples, and so does an error.


def disjoint_parts(landscape: Landscape, parts: int, examples: int) -> list[Landscape] | None:
    """The objective on `parts` random sets of up to `examples` each, which share no example.

    Batches that cannot be cut stay whole. None means that there is too little to share out.
    """
    wanted = parts * max(examples, _LEAST_IN_A_PART)
    data = landscape.variant(examples=wanted).data
    if not data.divisible and data.units < parts:
        widest = max(map(count, landscape.data.cut()))
        data = landscape.variant(examples=parts * widest).data
    if data.distinct < parts * (_LEAST_IN_A_PART if data.divisible else 1):
        return None
    return [landscape.with_data(data.take(units)) for units in data.deal(parts, landscape.seed)]


@dataclass(frozen=True)
class Gain:
    """A fall of the loss with its 95% interval, which is NaN if there is only one batch."""

    value: float
    se: float
    low: float
    high: float


def paired_gain(before: Measurement, after: Measurement, data: FrozenData) -> Gain:
    """From the differences example by example, which vary far less than the losses do."""
    with np.errstate(invalid="ignore"):
        value = before.loss - after.loss
        se, units = error_with_copies(before.values - after.values, before.shares, data)
    margin = se * t_factor(max(round(units), 2))
    return Gain(value, se, value - margin, value + margin)
