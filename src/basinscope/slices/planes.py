"""Two-dimensional slices through given points."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from basinscope.core.measurement import Array
from basinscope.core.objective import Objective
from basinscope.core.results import labelled
from basinscope.core.weights import Point, Weights
from basinscope.errors import BasinscopeError
from basinscope.slices import grids
from basinscope.slices.sampling import anchors_of, sample, with_anchors
from basinscope.slices.subspaces import Subspace, distance, inner


def plane(
    objective: Objective,
    a: Weights,
    b: Weights,
    c: Weights,
    *,
    points: int | Sequence[int] = 25,
    margin: float = 0.2,
) -> xr.Dataset:
    """The loss on the plane through three points, on orthonormal axes in absolute distance.

    `a` is the origin and x points toward `b`. The grid covers all three, with `margin` of their
    extent to spare.
    """
    across, up = grids.counts(points)
    anchors = anchors_of(objective, (a, b, c), "abc")
    origin, second, third = anchors.values()
    b_x = distance(objective.layout, origin, second)
    c_x = inner(objective.layout, origin, second, third) / b_x if b_x else np.nan
    c_squared = distance(objective.layout, origin, third) ** 2
    if not c_squared - c_x**2 > 1e-6 * c_squared:
        raise BasinscopeError(
            f"{', '.join(anchors)} span no plane: they lie on one line, or one is not finite. "
            "Use line() for two points."
        )
    at_x, at_y = [0, b_x, c_x], [0, 0, np.sqrt(c_squared - c_x**2)]
    x, y = (
        grids.covering(np.array(at_x), across, margin),
        grids.covering(np.array(at_y), up, margin),
    )
    cell_x, cell_y = grids.mesh(x, y)
    of_c = cell_y / at_y[2]
    of_b = (cell_x - of_c * c_x) / b_x
    result = _mixed(objective, anchors, [1 - of_b - of_c, of_b, of_c], y=y, x=x)
    result = with_anchors(result, objective, anchors, x=at_x, y=at_y)
    return labelled(result, "plane", objective, anchors, {"points": points, "margin": margin})


def bilinear(
    objective: Objective,
    a: Weights,
    b: Weights,
    c: Weights,
    d: Weights,
    *,
    points: int | Sequence[int] = 25,
    span: grids.Span | Sequence[grids.Span] = (0, 1),
) -> xr.Dataset:
    """The loss at β[α·a + (1 − α)·b] + (1 − β)[α·c + (1 − α)·d] (Im, Tao and Branson, 2016)."""
    alphas, betas = grids.axes(span, points)
    anchors = anchors_of(objective, (a, b, c, d), "abcd")
    alpha, beta = grids.mesh(alphas, betas)
    mixtures = [beta * alpha, beta * (1 - alpha), (1 - beta) * alpha, (1 - beta) * (1 - alpha)]
    result = _mixed(objective, anchors, mixtures, beta=betas, alpha=alphas)
    result = with_anchors(result, objective, anchors, alpha=(1, 0, 1, 0), beta=(1, 1, 0, 0))
    return labelled(result, "bilinear", objective, anchors, {"points": points, "span": span})


def barycentric(
    objective: Objective,
    origin: Weights,
    a: Weights,
    b: Weights,
    *,
    points: int | Sequence[int] = 25,
    span: grids.Span | Sequence[grids.Span] = (0, 1),
) -> xr.Dataset:
    """The loss at origin + α[β(a − origin) + (1 − β)(b − origin)] (Im, Tao and Branson, 2016).

    `origin` is usually the initial point that two runs share; it is the whole edge α = 0.
    """
    alphas, betas = grids.axes(span, points)
    anchors = anchors_of(objective, (origin, a, b), ("origin", "a", "b"))
    alpha, beta = grids.mesh(alphas, betas)
    mixtures = [1 - alpha, alpha * beta, alpha * (1 - beta)]
    result = _mixed(objective, anchors, mixtures, beta=betas, alpha=alphas)
    result = with_anchors(result, objective, anchors, alpha=(0, 1, 1), beta=(0.5, 1, 0))
    return labelled(result, "barycentric", objective, anchors, {"points": points, "span": span})


def _mixed(
    objective: Objective, anchors: Mapping[str, Point], mixtures: Sequence[Array], **axes: Array
) -> xr.Dataset:
    subspace = Subspace.through(list(anchors.values()))
    return sample(objective, subspace, np.column_stack(mixtures), "Plane").dataset(**axes)
