"""The slow, obvious way to each number: plain PyTorch in float64, on all the data as one batch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def _double(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def plain_model(case, state=None, batchnorm="keep"):
    model = copy.deepcopy(case.model).double().eval()
    if state is not None:
        model.load_state_dict(state)
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    if batchnorm != "keep":
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None
            norm.train()
    if batchnorm == "recompute":
        with torch.no_grad():
            model(_double(case.inputs))
        model.eval()
    return model


def _loss(case, model, batchnorm):
    size = case.batch_size if batchnorm == "batch" else len(case.inputs)
    outputs = torch.cat([model(part) for part in _double(case.inputs).split(size)])
    loss = copy.deepcopy(case.loss).double() if isinstance(case.loss, nn.Module) else case.loss
    penalty = case.options.get("penalty", lambda _: 0)
    return loss(outputs, _double(case.targets)) + penalty(model)


def plain_loss(case, state=None, batchnorm="keep"):
    with torch.no_grad():
        return float(_loss(case, plain_model(case, state, batchnorm), batchnorm))


def _flat_gradient(value, parameters, **options):
    parts = torch.autograd.grad(value, parameters, materialize_grads=True, **options)
    return torch.cat([part.reshape(-1) for part in parts])


def dense_hessian(case, state=None, batchnorm="keep"):
    """The gradient of each entry of the gradient, in the order of the trainable parameters."""
    model = plain_model(case, state, batchnorm)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with sdpa_kernel(SDPBackend.MATH):
        gradient = _flat_gradient(_loss(case, model, batchnorm), parameters, create_graph=True)
    units = torch.eye(len(gradient), dtype=gradient.dtype)
    blocks = torch.autograd.grad(
        gradient, parameters, units, is_grads_batched=True, allow_unused=True
    )
    columns = [
        units.new_zeros(len(units), parameter.numel()) if block is None else block
        for parameter, block in zip(parameters, blocks, strict=True)
    ]
    return torch.cat([each.reshape(len(units), -1) for each in columns], dim=1)


def mixed(states, coefficients):
    """A linear combination of state dicts."""
    return {
        name: sum(c * state[name].double() for c, state in zip(coefficients, states, strict=True))
        if value.is_floating_point()
        else value
        for name, value in states[0].items()
    }


def near(expected, rel=1e-5):
    """`pytest.approx` for a number or a tensor of one."""
    return pytest.approx(float(expected), rel=rel)
