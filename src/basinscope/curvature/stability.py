"""How sharp a loss an optimizer can descend without oscillating ever wider.

On a quadratic, descent is stable while rate·λ stays below a threshold that depends on the
momentum alone. For Adam and RMSprop λ is an eigenvalue of the preconditioned Hessian, the
preconditioner being held fixed (Cohen et al., 2021 and 2022). This is local and full-batch.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer as far as stability goes. `threshold` is NaN when none is known."""

    name: str
    learning_rate: float
    threshold: float
    adaptive: bool = False

    @property
    def limit(self) -> float:
        """The largest sharpness that is stable at this learning rate."""
        return self.threshold * (1 / self.learning_rate if self.learning_rate else math.inf)

    def largest_rate(self, sharpness: float) -> float:
        """The largest learning rate that is stable at this sharpness."""
        return self.threshold * (math.inf if sharpness <= 0 else 1 / sharpness)


def threshold(momentum: float = 0.0, *, nesterov: bool = False, dampening: float = 0.0) -> float:
    """The bound on rate·λ, for the update m ← momentum·m + (1 − dampening)·gradient."""
    heavy_ball = 2 * (1 + momentum) / (1 - dampening) if dampening < 1 else math.inf
    return heavy_ball / (1 + 2 * momentum) if nesterov else heavy_ball


def group_rule(group: Mapping[str, Any], steps: float = math.inf) -> UpdateRule:
    """The rule of one parameter group, told by its keys, which a saved state dict has too."""
    # A one-cycle schedule ends a hair below zero.
    rate = math.nan if group.get("lr") is None else max(float(group["lr"]), 0.0)
    if {"betas", "amsgrad"} <= group.keys():
        beta = float(group["betas"][0])
        # Bias correction lengthens the first steps.
        bound = threshold(beta, dampening=beta) * (1 - beta ** max(steps, 1))
        return UpdateRule("Adam", rate, bound, adaptive=True)
    if {"alpha", "centered", "momentum"} <= group.keys():
        return UpdateRule("RMSprop", rate, threshold(group["momentum"]), adaptive=True)
    if not {"momentum", "dampening", "nesterov"} <= group.keys():
        return UpdateRule("unknown", rate, math.nan)
    if not group["momentum"]:
        return UpdateRule("SGD", rate, threshold())
    name = "SGD with Nesterov momentum" if group["nesterov"] else "SGD with momentum"
    bound = threshold(group["momentum"], nesterov=group["nesterov"], dampening=group["dampening"])
    return UpdateRule(name, rate, bound)
