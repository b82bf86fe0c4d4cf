"""Drawing batches once from whatever the user calls data."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from functools import cached_property
from itertools import chain, islice
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from basinscope.batches import nested, objects
from basinscope.batches.frozen import FrozenData, count, even_sizes, rebatched, store
from basinscope.batches.streams import head_of, never_ends, sample_of
from basinscope.errors import BasinscopeError, brief
from basinscope.runtime.devices import in_precision
from basinscope.runtime.switches import seeded

MAX_EXAMPLES = 2_000_000
MAX_BATCHES = 100_000
MAX_BYTES = 16 * 2**30
DEFAULT_BATCH_SIZE = 128


class _Source(NamedTuple):
    batches: Iterable[Any]
    length: int | None  # In batches, if it is known.
    is_given: bool  # Whether the user made the batches.
    is_endless: bool = False  # Whether that is known.


class Sample(list[Any]):
    """Batches from all over a source, and the way to get as many from its start."""

    def __init__(self, batches: Iterable[Any], head: Callable[[], list[Any]]) -> None:
        super().__init__(batches)
        self.head = head


def freeze(
    data: Any,
    name: str,
    *,
    examples: int | None,
    seed: int,
    batch_size: int | None,
    dtype: torch.dtype,
    from_head: bool = False,
) -> FrozenData:
    """Draw `data` under `seed`, leaving every random state as it was.

    `from_head` takes a subset from the start of a stream or a text, as some stored jobs did.
    """
    if from_head and isinstance(data, Sample):
        data = data.head()
    with seeded(seed), torch.inference_mode(False), ExitStack() as undo:
        for generator in _generators(data):
            undo.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        try:
            source = _source(data, name, examples, seed, batch_size or DEFAULT_BATCH_SIZE)
            if (
                from_head
                and examples
                and (source.length is None or isinstance(data, IterableDataset))
            ):
                own = (_own_copy(raw, dtype) for raw in source.batches)
                source = source._replace(batches=head_of(own, examples))
            source = source._replace(is_endless=never_ends(data))
            frozen = _read(source, name, examples, seed, batch_size, dtype)
        except BasinscopeError:
            raise
        except Exception as error:
            raise BasinscopeError(f"Reading {name} failed with {brief(error)}") from error
    if frozen.examples == 0:
        raise BasinscopeError(
            f"{name} is empty: it gave no examples. Is it a generator that was used before, "
            "or a loader with drop_last=True and less than one batch?"
        )
    _require_room(name, examples=min(frozen.examples, examples or 0))
    return frozen.subset(examples, seed) if examples else frozen


class DataSources:
    """What frozen batches were drawn from, to learn whether a second draw would repeat them."""

    def __init__(self, draw: Callable[..., FrozenData], drawn: Iterable[tuple[Any, Any]]) -> None:
        self._draw = draw
        self._drawn = [(data, frozen) for data, frozen in drawn if frozen and not _is_arrays(data)]

    @cached_property
    def repeatable(self) -> bool:
        try:
            return all(
                not isinstance(data, Iterator)
                and self._draw(data, "data").fingerprint == frozen.fingerprint
                for data, frozen in self._drawn
            )
        except BasinscopeError:  # It can be read only once.
            return False

    def from_head(self, frozen: FrozenData) -> FrozenData:
        """What the start of its source gives in place of `frozen`, if that can be read again."""
        for data, drawn in self._drawn:
            is_stream = isinstance(getattr(data, "dataset", data), IterableDataset)
            if (is_stream or isinstance(data, Sample)) and drawn.fingerprint == frozen.fingerprint:
                head = self._draw(data, "data", from_head=True).marked(unread=frozen.unread)
                return head.whole() if frozen.blocks[0].is_whole else head
        return frozen

    def __getstate__(self) -> dict[str, Any]:
        return {"_drawn": []}  # A worker gets the batches, and needs no loader.


def _generators(data: Any) -> list[torch.Generator]:
    holders = (data, getattr(getattr(data, "batch_sampler", None), "sampler", None))
    found = (getattr(holder, "generator", None) for holder in holders)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _source(data: Any, name: str, examples: int | None, seed: int, size: int) -> _Source:
    if _is_arrays(data):
        return _from_arrays(data, name, examples, seed, size)
    if isinstance(data, IterableDataset):
        return _from_stream(data, name, examples, size)
    if isinstance(data, Dataset) or _is_table(data):
        order = _choose(len(data), name, examples, seed)
        loader = DataLoader(data, batch_size=size, sampler=order.tolist())
        return _Source(loader, len(loader), is_given=False)
    if isinstance(data, DataLoader):
        data = _from_loader(data, name, examples, seed)
    if isinstance(data, Iterable) and not isinstance(
        data, str | bytes | Tensor | np.ndarray | Mapping
    ):
        return _Source(data, _length(data), is_given=True)
    raise BasinscopeError(
        f"{name} is a {type(data).__name__}. Give a pair (inputs, targets) of tensors or arrays, "
        "a Dataset, a DataLoader or an iterable of batches."
    )


def _is_arrays(data: Any) -> bool:
    parts = list(data.values()) if isinstance(data, Mapping) else data
    if not isinstance(parts, list | tuple) or not parts:
        return False
    arrays = [isinstance(part, Tensor | np.ndarray) for part in parts]
    return all(arrays) or (len(parts) == 2 and any(arrays))


def _is_table(data: Any) -> bool:
    """A Hugging Face data set is indexed like ours without deriving from it."""
    return hasattr(data, "__getitems__") and isinstance(data, Sized)


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):  # A loader has one only if its data set has.
        return None


def _choose(total: int, name: str, examples: int | None, seed: int) -> Tensor:
    _require_room(name, examples=min(total, examples or total))
    if examples is None or examples >= total:
        return torch.arange(total)
    chosen = np.random.default_rng(seed).choice(total, examples, replace=False)
    return torch.from_numpy(np.sort(chosen))


def _from_arrays(data: Any, name: str, examples: int | None, seed: int, size: int) -> _Source:
    def column(part: Any) -> Any:
        is_numbers = isinstance(part, list) and part and isinstance(part[0], int | float)
        return np.asarray(part) if is_numbers else part

    data = dict(data) if isinstance(data, Mapping) else tuple(map(column, data))
    lengths = [len(leaf) for leaf in nested.leaves(data)]
    if len(set(lengths)) > 1:
        raise BasinscopeError(
            f"The parts of {name} have {' and '.join(map(str, lengths))} rows. "
            "They need one row for each example."
        )
    order = _choose(lengths[0], name, examples, seed)
    sizes = even_sizes(len(order), size)

    def batch(rows: Tensor) -> Any:
        return nested.map_leaves(
            lambda x: x[rows.numpy()] if isinstance(x, np.ndarray) else nested.take(x, rows), data
        )

    return _Source(map(batch, order.split(sizes)), len(sizes), is_given=False)


def _from_stream(data: IterableDataset[Any], name: str, examples: int | None, size: int) -> _Source:
    """Such a data set yields examples, or batches if its inputs and targets agree on rows.

    The two look alike for sequences, whose targets are as long as their inputs. So only inputs
    with more axes than their targets are taken for batches.
    """
    length = _length(data)
    _require_room(name, examples=min(length or 0, examples or length or 0))
    items = iter(data)
    head = list(islice(items, 1))
    items = chain(head, items)
    axes = [getattr(leaf, "ndim", 0) for leaf in nested.leaves(head)]
    if head and (nested.rows(head[0]) or 0) > 1 and axes[0] > axes[-1] >= 1:
        return _Source(items, length, is_given=True)
    batches = map(default_collate, iter(lambda: list(islice(items, size)), []))
    return _Source(batches, length and ceil(length / size), is_given=False)


def _from_loader(loader: DataLoader[Any], name: str, examples: int | None, seed: int) -> Any:
    """Load only the chosen examples, and leave the loader's own workers alone."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return loader
    if type(loader).__iter__ is not DataLoader.__iter__:
        return loader
    return DataLoader(
        loader.dataset,
        batch_sampler=_plan(loader, name, examples, seed),
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _plan(loader: Any, name: str, examples: int | None, seed: int) -> list[list[Any]]:
    """The indices of each batch. Only the sampler runs, and of the usual ones not even that."""
    sampler, rows = loader.batch_sampler, _length(loader.dataset) or 0
    is_uniform = type(sampler) is BatchSampler and (
        type(sampler.sampler) in (SequentialSampler, RandomSampler)
    )
    if is_uniform and len(sampler.sampler) > MAX_EXAMPLES:
        _require_room(name, examples=examples or len(sampler.sampler))
        order = _choose(len(sampler.sampler.data_source), name, examples, seed)
        return [indices.tolist() for indices in order.split(sampler.batch_size)]
    plan: list[list[Any]] = []
    planned, rest = 0, iter(sampler)
    while planned <= MAX_EXAMPLES and (indices := next(rest, None)) is not None:
        plan.append(list(indices))
        planned += len(plan[-1])
    _require_room(name, examples=min(planned, examples or planned))
    if examples is None or examples >= planned:
        return plan
    pool = list(chain.from_iterable(plan))
    if MAX_EXAMPLES < planned < rows:  # A sampler that has passed more may repeat without end.
        stream = (torch.tensor(list(indices), device="cpu") for indices in chain(plan, rest))
        pool = torch.cat(sample_of(stream, name, examples, seed, _length(sampler))).tolist()
    chosen = iter([pool[i] for i in _choose(len(pool), name, examples, seed).tolist()])
    return [list(islice(chosen, size)) for size in even_sizes(examples, len(plan[0]))]


def _read(
    source: _Source,
    name: str,
    examples: int | None,
    seed: int,
    batch_size: int | None,
    dtype: torch.dtype,
) -> FrozenData:
    """All of the source, or with `examples` enough of it to choose from."""
    if examples is None:
        _require_room(name, batches=source.length or 0)
    batches: Iterator[Any] = filter(count, (_own_copy(raw, dtype) for raw in source.batches))
    if (first := next(batches, None)) is None:
        return FrozenData(())
    batches, size = chain([first], batches), count(first)
    # A known length lets the first batch speak for all but the last, which may be shorter.
    length = max((source.length or 0) - 1, 1)
    expected = length * size, length, length * nested.size_in_bytes(first)
    if examples is None or examples >= expected[0]:
        _require_room(name, *expected)

    def stored(batches: Iterable[Any]) -> FrozenData:
        frozen = store(rebatched(batches, batch_size) if batch_size else batches)
        return frozen.marked(is_given=source.is_given and batch_size in (None, size))

    if examples is None or (source.length is not None and _fits(*expected)):
        frozen = stored(_while_they_fit(batches, name, may_stop=examples is not None))
        if examples is None or (following := next(batches, None)) is None:
            return frozen
        batches = chain(frozen.cut(), [following], batches)
    return stored(sample_of(batches, name, examples, seed, source.length, source.is_endless))


def _while_they_fit(batches: Iterable[Any], name: str, *, may_stop: bool) -> Iterator[Any]:
    drawn = size = 0
    for number, batch in enumerate(batches, start=1):
        drawn, size = drawn + count(batch), size + nested.size_in_bytes(batch)
        yield batch
        if may_stop and not _fits(drawn, number, size):
            return
        _require_room(name, drawn, number, size)


def _fits(examples: int, batches: int, size: int) -> bool:
    return examples <= MAX_EXAMPLES and batches <= MAX_BATCHES and size <= MAX_BYTES


def _require_room(name: str, examples: int = 0, batches: int = 0, size: int = 0) -> None:
    if not _fits(examples, batches, size):
        raise BasinscopeError(
            f"{name} is too large to freeze: the limits are {MAX_EXAMPLES:,} examples, "
            f"{MAX_BATCHES:,} batches and {MAX_BYTES // 2**30} GiB. "
            "Pass examples=2048, say, to take a seeded subset."
        )


def _own_copy(batch: Any, dtype: torch.dtype) -> Any:
    """A copy on the CPU, in the types that the model and PyTorch's losses take."""

    def own(tensor: Tensor) -> Tensor:
        kind = torch.int64 if tensor.dtype in (torch.int16, torch.int32) else tensor.dtype
        return tensor.detach().to("cpu", in_precision(kind, dtype), copy=True)

    def from_numpy(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return copy.copy(leaf) if isinstance(leaf, list) else leaf
        return leaf.tolist() if leaf.dtype.kind in "UO" else torch.from_numpy(leaf.copy())

    return objects.map_all_tensors(own, nested.map_leaves(from_numpy, batch))
