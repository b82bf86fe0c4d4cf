"""How differently two sets of weights behave, whatever their distance in weight space."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from basinscope.batches import nested
from basinscope.batches.frozen import count
from basinscope.batches.objects import all_tensors
from basinscope.errors import BasinscopeError
from basinscope.objective.batch_shares import WeightedBatch
from basinscope.objective.classification import predictions
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.objective.landscape import ObjectiveLike, landscape_of
from basinscope.objective.measurement import Array, standard_error
from basinscope.objective.provenance import labelled
from basinscope.runtime.progress import track
from basinscope.slices.anchored_grids import anchors_of
from basinscope.weights.points import Weights


def functional_distance(objective: ObjectiveLike, a: Weights, b: Weights) -> xr.Dataset:
    """Measure how differently two networks predict, whatever the distance of their weights.

    The distance in function space is the root of the mean of ‖F_a(x) − F_b(x)‖², where F is the
    softmax for a classifier and the raw output otherwise (Im, Tao and Branson, 2016). It is taken
    on the held-out data if there is some. Sequences count by position, without the positions that
    the loss ignores.

    Parameters
    ----------
    objective
        The model, its loss and its data.
    a, b
        A checkpoint's path, a state dict, a module, or None for the model's own weights.

    Returns
    -------
    xarray.Dataset
        `distance`, and the `disagreement`, which is the share of predicted labels that differ, or
        NaN unless the model is a classifier. Each has a standard error that ends in `_se`.

    Examples
    --------
    >>> float(bs.functional_distance(objective, first, first).distance)
    0.0
    >>> bool(bs.functional_distance(objective, first, initial).disagreement > 0.5)
    True
    """
    landscape = landscape_of(objective)
    if landscape.task.loss is None:
        raise BasinscopeError(
            "functional_distance needs the model's outputs, and loss=None gives only the loss. "
            "Have forward return (output, target), and pass a loss function."
        )
    anchors = anchors_of(landscape, (a, b), "ab")
    first, second = map(landscape.differentiable, anchors.values())
    batches = landscape.evaluator(landscape.held_out).batch_shares.weighted_batches()
    sums = torch.zeros(3, 0, dtype=torch.float64, device="cpu")
    with torch.no_grad(), first.running(), second.running():
        for each in track(batches, "Functional distance"):
            found = _differences(first, second, each)
            # Joined at once: small tensors kept between large ones would fragment the heap.
            sums = torch.cat([sums, found.detach().cpu()], dim=1)
    squares, differing, counted = sums.numpy()
    mean_square, error = _mean(squares, counted)
    distance = np.sqrt(mean_square)
    disagreement, disagreement_se = _mean(differing, counted)
    result = xr.Dataset(
        {
            "distance": distance,
            "distance_se": error / (2 * distance) if distance else 0.0,
            "disagreement": disagreement,
            "disagreement_se": disagreement_se,
        },
        {"anchor": list(anchors)},
    )
    options = {"on": "data" if landscape.held_out is None else "held_out"}
    return labelled(result, "functional_distance", landscape, anchors, options)


def _differences(a: DifferentiableLoss, b: DifferentiableLoss, weighted: WeightedBatch) -> Tensor:
    """Sums of squared differences, of differing labels and of positions, for each example."""
    first, second = (each.forward(weighted.batch, weighted.draw) for each in (a, b))
    one, other = predictions(a.task.loss, *first), predictions(b.task.loss, *second)
    rows = count(weighted.batch)
    if one is not None and other is not None:
        squares = (one.logits.softmax(1) - other.logits.softmax(1)).square_().sum(1)
        differing = (one.logits.argmax(1) != other.logits.argmax(1)) + 0 * squares
        parts = torch.stack([squares, differing, torch.ones_like(squares)]) * one.counted
        return parts.reshape(3, 1 if squares.numel() % rows else rows, -1).sum(2)
    # A distribution is compared by its parameters.
    sides = (nested.tensors(output) or all_tensors(output) for output, _ in (first, second))
    outputs = zip(*sides, strict=True)
    gaps = [(x - y).abs().square() for x, y in outputs if x.is_floating_point() or x.is_complex()]
    units = rows if all(gap.ndim and len(gap) == rows for gap in gaps) else 1
    squares = torch.stack([gap.reshape(units, -1).sum(1) for gap in gaps]).sum(0)
    return torch.stack([squares, squares * np.nan, torch.full_like(squares, rows / units)])


def _mean(sums: Array, counts: Array) -> tuple[float, float]:
    used = counts > 0
    values, shares = sums[used] / counts[used], counts[used] / counts.sum()
    return float(values @ shares), float(standard_error(values, shares))
