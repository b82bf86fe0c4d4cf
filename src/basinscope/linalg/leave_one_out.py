"""XTrace's samples (Epperly, Tropp and Webber, 2024), from small matrices alone.

Each probe estimates the trace of what a sketch by all the other probes leaves. With AΩ = QR,
that sketch spans Q less one direction, which is a column of R⁻ᵀ.
"""

import numpy as np

_NEIGHBOURS = 16


class Sketch:
    """`triangle` is R, `overlaps` is QᵀΩ and `compressed` is QᵀAQ, for a symmetric A."""

    def __init__(self, triangle: np.ndarray, overlaps: np.ndarray, compressed: np.ndarray) -> None:
        self._triangle, self._overlaps, self._compressed = triangle, overlaps, compressed
        self.trace = float(np.trace(compressed))
        left, singular, right = np.linalg.svd(triangle)
        # Where A has a low rank, the direction that is left out is one that it annihilates.
        relative = singular / singular[0] if singular[0] else np.ones_like(singular)
        self._own = _unit(left / relative.clip(min=1e-12) @ right)
        self.samples = self._without([self._own])

    def covariance(self) -> float:
        """Between two samples, since each one's probe is in the other's sketch.

        Its unbiased estimate is the product of the changes that each makes to the other.
        """
        products = []
        for offset in range(1, min(len(self.samples) // 2, _NEIGHBOURS) + 1):
            by_later, by_earlier = self._change(offset), self._change(-offset)
            products.append(by_later * np.roll(by_earlier, -offset))
        return float(np.mean(products))

    def _change(self, offset: int) -> np.ndarray:
        """In each sample, when the probe `offset` places on is left out of its sketch too."""
        other = np.roll(self._own, -offset, axis=1)
        other = _unit(other - self._own * (self._own * other).sum(0))
        return self.samples - self._without([self._own, other])

    def _without(self, directions: list[np.ndarray]) -> np.ndarray:
        """Sample i, on Q less column i of each of `directions`, which are orthonormal."""
        inside = self._overlaps - sum(each * (each * self._overlaps).sum(0) for each in directions)
        known = self.trace - sum(self._forms(each) for each in directions)
        probed = ((self._overlaps - 2 * inside) * self._triangle).sum(0) + self._forms(inside)
        return np.asarray(known + probed)

    def _forms(self, columns: np.ndarray) -> np.ndarray:
        return np.asarray((columns * (self._compressed @ columns)).sum(0))


def _unit(columns: np.ndarray) -> np.ndarray:
    """A column that is only rounding becomes zero."""
    lengths = np.linalg.norm(columns, axis=0)
    return np.asarray(columns / np.where(lengths > 1e-8, lengths, np.inf))
