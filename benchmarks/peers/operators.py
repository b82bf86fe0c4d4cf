"""Each peer's Hessian, at the batch size that makes its products quickest."""

import copy
from functools import cache, partial

import torch
from torch import nn

from benchmarks.peers.timing import fastest, timed

_TRIED_ON = 128
WHOLE = 0  # PyHessian keeps its graph if it is given all the data as one batch.


def build(peer, workload, size, examples=None):
    model = workload.load()[0]
    batches = workload.batches(size or workload.examples, examples)
    if peer == "hessian-eigenthings":
        from hessian_eigenthings.operators import HessianOperator

        return HessianOperator(model, batches, lambda m, b: workload.loss(m(b[0]), b[1]))
    if peer == "curvlinops":
        from curvlinops import HessianLinearOperator

        parts = (model, nn.CrossEntropyLoss(), list(model.parameters()), batches)
        return HessianLinearOperator(*parts, check_deterministic=False)
    from pyhessian import hessian

    data = {"dataloader": batches} if size else {"data": batches[0]}
    return hessian(copy.deepcopy(model), workload.loss, cuda=False, **data)


def _product(peer, operator):
    if peer == "PyHessian":
        return partial(operator.eigenvalues, maxIter=1)
    if peer == "curvlinops":
        return partial(operator.__matmul__, torch.randn(operator.shape[0]))
    return partial(operator.matvec, torch.randn(operator.size))


@cache
def tuned(peer, workload):
    """The best batch size, and the seconds that a product on all the data then takes."""
    if workload.name == "language":
        return workload.examples, float("nan")  # Its products are too long to try several.
    tried = min(workload.examples, _TRIED_ON)
    sizes = {min(size, tried) for size in (16, 32, 64)}
    size, seconds = fastest({s: _product(peer, build(peer, workload, s, tried)) for s in sizes})
    found = {size: seconds * workload.examples / tried}
    if peer == "PyHessian":
        found[WHOLE] = timed(_product(peer, build(peer, workload, WHOLE))).seconds
    return min(found.items(), key=lambda pair: pair[1])


def named(peer, size):
    return f"{peer}, batches of {size}" if size else f"{peer}, one batch"
