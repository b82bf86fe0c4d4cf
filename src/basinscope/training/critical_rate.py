"""The rate at which the optimizer's first step stops lowering the loss (Kalra and Barkeshli, 2024).

On a quadratic it is 2/λ, λ being the curvature along the step. Finding it takes one step, and then
forward passes alone, for any optimizer.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.training.runs import Run, Start, losses_if_finite, losses_of
from basinscope.weights.points import Point

_STRIDE, _CLOSE_ENOUGH = 8.0, 1.4
# Shares of the weights' norm: the move that is tried first, and the least that rounding keeps.
_FIRST_MOVE, _LEAST_MOVE = 0.03, 1e-4
_MOST_RETAKES, _MOST_PASSES = 4, 12
# Less than this share of the loss may be rounding.
_ROUNDING = 1e-5


class CriticalRate(NamedTuple):
    rate: float  # NaN if it was not found.
    passes: int  # The forward passes that were made.
    first_guess: float = 0.01  # At this rate, a step moves the weights by a small share.


def critical_rate(run: Run, origin: Start) -> CriticalRate:
    """The rate, if `_MOST_PASSES` forward passes find it.

    A step that lowers the loss at no rate has none. Momentum from a checkpoint can point uphill.
    """
    model = origin.new_model()
    minibatch = next(origin.examples.minibatches(run.batch_size, origin.seed))
    before = sum(losses_of(model, minibatch))
    start = {name: p.detach().clone() for name, p in model.parameters.items()}
    step = _unit_step(run, origin, model, start)
    length = _length(step)
    guess = _FIRST_MOVE * (_length(start) or 1) / length if 0 < length < math.inf else 0.01

    @torch.no_grad()
    def change(rate: float) -> float:
        for name, parameter in model.parameters.items():
            parameter.copy_(start[name]).add_(step[name], alpha=rate)
        after = losses_if_finite(model, minibatch)
        return sum(after) - before if after else math.inf

    low, high, passes, fell, rounding = 0.0, math.inf, 1, False, _ROUNDING * abs(before)
    while passes < _MOST_PASSES and high > _CLOSE_ENOUGH * low:
        rate = _between(low, high) or guess
        rise = change(rate)
        low, high = (low, rate) if rise > rounding else (rate, high)
        fell |= rise < -rounding
        passes += 1
    found = math.sqrt(low * high) if fell and high < math.inf else math.nan
    return CriticalRate(found, passes, guess)


def _unit_step(run: Run, origin: Start, model: DifferentiableLoss, start: Point) -> Point:
    """The step at a rate of 1. With a small loss, that of SGD is lost unless it is taken larger."""
    for retake in range(_MOST_RETAKES + 1):
        rate, moved = _LEAST_MOVE**-retake, origin.new_model() if retake else model
        replace(run, rates=[rate]).train(moved, origin)  # A step is proportional to its rate.
        step = {name: p.detach() - start[name] for name, p in moved.parameters.items()}
        if not _length(step) < _LEAST_MOVE * _length(start):
            break
    return {name: part / rate for name, part in step.items()}


def _length(parts: Point) -> float:
    return math.hypot(*(float(part.norm()) for part in parts.values()))


def _between(low: float, high: float) -> float:
    if high == math.inf:
        return low * _STRIDE
    return math.sqrt(low * high) or high / _STRIDE
