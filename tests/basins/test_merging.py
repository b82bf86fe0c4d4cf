import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.basins.symmetry.alignment import choose_matching
from basinscope.findings.overview import findings_of
from basinscope.objective.landscape import landscape_of
from basinscope.weights.points import NamedWeights
from tests.basins import networks
from tests.basins.test_alignment import objective_of

DATA = bs.datasets.load("digits", examples=768)


@pytest.mark.parametrize("name", ["plain", "batchnorm"])
@pytest.mark.parametrize("count", [2, 3])
def test_the_saved_merge_beats_the_average_and_has_the_loss_reported(
    trained, name, count, tmp_path
):
    objective, *parents = trained(name)
    merged = bs.merge(objective, *parents[:count])
    torch.save(merged, tmp_path / "merged.pt")
    model = copy.deepcopy(objective.model).eval()
    model.load_state_dict(torch.load(tmp_path / "merged.pt", weights_only=True))
    loss = merged.result.loss.to_series()
    assert loss["merged"] == pytest.approx(cross_entropy(model(DATA[0]), DATA[1]).item(), rel=1e-4)
    assert loss["merged"] < loss["aligned"] < 0.5 * loss["averaged"]
    assert list(merged.result.role.values) == ["parent"] * count + ["stage", "stage", "merged"]


def test_the_default_takes_the_better_method(trained):
    objective, a, b, _ = trained("batchnorm")
    found = {
        method: float(bs.merge(objective, a, b, method=method).result.loss[-1])
        for method in ("auto", "weights", "activations")
    }
    assert found["weights"] != found["activations"]
    assert found["auto"] == pytest.approx(min(found["weights"], found["activations"]))


def test_permuted_copies_merge_into_the_original():
    model = networks.randomised(networks.mlp())
    copies = [networks.shuffle_chain(model, seed) for seed in (1, 2)]
    merged = bs.merge(objective_of(model), None, *copies)
    torch.testing.assert_close(dict(merged), dict(model.state_dict()), atol=1e-4, rtol=1e-4)


def test_without_alignment_or_repair_it_is_the_mean(trained):
    objective, a, b, _ = trained("batchnorm")
    merged = bs.merge(objective, NamedWeights(a, "merged"), b, align=False, repair=False)
    for name, tensor in a.items():
        torch.testing.assert_close(merged[name], ((tensor + b[name]) / 2).to(tensor.dtype))
    assert list(merged.result.network.values) == [
        "merged (2)",
        "checkpoint 2",
        "averaged",
        "merged",
    ]


@pytest.mark.parametrize("name", ["plain", "batchnorm"])
def test_held_out_data_plays_no_part(trained, name):
    objective, a, b, _ = trained(name)
    alone = bs.Objective(objective.model, cross_entropy, DATA)
    first, second = (bs.merge(each, a, b, method="activations") for each in (objective, alone))
    torch.testing.assert_close(dict(first), dict(second))


def test_every_shared_case_merges_with_itself(case):
    objective = case.objective()
    case.model.load_state_dict(bs.merge(objective, None, None))
    result = bs.merge(objective, None, None).result
    assert result.loss.values == pytest.approx(result.loss.values[0], rel=1e-4)


@pytest.mark.filterwarnings("error:The merge is worse")
def test_it_warns_only_if_the_merge_is_worse_than_a_parent_beyond_noise():
    torch.manual_seed(0)
    inputs = torch.randn(100, 1)
    objective = bs.Objective(nn.Linear(1, 1, bias=False), F.mse_loss, (inputs, torch.randn(100, 1)))
    lowest = float(torch.linalg.lstsq(*objective._shared.data.head(100)).solution)
    best, near, far = ({"weight": torch.tensor([[lowest + step]])} for step in (0, 0.1, 3))
    assert bs.merge(objective, near, best).result.gain < 0
    with pytest.warns(bs.BasinscopeWarning, match="worse than its parent checkpoint 2"):
        result = bs.merge(objective, far, best).result
    assert float(result.gain) == pytest.approx(-(1.5**2) * float(inputs.square().mean()), 1e-4)
    assert findings_of([result])[0].tone == "warning"


def test_one_checkpoint_is_refused(trained):
    objective, a, *_ = trained("plain")
    with pytest.raises(bs.BasinscopeError, match="two or more checkpoints and got 1"):
        bs.merge(objective, [a])


@pytest.mark.parametrize(
    ("losses", "low_enough", "chosen"),
    [
        ({"weights": 1, "activations": 2}, 0, "weights"),
        ({"weights": 2, "activations": 1}, 0, "activations"),
        ({"weights": 2, "activations": 1}, 3, "weights"),
        ({"weights": float("nan"), "activations": 1}, 0, "activations"),
        ({"weights": 1, "activations": float("nan")}, 0, "weights"),
    ],
)
def test_the_rule_that_chooses_a_matching(losses, low_enough, chosen):
    torch.manual_seed(0)
    a, b = (nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in "ab")
    landscape = landscape_of(bs.Objective(a, F.mse_loss, (torch.randn(16, 3), torch.randn(16, 1))))

    def method_for(*models):
        points = [landscape.point(model) for model in models]
        found = choose_matching(landscape, points, "auto", lambda m: losses[m.method], low_enough)
        return found.method

    assert method_for(a, b) == chosen
    assert method_for(a, a) == "weights"  # Nothing moves, so nothing else is tried.
