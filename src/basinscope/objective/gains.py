"""How much lower one loss is than another on the same examples, with its 95% interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from basinscope.linalg.sampling import Estimate
from basinscope.objective.measurement import Measurement, influence


class Paired(NamedTuple):
    """Two measurements on the same examples."""

    before: Measurement
    after: Measurement

    @property
    def gain(self) -> Estimate:
        return gain(*self)


def gain(before: Measurement, after: Measurement, *, among: int = 1) -> Estimate:
    """The fall of the loss. Its differences example by example vary far less than it does.

    The interval also holds if `before` was picked `among` several by looking at these examples.
    It is NaN if there is only one batch.
    """
    return mean_gain([Paired(before, after)], [1.0], among=among)


@np.errstate(invalid="ignore", over="ignore")
def mean_gain(tasks: Sequence[Paired], weights: Sequence[float], *, among: int = 1) -> Estimate:
    """The mean of the weighted gains on independent tasks, with Welch's degrees of freedom."""
    value, deviations, copies, variances, freedoms = 0.0, [], [], [], []
    for (before, after), weight in zip(tasks, weights, strict=True):
        share, repetition = weight / len(tasks), before.copies.repetition
        own = share * influence(before.values - after.values, before.shares)
        value += share * (before.loss - after.loss)
        deviations.append(own)
        copies.append(np.full(len(own), repetition))
        variances.append(repetition * (own @ own))
        freedoms.append(before.copies.freedom(len(own)))
    freedom = sum(freedoms)
    if 0 < sum(variances) < np.inf:
        freedom = 1 / (np.square(np.array(variances) / sum(variances)) / freedoms).sum()
    return Estimate.of(
        value, np.concatenate(deviations), freedom, copies=np.concatenate(copies), among=among
    )
