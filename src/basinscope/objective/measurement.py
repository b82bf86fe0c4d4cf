"""What one evaluation gives, and the errors that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from basinscope.batches.frozen import FrozenData
from basinscope.linalg.sampling import Estimate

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


class Copies(NamedTuple):
    """The copies of a row are no new evidence. By default there are none."""

    repetition: float = 1.0  # The factor by which they raise the variance of a mean.
    independent: float = np.inf  # How many units without copies would be as good.
    draws: bool = False  # Whether the loss draws random numbers, which differ between copies.

    @classmethod
    def of(cls, data: FrozenData, *, draws: bool = False) -> "Copies":
        return cls(data.repetition, data.units / data.repetition, draws)

    @property
    def unpaired(self) -> "Copies":
        """For a loss by itself, of which each draw is evidence. In a difference, draws cancel."""
        return Copies() if self.draws else self

    def freedom(self, units: int) -> float:
        """The degrees of freedom of an error that so many units gave."""
        return max(min(units, self.independent) - 1, 1)


@dataclass(frozen=True)
class Measurement:
    """The objective at one point, on one set of data."""

    scalars: Mapping[str, float]  # loss, loss_se, and perhaps accuracy and metrics.
    values: Array  # The loss of each unit: an example, or else a batch.
    shares: Array
    copies: Copies = field(default_factory=Copies)

    @classmethod
    def of(cls, values: Array, shares: Array, copies: Copies | None = None) -> "Measurement":
        """Of a loss that is their weighted sum."""
        return cls({"loss": float(values @ shares)}, values, shares, copies or Copies())

    @property
    def loss(self) -> float:
        return self.scalars["loss"]

    def interval(self) -> tuple[float, float]:
        """The loss's 95% interval, which is longer on the side where a few large losses lie."""
        if not np.isfinite(self.scalars["loss_se"]):
            return np.nan, np.nan
        deviations, copies = influence(self.values, self.shares), self.copies.unpaired
        freedom = copies.freedom(len(deviations))
        found = Estimate.of(self.loss, deviations, freedom, copies=copies.repetition)
        is_positive = min(self.values.min(), self.loss) >= 0
        return max(found.low, 0) if is_positive else found.low, found.high


def named_scalars(measurements: Mapping[str, Measurement]) -> dict[str, float]:
    """The scalars of several sets of data, whose keys are the prefixes of their names."""
    return {
        prefix + name: value
        for prefix, measurement in measurements.items()
        for name, value in measurement.scalars.items()
    }
