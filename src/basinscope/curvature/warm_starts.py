"""Eigenvalues of a costly matrix, from those of an eighth of the data."""

from dataclasses import replace
from math import ceil

import numpy as np
import torch

from basinscope.curvature.operators import Curvature
from basinscope.linalg.lanczos import Eigenpairs, Goal, Haste, extreme_eigenpairs
from basinscope.linalg.symmetric import norm

STRIDE = 8
_SUBSET_TOL = 0.03
_GRADIENT_SHARE = 0.3


def warm_start(operator: Curvature, goal: Goal) -> tuple[torch.Tensor | None, Haste, int]:
    """A guess at the eigenvectors' sum, what it allows, and its cost in whole products.

    The subset lacks the directions that only rare examples excite. The gradient on all the data
    usually has them, and Lanczos adds a random part for those that it has not. An eigenvalue
    repeats because of a symmetry of the model, which a subset shares.
    """
    if operator.batches < STRIDE:
        return None, Haste(), 0
    subset = operator.on_every(STRIDE)
    rough = replace(goal, tol=max(goal.tol, _SUBSET_TOL))
    with subset.working_on("Eigenvalues of a subset"):
        pairs = extreme_eigenpairs(
            subset,
            rough,
            memory=operator.workspace(2 * goal.count + 3),
            max_products=STRIDE * (2 + goal.count),
            seed=operator.objective.seed + 1,
            haste=Haste(),
        )
    guess = pairs.vectors.nan_to_num().sum(0)
    guess /= norm(guess)
    if length := norm(gradient := operator.gradient):
        guess.add_(gradient, alpha=_GRADIENT_SHARE / length)
    return guess, Haste(distinct=_are_distinct(pairs)), ceil(pairs.products / STRIDE)


def _are_distinct(pairs: Eigenpairs) -> bool:
    order = np.argsort(pairs.values)
    values, errors = pairs.values[order], pairs.errors[order]
    return pairs.converged and bool((np.diff(values) > errors[1:] + errors[:-1]).all())
