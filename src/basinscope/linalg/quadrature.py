"""Lanczos quadrature: the spectrum as one random probe sees it (Golub and Meurant, 2010)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from basinscope.linalg.symmetric import (
    Symmetric,
    is_spent,
    multiply,
    norm,
    orthogonalise,
    rounding,
    unit_vector,
    vectors_within,
)
from basinscope.runtime.timing import Budget


@dataclass(frozen=True)
class Rule:
    """The Gauss rule for the measure that gives eigenvalue λᵢ the weight (zᵀuᵢ)².

    `lengths` holds the off-diagonal and then the last residual, zero when the rule is exact.
    """

    diagonal: np.ndarray
    lengths: np.ndarray

    @cached_property
    def _decomposition(self) -> tuple[np.ndarray, np.ndarray]:
        return _eigh(self.diagonal, self.lengths[:-1])

    @property
    def nodes(self) -> np.ndarray:
        return self._decomposition[0]

    @property
    def weights(self) -> np.ndarray:
        return self._decomposition[1][0] ** 2

    @property
    def residuals(self) -> np.ndarray:
        return self.lengths[-1] * np.abs(self._decomposition[1][-1])

    def mass_below(self, level: float) -> tuple[float, float]:
        """Bounds on the measure below `level`, whatever the spectrum that gave this rule.

        They are the Chebyshev-Markov-Stieltjes inequalities, for the Gauss-Radau rule that
        has a node at `level`: only that node's weight may lie on either side.
        """
        if self.lengths[-1] == 0:
            below = float(self.weights[self.nodes < level].sum())
            return below, below
        scale = max(np.abs(self.nodes).max(), self.lengths[-1])
        gaps = self.nodes - level
        if np.abs(gaps).min() < 1e-10 * scale:
            # The level is a node already, and the Radau matrix would be infinite.
            weights, at = self.weights, np.abs(gaps).argmin()
        else:
            corner = level + (self.residuals**2 / gaps).sum()
            nodes, vectors = _eigh(np.append(self.diagonal, corner), self.lengths)
            weights, at = vectors[0] ** 2, np.abs(nodes - level).argmin()
        below = float(weights[:at].sum())
        return below, below + float(weights[at])


def _eigh(diagonal: np.ndarray, off_diagonal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # The default driver can fail on the tight clusters that lost orthogonality makes.
    return eigh_tridiagonal(diagonal, off_diagonal, lapack_driver="stev")


class _Recurrence:
    """One probe's Lanczos run, which cycles through the rows that it is given."""

    def __init__(self, start: Tensor, rows: int, noise: float) -> None:
        self.rows = start.new_empty(rows, len(start))
        self.rows[0] = start
        self.noise = noise
        self.diagonal: list[float] = []
        self.lengths: list[float] = []

    @property
    def current(self) -> Tensor:
        return self.rows[len(self.diagonal) % len(self.rows)]

    def absorb(self, product: Tensor) -> None:
        step = len(self.diagonal)
        coefficients = orthogonalise(product, self.rows[: step + 1])
        self.diagonal.append(float(coefficients[step % len(self.rows)]))
        length = norm(product)
        spans_everything = step + 1 == len(product) <= len(self.rows)
        if spans_everything or length <= self.noise * max(map(abs, self.diagonal + self.lengths)):
            length = 0.0
        self.lengths.append(length)
        if length:
            torch.div(product, length, out=self.current)


def gauss_rules(
    matrix: Symmetric,
    probes: int,
    steps: int,
    *,
    memory: int = 1 << 30,
    budget: Budget | None = None,
    seed: int = 0,
) -> list[Rule]:
    """A rule of up to `steps` nodes for each of `probes` vectors drawn from the sphere.

    Each run keeps its whole basis if that fits in `memory`; otherwise three vectors: the last
    two and the product. Runs advance together as far as they fit, to share passes over the data.
    The end of `budget` shortens the runs under way, and drops those not begun.
    """
    generator = torch.Generator().manual_seed(seed)
    room = vectors_within(matrix, memory)
    rows = max(2, steps) if steps + 2 <= room else 2
    together = max(1, room // (rows + 2))
    rules: list[Rule] = []
    while len(rules) < probes and not (rules and is_spent(budget)):
        count = min(together, probes - len(rules))
        rules += _run_together(matrix, count, rows, steps, generator, budget)
    return rules


def _run_together(
    matrix: Symmetric,
    count: int,
    rows: int,
    steps: int,
    generator: torch.Generator,
    budget: Budget | None,
) -> list[Rule]:
    noise = rounding(matrix)
    live = runs = [_Recurrence(unit_vector(matrix, generator), rows, noise) for _ in range(count)]
    for _ in range(steps):
        _advance(matrix, live)
        live = [run for run in live if run.lengths[-1]]
        if not live or is_spent(budget):
            break
    return [Rule(np.array(run.diagonal), np.array(run.lengths)) for run in runs]


def _advance(matrix: Symmetric, runs: list[_Recurrence]) -> None:
    # A lone run lends its vector, since stacking would make a fourth.
    block = torch.stack([run.current for run in runs]) if len(runs) > 1 else runs[0].current[None]
    for run, product in zip(runs, multiply(matrix, block), strict=True):
        run.absorb(product)
