"""Critical sharpness is the curvature along the real step, over the slope along it."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import parameters_to_vector

import basinscope as bs
from basinscope.diagnosis.monitor import measuring
from basinscope.diagnosis.monitor.budget import TimeBudget
from basinscope.training.critical_scale import critical_scale

GENERATOR = torch.Generator().manual_seed(0)
X, Y = (torch.randn(40, size, generator=GENERATOR, dtype=torch.float64) for size in (4, 3))


def several(weights):
    if not hasattr(optim, "Muon"):
        pytest.skip("needs a newer torch")
    return [optim.Muon(weights[:1], lr=0.02), optim.AdamW(weights[1:], lr=0.01)]


@pytest.mark.parametrize(
    ("build", "rate"),
    [
        (lambda weights: [optim.SGD(weights, lr=1e-4, momentum=0.9)], 1e-4),
        (lambda weights: [optim.SGD(weights, lr=4.0)], 4.0),  # Past the edge.
        (lambda weights: [optim.Adam(weights, lr=0.01)], 0.01),
        (lambda weights: [optim.Rprop(weights, lr=0.01)], 0.01),  # It ignores later rates.
        (several, 0.02),
    ],
)
def test_it_is_that_of_the_dense_hessian_along_the_last_step(build, rate):
    model = nn.Linear(4, 3).double()
    optimizers = build(list(model.parameters()))
    monitor = bs.Monitor(bs.Objective(model, F.mse_loss, (X, Y)), optimizers, every=1)
    for _ in range(3):
        before = parameters_to_vector(model.parameters()).detach()
        model.zero_grad()
        F.mse_loss(model(X), Y).backward()
        for optimizer in optimizers:
            optimizer.step()
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] /= 7  # A schedule may move on before the monitor looks.
    record = monitor.step(steps=3)

    def loss(flat):
        return F.mse_loss(X @ flat[:12].view(3, 4).T + flat[12:], Y)

    step = (parameters_to_vector(model.parameters()).detach() - before) / rate
    hessian = torch.autograd.functional.hessian(loss, before)
    expected = (step @ hessian @ step / -(step @ torch.func.grad(loss)(before))).item()
    assert record["critical_sharpness"] == pytest.approx(expected, rel=1e-6)
    assert record["critical_scale"] == pytest.approx(2 / (expected * rate), rel=1e-6)


def test_a_large_model_gets_it_from_forward_passes_by_default(monkeypatch):
    monkeypatch.setattr(measuring, "_SLOW_BYTES", 0)
    monkeypatch.setattr(measuring, "hessian", None)
    monkeypatch.setattr(TimeBudget, "allows_record", lambda *_: True)
    monkeypatch.setattr("basinscope.diagnosis.monitor.budget._SLOW_SHARE", 0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    monitor = bs.Monitor(bs.Objective(model, F.mse_loss, (X, Y)), optimizer)
    for sign in (1, -1):
        model.zero_grad()
        (sign * F.mse_loss(model(X), Y)).backward()
        optimizer.step()
        monitor.step()
    result = monitor.close()
    assert result.critical_sharpness.notnull().values.tolist() == [False, True, False]
    assert result.loss[-1] == pytest.approx(F.mse_loss(model(X), Y).item())
    assert "critical sharpness" in [axes.get_ylabel() for axes in bs.plot(result).axes]


@pytest.mark.parametrize(
    ("shape", "within", "most_passes"),
    [
        (lambda u: u * u - u, 1e-6, 4),
        (lambda u: u**4 - u, 0.16, 11),
        (lambda u: math.expm1(min(8 * u, 600)) / math.expm1(8) - u, 0.16, 11),
        (lambda u: u * u - u if u < 1.5 else math.nan, 0.16, 11),
    ],
)
def test_the_search_finds_where_the_loss_comes_back(shape, within, most_passes):
    for crossing in np.geomspace(0.03, 900, 40):
        tried = []

        def loss_at(scale, crossing=crossing, tried=tried):
            tried.append(scale)
            return 2 + shape(scale / crossing) / 2

        assert critical_scale(loss_at, 2.0) == pytest.approx(crossing, rel=within)
        assert len(tried) <= most_passes


@pytest.mark.filterwarnings("ignore::basinscope.BasinscopeWarning")  # The trials are short.
def test_the_critical_rate_holds_for_an_optimizer_that_caps_its_step():
    class Capped(optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= min(self.param_groups[0]["lr"], 0.05) * weight.grad

    model = nn.Linear(4, 3, bias=False).double()
    objective = bs.Objective(model, F.mse_loss, (X, Y), held_out=(X + 0.1, Y))
    found = bs.find_learning_rate(objective, Capped(model.parameters()), steps=60, batch_size=40)
    (gradient,) = torch.autograd.grad(F.mse_loss(model(X), Y), model.weight)
    expected = gradient.square().sum() / (X @ gradient.T).square().mean()
    assert found.critical_rate.item() == pytest.approx(expected.item(), rel=1e-3)
