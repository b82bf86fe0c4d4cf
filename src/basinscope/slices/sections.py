"""What all slices share: a grid, a map from it to weights, and the anchors on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from basinscope.core.measurement import Array
from basinscope.core.objective import Objective
from basinscope.core.results import labelled
from basinscope.core.weights import Point
from basinscope.slices.anchors import marked, with_anchors
from basinscope.slices.samples import Samples
from basinscope.slices.sampling import sample
from basinscope.slices.subspaces import Subspace


@dataclass(frozen=True)
class Section:
    kind: str
    anchors: Mapping[str, Point]
    positions: Mapping[str, Sequence[float]]  # Of the anchors, on each axis.
    axes: Mapping[str, Array]
    options: Mapping[str, Any]
    known: xr.Dataset = field(default_factory=xr.Dataset)  # Variables that need no evaluation.

    def sample(
        self,
        objective: Objective,
        subspace: Subspace,
        columns: Sequence[Array],
        *,
        keep_units: bool = False,
    ) -> Samples:
        """Measure the grid, given each term's coefficient at every cell."""

        def partial(grid: xr.Dataset) -> xr.Dataset:
            return self._labelled(objective, marked(grid, self.anchors, **self.positions))

        return sample(
            objective,
            subspace,
            np.column_stack(columns),
            self.kind.capitalize(),
            keep_units=keep_units,
            axes=self.axes,
            tolerance=self.options.get("tolerance"),
            first=self._cells_nearest_anchors(),
            partial=partial,
        )

    def result(self, objective: Objective, grid: xr.Dataset) -> xr.Dataset:
        return self._labelled(
            objective, with_anchors(grid, objective, self.anchors, **self.positions)
        )

    def measure(
        self, objective: Objective, subspace: Subspace, columns: Sequence[Array]
    ) -> xr.Dataset:
        return self.result(
            objective, self.sample(objective, subspace, columns).dataset(**self.axes)
        )

    def _labelled(self, objective: Objective, grid: xr.Dataset) -> xr.Dataset:
        result = labelled(grid.assign(self.known), self.kind, objective, self.anchors, self.options)
        return result.assign_attrs(self.known.attrs)

    def _cells_nearest_anchors(self) -> list[int]:
        """A minimum may be too narrow for a coarse grid to notice."""
        nearest = [
            np.abs(axis[:, None] - np.array(self.positions[dim])).argmin(axis=0)
            for dim, axis in self.axes.items()
        ]
        return list(np.ravel_multi_index(nearest, [len(axis) for axis in self.axes.values()]))
