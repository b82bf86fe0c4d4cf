"""One real run of a function, recorded as a straight-line program that can be rewritten.

The recorder's graph becomes a `torch.fx` graph that runs without the model's Python. It has whole
operations such as `conv2d`, and none of them in place.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from basinscope.batches import nested
from basinscope.errors import brief
from basinscope.graph.structure import Node, Recorder, Value
from basinscope.runtime.logs import UNSUPPORTED
from basinscope.runtime.switches import RandomState, seeded
from basinscope.runtime.torch_internals import schema_of, tree_map_only

# The shape of these results depends on values, and Python may have read it.
_SIZED_BY_VALUES = {"where", "nonzero_numpy", "argwhere", "one_hot", "repeat_interleave"}
_READ_UNSEEN = {"tolist", "numpy", "__array__", "__dlpack__"}


class NotTraceableError(Exception):
    """A replay could differ from the function. Callers run the function itself instead."""


# What making or running a replay can raise. `torch.fx` writes Python, and cannot spell every value.
REPLAY_ERRORS = (NotTraceableError, SyntaxError, NameError, ArithmeticError, *UNSUPPORTED)


@contextmanager
def trying_users_code() -> Iterator[None]:
    """A model may raise anything in inference mode, or at weights that nobody asked about."""
    try:
        yield
    except Exception as error:
        raise NotTraceableError(f"the model raised {brief(error)}") from error


@dataclass
class Trace:
    """A tensor's node has `meta["shape"]`, `["dtype"]` and `["fresh"]` (it is no view)."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    data: list[fx.Node] = field(default_factory=list)
    weights: dict[fx.Node, str] = field(default_factory=dict)
    constants: dict[fx.Node, Tensor] = field(default_factory=dict)
    guards: list[fx.Node] = field(default_factory=list)  # These raise if a branch would differ.

    @property
    def outputs(self) -> list[fx.Node]:
        return list(next(iter(reversed(self.graph.nodes))).args[0])

    def constant(self, tensor: Tensor) -> fx.Node:
        node = self.graph.placeholder(f"constant_{len(self.constants)}")
        self.constants[node] = tensor
        return describe(node, tensor)

    def downstream(self, sources: Iterable[fx.Node]) -> set[fx.Node]:
        found = set(sources)
        for node in self.graph.nodes:
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found

    def function(self, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Callable[..., Any]:
        """The operations that lead from `inputs` to `outputs`, and no others."""
        needed, given = set(outputs), set(inputs)
        for node in reversed(self.graph.nodes):
            if node in needed and node not in given:
                needed.update(node.all_input_nodes)
        bound = [node for node in self.constants if node in needed - given]
        part = fx.Graph()
        copies = {node: part.placeholder(f"x{i}") for i, node in enumerate([*bound, *inputs])}
        for node in self.graph.nodes:
            if node in needed and node not in copies:
                copies[node] = part.node_copy(node, copies.__getitem__)
        part.output([copies[node] for node in outputs])
        module = fx.GraphModule(torch.nn.Module(), part)
        return partial(module.forward, *(self.constants[node] for node in bound))


def describe(node: fx.Node, tensor: Tensor | Value, *, fresh: bool = False) -> fx.Node:
    node.meta.update(shape=tensor.shape, dtype=tensor.dtype, fresh=fresh)
    return node


def batch_form(batch: Any) -> Any:
    """Equal for batches that one trace can serve."""
    return nested.signature(batch), tuple(tensor.shape for tensor in nested.tensors(batch))


def trace(
    function: Callable[[Any], Sequence[Tensor]],
    batch: Any,
    weights: Mapping[str, Tensor],
    device: torch.device,
) -> Trace:
    """Record `function(batch)`. Tensors other than the batch's and `weights` become constants."""
    if not all(isinstance(x, Tensor | str | int | float | None) for x in nested.leaves(batch)):
        raise NotTraceableError("the batch holds more than tensors")
    batch = nested.map_tensors(torch.Tensor.detach, batch)  # One tensor may be in it twice.
    recorder = Recorder(weights, nested.tensors(batch))
    data = [recorder.value(tensor) for tensor in nested.tensors(batch)]
    with seeded(None, device):  # So that no other thread's measurement draws meanwhile.
        before = RandomState([device]).values()
        with trying_users_code(), torch.inference_mode(), _Escapes() as escapes, recorder:
            outputs = function(batch)
        if escapes.found or RandomState([device]).values() != before:
            raise NotTraceableError(escapes.found or "it draws random numbers")
    translation = _Translation(recorder, data)
    for step in recorder.graph.nodes:
        translation.add(step)
    translation.trace.graph.output([translation.node(recorder.value(each)) for each in outputs])
    return translation.trace


def _same_value(value: Any, expected: Any) -> Tensor:
    if value != expected:
        raise NotTraceableError("a value that Python reads has changed")
    return torch.empty(0)


def _same_shape(tensor: Tensor, expected: Sequence[int]) -> Tensor:
    if tuple(tensor.shape) != tuple(expected):
        raise NotTraceableError("a shape that depends on values has changed")
    return tensor


class _Translation:
    """Turns recorded steps into a trace. A write leaves other views of its memory out of date."""

    def __init__(self, recorder: Recorder, data: list[Value]) -> None:
        self.trace, self._sources = Trace(), recorder.sources
        given = [*data, *recorder.graph.weights.values()]
        placeholder = self.trace.graph.placeholder
        self._nodes = {v: describe(placeholder(f"given_{i}"), v) for i, v in enumerate(given)}
        self.trace.data = [self._nodes[value] for value in data]
        self.trace.weights = {self._nodes[v]: name for name, v in recorder.graph.weights.items()}
        self._last_writes: dict[Value, int] = {}

    def node(self, value: Value) -> fx.Node:
        if value.producer and value.producer.index < self._last_writes.get(value.memory, 0):
            raise NotTraceableError("it writes through a view")
        if value not in self._nodes:
            if value.memory.from_data or value.memory.from_weights:
                raise NotTraceableError("it keeps a view of a weight or of the data")
            self._nodes[value] = self.trace.constant(self._sources[value])
        return self._nodes[value]

    def add(self, step: Node) -> None:
        if step.call is None:
            return  # It only marks the base of a view as written.
        func, args, kwargs, result = step.call
        nodes = tree_map_only(Value, self.node, (args, kwargs))
        call = self.trace.graph.call_function
        replaced = result.replaces if isinstance(result, Value) else None
        if schema_of(func).is_mutable:
            packet = getattr(torch.ops.aten, step.op, None)  # The name has lost its underscore.
            pure: Any = getattr(packet, schema_of(func).overload_name or "default", None)
            if not (replaced and result.memory.producer and pure) or schema_of(pure).is_mutable:
                raise NotTraceableError(f"{func} writes where a replay could not")
            self._last_writes[result.memory] = step.index
            fresh = torch.Tag.pointwise in pure.tags
            self._nodes[result] = describe(call(pure, *nodes), result, fresh=fresh)
        elif replaced and args and replaced is args[0]:
            self._nodes[result] = nodes[0][0]  # Dropout at rest, or a cast to the type that it has.
        elif isinstance(result, bool | int | float):
            self.trace.guards.append(call(_same_value, (call(func, *nodes), result)))
        else:
            varies = torch.Tag.dynamic_output_shape in func.tags or step.op in _SIZED_BY_VALUES
            self._made(call(func, *nodes), result, varies)

    def _made(self, node: fx.Node, result: Any, varies: bool) -> None:
        call = self.trace.graph.call_function
        if isinstance(result, list | tuple):
            for index, part in enumerate(result):
                self._made(call(operator.getitem, (node, index)), part, varies)
        elif isinstance(result, Value):
            node = call(_same_shape, (node, result.shape)) if varies else node
            self._nodes[result] = describe(node, result, fresh=result.memory is result)


class _Escapes(TorchFunctionMode):
    """Notes values that leave PyTorch unseen by the dispatcher. An error might be swallowed."""

    found = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READ_UNSEEN:
            self.found = f"it calls {func.__name__}"
        return func(*args, **(kwargs or {}))
