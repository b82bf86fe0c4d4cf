"""Data that a second draw would not repeat is stored, and a resume goes on with that."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from basinscope.batches import nested
from basinscope.batches.frozen import FrozenData, count
from basinscope.errors import BasinscopeWarning, brief
from basinscope.formats.ownership import OTHER_OUTPUT, OtherWorkError
from basinscope.jobs.store import write
from basinscope.objective.landscape import Landscape
from basinscope.objective.measurement import Array

_PLAIN = torch.Tensor | str | int | float | list | tuple | None
_STANDARD_ERRORS = 6


def store_batches(landscape: Landscape, file: Path) -> None:
    """Unless a second draw repeats them."""
    if landscape.sources.repeatable:
        return
    stored = [
        [(list(nested.leaves(block.content)), block.sizes) for block in split.blocks]
        for split in _splits(landscape)
    ]
    if not all(isinstance(x, _PLAIN) for split in stored for leaves, _ in split for x in leaves):
        warnings.warn(
            "The batches are not plain tensors, so they cannot be stored. A resume is refused "
            "unless the data comes out the same again.",
            BasinscopeWarning,
            stacklevel=2,
        )
        return
    write(stored, file)


def with_stored_batches(landscape: Landscape, file: Path) -> Landscape:
    """The objective on the batches in `file`, if its own could be another draw of those."""
    if not file.exists():
        return landscape
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        raise OtherWorkError(f"{file} is damaged ({brief(error)}). {OTHER_OUTPUT}") from error
    drawn = _splits(landscape)
    if [_width(split.blocks[0].content) for split in drawn] != [len(s[0][0]) for s in stored]:
        return landscape
    pairs = [(_restored(blocks, new), new) for blocks, new in zip(stored, drawn, strict=True)]
    if all(old.fingerprint == new.fingerprint for old, new in pairs):
        return landscape
    profiles = [(_profile(old), _profile(new)) for old, new in pairs]
    if not all(_is_reordered(*pair) for pair in profiles):
        if landscape.sources.repeatable or not all(_is_alike(*pair) for pair in profiles):
            return landscape
        warnings.warn(
            f"The data came out differently this time, so the batches in {file} are used. "
            "If you have changed the data, start afresh with overwrite=True (--overwrite).",
            BasinscopeWarning,
            stacklevel=2,
        )
    return landscape.with_data(*(old for old, _ in pairs))


def with_stored_head(landscape: Landscape, identity: Mapping[str, Any]) -> Landscape:
    """The objective on the start of its stream or text, if the stored job was measured on that."""
    drawn = _splits(landscape)
    stored = list(filter(None, (identity["data"], identity["held-out data"])))
    if [split.fingerprint for split in drawn] == stored:
        return landscape
    heads = list(map(landscape.sources.from_head, drawn))
    if [split.fingerprint for split in heads] != stored:
        return landscape
    warnings.warn(
        "The stored job took its examples from the start of the data, and keeps them. To sample "
        "all of the data, start afresh with overwrite=True (--overwrite).",
        BasinscopeWarning,
        stacklevel=2,
    )
    return landscape.with_data(*heads)


def _splits(landscape: Landscape) -> list[FrozenData]:
    return [split for split in (landscape.data, landscape.held_out) if split is not None]


def _width(batch: Any) -> int:
    return len(list(nested.leaves(batch)))


def _restored(blocks: list[Any], like: FrozenData) -> FrozenData:
    first = like.blocks[0]
    rebuilt = partial(nested.with_leaves, first.content)
    return FrozenData(tuple(replace(first, content=rebuilt(b), sizes=tuple(s)) for b, s in blocks))


def _profile(data: FrozenData) -> Array:
    """A row for each example: the mean and the mean square of each of its tensors."""
    rows = []
    for batch in data.cut():
        size, columns = count(batch), []
        for tensor in nested.tensors(batch):
            by_example = tensor.ndim > 0 and len(tensor) == size
            values = tensor.to_dense().cpu().double().reshape(size if by_example else 1, -1)
            columns += [(values**power).mean(1).nan_to_num().expand(size) for power in (1, 2)]
        rows.append(torch.stack(columns, 1) if columns else torch.zeros(size, 0))
    return torch.cat(rows).numpy()


def _is_reordered(old: Array, new: Array) -> bool:
    """Whole rows are compared, so that shuffled labels count as other data."""
    if old.shape != new.shape or not old.size:
        return False
    return bool(np.allclose(old[np.lexsort(old.T)], new[np.lexsort(new.T)], rtol=1e-12, atol=0))


def _is_alike(old: Array, new: Array) -> bool:
    """Whether both could be samples of one source, as with augmentation from an own generator."""
    if old.shape != new.shape:
        return False
    error = np.sqrt((old.var(0) + new.var(0)) / len(old))
    slack = _STANDARD_ERRORS * error + 1e-6 * abs(old).mean(0)
    return bool((abs(old.mean(0) - new.mean(0)) <= slack).all())
