"""How much lower one loss is than another on the same examples, with its 95% interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from basinscope.batches.frozen import FrozenData
from basinscope.linalg.sampling import Estimate
from basinscope.objective.measurement import Measurement, influence


class Paired(NamedTuple):
    """Two measurements on the same `data`, in which the copies of a row are no new evidence."""

    before: Measurement
    after: Measurement
    data: FrozenData | None = None

    @property
    def gain(self) -> Estimate:
        return gain(*self)


def gain(
    before: Measurement, after: Measurement, data: FrozenData | None = None, *, among: int = 1
) -> Estimate:
    """The fall of the loss. Its differences example by example vary far less than it does.

    The interval also holds if `before` was picked `among` several by looking at these examples.
    It is NaN if there is only one batch.
    """
    return mean_gain([Paired(before, after, data)], [1.0], among=among)


@np.errstate(invalid="ignore", over="ignore")
def mean_gain(tasks: Sequence[Paired], weights: Sequence[float], *, among: int = 1) -> Estimate:
    """The mean of the weighted gains on independent tasks, with Welch's degrees of freedom."""
    value, deviations, copies, variances, freedoms = 0.0, [], [], [], []
    for (before, after, data), weight in zip(tasks, weights, strict=True):
        share, repetition = weight / len(tasks), data.repetition if data else 1.0
        own = share * influence(before.values - after.values, before.shares)
        independent = min(len(own), data.units / repetition) if data else len(own)
        value += share * (before.loss - after.loss)
        deviations.append(own)
        copies.append(np.full(len(own), repetition))
        variances.append(repetition * (own @ own))
        freedoms.append(max(independent - 1, 1))
    freedom = sum(freedoms)
    if 0 < sum(variances) < np.inf:
        freedom = 1 / (np.square(np.array(variances) / sum(variances)) / freedoms).sum()
    return Estimate.of(
        value, np.concatenate(deviations), freedom, copies=np.concatenate(copies), among=among
    )
