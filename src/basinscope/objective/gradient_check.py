"""The check that moving the parameters moves the loss as its gradient says.

Autograd leaves out whatever passes through `detach`, `no_grad` or a graph that only training mode
keeps, and says nothing. The Hessian would then be that of no function.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.objective import observations
from basinscope.objective.function_modes import HeldPadding
from basinscope.objective.mode_finding import training_classes
from basinscope.objective.model_copies import ModelCopies
from basinscope.objective.replica import Replica, RunMode
from basinscope.runtime.logs import UNSUPPORTED, attempt, gave_up
from basinscope.weights.points import Point

T = TypeVar("T")
# What the curvature runs a module in.
Context = Callable[[nn.Module], AbstractContextManager[None]]

# Relative to the size of the weights. The check is made a little way off, since at a minimum the
# gradient says nothing, and at zero a ReLU has its kink.
_AWAY, _STEPS = 0.2, (3e-3, 7e-4)
_TOLERANCE = 0.03
_MOST_GROUPS = 16


class GradientMismatchError(BasinscopeError):
    """The gradient of the parameters `names` is not the slope of the loss."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(list(names))
        self.names = list(names)

    @property
    def modules(self) -> str:
        owners = list(dict.fromkeys(name.rpartition(".")[0] or name for name in self.names))
        first = ", ".join(owners[:4])
        return f"{first} and {len(owners) - 4} more" if len(owners) > 4 else first

    def __str__(self) -> str:
        return (
            f"Moving the weights of {self.modules} does not move the loss as their gradient says, "
            "so autograd would give a wrong curvature. Look for detach(), .data, no_grad or a "
            "straight-through estimator after them. If that is meant, freeze them with "
            "requires_grad_(False), or choose others with parameters=."
        )


def where_gradients_hold(
    measure: Callable[[list[str] | None], T], names: Sequence[str]
) -> tuple[T, GradientMismatchError | None]:
    """`measure(None)`, or else `measure` of those `names` that pass the check, with the error."""
    left_out: list[str] = []
    while True:
        try:
            kept = [name for name in names if name not in left_out] if left_out else None
            return measure(kept), GradientMismatchError(left_out) if left_out else None
        except GradientMismatchError as error:
            left_out += error.names
            if set(left_out) >= set(names):
                raise


def differentiable_mode(
    copies: ModelCopies, point: Point, names: Sequence[str], context: Context
) -> RunMode:
    """The plainest mode in which the gradient of `names` is the slope of the evaluated loss."""
    plain, module = copies.mode, copies.skeleton.source.module
    candidates = [plain, replace(plain, reloads=True)]
    candidates += [replace(plain, training=c) for c in training_classes(module)]
    expected: observations.Observation = {}

    def passes(mode: RunMode) -> bool | None:
        """None if it cannot be differentiated at all."""
        what = f"differentiating the model {mode}"
        with attempt(what, *UNSUPPORTED):
            check = _SlopeCheck(copies, mode, point, context)
            expected.update(expected or check.evaluated())
            if observations.first_difference(
                expected, check.differentiated(names), check.loss_size
            ):
                gave_up(what, "the loss is not the one that was evaluated")
            elif check.mismatches(names):
                gave_up(what, "the gradient is not the slope of the loss")
            else:
                return True
            return False
        return None

    outcomes = {}
    for mode in dict.fromkeys(candidates):
        outcomes[mode] = passes(mode)
        if outcomes[mode]:
            return mode
    if outcomes[plain] is None:
        return plain  # The measurement will say why.
    culprits, are_cut_off = _SlopeCheck(copies, plain, point, context).culprits(names)
    mismatch = GradientMismatchError(culprits)
    # Weights without any gradient do not train, so their curvature would only mislead.
    if are_cut_off or not passes(attached := replace(plain, ignores_detach=True)):
        raise mismatch
    warnings.warn(
        f"detach() hides a part of the gradient of {mismatch.modules}. The curvature is taken "
        "without it, so it is that of the loss itself, and not quite what training sees.",
        BasinscopeWarning,
        stacklevel=2,
    )
    return attached


def _loss_of(replica: Replica, batch: Any) -> Tensor:
    with replica.running():
        return replica.score(*replica.forward(batch)) + replica.task.penalty_of(replica.module)


class _SlopeCheck:
    def __init__(self, copies: ModelCopies, mode: RunMode, point: Point, context: Context) -> None:
        self._replica = copies.new(mode)
        self._point, self._sample, self._context = point, copies.skeleton.sample, context
        self._directions = 3 if copies.skeleton.footprint.is_small else 1
        self.loss_size = cache(partial(observations.unfitted_loss, copies, point))
        self._place = -1
        self._gradient: dict[str, Tensor | None] = {}
        self._move(0)

    def _move(self, place: int) -> None:
        if place != self._place:
            self._replica.load(self._point)
            observations.perturb(self._replica, _AWAY, place)
            self._place, self._gradient = place, {}
            self._loss = HeldPadding().around(partial(_loss_of, self._replica, self._sample))

    @torch.no_grad()
    def evaluated(self) -> observations.Observation:
        return {observations.LOSS: observations.thin(self._loss())}

    def differentiated(self, names: Sequence[str]) -> observations.Observation:
        """The loss as the curvature computes it. Its gradient is kept."""
        with self._context(self._replica.module):
            loss, weights = self._loss(), [self._replica.tensors[name] for name in names]
            parts: Sequence[Tensor | None] = [None] * len(names)
            if loss.requires_grad:
                parts = torch.autograd.grad(loss, weights, allow_unused=True)
        self._gradient = dict(zip(names, parts, strict=True))
        self._value = float(loss.detach())
        return {observations.LOSS: observations.thin(loss)}

    def mismatches(self, names: Sequence[str]) -> bool:
        """A fault shows in a second place too, where a kink close to the first does not."""
        self._gradient_at(0, names)
        cut = [name for name in names if self._gradient[name] is None]
        tests = [(names, seed) for seed in range(self._directions)]
        if cut:
            tests.append((cut, 0))
        return any(
            all(self._differs(group, place, seed) for place in (0, 1)) for group, seed in tests
        )

    def culprits(self, names: Sequence[str]) -> tuple[list[str], bool]:
        """The parameters at fault, and whether they have no gradient at all."""
        modules: dict[str, list[str]] = {}
        for name in names:
            modules.setdefault(name.rpartition(".")[0] or name, []).append(name)
        parts = list(modules.values())
        groups = np.array_split(np.arange(len(parts)), min(len(parts), _MOST_GROUPS))
        named = [[name for index in group for name in parts[index]] for group in groups]
        found = [name for group in named if self.mismatches(group) for name in group]
        self._gradient_at(0, names)
        # In a large model a group also holds sound modules, which those without a gradient are not.
        cut = [name for name in found if self._gradient[name] is None]
        if cut and self.mismatches(cut):
            return cut, True
        return found or list(names), False

    def _gradient_at(self, place: int, names: Sequence[str]) -> None:
        self._move(place)
        if not set(names) <= self._gradient.keys():
            self.differentiated(names)

    def _differs(self, names: Sequence[str], place: int, seed: int) -> bool:
        """Whether differences over two steps agree on a slope, and the gradient does not."""
        self._gradient_at(place, names)
        generator = torch.Generator().manual_seed(100 + seed)
        direction = {n: observations.noise_like(self._replica.tensors[n], generator) for n in names}
        predicted = squares = 0.0
        for name, part in direction.items():
            if (gradient := self._gradient[name]) is not None:
                products = gradient.to_dense() * part
                predicted += float(products.sum())
                squares += float(products.norm()) ** 2
        slopes = []
        for step in _STEPS:
            ahead, behind = self._either_side(direction, step)
            slopes.append((ahead - behind) / (2 * step))
            gap = abs(slopes[-1] - predicted)
            excess = gap - _TOLERANCE * max(squares**0.5, abs(slopes[-1]))
            if not (excess > 0 and excess > self._rounding() / step):
                return False
        bend = abs(ahead + behind - 2 * self._value) / step
        return abs(slopes[0] - slopes[1]) < gap / 4 and bend < gap / 2 + self._rounding() / step

    def _rounding(self) -> float:
        eps = torch.finfo(self._replica.dtype).eps
        return eps * max(20 * abs(self._value), self.loss_size())

    @torch.no_grad()
    def _either_side(self, direction: dict[str, Tensor], step: float) -> list[float]:
        losses: list[float] = []
        for move in (step, -2 * step, step):
            for name, part in direction.items():
                self._replica.tensors[name].add_(part, alpha=move)
            losses += [float(self._loss().detach())] if len(losses) < 2 else []
        return losses
