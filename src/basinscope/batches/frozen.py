"""Frozen batches: the data of an objective, drawn once and never again."""

import tempfile
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basinscope.batches import nested, objects
from basinscope.batches.fingerprints import fingerprint
from basinscope.batches.rows import features, order_shows, read_leaves, row_keys
from basinscope.errors import BasinscopeError
from basinscope.runtime.devices import available_bytes

BLOCK_BYTES = 64 * 2**20
MEMORY_SHARE = 0.25
_LEAST_UNSEEN = 16  # Examples; and a quarter as many batches that cannot be cut.


def count(batch: Any) -> int:
    """The examples in a batch. If its parts disagree, the last one (the targets) decides."""
    rows = nested.rows(batch)
    return (_items(batch, outermost=True) or 1) if rows is None else rows


def _items(node: Any, *, outermost: bool = False) -> int | None:
    if isinstance(node, Tensor):
        return len(node) if node.ndim else None
    if isinstance(graphs := getattr(node, "num_graphs", None), int):
        return graphs
    if isinstance(node, list | tuple) and _are_examples(node, outermost):
        return len(node)
    if isinstance(node, Mapping | list | tuple):
        parts = list(node.values() if isinstance(node, Mapping) else node)
        return next(filter(None, map(_items, reversed(parts))), None)
    sizes = [len(tensor) for tensor in reversed(objects.all_tensors(node)) if tensor.ndim]
    return max(sizes, key=sizes.count, default=None)


def _are_examples(items: Sequence[Any], outermost: bool) -> bool:
    """Whether a list has one item for each example, and not for each input or target."""
    if len({type(item) for item in items}) != 1 or (outermost and len(items) == 2):
        return False
    if not isinstance(items[0], Tensor):
        return True
    alike = len({(item.ndim, item.dtype) for item in items}) == 1
    return alike and not outermost and nested.rows(items) is None


def even_sizes(total: int, size: int) -> list[int]:
    """Batches of `size` and a shorter last one."""
    return [size] * (total // size) + ([total % size] if total % size else [])


@dataclass(frozen=True)
class Block:
    """Consecutive batches of one shape, joined so that they can be cut anew without copying."""

    content: Any
    sizes: tuple[int, ...]
    is_whole: bool = False  # One batch, of which the model cannot take a part.
    is_given: bool = False  # Whether the user put these examples together in batches.
    unread: frozenset[int] = frozenset()  # The leaves that have no part in the loss, as an id.

    @property
    def examples(self) -> int:
        return sum(self.sizes)

    @cached_property
    def divisible(self) -> bool:
        return not self.is_whole and nested.rows(self.content) is not None

    def cut(self, size: int | None) -> list[Any]:
        if not self.divisible:
            return [self.content]
        sizes = list(self.sizes) if size is None else even_sizes(self.examples, size)
        if len(sizes) > 1 and sizes[-1] == 1 and sizes[-2] > 1:
            # A lone example breaks batch norm, and any model that calls `squeeze()`.
            sizes[-2:] = [sizes[-2] + 1]
        edges = pairwise(accumulate(sizes, initial=0))
        return [nested.take(self.content, slice(*edge)) for edge in edges]


@dataclass(frozen=True, eq=False)
class FrozenData:
    """Its *units* are its examples, or its batches if those cannot be cut."""

    blocks: tuple[Block, ...]

    @cached_property
    def examples(self) -> int:
        return sum(block.examples for block in self.blocks)

    @cached_property
    def divisible(self) -> bool:
        return all(block.divisible for block in self.blocks)

    @cached_property
    def units(self) -> int:
        return self.examples if self.divisible else len(self.cut())

    @property
    def is_given(self) -> bool:
        return all(block.is_given for block in self.blocks)

    @property
    def unread(self) -> frozenset[int]:
        return self.blocks[0].unread

    @cached_property
    def has_one_shape(self) -> bool:
        return self.divisible and len(set(self._shapes)) == 1

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(leaf for block in self.blocks for leaf in nested.leaves(block.content))

    def cut(self, size: int | None = None) -> list[Any]:
        """The batches as they were frozen, or the same examples in batches of `size`."""
        return [batch for block in self.blocks for batch in block.cut(size)]

    def whole(self, size: int | None = None) -> "FrozenData":
        """The batches that `cut` gives, never to be cut or joined."""
        blocks = (Block(batch, (count(batch),), is_whole=True) for batch in self.cut(size))
        return FrozenData(tuple(blocks)).marked(unread=self.unread)

    def head(self, examples: int) -> Any:
        """A batch for timing. Its examples may be all alike: `few` gives a fair one."""
        block = self.blocks[0]
        return nested.take(block.content, slice(examples)) if block.divisible else block.content

    def few(self, examples: int) -> Any:
        """One batch of up to so many examples, from all over the largest block."""
        block = max(self.blocks, key=lambda block: block.examples)
        return nested.take(block.content, seeded_order(block.examples, 0)[:examples].sort().values)

    def gather(self, rows: Tensor) -> Iterator[tuple[Tensor, Any]]:
        """These rows with their examples: one batch, or one for each run of blocks of a shape."""
        owners = torch.bucketize(rows, self._starts, right=True) - 1
        for _, run in groupby(owners.unique().tolist(), self._shapes.__getitem__):
            places = {owner: (owners == owner).nonzero()[:, 0] for owner in run}
            batch = nested.concatenate(
                [
                    nested.take(self.blocks[owner].content, rows[own] - self._starts[owner])
                    for owner, own in places.items()
                ]
            )
            ordered, back = torch.cat(list(places.values())).sort()
            yield rows[ordered], batch if len(places) == 1 else nested.take(batch, back)

    def take(self, units: Tensor) -> "FrozenData":
        """These units in batches of the same size, and in that order as far as shapes allow."""
        if not self.divisible:
            blocks = self.whole().blocks
            return FrozenData(tuple(blocks[unit] for unit in units.tolist()))
        if not self.has_one_shape:
            units = units[torch.bucketize(units, self._starts, right=True).argsort(stable=True)]
        chunks = units.split(max(block.examples for block in self.blocks))
        batches = (batch for chunk in chunks for _, batch in self.gather(chunk))
        size = max(max(block.sizes) for block in self.blocks)
        return store(rebatched(batches, size)).marked(is_given=self.is_given, unread=self.unread)

    def subset(self, examples: int, seed: int) -> "FrozenData":
        """A seeded choice of examples, in their order and in batches of the same size."""
        if examples >= self.examples:
            return self
        order = seeded_order(self.units, seed)
        if self.divisible:
            return self.take(order[:examples].sort().values)
        sizes = torch.tensor(list(map(count, self.cut())), device="cpu")[order]
        return self.take(order[sizes.cumsum(0) - sizes < examples].sort().values)

    def subset_of_batches(self, examples: int, seed: int) -> "FrozenData":
        """Like `subset`, but batches that could not be filled up again are taken whole."""
        if self.has_one_shape or not self.divisible or examples >= self.examples:
            return self.subset(examples, seed)
        batches = self.whole().subset(examples, seed).cut()
        return store(batches).marked(is_given=self.is_given, unread=self.unread)

    def split(self, shares: Sequence[float], seed: int) -> list[Tensor]:
        """Seeded, shuffled parts of the units. The copies of a unit stay in one part."""
        order = seeded_order(self.units, seed)
        places = seeded_order(self.distinct, seed).argsort()[self._originals[order]]
        edges = (round(self.distinct * share) for share in accumulate(shares, initial=0.0))
        return [order[(start <= places) & (places < stop)] for start, stop in pairwise(edges)]

    def deal(self, parts: int, seed: int) -> list[Tensor]:
        """Equal parts as from `split`, each in the order of the data."""
        hands = (seeded_order(self.distinct, seed) % parts)[self._originals]
        return [(hands == part).nonzero()[:, 0] for part in range(parts)]

    @cached_property
    def distinct(self) -> int:
        """How many different units there are."""
        return int(self._originals.max()) + 1

    def distinct_among(self, units: Tensor) -> int:
        return len(self._originals[units].unique())

    @cached_property
    def repetition(self) -> float:
        """The factor by which copies of units raise the variance of a mean (Kish, 1965)."""
        return float(self._originals.bincount().square().sum()) / self.units

    def without_copies(self) -> "FrozenData":
        firsts = torch.from_numpy(np.unique(self._originals.numpy(), return_index=True)[1])
        return self if self.distinct == self.units else self.take(firsts)

    def unseen_in(self, other: "FrozenData") -> "FrozenData | None":
        """The units of which `other` has no copy. None if too few are left to judge anything."""
        new = torch.from_numpy(np.flatnonzero(~np.isin(self._keys, other._keys)))
        if len(new) == self.units:
            return self
        least = _LEAST_UNSEEN if self.divisible else _LEAST_UNSEEN // 4
        return self.take(new) if self.distinct_among(new) >= least else None

    @cached_property
    def is_ordered(self) -> bool:
        """Whether neighbours are more alike than chance makes them, as in sorted data."""
        if not self.divisible:
            return False
        runs = (4**power for power in range(1, self.examples.bit_length() // 2 + 1))
        cuts = [even_sizes(self.examples, run) for run in runs]
        cuts.append([size for block in self.blocks for size in block.sizes])
        return order_shows(features([block.content for block in self.blocks]), cuts)

    def shuffled(self) -> tuple["FrozenData", Tensor]:
        """Batches of the same sizes and shapes, dealt anew, and where their rows came from."""
        rows = torch.arange(self.examples, device="cpu")
        sizes = [block.examples for block in self.blocks]
        shapes = torch.tensor(self._shapes, device="cpu").repeat_interleave(self._starts.diff())
        order = seeded_order(self.examples, 0)  # Ranks must agree, whatever their seeds.
        rows[shapes.argsort(stable=True)] = order[shapes[order].argsort(stable=True)]
        blocks = (
            Block(nested.concatenate([batch for _, batch in self.gather(own)]), block.sizes)
            for block, own in zip(self.blocks, rows.split(sizes), strict=True)
        )
        return _kept(blocks).marked(unread=self.unread), rows

    def marked(self, **marks: Any) -> "FrozenData":
        return FrozenData(tuple(replace(block, **marks) for block in self.blocks))

    @cached_property
    def _starts(self) -> Tensor:
        return torch.tensor([0, *(b.examples for b in self.blocks)], device="cpu").cumsum(0)

    @cached_property
    def _shapes(self) -> list[int]:
        return _numbered(nested.signature(block.content) for block in self.blocks)

    @cached_property
    def _keys(self) -> np.ndarray:
        """Equal for the copies of a unit."""
        if self.divisible:
            keys = (key for block in self.blocks for key in row_keys(block.content, self.unread))
        else:
            keys = (int(fingerprint(read_leaves(b, self.unread))[:15], 16) for b in self.cut())
        return np.fromiter(keys, np.int64)

    @cached_property
    def _originals(self) -> Tensor:
        """The number of each unit among the distinct ones."""
        return torch.tensor(_numbered(self._keys.tolist()), device="cpu")

    def resident_on(self, device: torch.device) -> "FrozenData":
        """On the device if it fits there; otherwise each batch travels when it is used."""
        size = sum(nested.size_in_bytes(block.content) for block in self.blocks)
        if device.type == "cpu" or size > MEMORY_SHARE * available_bytes(device):
            return self
        return FrozenData(
            tuple(
                replace(block, content=nested.map_tensors(lambda t: t.to(device), block.content))
                for block in self.blocks
            )
        )


def seeded_order(units: int, seed: int) -> Tensor:
    return torch.randperm(units, generator=torch.Generator().manual_seed(seed), device="cpu")


def _numbered(values: Iterable[Hashable]) -> list[int]:
    """Equal values get one number, in the order in which they first come."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def rebatched(batches: Iterable[Any], size: int) -> Iterator[Any]:
    """The same examples in batches of `size`, as far as their shapes let them be joined."""
    waiting: list[Any] = []
    held = 0
    for batch in batches:
        rows = nested.rows(batch)
        if waiting and (rows is None or nested.signature(batch) != nested.signature(waiting[0])):
            yield nested.concatenate(waiting)
            waiting, held = [], 0
        if rows is None:
            yield batch
            continue
        start = 0
        while start < rows:
            stop = min(rows, start + size - held)
            waiting.append(nested.take(batch, slice(start, stop)))
            held, start = held + stop - start, stop
            if held == size:
                yield nested.concatenate(waiting)
                waiting, held = [], 0
    if waiting:
        yield nested.concatenate(waiting)


def store(batches: Iterable[Any]) -> FrozenData:
    return _kept(Block(nested.concatenate(g), tuple(map(count, g))) for g in _alike(batches))


def _kept(blocks: Iterable[Block]) -> FrozenData:
    """In memory while they fit in a share of it, and on disk after that."""
    room, kept = MEMORY_SHARE * available_bytes("cpu"), []
    for block in blocks:
        room -= nested.size_in_bytes(block.content)
        content = block.content if room >= 0 else nested.map_tensors(_on_disk, block.content)
        kept.append(replace(block, content=content))
    return FrozenData(tuple(kept))


def _alike(batches: Iterable[Any]) -> Iterator[list[Any]]:
    group: list[Any] = []
    shape, size = None, 0
    for batch in batches:
        rows = nested.rows(batch)
        this = object() if rows is None else nested.signature(batch)
        if group and (
            this != shape or (size > BLOCK_BYTES and rows != 1) or size > 2 * BLOCK_BYTES
        ):
            yield group
            group, size = [], 0
        group.append(batch)
        shape, size = this, size + nested.size_in_bytes(batch)
    if group:
        yield group


def _on_disk(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.nbytes < 4096 or tensor.device.type != "cpu":
        return tensor
    try:
        with tempfile.TemporaryFile(prefix="basinscope-") as file:
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            mapped = np.memmap(file, dtype=np.uint8, mode="c")
    except OSError as error:
        raise BasinscopeError(
            f"The data fits neither in memory nor in {tempfile.gettempdir()} ({error.strerror}). "
            "Pass examples=, or point TMPDIR at a larger disk."
        ) from error
    return torch.from_numpy(mapped).view(tensor.dtype).view(tensor.shape)
