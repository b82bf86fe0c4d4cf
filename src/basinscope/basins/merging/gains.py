"""How much better one set of weights is than another on the same examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from basinscope.batches.frozen import FrozenData
from basinscope.objective.measurement import Array, error_with_copies


class Gain(NamedTuple):
    """A paired difference, its standard error, and the degrees of freedom of that."""

    value: float
    se: float
    freedom: float

    def interval(self, among: int = 1) -> tuple[float, float]:
        """At 95%, also if the rival was picked `among` several by looking at these examples."""
        reach = float(stats.t.ppf(1 - 0.025 / among, self.freedom)) * self.se
        return self.value - reach, self.value + reach


def paired_gain(
    value: float, differences: Array, shares: Array, data: FrozenData | None = None
) -> Gain:
    """`differences` are those of each example, or of each group of examples, of `data`."""
    se, units = error_with_copies(differences, shares, data)
    return Gain(value, se, units - 1)


def mean_gain(gains: Sequence[Gain]) -> Gain:
    """Over independent tasks, with Welch's degrees of freedom."""
    values, errors, freedoms = np.array(gains, float).T
    variances = np.square(errors / len(gains))
    freedom = freedoms.sum()
    if variances.sum() > 0:
        freedom = 1 / (np.square(variances / variances.sum()) / freedoms).sum()
    return Gain(float(values.mean()), float(np.sqrt(variances.sum())), float(freedom))
