"""A traced loss split by what depends on the data, the point or both, so that parts are reused."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, fx

from basinscope.graph.rewriting import (
    CONVOLUTIONS,
    aten,
    bias_of,
    fold_batchnorm,
    turn_narrow_layers,
)
from basinscope.graph.tracing import NotTraceableError, Trace

FROZEN, LINEAR, FOLDED = "frozen layers once", "linear layers once", "folded batch norm"

# Mixing cached outputs reads each of them, which pays only if the layer sums many more numbers.
_FAN_IN_PER_TERM = 32
_PRODUCTS = (aten.matmul.default, aten.mm.default)
_LAYERS = (*_PRODUCTS, *CONVOLUTIONS, aten.linear.default, aten.addmm.default)
_TRANSPOSES = (aten.t.default, aten.numpy_T.default, aten.transpose.int, aten.permute.default)


class Program:
    """`rest(*by_data(*batch), *by_point(coefficients, *weights))` is the traced function.

    `weights` are the tensors called `names`. `terms` has the weights that are linear in the
    coefficients, and their layers may cache `room` bytes for one batch.
    """

    def __init__(self, trace: Trace, terms: Mapping[str, Sequence[Tensor]], room: float) -> None:
        self._trace, self._terms = trace, terms
        self.fast_paths: set[str] = set()
        with trace.graph.inserting_before(next(iter(trace.graph.nodes))):
            self._coefficients = trace.graph.placeholder("coefficients")
        self._classify()
        if not self._from_point.isdisjoint(trace.guards):
            raise NotTraceableError("Python reads a value that depends on the weights")
        made = [node for node in self._from_data if node.meta.get("fresh")]
        self.widest_made = max(map(_bytes, made))
        if any(self._is_frozen_layer(node) for node in self._from_data - self._from_point):
            self.fast_paths.add(FROZEN)
        for node in list(trace.graph.nodes):
            room -= self._expand(node, room)
        self._classify()
        if fold_batchnorm(trace, self._from_data & self._from_point, self._from_data):
            self.fast_paths.add(FOLDED)
        self._classify()
        self._split()

    def in_bfloat16(self, by_point: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Roundings of the layers' weights, each of which makes up for the errors of those before.

        A weight's error is the same for every example, so only such changes let it average out.
        """
        rounded, errors = list(by_point), dict[int, Tensor | float]()
        while True:
            for index in self._layer_weights:
                wanted = by_point[index] + errors.get(index, 0.0)
                rounded[index] = wanted.bfloat16()
                errors[index] = wanted - rounded[index]
            yield rounded

    def _classify(self) -> None:
        self._from_data = self._trace.downstream(self._trace.data)
        self._from_point = self._trace.downstream([self._coefficients, *self._trace.weights])

    def _is_frozen_layer(self, node: fx.Node) -> bool:
        constants = self._trace.constants
        return any(each in constants and constants[each].ndim > 1 for each in node.all_input_nodes)

    def _split(self) -> None:
        trace, both = self._trace, self._from_data & self._from_point
        turn_narrow_layers(trace, both)
        edge = [n for n in trace.graph.nodes if n not in both and not both.isdisjoint(n.users)]
        data = [node for node in edge if node in self._from_data]
        point = [node for node in edge if node not in self._from_data]
        weights = [node for node in trace.weights if node.users]
        self.names = [trace.weights[node] for node in weights]
        self.widest = max(_bytes(node) for node in both if "shape" in node.meta)
        self._layer_weights = [
            index
            for index, node in enumerate(point)
            if all(user.target in _LAYERS for user in node.users if user in both)
        ]
        guarded = trace.function(trace.data, [*data, *trace.guards])
        self.by_data: Callable[..., Any] = lambda *batch: guarded(*batch)[: len(data)]
        self.by_point = trace.function([self._coefficients, *weights], point)
        self.rest = trace.function([*data, *point], trace.outputs)

    def _expand(self, layer: fx.Node, room: float) -> int:
        """Turn f(x, Σ cᵢWᵢ) + b into Σ cᵢ f(x, Wᵢ) + b, and give the bytes that this caches."""
        parts = _affine_parts(layer)
        if parts is None:
            return 0
        inputs, weight, bias, axis = parts
        terms = self._terms.get(self._trace.weights.get(_untransposed(weight), ""), ())
        if not terms or inputs in self._from_point or inputs not in self._from_data:
            return 0
        size, shape = len(terms) * _bytes(layer), layer.meta["shape"]
        if size > room or terms[0].numel() < _FAN_IN_PER_TERM * len(terms) * shape[axis]:
            return 0
        graph = self._trace.graph
        with graph.inserting_before(layer):
            outputs = [_without_bias(layer, inputs, self._term(weight, term)) for term in terms]
            stacked = graph.call_function(torch.stack, (outputs,))
        layer.target, layer.args = _mixed, (self._coefficients, stacked, bias, -1 - axis)
        while not weight.users and weight.op != "placeholder":
            weight, unused = weight.all_input_nodes[0], weight
            graph.erase_node(unused)
        self.fast_paths.add(LINEAR)
        return size

    def _term(self, weight: fx.Node, term: Tensor) -> fx.Node:
        if weight.op == "placeholder":
            return self._trace.constant(term)
        return self._trace.graph.node_copy(weight, lambda inner: self._term(inner, term))


def _bytes(node: fx.Node) -> int:
    return int(prod(node.meta["shape"]) * node.meta["dtype"].itemsize)


def _affine_parts(layer: Any) -> tuple[fx.Node, fx.Node, Any, int] | None:
    """The input, weight and bias of a layer, and the axis of its units counted from the end."""
    if layer.kwargs or layer.op != "call_function":
        return None
    if layer.target is aten.addmm.default:
        return layer.args[1], layer.args[2], layer.args[0], -1
    if layer.target in (aten.linear.default, *_PRODUCTS) and layer.meta["shape"]:
        return layer.args[0], layer.args[1], bias_of(layer), -1
    if layer.target in CONVOLUTIONS and "shape" in layer.args[1].meta:
        return layer.args[0], layer.args[1], bias_of(layer), 1 - len(layer.args[1].meta["shape"])
    return None


def _untransposed(weight: fx.Node) -> fx.Node:
    return _untransposed(weight.all_input_nodes[0]) if weight.target in _TRANSPOSES else weight


def _without_bias(layer: Any, inputs: fx.Node, weight: fx.Node) -> Any:
    if layer.target in CONVOLUTIONS:
        return layer.graph.call_function(layer.target, (inputs, weight, None, *layer.args[3:]))
    target = aten.mm.default if layer.target is aten.addmm.default else layer.target
    return layer.graph.call_function(target, (inputs, weight))


def _mixed(coefficients: Tensor, outputs: Tensor, bias: Tensor | None, trailing: int) -> Tensor:
    # Rounding the cached outputs for a faster product would take longer than the product.
    with torch.autocast(outputs.device.type, enabled=False):
        total = coefficients[None] @ outputs.reshape(len(outputs), -1).to(coefficients.dtype)
    total = total.view(outputs.shape[1:])
    return total if bias is None else total.add_(bias.view(*bias.shape, *[1] * trailing))
