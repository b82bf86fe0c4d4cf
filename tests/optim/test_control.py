"""A rate set too high corrects itself; the schedule stays the user's."""

import math

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from basinscope import BasinscopeError, BasinscopeWarning
from basinscope.optim import RungeKutta
from tests.optim.problems import closure_of


def quadratic(rate, method="heun", curvature=4.0):
    x = torch.ones((), dtype=torch.float64, requires_grad=True)
    optimizer = RungeKutta(torch.optim.SGD([x], lr=rate), method, tolerance=0.2)

    def closure():
        optimizer.zero_grad()
        (curvature * x**2 / 2).backward()

    return x, optimizer, closure


@pytest.mark.parametrize("method", ["heun", "midpoint", "ralston"])
@pytest.mark.parametrize("rate", [1.0, 1e6])
def test_the_rate_settles_where_the_error_is_the_tolerance(method, rate):
    x, optimizer, closure = quadratic(rate, method)
    for _ in range(60):
        optimizer.step(closure)
        assert abs(x.item()) <= 1
        assert optimizer.param_groups[0]["lr"] == rate
    assert rate * optimizer.multiplier * 4 / 2 == pytest.approx(0.2, rel=1e-3)
    assert abs(x.item()) < 1e-6


def test_a_safe_rate_is_left_alone():
    x, optimizer, closure = quadratic(0.05)
    for _ in range(5):
        optimizer.step(closure)
    assert x.item() == pytest.approx((1 - 0.2 + 0.2**2 / 2) ** 5)
    expected = {"multiplier": 1.0, "accepted": 5, "rejected": 0}
    assert optimizer.state_dict()["step_size_control"] == expected


def test_the_multiplier_recovers_as_the_schedule_falls():
    _, optimizer, closure = quadratic(1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    multipliers = []
    for _ in range(40):
        optimizer.step(closure)
        scheduler.step()
        multipliers.append(optimizer.multiplier)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.9**40)
    assert min(multipliers) < 0.2 and multipliers[-1] == 1


@pytest.mark.parametrize(("stage", "multiplier"), [(0, 1.0), (1, 0.1)])
def test_a_step_that_is_not_finite_is_skipped(stage, multiplier):
    x = torch.ones((), requires_grad=True)
    optimizer = RungeKutta(torch.optim.Adam([x]), probe="update", tolerance=0.3)
    optimizer.step(lambda: (x * (math.nan if optimizer.stage == stage else 1)).backward())
    assert x.item() == 1 and not optimizer.state and optimizer.multiplier == multiplier


@pytest.mark.parametrize(("base", "rate"), [(torch.optim.SGD, 100.0), (torch.optim.Adam, 10.0)])
def test_a_network_trains_at_a_rate_that_ruins_it_otherwise(base, rate):
    pixels, labels = load_digits(return_X_y=True)
    inputs, targets = torch.tensor(pixels / 16).float(), torch.tensor(labels)
    accuracy = {}
    for tolerance in (None, 0.3):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        optimizer = RungeKutta(base(model.parameters(), rate), probe="update", tolerance=tolerance)
        for rows in torch.randint(len(inputs), (150, 64)):
            optimizer.step(closure_of(model, inputs[rows], targets[rows]))
        accuracy[tolerance] = (model(inputs).argmax(1) == targets).float().mean()
    assert accuracy[None] < 0.5 and accuracy[0.3] > 0.9


def test_a_closure_that_changes_between_stages_is_reported():
    x = torch.ones((), requires_grad=True)
    optimizer = RungeKutta(torch.optim.SGD([x], lr=0.1), tolerance=0.3)
    with pytest.warns(BasinscopeWarning, match="draw the batch outside"):
        for _ in range(20):
            optimizer.step(lambda: (x * (1 - 9 * optimizer.stage)).backward())


def test_state_moves_between_the_base_and_the_wrapper():
    x, optimizer, closure = quadratic(100.0)
    optimizer.step(closure)
    plain = torch.optim.SGD([x], lr=1.0)
    plain.load_state_dict(optimizer.state_dict())
    assert plain.param_groups[0]["lr"] == 100 and optimizer.multiplier < 1
    optimizer.load_state_dict(plain.state_dict())
    assert optimizer.multiplier == 1
    with pytest.raises(BasinscopeError, match="multiplier in"):
        optimizer.load_state_dict(plain.state_dict() | {"step_size_control": {"multiplier": 7}})
