"""The largest eigenvalues: ours, hessian-eigenthings, curvlinops with eigsh, and PyHessian."""

import json
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import eigh

import basinscope as bs
from benchmarks.peers import operators, stand_ins
from benchmarks.peers.stand_ins import TOL, worst_error
from benchmarks.peers.timing import Entry, Row, Worker, timed
from benchmarks.peers.workloads import Workload

EIGENTHINGS = "hessian-eigenthings"
# In forward passes: a product on a kept graph, and building that graph.
PRODUCT, GRAPH = 6, 3
_REFERENCE_RESIDUAL = 3e-3  # The error goes as its square.
_MOST_STEPS = 50


def run_ours(workload, k, seed, options=None):
    if workload.name != "language":
        bs.eigenvalues(workload.objective(2), max_products=1)  # Imports are not set-up.
    workload.load()
    options = {"k": k, "tol": TOL} | (options or {})
    return timed(lambda: bs.eigenvalues(workload.objective(seed=seed), **options))


def _dot(first, second):
    pairs = zip(first.split(2**20), second.split(2**20), strict=True)
    return sum(float(a.double() @ b.double()) for a, b in pairs)


class _Watched:
    """Times the steps of the peer's Lanczos run, and ends it once it can serve as the reference.

    The peer's float32 sums over long vectors drift, so its basis is not taken to be orthonormal:
    the eigenvalues are those of Rayleigh-Ritz on that basis, in float64.
    """

    def __init__(self, operator, k, residual):
        self.operator, self.k, self.residual = operator, k, residual
        self.dtype, self.device = operator.dtype, operator.device
        self.basis, self.seconds, self.by_step = [], [], []
        self.gram, self.projected = np.zeros((2, _MOST_STEPS, _MOST_STEPS))
        self.clock = time.perf_counter()

    def matvec(self, vector):
        product = self.operator.matvec(vector)
        self.seconds.append(time.perf_counter() - self.clock)
        self.basis.append(vector)
        steps = len(self.basis)
        gram, projected = self.gram[:steps, :steps], self.projected[:steps, :steps]
        gram[-1] = gram[:, -1] = [_dot(each, vector) for each in self.basis]
        projected[-1] = projected[:, -1] = [_dot(each, product) for each in self.basis]
        nodes, vectors = eigh(projected, gram)
        outside = _dot(product, product) - projected[-1] @ np.linalg.solve(gram, projected[-1])
        self.by_step.append(nodes[::-1].tolist())
        self.weights = (gram[0] @ vectors)[::-1] ** 2 / gram[0, 0]
        self.residuals = outside**0.5 * np.abs(vectors[-1] / nodes)[::-1]
        if steps >= self.k and self.residuals[: self.k].max() < self.residual:
            raise StopIteration
        self.clock = time.perf_counter()
        return product


def run_eigenthings(workload, k, residual=_REFERENCE_RESIDUAL):
    """One long run. A shorter one is its beginning, and its end is the reference."""
    from hessian_eigenthings.algorithms.lanczos import lanczos_tridiagonal

    size, _ = operators.tuned(EIGENTHINGS, workload)
    operator = operators.build(EIGENTHINGS, workload, size)
    start = torch.randn(operator.size, generator=torch.Generator().manual_seed(0))

    def iterate():
        watched = _Watched(operator, k, residual)
        with suppress(StopIteration):
            lanczos_tridiagonal(watched, start, _MOST_STEPS)
        return {
            "nodes": watched.by_step[-1],
            "weights": watched.weights.tolist(),
            "residuals": watched.residuals.tolist(),
            "size": operator.size,
            "batch_size": size,
            "seconds": watched.seconds,
            "by_step": watched.by_step,
            "drift": float(np.abs(watched.gram.diagonal()[: len(watched.basis)] - 1).max()),
        }

    return timed(iterate)


def _at_fewest_steps(run, k, target, tol=TOL):
    reference = run.value
    errors = {len(v): worst_error(v[:k], reference) for v in reference["by_step"][k - 1 :]}
    steps, total = next(m for m, error in errors.items() if error <= tol), len(reference["nodes"])
    residual = max(reference["residuals"][:k])
    note = f"{steps} products; the reference took {total}, to a relative residual of {residual:.0e}"
    note += f"; its basis vectors' squared lengths are off by up to {reference['drift']:.0e}"
    entry = Entry(operators.named(EIGENTHINGS, reference["batch_size"]), note, target)
    for half in np.array_split(reference["seconds"][:steps], min(steps, 2)):
        entry.add(replace(run, seconds=float(half.mean())), scale=steps, error=errors[steps])
    return entry


def run_tuned_peer(workload, peer, reference, target):
    """The top eigenvalue for real. Five are its time for a product, times the stand-in's count."""
    size, _ = operators.tuned(peer, workload)
    options, predicted, _ = stand_ins.best_settings(peer, reference, 1)

    built = timed(lambda: operators.build(peer, workload, size))

    def top():
        if peer == "curvlinops":
            return stand_ins.by_eigsh(built.value.to_scipy(np.float32), 1, 0, **options)
        return stand_ins.by_pyhessian(built.value, 1, 0, **options)

    run, name = timed(top), operators.named(peer, size)
    values, products = run.value
    one = Entry(name, f"{products} products ({predicted} on the stand-in); {options}", target)
    options, needed, error = stand_ins.best_settings(peer, reference, 5)
    five = Entry(name, f"extrapolated to the stand-in's {needed} products; {options}", target)
    return {
        1: one.add(
            replace(run, seconds=built.seconds + run.seconds), error=worst_error(values, reference)
        ),
        5: five.add(
            replace(run, seconds=built.seconds + run.seconds * needed / products), error=error
        ),
    }


def _ours(runs, reference, operations):
    products = [int(run.value.products) for run in runs]
    entry = Entry("basinscope", f"{'/'.join(map(str, products))} products")
    for run in runs:
        entry.add(run, error=worst_error(run.value.eigenvalue.values, reference))
    return entry, operations * (GRAPH + PRODUCT * float(np.median(products)))


def _alone(function, workload, *arguments):
    with Worker(workload.setting) as worker:
        return worker(function, workload, *arguments)


def resnet(setting):
    workload = Workload(setting, "resnet", setting.size(1024, 4))
    ours = {1: [_alone(run_ours, workload, 1, 0)], 5: []}
    long = _alone(run_eigenthings, workload, 5)
    reference = long.value
    (setting.out / "spectrum.json").write_text(json.dumps(reference))
    ours[5].append(_alone(run_ours, workload, 5, 0))
    peers = [_alone(run_tuned_peer, workload, "curvlinops", reference, 4)]
    for seed in range(1, setting.rounds):
        for k, runs in ours.items():
            runs.append(_alone(run_ours, workload, k, seed))
    peers.append(_alone(run_tuned_peer, workload, "PyHessian", reference, 7))
    operations = _alone(Workload.operations, workload)
    for k, runs in ours.items():
        entry, done = _ours(runs, reference, operations)
        lanczos = [_at_fewest_steps(long, k, 2, tol) for tol in (TOL, entry.error)]
        lanczos[1].name += ", at our error"
        others = [*lanczos, *(peer[k] for peer in peers)]
        yield Row(f"Top {k} to 1e-3, ResNet-20, 1,024 images", entry, others, done)


def population(setting):
    """The peer gives no interval. It is charged the fewest steps that came within 10%.

    Its reference is a short run, which ends too low. So the ratio is a lower bound.
    """
    workload = Workload(setting, "resnet", setting.size(2048, 16))
    run, long = (
        _alone(run_ours, workload, 1, 0, {"tol": 0.05}),
        _alone(run_eigenthings, workload, 1, 0.15),
    )
    entry, done = _ours([run], long.value, _alone(Workload.operations, workload))
    value, low, high = (float(run.value[f"population{end}"][0]) for end in ("", "_low", "_high"))
    entry.note += f"; {value:.4g}, from {low / value - 1:+.1%} to {high / value - 1:+.1%}"
    peers = [_at_fewest_steps(long, 1, 5, 0.1)]
    yield Row("Top 1 of the data set to ±10%, ResNet-20, 2,048 images", entry, peers, done)


def top_five(setting):
    workload = Workload(setting, "ResNet-8", setting.size(512, 4))
    runs = [_alone(run_ours, workload, 5, seed) for seed in range(setting.rounds)]
    long = _alone(run_eigenthings, workload, 5)
    entry, done = _ours(runs, long.value, _alone(Workload.operations, workload))
    yield Row("Top 5 to 1e-3, ResNet-8, 512 images", entry, [_at_fewest_steps(long, 5, 2)], done)


def language(setting, model, target):
    """Memory is the peak above the imports, over the weights. The peer's has its whole basis."""
    workload = Workload(replace(setting, language_model=model), "language", setting.size(8, 2))
    long = _alone(run_eigenthings, workload, 1, setting.size(0.04, 1e6))
    imports, operations = _alone(peak_of_imports, workload), _alone(Workload.operations, workload)
    # The peer rules out no larger eigenvalue, and neither does a search of five products.
    for most in setting.size((None, 5), (3,)):
        options = {"tol": 0.01, "max_products": most}
        runs = [_alone(run_ours, workload, 1, seed, options) for seed in range(setting.rounds)]
        entry, done = _ours(runs, long.value, operations)
        peer = _at_fewest_steps(long, 1, target, 0.01)
        for each in (entry, peer):
            share = (each.peak - imports) / (4 * long.value["size"])
            each.note += f"; {share:.1f} times the weights"
        entry.note += f"; {runs[0].value.eigenvalue.item():.5g}, by {runs[0].value.precision}"
        work = f"Top 1 {f'from {most} products' if most else 'to 1%'}, {model}, 512 tokens"
        yield Row(work, entry, [peer], done)


def peak_of_imports(_):
    from transformers import AutoModelForCausalLM, GPT2LMHeadModel  # noqa: F401

    return timed(lambda: None).peak
