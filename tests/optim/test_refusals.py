import pytest
import torch
from torch import nn, optim

from basinscope import BasinscopeError, BasinscopeWarning
from basinscope.optim import RungeKutta
from tests.optim.problems import closure_of, flat, problem


class Lookahead(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.inner = optim.Adam(parameters)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: RungeKutta(p), "wraps an optimizer, not a list"),
        (lambda p: RungeKutta(optim.LBFGS(p)), "LBFGS"),
        (lambda p: RungeKutta(optim.SparseAdam(p)), "sparse gradients"),
        (lambda p: RungeKutta(RungeKutta(optim.SGD(p))), "already"),
        (lambda p: RungeKutta(optim.SGD(p), "rk45"), "euler, midpoint, heun, ralston, rk4"),
        (lambda p: RungeKutta(optim.SGD(p), probe="step"), "'gradient' or 'update'"),
        (lambda p: RungeKutta(Lookahead(p), probe="update"), "inside it"),
        (lambda p: RungeKutta(optim.SGD(p), model=p), "torch.nn.Module"),
        (lambda p: RungeKutta(optim.SGD(p), tolerance=0), "positive number"),
        (lambda p: RungeKutta(optim.SGD(p), tolerance=True), "positive number"),
        (lambda p: RungeKutta(optim.SGD(p), "euler", tolerance=0.3), "order 2 or more"),
        (lambda p: RungeKutta(optim.Rprop(p), tolerance=0.3), "Rprop"),
        (lambda p: RungeKutta(optim.SGD(p)).step(), r"optimizer\.step\(closure\)"),
    ],
)
def test_refused_by_name(build, message):
    with pytest.raises(BasinscopeError, match=message):
        build([torch.ones(2, requires_grad=True)])


def test_control_of_adam_along_the_raw_gradient_warns():
    with pytest.warns(BasinscopeWarning, match="probe='update'"):
        RungeKutta(optim.Adam([torch.ones(2, requires_grad=True)]), tolerance=0.3)


@pytest.mark.parametrize("method", ["euler", "heun"])
def test_sparse_gradients_are_refused_before_anything_moves(method):
    model = nn.Embedding(4, 2, sparse=True)
    before = flat(model)
    with pytest.raises(BasinscopeError, match="sparse=False"):
        optimizer = RungeKutta(optim.SGD(model.parameters()), method)
        optimizer.step(lambda: model(torch.tensor([1])).sum().backward())
    assert torch.equal(flat(model), before)


@pytest.mark.parametrize("with_closure", [True, False])
def test_a_gradient_scaler_is_refused(with_closure):
    model, inputs, targets = problem(torch.float32)
    optimizer, scaler = RungeKutta(optim.SGD(model.parameters())), torch.amp.GradScaler("cpu")
    scaler.scale(model(inputs).mean()).backward()
    with pytest.raises(BasinscopeError, match="GradScaler"):
        scaler.step(optimizer, *[closure_of(model, inputs, targets)] * with_closure)


def test_a_disabled_scaler_passes_the_closure_on():
    model, *batch = problem(torch.float32)
    before = flat(model)
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    scaler.step(RungeKutta(optim.SGD(model.parameters())), closure_of(model, *batch))
    assert not torch.equal(flat(model), before)
