"""A line search down the gradient."""

import numpy as np
import xarray as xr
from torch import Tensor

from basinscope.core.objective import Objective
from basinscope.core.results import labelled
from basinscope.core.weights import Named
from basinscope.linalg.symmetric import norm
from basinscope.slices.sampling import sample
from basinscope.slices.subspaces import Subspace


def descent(
    objective: Objective, point: Named, gradient: Tensor, sharpness: float, points: int
) -> xr.Dataset:
    """The loss at point − step·gradient, and the most that it drops.

    The best step is at least about 1/sharpness, and far longer where the gradient lies in flat
    directions. So the steps grow geometrically, over four decades at most, and never
    move farther than the weights' norm.
    """
    length = norm(gradient)
    reach = max(norm(objective.layout.flatten(point)), 1.0)
    longest = reach / length if length else 1.0
    shortest = min(0.25 / sharpness if sharpness > 0 else np.inf, longest / 1000)
    steps = np.append(0, np.geomspace(shortest, min(longest, 1e4 * shortest), points - 1))
    subspace = Subspace.around(point, [objective.layout.unflatten(gradient)])
    moves = np.column_stack([np.ones_like(steps), -steps])
    result = sample(objective, subspace, moves, "Line search").dataset(step=steps)
    drop = float(result["loss"][0] - result["loss"].min())
    result = result.assign(drop=drop, gradient_norm=length)
    return labelled(result, "descent", objective, {point.name: point}, {"points": points})
