"""What the rows of some batches hold: which are copies, and whether their order shows."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from basinscope.batches import nested

_PROJECTIONS = 6
_LEAST_FREEDOM = 8  # Fewer rows than this are often sorted by chance.
_CHUNK_ENTRIES = 2**22


def read_leaves(batch: Any, unread: Collection[int]) -> Iterator[Any]:
    return (leaf for place, leaf in enumerate(nested.leaves(batch)) if place not in unread)


def row_keys(batch: Any, unread: Collection[int]) -> Iterator[int]:
    """A hash of each row, which is the same however far its batch was padded with zeros."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    columns = []
    for leaf in read_leaves(batch, unread):
        if isinstance(leaf, Tensor):
            is_padded = isinstance(mask, Tensor) and mask.shape == leaf.shape
            columns.append(_bytes_by_row(leaf * mask.bool() if is_padded else leaf))  # type: ignore[union-attr]
        elif isinstance(leaf, list | tuple):
            columns.append(iter(leaf))
    return map(hash, zip(*columns, strict=True))


def _bytes_by_row(tensor: Tensor) -> Iterator[bytes]:
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)
    return (row.tobytes().rstrip(b"\0") for row in flat.view(len(tensor), -1).numpy())


def features(batches: Sequence[Any]) -> np.ndarray:
    """A few numbers for each row, from the tensors whose rows have one shape in all batches."""
    columns = [np.empty((sum(nested.rows(batch) or 0 for batch in batches), 0), np.float32)]
    for peers in zip(*map(nested.tensors, batches), strict=False):
        if len({peer.shape[1:] for peer in peers}) == 1 and (width := peers[0][0].numel()):
            directions = np.random.default_rng(0).standard_normal((width, min(width, _PROJECTIONS)))
            chunks = (c for peer in peers for c in peer.split(_CHUNK_ENTRIES // width + 1))
            columns.append(np.concatenate([_projected(chunk, directions) for chunk in chunks]))
    return np.concatenate(columns, axis=1)


def _projected(rows: Tensor, directions: np.ndarray) -> np.ndarray:
    """Along some directions, and the length: rows may be sorted by their spread alone."""
    table = rows.detach().cpu().reshape(len(rows), -1)
    table = (table.abs() if table.is_complex() else table).double().nan_to_num(0, 0, 0)
    along = table @ torch.from_numpy(directions)
    return torch.cat([along, table.norm(dim=1, keepdim=True)], dim=1).float().numpy()


def order_shows(
    table: np.ndarray, cuts: Iterable[Sequence[int]], level: float = 0.01, beyond: float = 0.0
) -> bool:
    """Whether runs of these lengths differ more than shuffled rows would, but for `level`.

    This is the analysis of variance on the ranks of each column, for each cut, with Bonferroni's
    correction. The runs must explain more than the share `beyond` of the variance.
    """
    ranks = stats.rankdata(table, axis=0) - (len(table) + 1) / 2
    ranks = ranks[:, ranks.any(axis=0)]
    total = np.square(ranks).sum(axis=0)
    chances: list[float] = []
    for lengths in (np.array(cut) for cut in cuts if 1 < len(cut) <= len(table) - _LEAST_FREEDOM):
        sums = np.add.reduceat(ranks, lengths.cumsum() - lengths)
        explained = (np.square(sums) / lengths[:, None]).sum(axis=0) / total - beyond
        between, within = len(lengths) - 1, len(table) - len(lengths)
        chances.extend(special.betainc(within / 2, between / 2, (1 - explained).clip(0, 1)))
    return bool(chances) and min(chances) * len(chances) < level
