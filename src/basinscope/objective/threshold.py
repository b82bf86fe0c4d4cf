"""The change in loss that counts as real, in whatever units the loss has."""

import math

import torch

from basinscope.errors import BasinscopeError
from basinscope.objective.constant_network import ConstantNetwork
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.objective.landscape import Landscape
from basinscope.objective.loss_floor import floor_of, has_true_zero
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
    if not math.isfinite(loss):
        return math.nan
    times = OF_THE_LOSS / OF_THE_CONSTANT
    return OF_THE_CONSTANT * loss_scale(landscape, point, loss, examples, times)


@torch.inference_mode(False)
def loss_scale(
    landscape: Landscape, point: Point, loss: float, examples: int | None = None, times: float = 1
) -> float:
    """The larger of `times` the loss and the best constant's, both counted from the floor.

    The search for that constant starts from `point`, and ends once it is the smaller. So a model
    that is far from its floor, such as a language model, costs two passes over a few examples.
    """
    size = min(landscape.footprint.examples_within(_WIDEST_BYTES, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
    few = landscape.variant(examples=size, held_out=False)
    few.replica.load(point)
    evaluator, key = few.evaluator(), sketch(point)
    is_summed = "loss" in evaluator.batch_shares.summed
    factor = (examples or landscape.examples) / few.examples if is_summed else 1
    # A model that differentiates its outputs has a loss that shifting them does not reach.
    if not (key in evaluator.floors or has_true_zero(few.task) or few.replica.mode.gradients):
        evaluator.floors[key] = None
        with attempt("finding the floor of the loss", BasinscopeError, *UNSUPPORTED):
            few.settle()
            network = DifferentiableLoss(few.replica, evaluator)
            with network.running():
                evaluator.floors[key] = floor_of(ConstantNetwork(network))
    floor, height = evaluator.floors.get(key) or (0.0, abs(loss) / factor)
    least = times * factor * height
    enough = least / factor
    lowest, sought = evaluator.constant_losses.get((key, floor), (math.inf, math.inf))
    if enough < lowest <= sought:
        lowest = -math.inf
        with attempt("finding the best constant's loss", BasinscopeError, *UNSUPPORTED):
            few.settle(point)
            constant = ConstantNetwork(DifferentiableLoss(few.replica, evaluator), floor)
            lowest = constant.lowest_loss(enough)
        evaluator.constant_losses[key, floor] = lowest, enough
    return factor * lowest if enough < lowest < math.inf else least


def adam_epsilon(loss: float) -> float:
    """Adam's usual 1e-8, for a gradient in the units of this loss."""
    return 1e-8 * abs(loss) if 0 < abs(loss) < math.inf else 1e-8
