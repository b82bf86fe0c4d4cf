"""The loss that can be recovered, against problems whose answer is known."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from basinscope.diagnosis.recovery import Recovery, next_length
from basinscope.objective.landscape import landscape_of
from basinscope.training.loop import initialise
from basinscope.training.parts import Parts
from basinscope.weights.points import NamedWeights


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def at_zero(inputs, outputs=1):
    model = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(model.weight)
    return model


def summary_of(model, data, loss=F.mse_loss, **options):
    objective = bs.Objective(model, loss, data)
    tree = bs.inspect(objective, stages=["problems", "convergence"], budget=1e5, **options)
    return json.loads(tree.attrs["summary"])


def test_the_parts_share_no_example():
    rows = torch.arange(50.0)[:, None]
    landscape = landscape_of(bs.Objective(at_zero(1), F.mse_loss, (rows, rows), batch_size=8))
    dealt = Parts.dealt(landscape, 10)
    parts = dealt.fit, dealt.choose, dealt.confirm
    seen = [torch.cat([x for x, _ in part.data.cut()]).flatten().tolist() for part in parts]
    assert [len(each) for each in seen] == [10, 10, 10]
    assert len({row for each in seen for row in each}) == 30


def test_the_interval_covers_the_gain_on_the_distribution():
    """With standard normal inputs, weights w have the loss ‖w − truth‖² + 1."""
    truth, covered, widths, errors = torch.full((20,), 0.2), 0, [], []
    for seed in range(30):
        inputs = normal(300, 20, seed=seed)
        targets = (inputs @ truth + normal(300, seed=100 + seed))[:, None]
        landscape = landscape_of(bs.Objective(at_zero(20), F.mse_loss, (inputs, targets)))
        recovery = Recovery(landscape, NamedWeights(landscape.point(), "model"), 100)
        recovery.try_gradient(4)
        trial = recovery.trials["gradient"]
        x, y = map(torch.cat, zip(*Parts.dealt(landscape, 100).fit.data.cut(), strict=True))
        reached = trial.length * 2 * (x * y).mean(0)
        gain = truth.square().sum() - (reached - truth).square().sum()
        covered += bool(trial.gain_low <= gain <= trial.gain_high)
        widths.append(trial.gain_high - trial.gain_low)
        errors.append(trial.gain - gain)
    assert covered >= 26
    needed = 2 * 1.96 * torch.stack(errors).square().mean().sqrt()
    assert sum(widths) / 30 < 1.5 * needed


@pytest.mark.parametrize("best", [1e-2, 0.7, 40])
def test_a_line_search_ends_near_the_lowest_point(best):
    losses, length = {0.0: best**2}, 1.0
    while length and len(losses) < 10:
        losses[length] = (length - best) ** 2
        length = next_length(losses, longest=1e3)
    assert min(losses.values()) < 0.15 * losses[0]


@pytest.mark.parametrize(
    ("width", "step"), [(2, "negative curvature"), (40, "negative curvature and run")]
)
def test_a_2_shortcut_net_at_zero_is_a_saddle(width, step):
    """In the wide net, no one direction holds enough of the loss."""
    inputs = normal(1500, width)
    model = bs.models.ShortcutNet(width, 1, 2, init="zero")
    found = summary_of(model, (inputs, 2 * inputs))
    assert (found["verdict"], found["recoverable"]["step"]) == ("saddle", step)
    assert found["point"]["drop"] == 0
    assert found["point"]["smallest_elsewhere"] < 0


def test_negative_curvature_alone_makes_no_saddle():
    inputs = normal(300, 6)
    model = initialise(lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), 0)
    data, adam = (inputs, inputs[:, :3].argmax(1)), torch.optim.Adam(model.parameters(), 0.05)
    assert summary_of(model, data, F.cross_entropy)["verdict"] == "still descending"
    for _ in range(150):
        adam.zero_grad()
        F.cross_entropy(model(inputs), data[1]).backward()
        adam.step()
    found = summary_of(model, data, F.cross_entropy, saddle_ratio=1e-4)
    assert "negative curvature" in found["point"]["trials"]
    assert (found["verdict"], found["findings"][0]["tone"]) == ("minimum, within tolerance", "good")


def test_a_narrow_valley_is_followed_by_the_gauss_newton_step():
    """The target is the small difference of two inputs, which weights of ±30 give."""
    shared, difference = normal(300, 1), normal(300, 1, seed=1)
    inputs = torch.cat([shared + difference / 60, shared - difference / 60], 1)
    model = at_zero(2)
    model.weight.data += torch.tensor([15.0, -15.0])
    found = summary_of(model, (inputs, difference), threshold=0.1)
    assert (found["verdict"], found["recoverable"]["step"]) == ("still descending", "Gauss-Newton")


def test_a_narrow_valley_is_followed_also_if_only_the_loss_is_seen():
    shared, difference = normal(300, 1), normal(300, 1, seed=1)
    inputs = torch.cat([shared + difference / 60, shared - difference / 60], 1)
    model = nn.Sequential(at_zero(2, 2), at_zero(2))
    model[0].weight.data += torch.eye(2)
    model[1].weight.data += torch.tensor([15.0, -15.0])
    objective = bs.Objective(
        model, None, (inputs, difference), forward=lambda m, b: F.mse_loss(m(b[0]), b[1])
    )
    tree = bs.inspect(objective, stages=["convergence"], budget=1e5, threshold=0.1)
    assert tree["recovery"]["gain"].sel(trial="Gauss-Newton") > 0.15


def test_a_minimum_that_ignores_its_inputs_is_no_good_news():
    found = summary_of(at_zero(2), (normal(900, 2), normal(900, 1, seed=1)))
    assert (found["verdict"], found["problems"]) == ("minimum, within tolerance", [])
    assert found["findings"][0]["tone"] == "warning"


def test_a_dead_network_is_not_cleared_on_too_few_examples():
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))
    model[0].bias.data -= 100
    found = json.dumps(summary_of(model, (normal(4, 2), normal(4, 1))))
    assert "No problem was found" not in found and "needs 16 examples, and had 4" in found


def test_one_graph_is_answered_with_a_caveat():
    class Convolution(nn.Linear):
        def forward(self, features, adjacency):
            return adjacency @ super().forward(features)

    features = normal(30, 4)
    graph = [
        ((features, torch.eye(30) + 0.1 * torch.eye(30).roll(1, 0)), features[:, :3].argmax(1))
    ]
    found = summary_of(initialise(lambda: Convolution(4, 3), 0), graph, F.cross_entropy)
    assert (found["verdict"], found["point"]["held_apart"]) == ("still descending", False)
    assert "could not be split" in " ".join(found["findings"][0]["caveats"])
