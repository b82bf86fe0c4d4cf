"""Dense matrices by the obvious route, beyond the shared Hessian."""

from functools import cache

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cases import CASES
from tests.oracles import dense_hessian, plain_model


@cache
def hessian_of(name):
    return dense_hessian(CASES[name]())


def descending(matrix):
    return np.linalg.eigvalsh(np.asarray(matrix))[::-1]


def assert_same_matrix(found, expected, tolerance=1e-5):
    scale = float(expected.abs().max())
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def block_of(matrix, model, wanted):
    """The diagonal block of the parameters whose names pass `wanted`."""
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    keep = torch.cat([torch.full((p.numel(),), wanted(name)) for name, p in trainable])
    return matrix[keep][:, keep]


def dense_gauss_newton(case):
    """JᵀAJ from the explicit Jacobian, without any penalty."""
    model = plain_model(case)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    inputs, targets = (
        t.double() if t.is_floating_point() else t for t in (case.inputs, case.targets)
    )
    with sdpa_kernel(SDPBackend.MATH):
        outputs = model(inputs)
    rows = [
        torch.autograd.grad(output, parameters, retain_graph=True, materialize_grads=True)
        for output in outputs.flatten()
    ]
    jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    inner = torch.autograd.functional.hessian(
        lambda flat: case.loss(flat.view(outputs.shape), targets), outputs.detach().flatten()
    )
    return jacobian.T @ inner @ jacobian
