"""The loss on a plane around one point."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import xarray as xr
from torch import Tensor

from basinscope.core.checks import whole_number
from basinscope.core.objective import Objective
from basinscope.core.results import labelled
from basinscope.core.weights import Point, Weights
from basinscope.curvature.extremes import eigenpairs
from basinscope.curvature.maps import eigenvalue_map
from basinscope.curvature.operators import hessian
from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.formats.atomic import PathLike
from basinscope.formats.directions import read_directions, write_directions
from basinscope.linalg.lanczos import Goal
from basinscope.slices import grids
from basinscope.slices.directions import NORMALISATIONS, random_directions
from basinscope.slices.sampling import anchors_of, sample, with_anchors
from basinscope.slices.subspaces import Subspace

Directions: TypeAlias = str | PathLike | Sequence[Mapping[str, Tensor]]


def surface(
    objective: Objective,
    weights: Weights = None,
    *,
    directions: Directions = "filter",
    points: int | Sequence[int] = 51,
    span: grids.Span | Sequence[grids.Span] = (-1, 1),
    seed: int = 0,
    eigenvalues: bool = False,
    save_directions: PathLike | None = None,
) -> xr.Dataset:
    """The loss at weights + x·d₁ + y·d₂.

    `directions` is the normalisation of two random ones ("filter", "layer", "weight" or "none";
    Li et al., 2018), "hessian" for the two sharpest at unit length, a pair of state dicts used
    as given, or an HDF5 file of directions such as `save_directions` writes. `points` and `span`
    may be pairs, for x and y. `eigenvalues` adds the Hessian's extremes at every cell.
    """
    x, y = grids.axes(span, points)
    whole_number("seed", seed, least=0)
    anchors = anchors_of(objective, [weights], ["model"])
    (origin,) = anchors.values()
    name, pair = _directions(objective, origin, directions, seed)
    if save_directions is not None:
        write_directions(pair, objective.model, save_directions)
    subspace = Subspace.around(origin, pair)
    if not subspace.terms:
        message = "Both directions are zero, so the surface is flat. If the weights are zero too, "
        warnings.warn(message + 'use directions="none".', BasinscopeWarning, stacklevel=2)
    cell_x, cell_y = grids.mesh(x, y)
    cells = np.column_stack([np.ones_like(cell_x), cell_x, cell_y])
    result = sample(objective, subspace, cells, "Surface").dataset(y=y, x=x)
    result["evaluated"] = xr.ones_like(result["loss"], dtype=bool)
    if eigenvalues:
        ends = eigenvalue_map(
            objective, lambda c: subspace.at((1, x[c[1]], y[c[0]])), (len(y), len(x))
        )
        result = result.assign({key: (("y", "x"), array) for key, array in ends._asdict().items()})
    result = with_anchors(result, objective, anchors, x=[0], y=[0])
    options = {"directions": name, "points": points, "span": span, "seed": seed}
    return labelled(result, "surface", objective, anchors, options).assign_attrs(seed=seed)


def _directions(
    objective: Objective, origin: Point, directions: Directions, seed: int
) -> tuple[str, Sequence[Point]]:
    if isinstance(directions, str) and directions in NORMALISATIONS:
        return directions, random_directions(objective.layout, origin, directions, seed)
    if isinstance(directions, str) and directions == "hessian":
        operator = hessian(objective, origin)
        vectors = eigenpairs(operator, Goal(2), seed=seed).vectors
        return directions, [operator.layout.unflatten(vector) for vector in vectors]
    if isinstance(directions, str | os.PathLike) and os.fspath(directions).endswith(
        (".h5", ".hdf5")
    ):
        directions = read_directions(directions, objective.model)
    if isinstance(directions, tuple | list) and len(directions) == 2:
        pair = [each for each in directions if isinstance(each, Mapping)]
        if len(pair) == 2:
            return "given", [
                objective.slots.fit(each, "A direction", partial=True) for each in pair
            ]
    given = repr(directions) if isinstance(directions, str) else f"a {type(directions).__name__}"
    raise BasinscopeError(
        f"directions is {given}. Give one of {', '.join(map(repr, NORMALISATIONS))}, 'hessian', "
        "a pair of state dicts, or an .h5 file of directions."
    )
