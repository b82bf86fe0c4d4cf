"""The density, index and condition number of a spectrum: exact, or bounded from quadrature."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from basinscope.linalg.quadrature import Rule

_PERCENTILE = 10
_Z = 1.959964
_STEP = 1.005


class Bounded(NamedTuple):
    """An estimate with its 95% bounds."""

    value: float
    low: float
    high: float


def exact_index(eigenvalues: np.ndarray, zero_tol: float = 1e-6) -> float:
    """The share of eigenvalues below −zero_tol·max|λ|."""
    return float(np.mean(eigenvalues < -zero_tol * np.abs(eigenvalues).max()))


def exact_condition(eigenvalues: np.ndarray, zero_tol: float = 1e-6) -> float:
    """max|λ| over the 10th percentile of |λ|; infinite when that percentile counts as zero."""
    magnitudes = np.abs(eigenvalues)
    small = np.percentile(magnitudes, _PERCENTILE, method="lower")
    return float(magnitudes.max() / small) if small > zero_tol * magnitudes.max() else math.inf


class Distribution:
    """The eigenvalues of a matrix of order `size`, as the Gauss rules of random probes see them.

    For z uniform on the sphere, zᵀf(A)z has the mean of f over the eigenvalues as its mean, and
    2/(size + 2) times their variance as its variance. Both come from the rules, so the errors
    hold with few probes. `noise` is the share of max|λ| that rounding may move an eigenvalue.
    """

    def __init__(self, rules: Sequence[Rule], size: int, noise: float) -> None:
        self.rules, self.size = rules, size
        self.nodes = np.concatenate([rule.nodes for rule in rules])
        self.weights = np.concatenate([rule.weights for rule in rules]) / len(rules)
        self.draws = len(rules) * (size + 2) / 2
        self.scale = float(np.abs(self.nodes).max())
        self.noise = noise * self.scale
        self.scale_high = self.noise + max(
            float((np.abs(rule.nodes) + rule.residuals)[[0, -1]].max()) for rule in rules
        )

    def resolution(self) -> float:
        """The narrowest Gaussian that the rules integrate well, to about e⁻⁸ of its height."""
        steps = min((len(rule.nodes) for rule in self.rules if rule.lengths[-1]), default=100)
        spread = max(float(np.ptp(self.nodes)), 0.01 * self.scale)
        return (spread or 1.0) / steps

    def density(self, grid: np.ndarray, bandwidth: float) -> tuple[np.ndarray, ...]:
        """The density smoothed by a Gaussian: estimate, standard error, and 95% bounds."""
        offsets = (grid[:, None] - self.nodes) / bandwidth
        kernel = np.exp(-0.5 * offsets**2) / (bandwidth * math.sqrt(2 * math.pi))
        mean = kernel @ self.weights
        variance = (kernel - mean[:, None]) ** 2 @ self.weights / self.draws
        # A score interval: near a lone eigenvalue the variance is proportional to the mean.
        skew = _Z**2 / 2 * np.divide(variance, mean, out=np.zeros_like(mean), where=mean > 0)
        reach = np.sqrt(_Z**2 * variance + skew**2)
        return mean, np.sqrt(variance), (mean + skew - reach).clip(0), mean + skew + reach

    def index(self, zero_tol: float) -> Bounded:
        """Bounds on `exact_index`, from the quadrature's error and the probes' together."""
        if self.scale_high == 0:
            return Bounded(0.0, 0.0, 0.0)
        low = self._below(-zero_tol * self.scale_high - self.noise)[0]
        high = self._below(-zero_tol * self.scale + self.noise)[1]
        return self._with_sampling_error(low, high)

    def condition(self, zero_tol: float) -> Bounded:
        """Bounds on `exact_condition`, from those on the share of eigenvalues within ±t."""
        share = ((self.size - 1) * _PERCENTILE // 100 + 1) / self.size
        zero = zero_tol * self.scale

        within = cache(self._within)

        def percentile(side: int) -> float:
            return self._first_radius(lambda radius: within(radius)[side] >= share, zero)

        middle, largest, smallest = (percentile(side) for side in range(3))
        return Bounded(
            self.scale / middle if middle > zero else math.inf,
            self.scale / largest if largest > zero else math.inf,
            self.scale_high / smallest * _STEP if smallest > zero else math.inf,
        )

    def _below(self, level: float) -> np.ndarray:
        return np.mean([rule.mass_below(level) for rule in self.rules], axis=0)

    def _within(self, radius: float) -> Bounded:
        inner, outer = radius - self.noise, radius + self.noise
        low = self._below(inner)[0] - self._below(-inner)[1]
        high = self._below(outer)[1] - self._below(-outer)[0]
        return self._with_sampling_error(low, high)

    def _with_sampling_error(self, low: float, high: float) -> Bounded:
        """Widen bounds on a share by Wilson's interval."""
        shares = np.clip([low, high], 0, 1)
        pull = _Z**2 / self.draws
        reach = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4) * [-1, 1]
        bounds = (shares + pull / 2 + reach) / (1 + pull)
        bounds = bounds.round(12).clip(0, 1)
        return Bounded(float(shares.mean().clip(*bounds)), float(bounds[0]), float(bounds[1]))

    def _first_radius(self, reached: Callable[[float], bool], zero: float) -> float:
        """The least radius that has `reached`, rounded up by at most the factor `_STEP`."""
        low, high = max(zero, 1e-16 * self.scale_high), self.scale_high
        if high == 0 or reached(low):
            return 0.0
        while high > low * _STEP:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if reached(middle) else (middle, high)
        return high
