"""The best constant's loss against closed forms, and the threshold that follows from it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from basinscope.objective.constant_network import ConstantNetwork
from basinscope.objective.landscape import landscape_of
from basinscope.objective.threshold import default_threshold

DRAWS = torch.Generator().manual_seed(0)
X = torch.randn(200, 4, generator=DRAWS)
LABELS = (X[:, 0] > 1).long() + (X[:, 1] > 0.5).long()
Y = 1000 + 30 * X[:, :1]
SHARES = LABELS.bincount() / len(LABELS)
ENTROPY, VARIANCE = float(-(SHARES * SHARES.log()).sum()), float(Y.var(correction=0))
GAUSSIAN = (1 + math.log(VARIANCE)) / 2


def classifier():
    """So confident that its mean logits are a poor constant."""
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))
    model[2].weight.data *= 30
    return model


def regressor(outputs=1):
    """It fits exactly. A second output is the logarithm of a small variance."""
    model = nn.Linear(4, outputs)
    model.weight.data.zero_()[0, 0] = 30
    model.bias.data = torch.tensor([1000.0, -4])[:outputs]
    return model


def gaussian(mean, log_variance, target):
    return (log_variance + (mean - target).square() / log_variance.exp()).mean() / 2


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.value = classifier(), regressor()
        self.log_variance = nn.Parameter(torch.tensor(-4.0))

    def forward(self, x, labels, y):
        noise = gaussian(self.value(x), self.log_variance, y)
        return F.cross_entropy(self.classes(x), labels) + noise


class LogProbabilities(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.layers = nn.Parameter(torch.zeros(4)), classifier()

    def forward(self, x):
        return self.layers(x + self.shift).log_softmax(1)


def on_pixels():
    model = nn.Sequential(nn.Conv1d(4, 3, 1), nn.BatchNorm1d(3))
    return model, F.cross_entropy, (X.view(40, 5, 4).mT, LABELS.view(40, 5))


CONSTANTS = {
    "uneven classes": (lambda: (classifier(), F.cross_entropy, (X, LABELS)), ENTROPY),
    "a softmax of its own": (lambda: (LogProbabilities(), F.nll_loss, (X, LABELS)), ENTROPY),
    "a class for each position": (on_pixels, ENTROPY),
    "targets far from zero": (lambda: (regressor(), F.mse_loss, (X, Y)), VARIANCE),
    "a sum, of more examples than are used": (
        lambda: (regressor(), nn.MSELoss(reduction="sum"), (X.repeat(3, 1), Y.repeat(3, 1))),
        600 * VARIANCE,
    ),
    "a likelihood that is negative at the fit": (
        lambda: (regressor(2), lambda out, y: gaussian(*out.split(1, 1), y), (X, Y)),
        GAUSSIAN,
    ),
    "two heads and their own loss": (
        lambda: (Heads(), None, [{"x": X, "labels": LABELS, "y": Y}]),
        ENTROPY + GAUSSIAN,
    ),
    "no targets": (
        lambda: (nn.Linear(4, 4), F.mse_loss, (X, X)),
        float(X.var(0, correction=0).mean()),
    ),
}


def constant_loss(landscape):
    return ConstantNetwork(landscape.differentiable()).lowest_loss(enough=0)


@pytest.mark.filterwarnings("ignore:The result depends on how")
@pytest.mark.parametrize("case", CONSTANTS)
def test_the_best_constant_has_the_loss_of_its_closed_form(case):
    parts, expected = CONSTANTS[case]
    landscape = landscape_of(bs.Objective(*parts(), penalty=lambda _: 7.0))
    assert constant_loss(landscape) == pytest.approx(expected, rel=0.1)


def test_layers_that_cannot_be_reached_leave_the_output():
    def forward(model, batch):
        return batch[0] @ model.weight.T + model.bias, batch[1]

    landscape = landscape_of(bs.Objective(regressor(), F.mse_loss, (X, Y), forward=forward))
    assert constant_loss(landscape) == pytest.approx(VARIANCE, rel=0.01)


def test_a_line_stores_a_share_of_its_loss_or_of_the_constants():
    model = regressor()
    objective = bs.Objective(model, F.mse_loss, (X, Y))
    off = model.state_dict() | {"bias": model.bias.data + 100}
    fitted, poor = (bs.line(objective, each, each, points=3) for each in (None, off))
    assert float(fitted.default_threshold) == pytest.approx(0.01 * VARIANCE, rel=0.01)
    assert float(poor.default_threshold) == pytest.approx(0.05 * 100**2, rel=0.01)


def threshold(model, loss, data, is_own=False):
    """The threshold and the loss. One that `is_own` is hidden in `forward`."""
    forward = (lambda model, batch: loss(model(batch[0]), batch[1])) if is_own else None
    objective = bs.Objective(model, None if is_own else loss, data, forward=forward)
    landscape, value = landscape_of(objective), float(objective.evaluate().loss)
    return default_threshold(landscape, landscape.point(), value), value


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("offset", [0, 1e3, -1e3, -1.5])
def test_a_constant_in_the_loss_leaves_the_threshold(offset, is_own):
    def plus_offset(loss):
        return lambda output, target: loss(output, target) + offset

    noise = torch.randn(200, 1)
    for model, loss, targets, constant in [
        (regressor(), F.mse_loss, Y + noise, VARIANCE),
        (regressor(), F.mse_loss, Y + 40 * noise, 0),
        (classifier(), F.cross_entropy, LABELS, 0),
        (LogProbabilities(), F.nll_loss, LABELS, 0),
    ]:
        expected = max(0.05 * loss(model(X), targets).item(), 0.01 * constant)
        found, _ = threshold(model, plus_offset(loss), (X, targets), is_own)
        assert (0.6 if offset else 0.98) * expected <= found <= (1.5 if offset else 1.02) * expected


def test_a_likelihood_has_one_threshold_in_any_units_of_its_targets():
    model, targets = nn.Linear(4, 2), torch.randn(200, 1)

    def in_units(unit):
        def loss(output, target):
            normal = torch.distributions.Normal(unit * output[:, :1], unit * output[:, 1:].exp())
            return -normal.log_prob(unit * target).mean()

        return threshold(model, loss, (X, targets))

    (small, low), (large, high) = in_units(1e-6), in_units(1e6)
    assert high - low == pytest.approx(math.log(1e12), rel=1e-3)
    assert small == pytest.approx(large, rel=0.2) and 0 < large < 0.1
