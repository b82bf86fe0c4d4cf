"""Cutting and joining batches and outputs: tensors nested in tuples, dicts and dataclasses."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

_CONSTANTS = (str, bool, int, float, type(None))


def _is_text_column(node: Any) -> bool:
    return isinstance(node, list | tuple) and bool(node) and all(isinstance(x, str) for x in node)


def _fields(node: Any) -> dict[str, Any] | None:
    if isinstance(node, Tensor | type) or not is_dataclass(node):
        return None
    return {f.name: getattr(node, f.name, None) for f in fields(node)}


def map_leaves(function: Callable[..., Any], node: Any, *others: Any) -> Any:
    """Rebuild `node` with `function` of each leaf, and of its peers in `others`."""
    if isinstance(node, Mapping):
        mapped = {k: map_leaves(function, node[k], *(o[k] for o in others)) for k in node}
        if type(node) is dict or not isinstance(node, MutableMapping):
            return mapped
        rebuilt = copy.copy(node)  # Keeps attribute access, as in `output.logits`.
        for key, value in mapped.items():
            rebuilt[key] = value
        return rebuilt
    if isinstance(node, list | tuple) and not _is_text_column(node):
        parts = [map_leaves(function, *peers) for peers in zip(node, *others, strict=True)]
        return type(node)(*parts) if hasattr(node, "_fields") else type(node)(parts)
    if (named := _fields(node)) is not None:
        rebuilt = copy.copy(node)
        for name, value in map_leaves(function, named, *map(_fields, others)).items():
            object.__setattr__(rebuilt, name, value)  # It may be frozen.
        return rebuilt
    return function(node, *others)


def map_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, node)


def leaves(node: Any) -> Iterator[Any]:
    if isinstance(node, Mapping | list | tuple) and not _is_text_column(node):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from leaves(child)
    elif (named := _fields(node)) is not None:
        yield from leaves(named)
    else:
        yield node


def with_leaves(node: Any, new: Sequence[Any]) -> Any:
    remaining = iter(new)
    return map_leaves(lambda _: next(remaining), node)


def tensors(node: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(node) if isinstance(leaf, Tensor)]


def size_in_bytes(node: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors(node) if tensor.layout == torch.strided)


def rows(node: Any) -> int | None:
    """The number of examples, if every leaf has one row for each; else None."""
    counts = set()
    for leaf in leaves(node):
        dense = isinstance(leaf, Tensor) and leaf.ndim > 0 and leaf.layout == torch.strided
        if dense or _is_text_column(leaf):
            counts.add(len(leaf))
        elif not isinstance(leaf, _CONSTANTS):
            return None
    return counts.pop() if len(counts) == 1 else None


def take(node: Any, index: slice | Tensor) -> Any:
    def taken(leaf: Any) -> Any:
        if _is_text_column(leaf) and isinstance(index, Tensor):
            return [leaf[row] for row in index.tolist()]
        return leaf if isinstance(leaf, _CONSTANTS) else leaf[index]

    return map_leaves(taken, node)


def concatenate(nodes: Sequence[Any]) -> Any:
    def joined(*peers: Any) -> Any:
        if isinstance(peers[0], Tensor):
            return torch.cat(peers)
        return [row for peer in peers for row in peer] if _is_text_column(peers[0]) else peers[0]

    return nodes[0] if len(nodes) == 1 else map_leaves(joined, *nodes)


def signature(node: Any) -> Hashable:
    """Equal for two nodes that can be concatenated."""
    if isinstance(node, Tensor):
        return node.shape[1:], node.dtype
    if isinstance(node, Mapping):
        return tuple((key, signature(value)) for key, value in node.items())
    if isinstance(node, list | tuple):
        return "text" if _is_text_column(node) else tuple(map(signature, node))
    if (named := _fields(node)) is not None:
        return signature(named)
    return node if isinstance(node, _CONSTANTS) else id(node)
