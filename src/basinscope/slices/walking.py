"""Measuring the objective at points of a subspace, on this machine."""

from collections.abc import Iterator

from basinscope.core.measurement import Array, Measurement
from basinscope.core.objective import Objective
from basinscope.slices.subspaces import Subspace


class Walker:
    """Serves one slice. `expected` is about how many points it will be asked for in all."""

    def __init__(self, objective: Objective, subspace: Subspace, expected: int) -> None:
        self._objective, self._subspace, self._expected = objective, subspace, expected

    def measure(self, rows: Array) -> Iterator[tuple[int, dict[str, Measurement]]]:
        """Each row's index and its measurements, as they finish."""
        replica = self._objective.replica
        replica.load(self._subspace.base)
        for index, row in enumerate(rows):
            self._subspace.write(replica.tensors, row.tolist())
            yield index, self._objective.measure()
