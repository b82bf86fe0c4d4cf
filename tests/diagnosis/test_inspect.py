"""`inspect` on points whose nature is known, and its advice put to the test."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from basinscope.training.loop import initialise

pytestmark = pytest.mark.usefixtures("small_pictures")


def summary(tree):
    return json.loads(tree.attrs["summary"])


def regression(examples=64, noise=0.5, features=4):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(examples, features, generator=generator)
    return inputs, inputs[:, :2] + noise * torch.randn(examples, 2, generator=generator)


def linear_chain(layers, value):
    model = nn.Sequential(
        *(nn.Linear(4, 2 if i == layers - 1 else 4, bias=False) for i in range(layers))
    )
    for weight in model.parameters():
        nn.init.constant_(weight, value)
    return model


def least_squares(inputs, targets):
    model = nn.Linear(inputs.shape[1], 2, bias=False)
    model.weight.data = torch.linalg.lstsq(inputs, targets).solution.T
    return model


@pytest.mark.parametrize(
    ("build", "verdict"),
    [
        (lambda: linear_chain(1, 1.0), "still descending"),
        (lambda: linear_chain(2, 0.0), "saddle"),
        (lambda: linear_chain(3, 0.0), "flat"),
        (lambda: least_squares(*regression()), "minimum, within tolerance"),
    ],
)
def test_verdicts_on_known_points(build, verdict):
    tree = bs.inspect(bs.Objective(build(), F.mse_loss, regression()))
    assert tree.attrs["verdict"] == summary(tree)["verdict"] == verdict
    assert {"surface", "eigenvalues", "descent", "density", "layers"} <= set(tree.children)


def test_a_subset_does_not_make_a_minimum_descend():
    data = regression(examples=2000, noise=1, features=30)
    objective = bs.Objective(least_squares(*data), F.mse_loss, data)
    inputs, targets = data[0][:40], data[1][:40]
    fitted = F.mse_loss(least_squares(inputs, targets)(inputs), targets)
    assert fitted < 0.5 * F.mse_loss(objective.model(inputs), targets)
    tree = bs.inspect(objective, stages=["convergence"], examples=40)
    assert tree.attrs["verdict"] == "minimum, within tolerance"


def test_thresholds_are_options_and_are_printed():
    objective = bs.Objective(linear_chain(1, 1.0), F.mse_loss, regression())
    found = summary(bs.inspect(objective, stages=["convergence"], threshold=77))
    assert found["verdict"] == "minimum, within tolerance"
    assert "threshold 77" in found["findings"][0]["detail"]


def at_a_minimum(batchnorm):
    """A small net at an exact minimum: the targets are its own outputs in training mode."""

    def build():
        norm = nn.BatchNorm1d(6) if batchnorm else nn.Identity()
        return nn.Sequential(nn.Linear(4, 6), norm, nn.Tanh(), nn.Linear(6, 2)).double()

    model, inputs = initialise(build, seed=0), 3 * regression()[0].double()
    return model, (inputs, model(inputs).detach())


def growth(model, data, make_optimizer, steps=150):
    """By what factor full-batch training changes the loss, starting a hair from the minimum."""
    model, generator = copy.deepcopy(model).train(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 1e-7 * torch.randn(weight.shape, generator=generator)
    optimizer, losses = make_optimizer(model.parameters()), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(F.mse_loss(model(data[0]), data[1]))
        losses[-1].backward()
        optimizer.step()
    return (losses[-1] / losses[0]).item()


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("batchnorm", [False, True])
def test_descent_is_stable_just_below_the_advised_rate_and_not_above(batchnorm, momentum, tmp_path):
    model, data = at_a_minimum(batchnorm)
    saved = {"model": model.state_dict()}
    if momentum:
        saved["optimizer"] = torch.optim.SGD(model.parameters(), 0.01, momentum).state_dict()
    torch.save(saved, tmp_path / "run.pt")
    objective = bs.Objective(model, F.mse_loss, data)
    found = summary(bs.inspect(objective, tmp_path / "run.pt", stages=["sharpness"]))
    advice = found["learning_rate"]
    assert ("with momentum" in advice["optimizer"]) == bool(momentum)
    (limit,) = (each for each in found["findings"] if each["topic"] == "Sharpness")
    assert advice["optimizer"] in limit["headline"]
    assert "not a rate to use" in limit["action"]

    def at(factor):
        rate = factor * advice["largest_stable"]
        return growth(model, data, lambda weights: torch.optim.SGD(weights, rate, momentum))

    assert at(0.97) < 1
    assert at(1.03) > 100


@pytest.mark.parametrize(("last_rate", "reported"), [(0.01, 0.01), (-4e-6, 0)])
def test_an_adam_user_is_advised_from_the_saved_state(last_rate, reported, tmp_path):
    inputs, targets = regression()
    model = initialise(lambda: nn.Linear(4, 2, bias=False), seed=0)
    adam = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        adam.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        adam.step()
    adam.param_groups[0]["lr"] = last_rate
    torch.save({"model": model.state_dict(), "optimizer": adam.state_dict()}, tmp_path / "adam.pt")
    objective = bs.Objective(model, F.mse_loss, (inputs, targets))
    tree = bs.inspect(objective, tmp_path / "adam.pt", stages=["sharpness"])
    hessian = torch.kron(torch.eye(2), (inputs.T @ inputs / len(inputs)).contiguous())
    roots = (adam.state[model.weight]["exp_avg_sq"].flatten() / (1 - 0.999**100)) ** -0.25
    sharpness = torch.linalg.eigvalsh(roots[:, None] * hessian * roots)[-1].item()
    advice = summary(tree)["learning_rate"]
    assert (advice["optimizer"], advice["in_checkpoint"]) == ("Adam", reported)
    assert tree["preconditioned"].stability_limit > 0
    assert advice["largest_stable"] == pytest.approx(38 / sharpness, rel=0.02)


def test_stuck_branches_are_named():
    model = bs.models.ShortcutNet(4, 2, 3)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    inputs, _ = regression()
    objective = bs.Objective(model, F.mse_loss, (inputs, inputs.flip(1)))
    found = summary(bs.inspect(objective, stages=["problems"]))
    assert len(found["stuck_branches"]) == 2
    assert [(each["kind"], each["where"]) for each in found["problems"]] == [
        ("stuck branch", found["stuck_branches"])
    ]
