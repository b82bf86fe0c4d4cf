"""The step of a finite difference, found by trying: no formula knows a model's kinks and casts."""

import math
import warnings

import torch

from basinscope.curvature.differentiable import shifted
from basinscope.curvature.terms import Parts, Summand, build_term
from basinscope.errors import BasinscopeWarning

_RELATIVE_STEPS = (1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2)
_GOOD_ENOUGH = 1e-6
_DOUBTFUL = 1e-2


def choose_step(summand: Summand, parameters: Parts) -> float:
    """The distance at which a product changes least when that distance is tripled."""
    generator = torch.Generator().manual_seed(0)
    direction = {n: torch.randn(p.shape, generator=generator).to(p) for n, p in parameters.items()}
    scale = 1 + _length(parameters)
    changes: dict[float, float] = {}
    for step in (scale * relative for relative in _RELATIVE_STEPS):
        near, far = (
            build_term(summand, parameters, h).multiply(direction) for h in (step, 3 * step)
        )
        # A step that rounding swallows gives zero twice, which is no agreement.
        if _length(far) > 0:
            changes[step] = _length({n: near[n] - far[n] for n in near if n in far}) / _length(far)
            changes[step] += _slope_error(summand, parameters, step)
            if changes[step] < _GOOD_ENOUGH:
                break
    if not changes:
        return scale * 1e-5
    best = min(changes, key=changes.__getitem__)
    if changes[best] > _DOUBTFUL:
        warnings.warn(
            f"Finite differences are only good to about {changes[best]:.0%} here: the model has "
            "kinks or rounds coarsely. Run all of it in float64 if you can.",
            BasinscopeWarning,
            stacklevel=2,
        )
    return best


def _slope_error(summand: Summand, parameters: Parts, step: float) -> float:
    """How far the loss's fall along its gradient is from that gradient, beyond its own rounding.

    A layer that rounds to fewer digits ignores a small step entirely, at any multiple of it.
    """
    term = build_term(Summand(summand.loss), parameters, step)
    slope = _length(term.gradient)
    if not slope:
        return 0.0
    moved, losses = [parameters[name] for name in term.gradient], []
    for sign in (1, -1):
        with shifted(moved, list(term.gradient.values()), sign * step / slope):
            losses.append(float(summand.loss().detach()))
    noise = 10 * torch.finfo(term.value.dtype).eps * abs(losses[0]) / step
    return max(0.0, abs((losses[0] - losses[1]) / (2 * step) - slope) - noise) / slope


def _length(parts: Parts) -> float:
    return math.hypot(*(float(part.detach().norm()) for part in parts.values()))
