"""Hessian-vector products under `torchrun`: each rank multiplies on its part of the data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import nn

from basinscope.batches import nested
from basinscope.batches.fingerprints import fingerprint
from basinscope.batches.frozen import FrozenData
from basinscope.curvature.terms import Parts
from basinscope.errors import BasinscopeError, brief
from basinscope.jobs.ranks import Ranks
from basinscope.linalg.symmetric import NotFiniteError
from basinscope.objective.landscape import Landscape
from basinscope.runtime.devices import available_bytes
from basinscope.weights.points import Point

T = TypeVar("T")

_OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class RankShare:
    """This process's part of every product. Without other ranks, that is all of it."""

    device: torch.device
    ranks: Ranks | None = None
    least_available: int = 0

    @property
    def world_size(self) -> int:
        return self.ranks.size if self.ranks else 1

    def available(self) -> int:
        """Free bytes. Ranks use one figure, so that they cut the data and the work alike."""
        return self.least_available if self.ranks else available_bytes(self.device)

    def owns(self, term: int) -> bool:
        return self.ranks is None or term % self.ranks.size == self.ranks.rank

    def require_same(self, directions: Parts) -> None:
        """Products with different vectors would add up to nonsense."""
        if self.ranks is None:
            return
        shapes = fingerprint(f"{name}{part.shape}" for name, part in directions.items())
        flat = [part.reshape(-1) for part in directions.values()]
        sketch = [float(part[:: max(len(part) // 7, 1)].cumsum(0).square().sum()) for part in flat]
        total = sum(value for value in sketch if math.isfinite(value))
        others = self.ranks.meet([shapes, total])
        if any(s != others[0][0] or abs(t - others[0][1]) > 1e-3 * others[0][1] for s, t in others):
            raise BasinscopeError(
                "The ranks multiply different vectors. Take the same measurement with the same "
                "seed on every rank, or pass distributed=False."
            )

    def run_everywhere(self, run_pass: Callable[[], None]) -> None:
        """An error on one rank, running out of memory included, is raised on them all."""
        if self.ranks is None:
            return run_pass()
        failure: Exception | None = None
        outcome = None
        try:
            run_pass()
        except torch.OutOfMemoryError:
            outcome = _OUT_OF_MEMORY, ""
        except Exception as error:
            failure, outcome = error, (type(error).__name__, brief(error))
        outcomes = self.ranks.gather(outcome)
        if failure is not None:
            raise failure
        for rank, each in enumerate(outcomes):
            if each and each[0] != _OUT_OF_MEMORY:
                kind = NotFiniteError if each[0] == NotFiniteError.__name__ else BasinscopeError
                raise kind(f"Rank {rank} failed with {each[1]}")
        if any(outcomes):
            raise torch.OutOfMemoryError("A rank ran out of memory.")

    def add_up(self, parts: Parts) -> None:
        if self.ranks:
            self.ranks.add_up(parts.values())

    def gather(self, value: T) -> list[T]:
        return self.ranks.gather(value) if self.ranks else [value]


def share_among_ranks(
    landscape: Landscape, point: Point, options: object, distributed: bool | None
) -> tuple[Landscape, Point, RankShare]:
    """The objective and point on which all ranks agree, and this one's share of the work.

    Ranks that hold different data are taken to hold shards of it. They exchange those once, so
    that ignored targets, class weights and statistics count exactly as in one process.
    """
    ranks = Ranks.available(distributed)
    if ranks is None:
        return landscape, point, RankShare(landscape.device)
    buffers = [n for n, t in landscape.expected.tensors.items() if not isinstance(t, nn.Parameter)]
    weights = [tensor for name, tensor in point.items() if name not in buffers]
    call = fingerprint([repr(options), landscape.batchnorm, *weights])
    if not ranks.assembles(call, required=bool(distributed)):
        return landscape, point, RankShare(landscape.device)

    data = landscape.data
    if len(set(ranks.gather((data.fingerprint, *(block.sizes for block in data.blocks))))) > 1:
        own = [replace(b, content=_on_cpu(b.content)) for b in data.blocks]
        data = FrozenData(tuple(block for blocks in ranks.gather(own) for block in blocks))
    # Under DistributedDataParallel, statistics differ between ranks and the first one's count.
    statistics = _on_cpu({name: point[name] for name in buffers})
    about = ranks.gather((landscape.seed, statistics, available_bytes(landscape.device)))
    seed, statistics, _ = about[0]
    common = landscape.with_data(data).with_seed(seed)
    share = RankShare(landscape.device, ranks, min(free for _, _, free in about))
    return common, common.point(point | statistics), share


def _on_cpu(content: T) -> T:
    return nested.map_tensors(lambda tensor: tensor.to("cpu", copy=True), content)
