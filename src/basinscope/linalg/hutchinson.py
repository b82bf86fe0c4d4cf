"""Traces from random probes, with standard errors."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from basinscope.linalg.symmetric import (
    Symmetric,
    expired,
    inner_products,
    multiply,
    signs,
    vectors_within,
)

_LARGEST_BATCH = 16


@dataclass(frozen=True)
class Estimate:
    """A mean over probes, its standard error and its 95% interval."""

    value: np.ndarray
    se: np.ndarray
    low: np.ndarray
    high: np.ndarray
    products: int

    @classmethod
    def of(cls, samples: np.ndarray, products: int) -> "Estimate":
        value = samples.mean(axis=0)
        se = samples.std(axis=0, ddof=1) / math.sqrt(len(samples))
        reach = stats.t.ppf(0.975, len(samples) - 1) * se
        return cls(value, se, value - reach, value + reach, products)

    @classmethod
    def exact(cls, value: np.ndarray, products: int) -> "Estimate":
        return cls(value, np.zeros_like(value), value, value, products)


def hutch_plus_plus(
    matrix: Symmetric,
    products: int,
    *,
    memory: int = 1 << 30,
    deadline: float | None = None,
    seed: int = 0,
) -> Estimate:
    """tr(A) = tr(QᵀAQ) + E[zᵀAz], Q spanning a sketch of A, and z probing what Q leaves.

    Given Q the probes are independent, so their spread is an honest standard error
    (Meyer et al., 2021). The sketch shrinks to fit `memory`, down to none at all.
    """
    if matrix.size <= products:
        return Estimate.exact(_numpy(_diagonal(matrix).sum()), matrix.size)
    generator = torch.Generator().manual_seed(seed)
    room = vectors_within(matrix, memory)
    rank = min(products // 5, room // 4)
    sketch = torch.empty(0, matrix.size, dtype=matrix.dtype, device=matrix.device)
    known = 0.0
    if rank:
        # The sketch gets a fifth of the time, as it does of the products.
        cutoff = None if deadline is None else (4 * time.monotonic() + deadline) / 5
        counts = _batches(rank, room, cutoff)
        sketch = torch.cat([multiply(matrix, signs(matrix, n, generator)) for n in counts])
        sketch, rank = torch.linalg.qr(sketch.T).Q.T, len(sketch)
        known = float(multiply(matrix, sketch).mul_(sketch).sum())
    samples = []
    for count in _batches(products - 2 * rank, room - rank, deadline):
        probes = signs(matrix, count, generator)
        probes.addmm_(inner_products(probes, sketch.T), sketch, alpha=-1)
        samples.append(_numpy(multiply(matrix, probes).mul_(probes).sum(1)))
    rest = np.concatenate(samples)
    return Estimate.of(known + rest, 2 * rank + len(rest))


def block_traces(
    matrix: Symmetric,
    blocks: Sequence[Sequence[slice]],
    products: int,
    *,
    memory: int = 1 << 30,
    deadline: float | None = None,
    seed: int = 0,
) -> Estimate:
    """The trace of each diagonal block, given by its spans, and last that of the whole matrix.

    For z of independent signs, z ⊙ Az has the diagonal of A as its mean (Bekas et al., 2007),
    so one product serves every block.
    """

    def totals(diagonals: Tensor) -> np.ndarray:
        whole = [*blocks, [slice(None)]]
        sums = [torch.stack([diagonals[:, s].sum(1) for s in spans]).sum(0) for spans in whole]
        return _numpy(torch.stack(sums, dim=1))

    if matrix.size <= products:
        return Estimate.exact(totals(_diagonal(matrix)[None])[0], matrix.size)
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for count in _batches(products, vectors_within(matrix, memory), deadline):
        probes = signs(matrix, count, generator)
        samples.append(totals(multiply(matrix, probes).mul_(probes)))
    traces = np.concatenate(samples)
    return Estimate.of(traces, len(traces))


def _batches(total: int, room: int, deadline: float | None) -> Iterator[int]:
    """Sizes of the batches of probes. A deadline ends them, once there are two to compare."""
    largest = min(_LARGEST_BATCH if deadline is None else 2, max(1, room // 3))
    done = 0
    while done < total and not (done >= 2 and expired(deadline)):
        count = min(largest, total - done)
        yield count
        done += count


def _diagonal(matrix: Symmetric) -> Tensor:
    identity = torch.eye(matrix.size, dtype=matrix.dtype, device=matrix.device)
    return multiply(matrix, identity).diagonal()


def _numpy(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().astype(np.float64)
