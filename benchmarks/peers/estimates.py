"""Density and trace: ours, and whichever peer is fastest."""

import json
from functools import partial

import numpy as np
import torch

import basinscope as bs
from benchmarks.peers import operators, stand_ins
from benchmarks.peers.eigenvalues import EIGENTHINGS, GRAPH, PRODUCT
from benchmarks.peers.timing import Entry, Row, Worker, timed
from benchmarks.peers.workloads import Workload

PROBES, STEPS, PRODUCTS = 2, 13, 24
_BLOCK = 6
_NOISE = 1.1  # Errors this close cannot be told apart over the seeds, so the peer gets the tie.


def run_ours(workload, name, options):
    bs.trace(workload.objective(2), products=2)  # Imports are not set-up.
    return timed(lambda: getattr(bs, name)(workload.objective(), **options))


def _eig(matrix, eigenvectors):
    """PyHessian's density calls `torch.eig`, which PyTorch has removed."""
    values, vectors = torch.linalg.eigh(matrix)
    return values[:, None], vectors


def run_density(workload):
    """curvlinops is left out: it spends further products on the ends of the spectrum."""
    from hessian_eigenthings.algorithms.spectral_density import spectral_density

    peer = min((EIGENTHINGS, "PyHessian"), key=lambda each: operators.tuned(each, workload)[1])
    size, torch.eig = operators.tuned(peer, workload)[0], _eig

    def largest_node():
        operator = operators.build(peer, workload, size)
        if peer == "PyHessian":
            return float(np.max(operator.density(iter=STEPS, n_v=PROBES)[0]))
        found = spectral_density(operator, num_runs=PROBES, lanczos_steps=STEPS)
        return float(found.raw_eigenvalues.max())

    return operators.named(peer, size), timed(largest_node)


def _eigenthings(method, operator, products, seed):
    from hessian_eigenthings.algorithms.trace import trace

    return trace(operator, num_matvecs=products, method=method, seed=seed).estimate


def _curvlinops(method, operator, products, seed):
    import curvlinops

    torch.manual_seed(seed)
    return getattr(curvlinops, method)(operator, products)


def _pyhessian(operator, products, seed):
    torch.manual_seed(seed)
    return np.mean(operator.trace(maxIter=products, tol=-np.inf))


ESTIMATORS = {
    (EIGENTHINGS, "Hutchinson"): partial(_eigenthings, "hutchinson"),
    (EIGENTHINGS, "Hutch++"): partial(_eigenthings, "hutch++"),
    ("curvlinops", "Hutchinson"): partial(_curvlinops, "hutchinson_trace"),
    ("curvlinops", "Hutch++"): partial(_curvlinops, "hutchpp_trace"),
    ("curvlinops", "XTrace"): partial(_curvlinops, "xtrace"),
    ("PyHessian", "Hutchinson"): _pyhessian,
}


def _seconds_per_probe(peer, workload):
    size, seconds = operators.tuned(peer, workload)
    if peer != "curvlinops":
        return seconds
    operator = operators.build(peer, workload, size, size)  # It shares a forward pass in a block.
    block = torch.randn(operator.shape[0], _BLOCK)
    return timed(lambda: operator @ block).seconds / _BLOCK * workload.examples / size


def run_trace(workload, reference):
    """Each estimator gets the products that match our error on the stand-in; the fastest runs."""
    matrix = stand_ins.Rotated(stand_ins.spectrum(reference))
    ours, needed = matrix.error(stand_ins.our_trace, PRODUCTS), {}
    for (peer, method), estimator in ESTIMATORS.items():
        if method == "Hutchinson":  # Its variance is known: 2‖A‖² off the diagonal, per probe.
            variance = 2 * matrix.values.var() * matrix.size / matrix.values.sum() ** 2
            needed[peer, method] = int(np.ceil(float(variance) / ours**2))
        else:
            step = 2 if method == "XTrace" else 3
            counts = range(2 * step, 4 * PRODUCTS, step)
            enough = (count for count in counts if matrix.error(estimator, count) <= _NOISE * ours)
            needed[peer, method] = next(enough, counts[-1])
    cost = {peer: _seconds_per_probe(peer, workload) for peer in {peer for peer, _ in needed}}
    peer, method = best = min(needed, key=lambda each: needed[each] * cost[each[0]])
    size = operators.tuned(peer, workload)[0]
    run = timed(
        lambda: float(ESTIMATORS[best](operators.build(peer, workload, size), needed[best], 0))
    )
    note = f"{method}, {needed[best]} products; trace {run.value:.0f}"
    return Entry(operators.named(peer, size), note, 1.4).add(run, error=ours)


def density_and_trace(setting):
    stored = setting.out / "spectrum.json"
    if not stored.exists():
        raise SystemExit(f"The trace needs {stored}. Run the row 'eigenvalues' first.")
    workload = Workload(setting, "resnet", setting.size(256, 4))
    with Worker(setting) as mine, Worker(setting) as theirs:
        operations = theirs(workload.operations)
        ours, peer = Entry("basinscope", f"{PROBES * STEPS} products"), Entry("", target=1.4)
        for _ in range(setting.rounds):
            run = mine(run_ours, workload, "density", {"probes": PROBES, "steps": STEPS})
            peer.name, other = theirs(run_density, workload)
            apart = abs(float(run.value.max_eigenvalue) / other.value - 1)
            ours.add(run, error=apart), peer.add(other, error=apart)
        done = operations * (GRAPH + PRODUCT * PROBES * STEPS)
        yield Row(f"Density, {PROBES}×{STEPS} steps, ResNet-20, 256 images", ours, [peer], done)

        peer, ours = (
            theirs(run_trace, workload, json.loads(stored.read_text())),
            Entry("basinscope"),
        )
        for _ in range(setting.rounds):
            run = mine(run_ours, workload, "trace", {"products": PRODUCTS})
            ours.add(run, error=peer.error)
        trace, error = float(run.value["trace"]), float(run.value.trace_se)
        ours.note = f"{PRODUCTS} products; trace {trace:.0f} ± {error:.0f}"
        done = operations * (GRAPH + PRODUCT * PRODUCTS)
        yield Row("Trace to equal error, ResNet-20, 256 images", ours, [peer], done)
