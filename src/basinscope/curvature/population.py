"""Eigenvalues and traces on the distribution that the examples came from."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from basinscope.curvature.operators import Curvature
from basinscope.curvature.sketches import SketchedProducts
from basinscope.linalg import sampling
from basinscope.linalg.hutchinson import ProbeMean, block_sums
from basinscope.linalg.lanczos import Eigenpairs, Goal
from basinscope.linalg.sampling import Population
from basinscope.linalg.symmetric import inner_products, multiply, norm, require_finite

NOTE = "population_note"
NEIGHBOURS = 8
_UNSETTLED = 0.1  # Of the largest eigenvalue in magnitude.
_ENOUGH_PROBES = 8


def with_population(table: xr.Dataset, population: Population, dims: tuple[str, ...]) -> xr.Dataset:
    """`table` with the three variables, and the attribute that explains any NaN among them."""
    ends = {"": population.value, "_low": population.low, "_high": population.high}
    table = table.assign({f"population{end}": (dims, values) for end, values in ends.items()})
    return table.assign_attrs({NOTE: population.note} if population.note else {})


def eigenvalue_population(
    operator: Curvature, pairs: Eigenpairs, goal: Goal, sketches: SketchedProducts | None = None
) -> Population:
    """From each eigenvector's product with each group: a new one, unless `sketches` have it."""
    assert pairs.neighbours is not None
    if note := operator.why_no_groups():
        return Population.unknown(pairs.values.shape, note)
    known = np.isfinite(pairs.values)
    if not pairs.converged:  # Or a more extreme eigenvalue may not have shown itself yet.
        known &= pairs.residuals <= _UNSETTLED * pairs.neighbours.scale
    if not known.all():
        note = "The search stopped before an eigenvalue had settled. Allow it more products."
    if not known.any():
        return Population.unknown(pairs.values.shape, note)

    own, variances = _couplings(operator, pairs, np.flatnonzero(known), sketches)
    deviations = np.full((len(own), len(known)), np.nan)
    deviations[:, known] = own
    others = np.concatenate([pairs.values[known], pairs.neighbours.values])
    table, factor = np.full((3, len(known)), np.nan), sampling.t_factor(len(own))
    for row, mode in enumerate(np.flatnonzero(known)):
        # At 95% the residual serves. The error allows for a far rarer chance.
        value, error = pairs.values[mode], pairs.residuals[mode]
        sign = _end_of(goal, int(mode), value)
        gaps = sign * (value - others)
        # What lies outside the basis is taken to lie at zero, where most of a spectrum does.
        gaps = np.append(gaps, sign * value if sign * value > 0 else gaps.max())
        se = float(np.linalg.norm(own[:, row]))
        # One that is negative or small may be all noise, so its interval must be able to hold 0.
        noise = max(se, np.sqrt(variances[row].sum()))
        is_sharpness = sign > 0 and value > max(error, noise / 2)
        interval = sampling.sharpness_interval if is_sharpness else sampling.eigenvalue_interval
        estimate, *ends = interval(sign * value, error, se, gaps, variances[row], factor)
        table[:, mode] = sign * estimate, *sorted(sign * end for end in ends)
    return Population(table[0], table[1], table[2], deviations, note)


def _end_of(goal: Goal, mode: int, value: float) -> int:
    """1 if the eigenvalue is counted from the top of the spectrum, and −1 if from the bottom."""
    tops = {"largest": True, "smallest": False, "both": mode < goal.k, "magnitude": value >= 0}
    return 1 if tops[goal.which] else -1


def _couplings(
    operator: Curvature, pairs: Eigenpairs, modes: np.ndarray, sketches: SketchedProducts | None
) -> tuple[np.ndarray, np.ndarray]:
    """The groups' deviations in vᵀHv, and the variances of uᵀHv for each of the eigenvectors v.

    u runs over those, the neighbours, and last all other directions together.
    """
    assert pairs.neighbours is not None
    vectors = pairs.vectors if len(modes) == len(pairs.values) else pairs.vectors[modes.tolist()]
    bases = vectors, pairs.neighbours.vectors

    def coordinates(products: Tensor) -> Tensor:
        inside = torch.cat([inner_products(products, basis.T) for basis in bases], dim=1)
        lengths = inside.new_tensor([norm(product) for product in products])
        return torch.column_stack([inside, lengths])

    def outside(parts: np.ndarray) -> np.ndarray:
        return np.asarray((parts[..., -1] ** 2 - (parts[..., :-1] ** 2).sum(axis=-1)).sum(axis=0))

    if sketches is not None and sketches.is_whole:
        parts, penalty, weights, _ = sketches.coordinates(*bases)
    else:
        parts, penalty, weights, _ = operator.by_group(vectors, coordinates)
    # Hv lies in the basis, so outside it the groups add up to minus the penalty's part, if any.
    beyond = outside(parts) - (weights @ weights) * outside(penalty)
    deviations = sampling.group_deviations(parts[..., :-1], weights)
    variances = np.square(deviations).sum(axis=0)
    np.fill_diagonal(variances, 0)
    beyond = beyond.clip(min=0) / (1 - weights @ weights)
    return deviations.diagonal(axis1=1, axis2=2), np.column_stack([variances, beyond])


class GroupedProbes:
    """Takes a trace's first few products group by group, so its interval costs no further one."""

    def __init__(self, operator: Curvature, blocks: Sequence[Sequence[slice]]) -> None:
        self._operator, self._blocks = operator, blocks
        self._forms: list[np.ndarray] = []
        self._weights = np.empty(0)

    def __call__(self, probes: Tensor) -> Tensor:
        operator = self._operator
        if sum(each.shape[1] for each in self._forms) >= _ENOUGH_PROBES or operator.why_no_groups():
            return multiply(operator, probes)
        forms, _, weights, products = operator.by_group(
            probes, lambda part: block_sums(self._blocks, part.mul_(probes)), products=True
        )
        if len(weights) != len(self._weights):  # Running out of memory changes the groups.
            self._forms, self._weights = [], weights
        self._forms.append(forms)
        return require_finite(products)

    def population(self, estimate: ProbeMean) -> Population:
        if note := self._operator.why_no_groups():
            return Population.unknown(estimate.value.shape, note)
        forms = np.concatenate(self._forms, axis=1)
        return sampling.trace_population(
            estimate.value,
            estimate.high - estimate.value,
            forms.reshape(*forms.shape[:2], *estimate.value.shape),
            self._weights,
            exact=estimate.products == self._operator.size,
        )
