"""The permutation symmetries of a model, derived from its graph."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from basinscope.basins.symmetry.axes import (
    INPUT,
    OUTPUT,
    SPATIAL,
    TABLE,
    Axes,
    Axis,
    Flow,
    Joined,
    Units,
    fix,
    fresh,
    resolve,
    units_in,
)
from basinscope.basins.symmetry.permutations import Block, Cut, Group, Place
from basinscope.basins.symmetry.rules import follow
from basinscope.graph.layers import layers_of
from basinscope.graph.structure import Graph, Node, Value


class FixedAxis(NamedTuple):
    """An axis of a stored tensor that stays as it is, wholly or in part, and why."""

    tensor: str
    dim: int
    reason: str


class Probe(NamedTuple):
    """Activations that show some groups' units: what a layer reads, or what it writes."""

    weight: str
    reads: bool


@dataclass(frozen=True)
class Symmetries:
    """The groups of a model, and their places in its tensors and in its activations."""

    groups: list[Group]
    blocks: list[Block]
    probes: dict[Probe, list[Block]]  # of a matrix with one row per example and position
    fixed: list[FixedAxis]
    unused: list[str]  # tensors that no traced pass read
    axes: Mapping[Value, Axes]  # of every tensor in the graphs


def derive(
    graphs: Sequence[Graph], *, frozen: Collection[str] = (), held: Mapping[int, str] | None = None
) -> Symmetries:
    """The symmetries that hold in all the graphs, which are passes of one model.

    Axes whose size is in `held` stay as they are, for the reason given there.
    """
    flow, held = Flow(), held or {}
    weights = {
        name: [
            fresh(size, "is frozen" if name in frozen else held.get(size)) for size in value.shape
        ]
        for name, value in graphs[0].weights.items()
    }
    for graph in graphs:
        flow.axes.update({value: weights[name] for name, value in graph.weights.items()})
        for node in graph.nodes:
            if not _is_dropped_stack(node, graph):
                follow(flow, node)
        for value in graph.outputs:
            for axis in flow[value]:
                fix(axis, OUTPUT)
    groups = _groups(weights, [*flow.axes.values(), *flow.apart])
    used = {name for graph in graphs for name in graph.used}
    return Symmetries(
        groups=[group for group in groups.values() if group.movable],
        blocks=[block for name, axes in weights.items() for block in _blocks(name, axes, groups)],
        probes=_probes(graphs, flow, groups),
        fixed=[fixed for name, axes in weights.items() for fixed in _fixed(name, axes)],
        unused=[name for name in weights if name not in used],
        axes=flow.axes,
    )


def _is_dropped_stack(node: Node, graph: Graph) -> bool:
    """A recurrent network stacks its layers' last states, which would tie their orders."""
    return node.op == "stack" and not node.outputs[0].users and node.outputs[0] not in graph.outputs


def _is_free(units: Units) -> bool:
    # Units that nothing sums are not in use, like the rows of a position table beyond this
    # batch's length: another batch may need them where they are.
    return units.summed and not units.fixed and units.size > 1


class _Dim(NamedTuple):
    factor: Units | Joined | None
    axis: int


def _unfold(axes: Axes) -> Iterator[tuple[tuple[Cut, ...], list[_Dim]]]:
    """Each way of choosing one part of every concatenation, as cuts and resulting dimensions."""
    dims = [_Dim(Joined([axis]), place) for place, axis in enumerate(axes)]
    pending: list[tuple[tuple[Cut, ...], list[_Dim]]] = [((), dims)]
    while pending:
        cuts, dims = pending.pop()
        for place, (factor, axis) in enumerate(dims):
            if isinstance(factor, Joined) and any(map(_is_free, units_in([factor]))):
                start = 0
                for part in map(resolve, factor.parts):
                    sizes = tuple(inner.size for inner in part) or (1,)
                    cut = Cut(place, start, Joined([part]).size, sizes)
                    new = [_Dim(inner, axis) for inner in part] or [_Dim(None, axis)]
                    pending.append(((*cuts, cut), dims[:place] + new + dims[place + 1 :]))
                    start += cut.length
                break
        else:
            yield cuts, dims


def _partner(dims: list[_Dim], child: int, parent: Units) -> int | None:
    """The dimension that says to which of the parent's units a child's entries belong."""
    anywhere = [place for place, dim in enumerate(dims) if dim.factor is parent]
    beside = [place for place in anywhere if dims[place].axis == dims[child].axis]
    found = beside or anywhere
    return found[0] if len(found) == 1 else None


def _parents(tensors: Iterable[Axes]) -> dict[Units, Units]:
    """For units that never appear without an outer factor, that factor.

    Such units can take another order at each of its positions, since nothing mixes them.
    """
    outer: dict[Units, dict[Units, None]] = defaultdict(dict)
    always: dict[Units, set[Units]] = {}
    for axes in tensors:
        for _, dims in _unfold(axes):
            present = [(i, dim.factor) for i, dim in enumerate(dims) if type(dim.factor) is Units]
            for place, units in present:
                others = {u for _, u in present if _partner(dims, place, u) is not None}
                always[units] = always.get(units, others) & others
                for earlier, other in present:
                    if earlier < place and dims[earlier].axis == dims[place].axis:
                        outer[units][other] = None
    candidates = {
        units: [other for other in outer[units] if other in always[units] and other is not units]
        for units in always
        if _is_free(units)
    }
    return {
        units: max(roots, key=lambda root: root.size)
        for units, others in candidates.items()
        if (roots := [other for other in others if not candidates.get(other)])
    }


def _groups(weights: dict[str, Axes], tensors: Iterable[Axes]) -> dict[Units, Group]:
    """A group for all free units in the weights, named after the first matrix that has them."""
    groups: dict[Units, Group] = {}
    for name, axes in sorted(weights.items(), key=lambda item: len(item[1]) < 2):
        for dim, axis in enumerate(axes):
            new = [u for u in dict.fromkeys(units_in(axis)) if _is_free(u) and u not in groups]
            for number, units in enumerate(new, start=1):
                suffix = f" #{number}" if len(new) > 1 else ""
                groups[units] = Group(f"{name}[{dim}]{suffix}", units.size)
    for units, parent in _parents(tensors).items():
        if units in groups:
            fixed = Group("", parent.size, movable=False)
            groups[units].parent = groups.setdefault(parent, fixed)
    return groups


def _blocks(name: str, axes: Axes, groups: dict[Units, Group]) -> list[Block]:
    blocks = []
    for cuts, dims in _unfold(axes):
        present = {groups[u]: u for u, _ in dims if isinstance(u, Units) and u in groups}
        places = []
        for dim, (units, axis) in enumerate(dims):
            if not (isinstance(units, Units) and units in groups and groups[units].movable):
                continue
            parent = groups[units].parent
            if parent is None:
                places.append(Place(groups[units], axis, dim))
            elif parent in present:  # always so in a weight, but not along one axis of activations
                parent_dim = _partner(dims, dim, present[parent])
                places.append(Place(groups[units], axis, dim, parent_dim))
        if places:
            blocks.append(Block(name, cuts, tuple(places)))
    return blocks


def _probes(
    graphs: Sequence[Graph], flow: Flow, groups: dict[Units, Group]
) -> dict[Probe, list[Block]]:
    """The layers' inputs, and the outputs of those that have units which no layer reads."""
    read: dict[Probe, Axis] = {}
    written: dict[Probe, Axis] = {}
    for graph in graphs:
        seen = set()
        for layer in layers_of(graph):
            source = layer.node.arguments[layer.reads]
            while source.producer and source.producer.op in ("view", "_unsafe_view"):
                source = source.producer.inputs[0]
            name = layer.label
            if source not in seen:
                axes = flow[layer.node.arguments[layer.reads]]
                read.setdefault(Probe(name, True), axes[layer.input_dim])
            seen.add(source)
            written.setdefault(Probe(name, False), flow[layer.node.outputs[0]][layer.output_dim])
    # Two nested groups along one axis cannot be matched there, as each scrambles the other.
    nested = {units for units, group in groups.items() if group.parent is not None}
    covered = {
        units
        for axis in read.values()
        if sum(factor in nested for factor in resolve(axis)) < 2
        for units in units_in(axis)
    }
    for probe, axis in written.items():
        if any(_is_free(units) and units not in covered for units in units_in(axis)):
            read[probe] = axis
    probes = {probe: _blocks(probe.weight, [[], axis], groups) for probe, axis in read.items()}
    return {probe: blocks for probe, blocks in probes.items() if blocks}


def _fixed(name: str, axes: Axes) -> Iterator[FixedAxis]:
    for dim, axis in enumerate(axes):
        for reason in dict.fromkeys(units.fixed for units in units_in(axis)):
            if reason and reason not in (INPUT, OUTPUT, SPATIAL, TABLE):
                yield FixedAxis(name, dim, reason)
