"""The named points through which a slice runs."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import xarray as xr

from basinscope.core.objective import Objective, require_objective
from basinscope.core.weights import Point, Weights, distinct_names


def anchors_of(
    objective: Objective, weights: Sequence[Weights], defaults: Iterable[str]
) -> dict[str, Point]:
    """Named points, each checked against the model; the loss at the first must be finite."""
    require_objective(objective)
    names = distinct_names(weights, defaults)
    points = dict(zip(names, map(objective.point, weights), strict=True))
    objective.require_finite(points[names[0]], names[0])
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
        on_grid = all(value in result[dim].values for dim, value in place.items())
        if on_grid and result["evaluated"].sel(place):
            losses.append(float(result["loss"].sel(place)))
        else:
            losses.append(objective.variant(held_out=False).measure(point)[""].loss)
    return marked(result, anchors, **positions).assign(anchor_loss=("anchor", losses))


def marked(result: xr.Dataset, names: Iterable[str], **positions: Sequence[float]) -> xr.Dataset:
    placed = {f"anchor_{dim}": ("anchor", np.array(at, float)) for dim, at in positions.items()}
    return result.assign_coords(anchor=list(names)).assign(placed)
