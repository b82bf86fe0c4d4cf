"""The largest and smallest eigenvalues."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Unpack

import numpy as np
import xarray as xr
from torch import Tensor

from basinscope.core.checks import whole_number
from basinscope.core.objective import Objective
from basinscope.core.weights import Weights
from basinscope.curvature.layers import layer_by_layer, layer_names
from basinscope.curvature.operators import Curvature, MatrixOptions, hessian
from basinscope.curvature.warm_starts import warm_start
from basinscope.errors import BasinscopeWarning
from basinscope.linalg.lanczos import Eigenpairs, Goal, Haste, Which, extreme_eigenpairs

# Graphs of this size make a product take some tenths of a second on a CPU.
COSTLY_BYTES = 256 * 2**20


def eigenvalues(
    objective: Objective,
    weights: Weights = None,
    *,
    k: int = 1,
    which: Which = "largest",
    tol: float = 1e-3,
    floor: float = 1e-2,
    max_products: int | None = None,
    seconds: float | None = None,
    by_layer: bool | Sequence[str] = False,
    thorough: bool = False,
    **matrix: Unpack[MatrixOptions],
) -> xr.Dataset:
    """The `k` largest, smallest or largest in magnitude of the Hessian's eigenvalues.

    `which="both"` gives `k` from each end. Lanczos iteration stops when the residual ‖Hv − λv‖
    of each is below tol·max(|λ|, floor·max|λ|); a repeated eigenvalue appears as often as it
    occurs. After `max_products` or `seconds`, the best so far come back with `converged` false.
    Where products are costly, it starts from a subset's eigenvectors and stops on the estimated
    error, residual²/gap, unless `thorough`. The further options, which choose the matrix, are
    those of `hessian`.
    """
    goal = Goal(k, which, tol, floor)
    operator = hessian(objective, weights, **matrix)
    if not (thorough or by_layer or max_products is not None or seconds is not None):
        return describe(quick_eigenpairs(operator, goal), operator, goal)
    return eigenvalues_of(
        operator, goal, max_products=max_products, seconds=seconds, by_layer=by_layer
    )


def eigenvalues_of(
    operator: Curvature,
    goal: Goal,
    *,
    max_products: int | None = None,
    seconds: float | None = None,
    by_layer: bool | Sequence[str] = False,
) -> xr.Dataset:
    """`eigenvalues` on an operator already built."""
    if not by_layer:
        pairs = eigenpairs(operator, goal, max_products=max_products, seconds=seconds)
        return describe(pairs, operator, goal)
    layers = layer_names(operator, by_layer)
    share = None if seconds is None else seconds / len(layers)

    def measure(block: Curvature) -> xr.Dataset:
        if block.size < goal.count:
            return _table(_all_pairs(block, goal))
        return _table(eigenpairs(block, goal, max_products=max_products, seconds=share))

    return layer_by_layer(operator, layers, measure, "eigenvalues", asdict(goal))


def is_costly(operator: Curvature) -> bool:
    return operator.graph_bytes >= COSTLY_BYTES


def quick_eigenpairs(operator: Curvature, goal: Goal) -> Eigenpairs:
    """With fewer products if they are costly. The vectors are less exact than the values."""
    if goal.count > operator.size or not is_costly(operator):
        return eigenpairs(operator, goal)
    start, haste, spent = warm_start(operator, goal)
    pairs = eigenpairs(operator, goal, start=start, haste=haste)
    return replace(pairs, products=pairs.products + spent)


def eigenpairs(
    operator: Curvature,
    goal: Goal,
    *,
    start: Tensor | None = None,
    max_products: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    haste: Haste | None = None,
) -> Eigenpairs:
    """Eigenvalues with their vectors; `start` holds guesses at the vectors, as rows."""
    cap = 1000 + 50 * goal.count if max_products is None else max_products
    whole_number("max_products", cap)
    with operator.working_on("Eigenvalues"):
        pairs = extreme_eigenpairs(
            operator,
            goal,
            memory=operator.workspace(2 * goal.count + 3),
            start=start,
            max_products=cap,
            deadline=operator.deadline(seconds),
            seed=operator.objective.seed if seed is None else seed,
            haste=haste,
        )
    if not pairs.converged and max_products is None and seconds is None:
        warnings.warn(
            f"The eigenvalues did not reach tol={goal.tol} in {cap} products. "
            "Raise max_products, tol or floor.",
            BasinscopeWarning,
            stacklevel=2,
        )
    return pairs


def describe(pairs: Eigenpairs, operator: Curvature, goal: Goal) -> xr.Dataset:
    """The result that `eigenvalues` gives for these pairs."""
    return operator.labelled(_table(pairs), "eigenvalues", asdict(goal))


def _all_pairs(block: Curvature, goal: Goal) -> Eigenpairs:
    """A layer with fewer eigenvalues than were asked for gives all that it has."""
    which: Which = "largest" if goal.which == "both" else goal.which
    return eigenpairs(block, Goal(block.size, which, goal.tol, goal.floor))


def _table(pairs: Eigenpairs) -> xr.Dataset:
    return xr.Dataset(
        {
            "eigenvalue": ("mode", pairs.values),
            "residual": ("mode", pairs.residuals),
            "error": ("mode", pairs.errors),
            "converged": pairs.converged,
            "products": pairs.products,
        },
        coords={"mode": np.arange(len(pairs.values))},
    )
