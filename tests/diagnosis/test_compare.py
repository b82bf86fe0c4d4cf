"""`compare` on pairs whose relation is known."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from basinscope.training.loop import initialise, train
from tests.cases import CASES

pytestmark = pytest.mark.usefixtures("small_pictures")


def summary(tree):
    return json.loads(tree.attrs["summary"])


@pytest.fixture(scope="module")
def digits():
    """An objective, a trained point, one an epoch later, and the first with its units reversed."""
    data = bs.datasets.load("digits", examples=512)
    model = initialise(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10)), 0
    )
    optimizer, states = torch.optim.Adam(model.parameters(), 0.01), []
    for start, end in ((0, 8), (8, 9)):
        options = {"start_epoch": start, "epochs": end, "batch_size": 48, "order_seed": 0}
        train(model, optimizer, F.cross_entropy, data, **options)
        states.append({name: value.clone() for name, value in model.state_dict().items()})
    axes = {"1.weight": 0, "1.bias": 0, "3.weight": 1}
    reordered = states[0] | {name: states[0][name].flip(axis) for name, axis in axes.items()}
    held_out = bs.datasets.load("digits", "test")
    return bs.Objective(model, F.cross_entropy, data, held_out=held_out), *states, reordered


def test_neighbours_are_in_the_same_basin(digits):
    objective, trained, later, _ = digits
    tree = bs.compare(objective, trained, later)
    found = summary(tree)
    assert (found["verdict"], found["averaging_is_safe"]) == ("same basin", True)
    assert found["pairs"][0]["barriers"]["line"]["held_out"]
    assert set(tree.children) == {"line", "plane", "distance", "sharpness_1", "sharpness_2"}


@pytest.mark.parametrize(
    ("ends", "headline"),
    [
        ((0.9, 1.1), "Averaging them helps: it lowers the loss by 0.01, or 100%."),
        ((1, 1.1), "Averaging them is safe, but checkpoint 1 alone is better."),
        ((1.1, 1.1), "Averaging them is safe, but it shows no gain."),
    ],
)
def test_it_says_what_averaging_gains(ends, headline):
    ones = torch.ones(16, 1)
    objective = bs.Objective(nn.Linear(1, 1, bias=False), F.mse_loss, (ones, ones))
    found = summary(bs.compare(objective, *({"weight": end * ones[:1]} for end in ends)))
    expected = min((end - 1) ** 2 for end in ends) - (sum(ends) / 2 - 1) ** 2
    assert found["averaging"]["gain"] == pytest.approx(expected, abs=1e-6)
    assert found["findings"][1]["headline"] == headline


def test_a_reordered_copy_is_the_same_after_alignment(digits):
    objective, trained, _, reordered = digits
    found = summary(bs.compare(objective, trained, reordered))
    barriers = found["pairs"][0]["barriers"]
    assert (found["verdict"], found["averaging_is_safe"]) == ("same after alignment", False)
    assert barriers["line"]["low"] > 0.1
    assert barriers["aligned"]["value"] < 1e-5


def test_several_checkpoints_give_a_matrix(digits):
    tree = bs.compare(*digits)
    assert tree.attrs["verdict"] == "same after alignment"
    assert tree["matrix"]["verdict"].values[0].tolist() == ["same", "same", "different"]
    assert tree["matrix"]["barrier"][2, 0] == tree["pair_1_3/line"]["held_out_barrier"]


def test_a_checkpoint_shares_its_own_basin(digits):
    objective, trained, *_ = digits
    assert bs.compare(objective, trained, trained).attrs["verdict"] == "same basin"


@pytest.mark.parametrize(("weights", "verdict"), [(1, "no path found"), (2, "joined by a curve")])
def test_opposite_points_of_a_sphere(weights, verdict):
    """The minima of (‖w‖² − 1)² are two points for one weight, and a circle for two."""

    def loss(model, batch):
        return (model.weight.square().sum() - 1) ** 2 + 0.3 + 0 * batch[1]

    data = (torch.zeros(8, 1), torch.zeros(8))
    objective = bs.Objective(nn.Linear(weights, 1, bias=False), None, data, forward=loss)
    ends = (
        torch.tensor([[[1.0, 0.0]], [[-0.8, 0.6]]])
        if weights == 2
        else torch.tensor([[[1.0]], [[-1.0]]])
    )
    tree = bs.compare(objective, *({"weight": end} for end in ends), threshold=0.1, align=False)
    assert tree.attrs["verdict"] == verdict


def test_a_threshold_inside_the_interval_is_undecided(digits):
    objective, trained, _, reordered = digits
    barrier = float(bs.line(objective, trained, reordered).held_out_barrier)
    tree = bs.compare(objective, trained, reordered, threshold=barrier, align=False)
    assert tree.attrs["verdict"] == "undecided"


def test_statistics_are_recomputed_unless_told():
    case = CASES["batchnorm_cnn"]()
    arguments = (case.objective(), case.moved(1, 0.01), case.moved(2, 0.01))
    tree = bs.compare(*arguments, curve=False)
    assert tree["line"].attrs["batchnorm"] == "recompute"
    assert tree["sharpness_1"].attrs["batchnorm"] == "batch"
    assert (
        bs.compare(*arguments, batchnorm="keep", curve=False)["line"].attrs["batchnorm"] == "keep"
    )


def test_one_checkpoint_is_refused(digits):
    with pytest.raises(bs.BasinscopeError, match="at least 2 checkpoints"):
        bs.compare(*digits[:2])


def lines(tree):
    return [each["headline"] for each in summary(tree)["findings"]]


def finding(tree, topic):
    (found,) = (each for each in summary(tree)["findings"] if each["topic"] == topic)
    return f"{found['headline']} {found['detail']}"


def quickly(objective, *checkpoints):
    return bs.compare(objective, *checkpoints, budget=1e5, examples=256, align=False, curve=False)


def test_a_rescaled_copy_is_not_called_sharper(digits):
    objective, trained, *_ = digits
    factors = {"1.weight": 8, "1.bias": 8, "3.weight": 1 / 8, "3.bias": 1}
    tree = quickly(objective, trained, {name: trained[name] * factors[name] for name in trained})
    first, second = (tree[f"sharpness_{number}"] for number in (1, 2))
    assert second.population_low > 5 * first.population_high
    assert second.scale_free.item() == pytest.approx(first.scale_free.item(), rel=1e-3)
    assert tree.attrs["sharper"] == "tie"
    assert "checkpoint 2 is only a matter of scale" in finding(tree, "Sharpness")


def test_a_paired_difference_decides_where_the_intervals_overlap():
    """The curvature of a·b·x in b is a²x², so a tenth more of a is a fifth more on each example."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[0].requires_grad_(False)
    inputs = torch.randn(64, 1, generator=torch.Generator().manual_seed(0))
    points = ({"0.weight": torch.tensor([[a]]), "1.weight": torch.ones(1, 1)} for a in (1.0, 1.1))
    tree = quickly(bs.Objective(model, F.mse_loss, (inputs, inputs)), *points)
    assert tree["sharpness_2"].population_low < tree["sharpness_1"].population
    assert tree.attrs["sharper"] == "checkpoint 2"
    text = finding(tree, "Sharpness")
    assert "by 21% or more" in text and "generalisation" in tree.attrs["summary"]
    assert "learning_rate" in summary(tree) and "rate" not in text


def test_a_search_that_the_budget_cut_short_claims_nothing(digits):
    objective, trained, _, reordered = digits
    tree = bs.compare(objective, trained, reordered, budget=1e-3, examples=256)
    assert (tree.attrs["verdict"], tree.attrs["sharper"]) == ("undecided", "tie")
    assert lines(tree)[:2] == [
        "A barrier separates checkpoint 1 and checkpoint 2 on the straight line.",
        "Averaging them is not safe.",
    ]
    assert "Alignment was not tried" in finding(tree, "Basin")
    assert "no path" not in tree.attrs["summary"]


def test_among_several_the_odd_one_is_named(digits):
    objective, trained, later, reordered = digits
    tree = quickly(objective, trained, reordered, later)
    assert len(lines(tree)) <= 5
    assert lines(tree)[:2] == [
        "checkpoint 2 is outside the basin that 2 others share.",
        "Leave checkpoint 2 out of an average.",
    ]
