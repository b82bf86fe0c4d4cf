"""Matrices with a chosen spectrum."""

import numpy as np
import torch


class Chosen:
    """diag(spectrum) turned by a few reflections, counting its products."""

    device = torch.device("cpu")

    def __init__(self, spectrum, dtype=torch.float64, seed=0):
        self.spectrum = np.sort(np.asarray(spectrum, dtype=float))[::-1].copy()
        self.size, self.dtype = len(self.spectrum), dtype
        generator = torch.Generator().manual_seed(seed + 1000)
        mirrors = torch.randn(4, self.size, generator=generator, dtype=torch.float64)
        self.mirrors = (mirrors / mirrors.norm(dim=1, keepdim=True)).to(dtype)
        self.products = 0
        self.largest_block = 0

    def _reflect(self, rows, mirrors):
        for mirror in mirrors:
            rows = rows - 2 * (rows @ mirror)[:, None] * mirror
        return rows

    def eigenvector(self, mode):
        return self._reflect(torch.eye(self.size, dtype=self.dtype)[[mode]], self.mirrors.flip(0))

    def apply(self, rows):
        self.products += len(rows)
        self.largest_block = max(self.largest_block, len(rows))
        scaled = self._reflect(rows, self.mirrors) * torch.tensor(self.spectrum, dtype=self.dtype)
        return self._reflect(scaled, self.mirrors.flip(0))

    def bytes(self, vectors):
        return vectors * self.size * self.dtype.itemsize


class Dense:
    device = torch.device("cpu")
    dtype = torch.float64

    def __init__(self, spectrum):
        self.size = len(spectrum)
        turn = np.linalg.qr(np.random.default_rng(0).normal(size=(self.size, self.size))).Q
        self.matrix = torch.tensor(turn * np.asarray(spectrum) @ turn.T)

    def apply(self, rows):
        return rows @ self.matrix


def bulk(size, width=1.0):
    return np.linspace(-width, width, size)


def like_a_network(size=2000):
    """A few outliers, a decaying tail, and a little negative curvature."""
    rank = np.arange(1, size // 2 + 1)
    return np.concatenate([100 / rank, -3 / rank])


HARD = {
    "network": like_a_network(400),
    "repeated": [*[10] * 4, *[-7] * 3, *bulk(200)],
    "repeated below the top": [12, 10, 10, 9, 8, 7, -5, -5, -4, -3, *bulk(200)],
    "clustered": [10, 9.99, 9.95, 9.9, 9.7, -6, -5.995, -5.9, *bulk(200)],
    "equal and opposite": np.repeat([5, -5, 3, -3, 1, -1], 20),
    "all negative": -1 - like_a_network(200).clip(0),
    "all zero": np.zeros(50),
    "identity": np.ones(50),
    "rank one": [4, *np.zeros(100)],
    "tiny": 1e-12 * like_a_network(100),
}
