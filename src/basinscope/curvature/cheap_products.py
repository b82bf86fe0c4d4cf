"""Cheaper products than exact ones, where a check against an exact product shows that they hold."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from basinscope.batches.fingerprints import fingerprint
from basinscope.curvature.differences import Differences
from basinscope.curvature.operators import Curvature
from basinscope.linalg.symmetric import NotFiniteError, blank_rows, inner_products, norm, signs
from basinscope.objective.observations import sketch
from basinscope.runtime.logs import attempt, gave_up
from basinscope.runtime.precision import FULL, fastest_precision

DIFFERENCES = "float32 differences"
FAILURES = (RuntimeError, NotFiniteError)
# The share by which the first step that is tried changes the gradient, and the ratio of two steps.
_FIRST_CHANGE, _LADDER, _MOST_STEPS = 1.5e-3, 3, 4
# No cheap product has been seen to do better, so a check for less would be time lost.
_LEAST_ERROR = 1e-3
_GRADIENTS_IN_A_PRODUCT = 3
_ESTIMATORS_ERROR, _LEAST_FOR_AN_ESTIMATOR = 5e-3, 24


@dataclass(frozen=True)
class Cheap:
    """The same matrix by other products, which move an eigenvalue by `error` times the largest."""

    operator: Curvature
    precision: str
    error: float
    gradient: Tensor | None = None  # If they have it anyway.


def product_error(found: Tensor, exact: Tensor) -> float:
    """What is off along the exact product moves an eigenvalue at first order; the rest, later."""
    length, off = norm(exact), found.sub_(exact)
    if not 0 < length < math.inf:
        return math.inf
    error = max(norm(off) / 4, abs(float(inner_products(off, exact))) / length) / length
    return error if math.isfinite(error) else math.inf


def cheap_products(operator: Curvature, allowed: float) -> Cheap | None:
    """The cheapest whose error on the first batch is at most `allowed`, if the work is costly."""
    passes, landscape = operator.passes, operator.objective
    is_plain = operator.dtype == torch.float32 and not (passes.by_differences or passes.share.ranks)
    if not (is_plain and allowed >= _LEAST_ERROR and operator.is_costly):
        return None
    key = fingerprint(["cheap products", *operator.identity, sketch(operator.point), allowed])
    with attempt("cheap products", *FAILURES), torch.inference_mode(False):
        precision, error, *step = landscape.job.remember(key, _Check(operator, allowed).best)
        if precision == DIFFERENCES:
            gradient = blank_rows(operator, 1)
            leaf = Differences(passes, {n: p[0] for n, p in operator.parts(gradient).items()})
            leaf.step, leaf.change = step
            return Cheap(operator.through(leaf, precision), precision, error, gradient)
        if precision != FULL:
            operator.release()
            return Cheap(operator.through(passes.variant(precision), precision), precision, error)
    return None


def for_estimator(operator: Curvature, products: int) -> Cheap | None:
    """An estimator ends on no exact product, so its products are first checked on all the data."""
    if products < _LEAST_FOR_AN_ESTIMATOR or products >= operator.size:
        return None
    if (cheap := cheap_products(operator, _ESTIMATORS_ERROR)) is None:
        return None
    with attempt("cheap products", *FAILURES):
        error, rows = cheap.error, signs(operator, 1, torch.Generator().manual_seed(0))
        for _ in range(2):  # A random vector, and then a sharp one.
            found, rows = cheap.operator.apply(rows), operator.apply(rows)
            error = max(error, product_error(found[0], rows[0]))
            rows /= norm(rows[0])
        if error <= _ESTIMATORS_ERROR:
            return Cheap(cheap.operator, cheap.precision, error)
        gave_up("cheap products", f"on all the data their error is {error:.1e}")
    return None


class _Check:
    """Each way's product with the gradient of the first batch, against the exact one."""

    def __init__(self, operator: Curvature, allowed: float) -> None:
        self._operator, self._allowed = operator, allowed
        self._passes = operator.passes.variant(first_batch=True)
        self._gradient = blank_rows(operator, 1)

    def best(self) -> list[Any]:
        """Its name and its error; for differences also their step, and the change that it makes."""
        operator, errors = self._operator, dict[str, float]()
        parts = {name: part[0] for name, part in operator.parts(self._gradient).items()}
        leaf = Differences(self._passes, parts)
        exact = operator.through(self._passes).computed(self._gradient)[0]
        error = math.inf if self._passes.gauss_newton else self._tune(leaf, exact)
        has_differences = error <= self._allowed
        ways = {FULL: leaf if has_differences else self._passes}

        def run(precision: str) -> tuple[str, Tensor]:
            if precision not in ways:
                ways[precision] = self._passes.variant(precision, first_batch=True)
            return precision, operator.through(ways[precision]).computed(self._gradient)[0]

        def error_of(found: tuple[str, Tensor]) -> float:
            return errors.setdefault(found[0], product_error(found[1], exact))

        work = _GRADIENTS_IN_A_PRODUCT if has_differences else 1
        precision = fastest_precision(operator.device, run, error_of, self._allowed, work=work)
        if precision != FULL:
            return [precision, errors[precision]]
        if has_differences:
            return [DIFFERENCES, error, leaf.step, leaf.change * operator.passes.terms]
        gave_up("differences of the gradient", f"their error is {error:.1e}")
        return [FULL, 0.0]

    def _tune(self, leaf: Differences, exact: Tensor) -> float:
        """Give `leaf` the best step: shorter ones while that helps, or else longer ones."""
        operator, length = self._operator, norm(self._gradient[0])
        plain = operator.through(self._passes, scaled=False)
        product = norm(plain.computed(self._gradient)[0] if operator.is_scaled else exact)
        if not 0 < product < math.inf:
            return math.inf

        def use(rung: int) -> None:
            leaf.change = _FIRST_CHANGE * _LADDER**rung * length
            leaf.step = leaf.change * length / product

        errors: dict[int, float] = {}
        rung = 0
        while len(errors) < _MOST_STEPS and rung not in errors:
            use(rung)
            errors[rung] = product_error(operator.through(leaf).computed(self._gradient)[0], exact)
            best = min(errors, key=errors.__getitem__)
            within_reach = self._allowed * _LADDER ** (_MOST_STEPS - len(errors))
            if not self._allowed / 2 < errors[best] < within_reach:
                break
            rung = best - 1 if best - 1 not in errors else best + 1
        use(best)
        return errors[best]
