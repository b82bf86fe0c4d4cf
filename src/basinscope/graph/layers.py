"""Finding the linear and convolutional layers in the graph of a forward pass."""

from dataclasses import dataclass
from math import prod

from basinscope.graph.structure import Graph, Node, Value

COPIES = frozenset({"alias", "detach", "clone", "_to_copy", "lift_fresh", "lift_fresh_copy"})
RESHAPES = frozenset({"view", "reshape", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"})
NORMS = frozenset(
    {
        "native_batch_norm",
        "_native_batch_norm_legit",
        "_native_batch_norm_legit_no_training",
        "_batch_norm_no_update",
        "_batch_norm_with_update",
        "cudnn_batch_norm",
        "miopen_batch_norm",
        "native_layer_norm",
        "native_group_norm",
        "_fused_rms_norm",
    }
)
# The left and right factor of each matrix product.
PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
# Fused attention. The first three inputs are the query, the key and the value.
ATTENTIONS = frozenset(
    {
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_attention_math_for_mps",
        *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
    }
)
_VIEWS = COPIES | RESHAPES | {"t", "transpose", "permute", "expand"}
_PARTS = frozenset({"slice", "split", "split_with_sizes", "select", "unbind"})
# Operations that only move numbers about.
MOVES = _VIEWS | _PARTS | {"cat", "stack", "repeat"}


@dataclass(frozen=True)
class Layer:
    """A linear map with the stored tensors behind it."""

    node: Node
    weight: str | None  # None where the weight is computed, as under weight normalisation
    operand: Value  # the weight as the operation saw it
    reads: str  # the argument that holds the activations
    input_dim: int
    output_dim: int

    @property
    def bias(self) -> str | None:
        """The bias that the operation itself adds, or else the one added right after it."""
        if self.adds_bias:
            return stored(self.node.arguments["bias" if self.is_convolution else "self"])
        following = sole_user(self.node.outputs[0])
        if following is None or following.op != "add":
            return None
        width = self.node.outputs[0].shape[self.output_dim]
        shapes: list[tuple[int, ...]] = [(width,)]
        if self.is_convolution:
            column = (width,) + (1,) * (len(self.operand.shape) - 2)
            shapes = [column, (1, *column)]
        return next((stored(v) for v in following.inputs if v.shape in shapes), None)

    @property
    def sources(self) -> list[str]:
        """The stored tensors from which the weight is made."""
        found, pending = [], [self.operand]
        while pending:
            value = pending.pop()
            found += [value.weight] if value.weight else []
            pending += value.producer.inputs if value.producer else []
        return list(dict.fromkeys(found))

    @property
    def label(self) -> str:
        """A name that is the same in every pass, and tells the parts of a fused weight apart."""
        path, value = [], self.operand
        while value.producer and value.producer.op in _VIEWS | _PARTS:
            if value.producer.op in _PARTS:
                arguments = value.producer.arguments
                part = arguments.get("start", arguments.get("index"))
                path.append(f"[{value.producer.outputs.index(value) if part is None else part}]")
            value = value.producer.inputs[0]
        return self.sources[0] + "".join(reversed(path))

    @property
    def is_convolution(self) -> bool:
        return self.node.op == "convolution"

    @property
    def is_normalised(self) -> bool:
        """Whether only norms read its output."""
        return all(node.op in NORMS for node in readers(self.node.outputs[0]))

    @property
    def adds_bias(self) -> bool:
        return len(self.node.inputs) == 3


def layer_at(node: Node) -> Layer | None:
    """The layer that this node is, if it is one."""
    if node.op == "convolution":
        choices = [("input", "weight", 1, 1)]
    elif node.op in PRODUCTS:
        left, right = PRODUCTS[node.op]
        choices = [(left, right, -1, -1), (right, left, -2, -2)]
    else:
        return None
    for reads, weight, input_dim, output_dim in choices:
        operand = node.arguments[weight]
        if node.arguments[reads].from_data and operand.from_weights and not operand.from_data:
            return Layer(node, stored(operand), operand, reads, input_dim, output_dim)
    return None


def layers_of(graph: Graph) -> list[Layer]:
    return [layer for node in graph.nodes if (layer := layer_at(node))]


def unit_axis(layer: Layer, graph: Graph) -> int | None:
    """The axis of the stored weight that has one entry for each output, if it is that simple."""
    shape, arguments = graph.weights[str(layer.weight)].shape, layer.node.arguments
    if prod(shape) != prod(layer.operand.shape) and layer.node.op != "bmm":
        return None
    if layer.is_convolution:
        if arguments["transposed"] and arguments["groups"] > 1:
            return None
        axis = int(arguments["transposed"])
    else:
        axis, value = layer.output_dim % 2, layer.operand
        while value.producer is not None:
            axis ^= value.producer.op in ("t", "transpose", "permute")
            value = value.producer.inputs[0]
        if len(shape) != 2:
            return None
    return axis if shape[axis] == layer.node.outputs[0].shape[layer.output_dim] else None


def stored(value: Value | None) -> str | None:
    """The name of the weight of which this value is a view, a part or a copy."""
    while value is not None and value.producer and value.producer.op in _VIEWS | _PARTS:
        value = value.producer.inputs[0]
    return None if value is None else value.weight


def sole_user(value: Value) -> Node | None:
    """The one operation that reads this value, looking through reshapes and copies."""
    while len(value.users) == 1:
        if value.users[0].op not in COPIES | RESHAPES:
            return value.users[0]
        value = value.users[0].outputs[0]
    return None


def readers(value: Value) -> list[Node]:
    """Every operation that computes with this value or with a view of it."""
    found = []
    for node in value.users:
        found += readers(node.outputs[0]) if node.op in _VIEWS else [node]
    return found
