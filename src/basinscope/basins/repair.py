"""Restore the statistics of activations in a mixture of networks (Jordan et al., 2023).

Matched units are not perfectly correlated, so their average varies less than either, and the
signal fades from layer to layer. Repair gives each unit the mixture of its parents' means and of
their standard deviations, by changing its weights and bias.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from basinscope.basins.traced_passes import at_most, batches_of, traced
from basinscope.graph.layers import layer_at, layers_of, readers, sole_user, unit_axis
from basinscope.graph.structure import Graph, Node, Value
from basinscope.objective.batchnorm import tensor_name
from basinscope.objective.landscape import Landscape, ObjectiveLike, landscape_of
from basinscope.objective.provenance import labelled
from basinscope.slices import grids
from basinscope.slices.anchored_grids import anchors_of, with_anchors
from basinscope.slices.lines import with_threshold
from basinscope.slices.mixtures import between
from basinscope.slices.samples import path_dataset
from basinscope.slices.sampling import sample_points
from basinscope.slices.subspaces import Subspace, distance
from basinscope.weights.points import Point, Weights

_MOST_EXAMPLES = 4096


def repaired_line(
    objective: ObjectiveLike, start: Weights, end: Weights, *, points: int = 25
) -> xr.Dataset:
    """Evaluate the loss between two networks, with the activations repaired at each point.

    The units of an averaged network vary less than those of its parents, which is called variance
    collapse. REPAIR (Jordan et al., 2023) rescales and shifts each hidden unit to the interpolated
    mean and standard deviation of its two ends. Batch-norm statistics are estimated again on the
    objective's data, but for layers that were frozen in training. Align the ends first.

    Parameters
    ----------
    objective
        The model, its loss and its data.
    start, end
        A checkpoint's path, a state dict, a module, or None for the model's own weights.
    points
        How many evenly spaced points to evaluate, both ends included.

    Returns
    -------
    xarray.Dataset
        The variables of `line`: `loss` along `alpha`, and `barrier` with its 95% interval.

    Examples
    --------
    >>> path = bs.repaired_line(objective, first, bs.align(objective, first, second), points=3)
    >>> path.loss.dims, bool(path.barrier < 0.1)
    (('alpha',), True)
    """
    landscape = landscape_of(objective)
    alpha = grids.axis((0, 1), points, including=(0, 1))
    anchors = anchors_of(landscape, (start, end), ("start", "end"))
    ends, landscape = list(anchors.values()), between(landscape, anchors)
    repair, landscape = Repair(landscape, ends), with_fresh_statistics(landscape)
    mixtures = (repair.at((1 - share, share)) for share in alpha.tolist())
    samples = sample_points(landscape, mixtures, len(alpha), "Repaired line", keep_units=True)
    result = path_dataset(samples, "alpha", alpha)
    result = result.assign(distance=distance(landscape.layout, *ends))
    result = with_anchors(result, landscape, anchors, alpha=(0, 1))
    result = with_threshold(result, landscape, ends[0])
    return labelled(result, "line", landscape, anchors, {"points": points, "repair": True})


def with_fresh_statistics(landscape: Landscape) -> Landscape:
    """The landscape with batch-norm statistics recomputed: stored ones fit no mixture."""
    stale = landscape.has_batchnorm and landscape.batchnorm == "keep"
    return landscape.variant(batchnorm="recompute") if stale else landscape


class _Target(NamedTuple):
    """Where a layer's correction is stored."""

    axis: int  # of the weight, along which its units lie
    bias: str | None
    adds_bias: bool


class _Moments(NamedTuple):
    rows: int
    mean: Tensor
    deviation: Tensor

    def pooled(self, other: "_Moments") -> "_Moments":
        share = other.rows / (self.rows + other.rows)
        within = torch.lerp(self.deviation.square(), other.deviation.square(), share)
        between = share * (1 - share) * (self.mean - other.mean).square()
        mean = torch.lerp(self.mean, other.mean, share)
        return _Moments(self.rows + other.rows, mean, (within + between).sqrt())


class _Correction(NamedTuple):
    scale: Tensor
    shift: Tensor


# For each layer, the moments of all that it had written after each batch.
_History = dict[str, list[_Moments]]


class Repair:
    """Repaired mixtures of some networks. Batch-norm statistics are left to the objective."""

    def __init__(self, landscape: Landscape, parents: Sequence[Point]) -> None:
        self.subspace = Subspace.through(parents)
        # Batch norm then adapts, within the pass, to the corrections before it.
        landscape = at_most(landscape, _MOST_EXAMPLES).variant(batchnorm="batch")
        self._network = landscape.differentiable(parents[0])
        self._batches = landscape.evaluator().statistics_batches
        graph = traced(self._network, batches_of(landscape, 8)[0])
        self.targets = _targets(graph, set(landscape.layout.names), landscape.resting)
        self._parents = [self._run(parent)[0] for parent in parents] if self.targets else []

    def at(self, shares: Sequence[float]) -> Point:
        point = self.subspace.at(shares)
        if not self.targets or max(shares) == 1:
            return point
        for name, observed in self._run(point, shares)[1].items():
            axis, bias, adds_bias = self.targets[name]
            # A layer that the device lacks has run on the CPU.
            correction = _Correction(*(each.to(point[name].device) for each in observed))
            point[name] = point[name] * _along(correction.scale, axis, point[name].ndim)
            if bias is not None:
                scale = correction.scale if adds_bias else 1
                shifted = point[bias].flatten() * scale + correction.shift
                point[bias] = shifted.view_as(point[bias])
        return point

    def _run(
        self, point: Point, shares: Sequence[float] = ()
    ) -> tuple[_History, dict[str, _Correction]]:
        """One pass. With shares, each layer is corrected before the next one sees its output."""
        history: _History = defaultdict(list)
        corrections = {}

        def observe(node: Node, _: dict[str, Any], outputs: list[Tensor]) -> None:
            layer, output = layer_at(node), outputs[0] if outputs else None
            if layer is None or output is None or layer.weight not in self.targets:
                return
            if output.numel() == 0:
                return
            name, dim = str(layer.weight), layer.output_dim
            moments = _moments(output, dim)
            history[name].append(history[name][-1].pooled(moments) if history[name] else moments)
            if shares and (correction := self._correction(name, history[name], shares)):
                corrections[name] = correction
                output.mul_(_along(correction.scale, dim, output.ndim))
                output.add_(_along(correction.shift, dim, output.ndim))

        self._network.load(point)
        for batch in self._batches:
            traced(self._network, batch, observe)
        return history, corrections

    def _correction(
        self, name: str, history: list[_Moments], shares: Sequence[float]
    ) -> _Correction | None:
        # The parents' moments over the same batches, so that sampling noise cancels.
        parents = [parent[name][: len(history)] for parent in self._parents]
        if not all(parents):
            return None
        _, mean, deviation = history[-1]
        mixture = mean.new_tensor(shares)
        wanted_mean = mixture @ torch.stack([parent[-1].mean for parent in parents])
        wanted = mixture @ torch.stack([parent[-1].deviation for parent in parents])
        # A unit that barely varies has only rounding to amplify.
        floor = 1e-3 * wanted.mean() + torch.finfo(wanted.dtype).tiny
        scale = (wanted + floor) / (deviation + floor)
        shift = wanted_mean - scale * mean
        return _Correction(scale, shift if self.targets[name].bias else torch.zeros_like(shift))


def _moments(output: Tensor, dim: int) -> _Moments:
    rows = output.movedim(dim, -1).reshape(-1, output.shape[dim])
    precise = rows.to(torch.promote_types(rows.dtype, torch.float32))
    mean = precise.mean(0)
    return _Moments(len(rows), mean, (precise - mean).square_().mean(0).sqrt())


def _along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    return vector.view(np.where(np.arange(ndim) == dim % ndim, -1, 1).tolist())


def _targets(graph: Graph, trainable: set[str], resting: Collection[str]) -> dict[str, _Target]:
    """The hidden layers that no live batch norm follows, and whose tensors are theirs alone."""

    def own(name: str | None) -> bool:
        return name is not None and name in trainable and len(readers(graph.weights[name])) == 1

    hidden = _feeding_layers(graph)
    means = (graph.weights.get(tensor_name(layer, "running_mean")) for layer in resting)
    at_rest = {node for mean in means if mean for node in readers(mean)}
    targets = {}
    for layer in layers_of(graph):
        output = layer.node.outputs[0]
        following = sole_user(output)
        is_normalised = following and "batch_norm" in following.op and following not in at_rest
        if output not in hidden or is_normalised:
            continue
        axis = unit_axis(layer, graph) if own(layer.weight) else None
        bias = layer.bias if own(layer.bias) else None
        if bias and np.prod(graph.weights[bias].shape) != output.shape[layer.output_dim]:
            bias = None
        if axis is not None and (bias or not layer.adds_bias):
            targets[str(layer.weight)] = _Target(axis, bias, layer.adds_bias)
    return targets


def _feeding_layers(graph: Graph) -> set[Value]:
    feeding: set[Value] = set()
    for node in reversed(graph.nodes):
        if layer_at(node) or feeding.intersection(node.outputs):
            feeding.update(node.inputs)
    return feeding
