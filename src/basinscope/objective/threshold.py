"""The change in loss that counts as real, in whatever units the loss has."""

import math

import torch

from basinscope.errors import BasinscopeError
from basinscope.objective.constant_network import ConstantNetwork
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.objective.landscape import Landscape
from basinscope.objective.observations import sketch
from basinscope.runtime.logs import UNSUPPORTED, attempt
from basinscope.weights.points import Point

OF_THE_LOSS, OF_THE_CONSTANT = 0.05, 0.01
_FEWEST_EXAMPLES, _MOST_EXAMPLES, _WIDEST_BYTES = 8, 256, 2**26


def default_threshold(
    landscape: Landscape, point: Point, loss: float, examples: int | None = None
) -> float:
    """The larger of 5% of `loss` and 1% of the best constant's loss. It moves the replica.

    `examples` are those that `loss` was measured on, which matters if the loss is a sum.
    """
    share = OF_THE_LOSS * abs(loss)
    if not math.isfinite(share):
        return math.nan
    constant = constant_loss(landscape, point, share / OF_THE_CONSTANT, examples)
    return max(share, OF_THE_CONSTANT * constant)


@torch.inference_mode(False)
def constant_loss(
    landscape: Landscape, point: Point, least: float = 0.0, examples: int | None = None
) -> float:
    """The loss of the best network that ignores its inputs, or `least` if that is more.

    The search starts from `point` and ends when it falls below `least`. So a model that is far
    from a loss of zero, such as a language model, costs two passes over a few examples.
    """
    size = min(landscape.footprint.examples_within(_WIDEST_BYTES, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
    few = landscape.variant(examples=size, held_out=False)
    evaluator, key = few.evaluator(), sketch(point)
    few.replica.load(point)
    is_summed = "loss" in evaluator.batch_shares.summed
    factor = (examples or landscape.examples) / few.examples if is_summed else 1
    enough = least / factor
    lowest, sought = evaluator.constant_losses.get(key, (math.inf, math.inf))
    if enough < lowest <= sought:
        lowest = -math.inf
        with attempt("finding the best constant's loss", BasinscopeError, *UNSUPPORTED):
            few.settle()
            lowest = ConstantNetwork(DifferentiableLoss(few.replica, evaluator)).lowest_loss(enough)
        evaluator.constant_losses[key] = lowest, enough
    return factor * lowest if enough < lowest < math.inf else least


def adam_epsilon(loss: float) -> float:
    """Adam's usual 1e-8, for a gradient in the units of this loss."""
    return 1e-8 * abs(loss) if 0 < abs(loss) < math.inf else 1e-8
