"""How low a loss can go: the zero of a likelihood, or of any loss plus a constant, means nothing.

The outputs of the last layers are moved down the gradient, each example's by itself. That takes a
squared error or a cross-entropy to zero, and with a constant added, to that constant.
"""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from basinscope.linalg.symmetric import norm
from basinscope.objective.constant_network import ConstantNetwork, Key
from basinscope.objective.replica import is_from_torch_nn
from basinscope.objective.task import Task, is_from_torch

_NEAR_ZERO = 1 / 3  # Of the loss.
_OCTAVES, _BISECTIONS = 20.0, 8
ByCall = dict[tuple[Key, int], Tensor]


class Floor(NamedTuple):
    level: float
    height: float  # Of the loss above it.


def has_true_zero(task: Task) -> bool:
    """Whether that is known without a trial, as of PyTorch's losses but for two likelihoods."""
    is_likelihood = any(name in repr(task.loss).lower() for name in ("gaussian", "poisson"))
    return task.loss is not None and is_from_torch(task.loss) and not is_likelihood


def floor_of(network: ConstantNetwork) -> Floor | None:
    """None if it is zero, or if the loss falls without end or not at all."""
    return _floor_on(network, batches=1) and _floor_on(network, batches=None)  # One shows a zero.


def _floor_on(network: ConstantNetwork, batches: int | None) -> Floor | None:
    start, gradients = _output_gradients(network, batches)
    slope = sum(norm(each.flatten()) ** 2 for each in gradients.values())
    if not (slope > 0 and start):
        return None
    usual = 2 * abs(start) / slope  # This step takes a squared error to zero.

    def loss_after(length: float) -> float:
        calls = Counter[Key]()

        def moved(key: Key, output: Tensor) -> Tensor:
            calls[key] += 1
            if (gradient := gradients.get((key, calls[key]))) is None:
                return output
            is_linear = key[0] is not None and is_from_torch_nn(key[0])
            if not is_linear and output.min() >= 0 and output.max() <= 1:  # Probabilities.
                return (output - length * gradient).clamp(0, 1)
            return output - length * gradient

        try:
            with torch.no_grad():
                return sum(map(float, network.losses(moved, batches)))
        except ValueError:  # A distribution refuses a negative scale.
            return torch.inf

    if any(0 <= loss_after(times * usual) <= _NEAR_ZERO * start for times in (1, 8)):
        return None
    # At the bottom of a parabola, the loss has fallen by half of what its slope promised.
    short, long, lowest = -_OCTAVES, _OCTAVES, start
    for _ in range(_BISECTIONS):
        length = usual * 2 ** (middle := (short + long) / 2)
        lowest = min(lowest, loss := loss_after(length))
        short, long = (middle, long) if start - loss > length * slope / 2 else (short, middle)
    return Floor(lowest, start - lowest) if long < _OCTAVES and lowest < start else None


@torch.enable_grad()
def _output_gradients(network: ConstantNetwork, batches: int | None) -> tuple[float, ByCall]:
    """The loss, and its gradient at each call of a layer that no other layer follows."""
    calls, shifts = Counter[Key](), ByCall()

    def cut_off(key: Key, output: Tensor) -> Tensor:
        calls[key] += 1
        shifts[key, calls[key]] = output.new_zeros(()).expand_as(output).requires_grad_()
        return output.detach() + shifts[key, calls[key]]

    total, gradients = 0.0, ByCall()
    for loss in network.losses(cut_off, batches):
        total += float(loss.detach())
        found = torch.autograd.grad(loss, list(shifts.values()), allow_unused=True)
        gradients |= {at: each for at, each in zip(shifts, found, strict=True) if each is not None}
        shifts.clear()
    return total, gradients
