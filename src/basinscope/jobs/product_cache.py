"""The Hessian-vector products of a job's running measurement, kept for a resume.

Lanczos and the estimators are deterministic given their products. So a resumed measurement runs
again from its start, asks for the same products in the same order, and reads them back.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from basinscope.batches.fingerprints import fingerprint
from basinscope.jobs.store import recall
from basinscope.runtime import timing

MOST_BYTES = 16 * 2**30
# A product is stored if it took four times as long as writing it will.
LEAST_SECONDS, _SECONDS_A_BYTE = 0.02, 4 / 200e6


class StoredProducts:
    """Its files are `stem`-0.pt, `stem`-1.pt and so on."""

    def __init__(self, stem: Path, write: Callable[[dict[str, Tensor], Path], None]) -> None:
        self._stem, self._write = stem, write
        self._calls = self._bytes = 0

    def __call__(self, identity: list[object], multiply: Callable[[], Tensor]) -> Tensor:
        file = self._stem.with_name(f"{self._stem.name}-{self._calls}.pt")
        self._calls += 1
        key = fingerprint(identity)
        if key in (stored := recall(file) or {}):  # Otherwise it is of other vectors.
            self._bytes += stored[key].nbytes
            return stored[key].clone()
        start = timing.clock()
        products = multiply()
        if self._is_worth_storing(products.nbytes, timing.now(products.device) - start):
            self._write({key: products}, file)
            self._bytes += products.nbytes
        return products

    def discard(self) -> None:
        for file in self._stem.parent.glob(f"{self._stem.name}-*.pt"):
            file.unlink()

    def _is_worth_storing(self, size: int, seconds: float) -> bool:
        if seconds < LEAST_SECONDS + size * _SECONDS_A_BYTE:
            return False
        room = (shutil.disk_usage(self._stem.parent).free + self._bytes) // 4
        return self._bytes + size <= min(room, MOST_BYTES)
