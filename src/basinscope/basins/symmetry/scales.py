"""The scale of a layer's units is free where a batch norm divides it out again."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from basinscope.basins.symmetry.bases import Rows, Symmetry
from basinscope.graph.layers import layers_of, readers, sole_user, stored, unit_axis
from basinscope.graph.structure import Graph
from basinscope.weights.points import Point

# Below this many times the norm's ε, a variance that is estimated again would not undo the scale.
_LEAST_VARIANCE = 1e3


@dataclass(frozen=True, eq=False)
class Scale(Symmetry):
    """A positive factor for each unit's weights, bias and stored mean."""

    scaled: list[Rows]
    variance: str
    epsilon: float

    @property
    def rows(self) -> list[Rows]:
        return self.scaled

    def change(self, point: Point, factors: Tensor) -> None:
        variance = point[self.variance]
        factors = torch.where(variance > _LEAST_VARIANCE * self.epsilon, factors.to(variance), 1)
        for rows in self.scaled:
            rows.write(point, rows.read(point) * factors[:, None])
        point[self.variance] = factors.square() * (variance + self.epsilon) - self.epsilon


def scale_symmetries(graph: Graph, trainable: Collection[str]) -> Iterator[Scale]:
    """One for each layer that only a batch norm reads, if neither shares its tensors."""
    for layer in layers_of(graph):
        norm = sole_user(layer.node.outputs[0])
        if norm is None or "batch_norm" not in norm.op or layer.weight not in trainable:
            continue
        mean, variance = (stored(norm.arguments.get(f"running_{n}")) for n in ("mean", "var"))
        vectors = [mean, layer.bias] if layer.adds_bias else [mean]
        names = [layer.weight, variance, *vectors]
        if not all(name and len(readers(graph.weights[name])) == 1 for name in names):
            continue
        size, axis = layer.node.outputs[0].shape[layer.output_dim], unit_axis(layer, graph)
        if axis is not None and graph.weights[str(mean)].shape == (size,):
            index = torch.arange(size)[None, None]
            rows = [
                Rows(str(layer.weight), axis, index),
                *(Rows(str(v), 0, index) for v in vectors),
            ]
            epsilon = norm.arguments["eps" if "eps" in norm.arguments else "epsilon"]
            yield Scale(str(layer.weight), "scale", rows, str(variance), epsilon)
