"""Samples of two networks' activations on the same inputs, as terms to match."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from basinscope.basins.symmetry.matching import BlockPair, block_pair
from basinscope.basins.symmetry.symmetries import Probe, Symmetries
from basinscope.basins.traced_passes import at_most, batches_of, traced
from basinscope.graph.layers import layer_at
from basinscope.graph.structure import Node
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.objective.landscape import Landscape
from basinscope.runtime.progress import track
from basinscope.weights.points import Point

_MOST_EXAMPLES = 2048
_MOST_ROWS = 16384
_MOST_NUMBERS = 2**27  # for each network


def activation_pairs(
    landscape: Landscape, symmetries: Symmetries, reference: Point, other: Point
) -> list[BlockPair]:
    """Each unit's activations are standardised, so that the search maximises correlation."""
    landscape = at_most(landscape, _MOST_EXAMPLES)
    network = landscape.differentiable(reference)
    batches = batches_of(landscape, 128)
    width = sum(blocks[0].cuts[0].length for blocks in symmetries.probes.values())
    rows = max(min(_MOST_ROWS, _MOST_NUMBERS // max(width, 1)) // len(batches), 1)
    samples = []
    for point in (reference, other):
        network.load(point)
        numbered = track(list(enumerate(batches)), "Recording activations")
        samples.append(
            [_sample(network, b, symmetries, rows, landscape.seed + n) for n, b in numbered]
        )
    terms = []
    for probe, blocks in symmetries.probes.items():
        # A layer to which the two networks route different examples has nothing to compare.
        pairs = [
            (ours, theirs)
            for first, second in zip(*samples, strict=True)
            for ours, theirs in zip(first.pop(probe, []), second.pop(probe, []), strict=False)
            if ours.shape == theirs.shape and ours.shape[1] == blocks[0].cuts[0].length
        ]
        if pairs:
            ours, theirs = (_standardised(torch.cat(side)) for side in zip(*pairs, strict=True))
            terms += [block_pair(block, ours, theirs) for block in blocks]
    return terms


def _sample(
    network: DifferentiableLoss, batch: Any, symmetries: Symmetries, rows: int, seed: int
) -> dict[Probe, list[Tensor]]:
    found = defaultdict(list)

    def observe(node: Node, arguments: dict[str, Any], outputs: list[Tensor]) -> None:
        if (layer := layer_at(node)) is None:
            return
        sides = {
            Probe(layer.label, reads=True): (arguments[layer.reads], layer.input_dim),
            Probe(layer.label, reads=False): (outputs[0], layer.output_dim),
        }
        for probe, (tensor, dim) in sides.items():
            if probe in symmetries.probes:
                matrix = tensor.movedim(dim, -1).reshape(-1, tensor.shape[dim])
                order = torch.randperm(len(matrix), generator=torch.Generator().manual_seed(seed))
                found[probe].append(matrix[order[:rows].to(matrix.device)].float())

    traced(network, batch, observe)
    return found


def _standardised(matrix: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(matrix, dim=0, correction=0)
    # A unit that never varies correlates with nothing, whatever rounding says.
    varies = deviation > 1e-6 * mean.abs()
    return torch.where(varies, (matrix - mean) / deviation, 0)
