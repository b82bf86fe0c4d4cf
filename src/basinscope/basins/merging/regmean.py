"""RegMean (Jin et al., 2023): each layer is the least-squares fit to what its parents' layers give.

With G the Gram matrix of a layer's inputs in one parent, the weights are (ΣG)⁻¹ΣGW.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from basinscope.basins.traced_passes import at_most, batches_of, traced
from basinscope.graph.layers import Layer, layer_at, readers
from basinscope.graph.structure import Node
from basinscope.objective.landscape import Landscape
from basinscope.weights.points import Point

_MOST_EXAMPLES, _MOST_INPUTS = 1024, 8192
_OFF_DIAGONAL = 0.9  # The paper's shrinkage.


@torch.no_grad()
def regmean(parents: Iterable[tuple[Landscape, Point]], mean: Point, names: set[str]) -> Point:
    """`mean` with the linear and convolutional layers among `names` fitted.

    Each parent comes with the data on which it should be imitated.
    """
    grams: dict[str, Tensor] = {}
    targets: dict[str, Tensor] = {}
    transposed: dict[str, bool] = {}
    for landscape, point in parents:
        for name, gram in _grams(landscape, point, names, transposed).items():
            gram = _OFF_DIAGONAL * gram + (1 - _OFF_DIAGONAL) * gram.diag().diag()
            change = (point[name] - mean[name]).flatten(1)
            grams[name] = gram + grams.get(name, 0)
            targets[name] = gram @ (change.T if transposed[name] else change) + targets.get(name, 0)
    fitted = dict(mean)
    for name, gram in grams.items():
        # Inputs that never vary keep the mean's weights.
        ridge = 1e-6 * gram.diag().mean() + torch.finfo(gram.dtype).tiny
        gram.diagonal().add_(ridge)
        change = torch.linalg.solve_ex(gram.cpu().double(), targets[name].cpu().double())[0]
        change = (change.T if transposed[name] else change).to(mean[name])
        fitted[name] = mean[name] + change.reshape(mean[name].shape)
    return fitted


def _grams(
    landscape: Landscape, point: Point, names: set[str], transposed: dict[str, bool]
) -> dict[str, Tensor]:
    """The mean XᵀX of each layer. `transposed` learns which weights have a row for each output."""
    landscape = at_most(landscape, _MOST_EXAMPLES)
    network = landscape.differentiable(point)
    sums: dict[str, Tensor] = {}
    counts: dict[str, int] = {}

    def observe(node: Node, arguments: dict[str, Any], _: list[Tensor]) -> None:
        layer = layer_at(node)
        if layer is None or (name := str(layer.weight)) not in names:
            return
        if found := _inputs(layer, arguments, network.tensors[name]):
            rows, transposed[name] = found
            sums[name] = (rows.T @ rows).to(landscape.device) + sums.get(name, 0)
            counts[name] = len(rows) + counts.get(name, 0)

    shared = set()  # Such as an output layer that is also the embedding.
    for batch in batches_of(landscape, 128):
        weights = traced(network, batch, observe).weights
        shared |= {name for name in sums if not all(map(layer_at, readers(weights[name])))}
    return {name: sums[name] / max(counts[name], 1) for name in sums if name not in shared}


def _inputs(layer: Layer, arguments: dict[str, Any], weight: Tensor) -> tuple[Tensor, bool] | None:
    """The inputs as rows, if the output is those times the whole weight or its transpose."""
    inputs = arguments[layer.reads]
    if layer.is_convolution:
        plain = not arguments["transposed"] and arguments["groups"] == 1 and weight.ndim in (3, 4)
        if not plain or layer.operand.shape != weight.shape or weight[0].numel() > _MOST_INPUTS:
            return None
        lift = 4 - weight.ndim  # A sequence is an image of one row.
        patches = F.unfold(
            inputs.unsqueeze(2) if lift else inputs,
            kernel_size=(1,) * lift + weight.shape[2:],
            dilation=[1] * lift + arguments["dilation"],
            padding=[0] * lift + arguments["padding"],
            stride=[1] * lift + arguments["stride"],
        )
        return patches.transpose(1, 2).flatten(0, 1), True
    operand = arguments[next(k for k, v in layer.node.arguments.items() if v is layer.operand)]
    if layer.input_dim != -1 or weight.ndim != 2 or inputs.shape[-1] > _MOST_INPUTS:
        return None
    for is_transposed, view in ((True, weight.T), (False, weight)):
        if (operand.shape[-2:], operand.stride()[-2:]) == (view.shape, view.stride()):
            return inputs.flatten(end_dim=-2), is_transposed
    return None
