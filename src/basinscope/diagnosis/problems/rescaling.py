"""Layers scaled on real examples, as in LSUV initialisation (Mishkin and Matas, 2016)."""

from collections.abc import Collection, Iterator
from math import inf
from typing import Any

from torch import Tensor

from basinscope.diagnosis.problems.check import FixSetting, Symptom
from basinscope.diagnosis.problems.observed_pass import batches_within, observed_pass
from basinscope.diagnosis.problems.signals import by_unit, layer_name
from basinscope.findings.problems import layers_in_words
from basinscope.graph.layers import layer_at, layers_of
from basinscope.graph.structure import Node
from basinscope.objective.landscape import Landscape
from basinscope.training.trials import Candidate
from basinscope.weights.points import Point


def rescaled_layers(setting: FixSetting, symptom: Symptom) -> Iterator[Candidate]:
    """The layers at fault alone, or all of them: the later ones may have adapted to the fault."""
    fit, point = setting.fit, setting.point
    some, every = (standardised(fit, point, layers) for layers in (symptom.where, None))
    if some:
        change = f"standardising the output of {layers_in_words(symptom.where)}"
        yield Candidate(change, point | some)
    if some and every.keys() != some.keys():
        yield Candidate("standardising the output of every layer", point | every)


def standardised(landscape: Landscape, point: Point, layers: Collection[str] | None) -> Point:
    """The tensors that give each layer's output a spread of 1, and a mean of 0 if it adds a bias.

    Layers whose weights are frozen, computed or zero are left out, as are those that a norm undoes.
    """
    network, changed = landscape.differentiable(point), dict[str, Tensor]()

    def rescale(node: Node, _: dict[str, Any], outputs: list[Tensor], module: str) -> None:
        layer = layer_at(node)
        if layer is None or (weight := layer.weight or "") not in network.parameters:
            return
        if weight in changed or (layers is not None and layer_name(layer, module) not in layers):
            return
        units = by_unit(outputs[0], layer.output_dim)
        bias = (layer.adds_bias and layer.bias) or ""
        centres = bias in network.parameters and point[bias].shape == units.shape[1:]
        mean = units.mean(0) if centres else units.new_zeros(())
        if not 0 < (spread := float((units - mean).abs().square().mean().sqrt())) < inf:
            return
        changed[weight] = point[weight] / spread
        if centres:
            changed[bias] = (point[bias] - mean.to(point[bias])) / spread
        # In place, so that one pass serves all layers: the next reads what it will read then.
        outputs[0].movedim(layer.output_dim, -1).sub_(mean).div_(spread)

    graph = observed_pass(network, batches_within(network, landscape)[0], rescale).graph
    normalised = [layer for layer in layers_of(graph) if layer.is_normalised]
    undone = {name for layer in normalised for name in (layer.weight, layer.bias)}
    return {name: tensor for name, tensor in changed.items() if name not in undone}
