"""What one evaluation gives, and the errors that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from basinscope.batches.frozen import FrozenData
from basinscope.linalg.sampling import skewed_reach, t_factor

Array = NDArray[np.float64]


def row_sums(values: Array, shares: Array) -> Array:
    """Σ shares·values on the last axis. Unlike `@`, it rounds a row alike in any company."""
    return np.asarray(np.multiply(values, shares, order="C").sum(-1))


def influence(values: Array, shares: Array) -> Array:
    """Each unit's part in the error of Σ shares·values: the variance is their sum of squares.

    With equal shares this gives the usual standard error of a mean. Units are on the last axis.
    """
    units = len(shares)
    if units < 2:
        return np.full_like(values, np.nan)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = row_sums(values, shares) / shares.sum()
        return np.asarray((values - mean[..., None]) * (shares * np.sqrt(units / (units - 1))))


def standard_error(values: Array, shares: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.sqrt(np.square(influence(values, shares)).sum(-1)))


def error_with_copies(values: Array, shares: Array, data: FrozenData | None) -> tuple[float, float]:
    """`standard_error` and the independent units behind it, where copies are no new evidence."""
    se = float(standard_error(values, shares))
    if data is None:
        return se, len(shares)
    return se * data.repetition**0.5, min(len(shares), data.units / data.repetition)


@dataclass(frozen=True)
class Measurement:
    """The objective at one point, on one set of data."""

    scalars: Mapping[str, float]  # loss, loss_se, and perhaps accuracy and metrics.
    values: Array  # The loss of each unit: an example, or else a batch.
    shares: Array

    @property
    def loss(self) -> float:
        return self.scalars["loss"]

    def interval(self) -> tuple[float, float]:
        """The loss's 95% interval, which is longer on the side where a few large losses lie."""
        se = self.scalars["loss_se"]
        if not np.isfinite(se):
            return np.nan, np.nan
        down, up = skewed_reach(influence(self.values, self.shares), t_factor(len(self.shares)))
        low = self.loss - float(down) * se
        return max(low, 0) if min(self.values.min(), self.loss) >= 0 else low, self.loss + float(
            up
        ) * se


def named_scalars(measurements: Mapping[str, Measurement]) -> dict[str, float]:
    """The scalars of several sets of data, whose keys are the prefixes of their names."""
    return {
        prefix + name: value
        for prefix, measurement in measurements.items()
        for name, value in measurement.scalars.items()
    }
