"""A cheap matrix with a Hessian's measured spectrum, on which the peers' own code finds its best
settings. From a Gaussian start, an iteration's length depends on the spectrum alone.
"""

import itertools
import sys
from functools import partial

import numpy as np
import torch
from scipy.sparse import diags
from scipy.sparse.linalg import LinearOperator, eigsh

from basinscope.linalg.hutchinson import xtrace

TOL = 1e-3
_SIZE = 2**13
_SEEDS = 3
_TRACE_SEEDS = 100


def spectrum(reference):
    """The leading Ritz values once each, and the others as often as their weights say."""
    nodes, size = np.array(reference["nodes"]), reference["size"]
    counts = np.maximum(np.rint(np.array(reference["weights"]) * size), 1).astype(int)
    counts[:6] = counts[-1] = 1
    counts = np.minimum(counts, _SIZE)
    spacing = np.abs(np.gradient(nodes)) / 10
    groups = zip(nodes, spacing, counts, strict=True)
    return np.concatenate(
        [node + step * np.linspace(-1, 1, n) * (n > 1) for node, step, n in groups]
    )


def worst_error(found, reference):
    found = np.sort(np.asarray(found, float))[::-1]
    return float(np.abs(found / reference["nodes"][: len(found)] - 1).max())


def by_eigsh(operator, k, seed, **options):
    """Eigenvalues, and the products that they took."""
    counter = itertools.count()
    counted = LinearOperator(
        operator.shape, lambda v: (next(counter), operator @ v)[1], dtype=np.float32
    )
    start = np.random.default_rng(seed).standard_normal(operator.shape[0], np.float32)
    return eigsh(counted, k, which="LA", v0=start, return_eigenvectors=False, **options), next(
        counter
    )


def by_pyhessian(hessian, k, seed, **options):
    """Likewise. It normalises its vector once for each eigenvalue, and once for each product."""
    module, counter = sys.modules["pyhessian.hessian"], itertools.count(-k)
    plain = module.normalization
    module.normalization = lambda v: (next(counter), plain(v))[1]
    torch.manual_seed(seed)
    try:
        return hessian.eigenvalues(maxIter=300, top_n=k, **options)[0], next(counter)
    finally:
        module.normalization = plain


class _Quadratic(torch.nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = torch.tensor(values, dtype=torch.float32)
        self.weight = torch.nn.Parameter(torch.ones_like(self.values))

    def forward(self, _):
        return (self.values * self.weight.square()).sum() / 2


def best_settings(peer, reference, k):
    """The options with the fewest products among those that usually reach the accuracy."""
    values = spectrum(reference)
    if peer == "curvlinops":
        solve = partial(by_eigsh, diags(values.astype(np.float32)))
        bases = (k + 2, k + 4, k + 6, k + 9, k + 12, 20)
        grid = [{"ncv": n, "tol": tol} for n in bases for tol in (0.1, 0.03, 0.01, 1e-3)]
    else:
        from pyhessian import hessian

        # Power iteration finds the largest magnitudes, so it is held to those.
        largest = sorted(reference["nodes"], key=abs)[-k:]
        reference = {"nodes": sorted(largest, reverse=True)}
        quadratic = hessian(_Quadratic(values), lambda loss, _: loss, data=(0, 0), cuda=False)
        solve = partial(by_pyhessian, quadratic)
        grid = [{"tol": tol} for tol in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)]
    found = []
    for options in grid:
        runs = [solve(k, seed, **options) for seed in range(_SEEDS)]
        error = float(np.median([worst_error(each, reference) for each, _ in runs]))
        found.append((options, int(np.median([products for _, products in runs])), error))
    return min(found, key=lambda each: (max(each[2], TOL), each[1]))


class Rotated:
    """The spectrum in a dense basis, or probes of signs would find its trace exactly."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, values):
        kept = values[np.argsort(-np.abs(values))[: _SIZE // 8]]
        order = torch.randperm(len(kept), generator=torch.Generator().manual_seed(0))
        self.values = torch.tensor(kept, dtype=self.dtype)[order]
        self.size, self.shape = len(kept), (len(kept),) * 2

    def apply(self, rows):
        return _hartley(self.values * _hartley(rows))

    matvec = apply

    def __matmul__(self, columns):
        return self.apply(columns.movedim(0, -1)).movedim(-1, 0)

    def error(self, estimator, products):
        """The root mean square relative error of `estimator(self, products, seed)`."""
        found = np.array([float(estimator(self, products, seed)) for seed in range(_TRACE_SEEDS)])
        return float(np.sqrt(np.mean((found / float(self.values.sum()) - 1) ** 2)))


def _hartley(rows):
    transform = torch.fft.fft(rows, norm="ortho")
    return transform.real - transform.imag


def our_trace(matrix, products, seed):
    return xtrace(matrix, products, seed=seed).value
