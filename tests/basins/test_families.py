"""One battery over every family of merges."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

import basinscope as bs
from basinscope.basins.merging import best, final_test, mergekit, search
from basinscope.basins.merging.families import FAMILIES
from basinscope.basins.merging.reading import Reader
from basinscope.basins.merging.task_vectors import wudi
from tests.basins import networks

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)


def noisy(model, size=0.05):
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data += size * torch.randn_like(weight)
    return other


def fine_tunes():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    objective = bs.Objective(model, F.mse_loss, (torch.randn(60, 4), torch.randn(60, 2)))
    tuned = [noisy(model) for _ in range(3)]
    for each in tuned:
        each(torch.randn(8, 4))  # Statistics that never moved would count as frozen.
    return objective, tuned, model


def one_fine_tune():
    objective, tuned, base = fine_tunes()
    return objective, tuned[:1], base


def trained_apart():
    """Their outputs are too small, so that repair, which enlarges those of the mean, helps."""
    torch.manual_seed(0)
    model, inputs = networks.randomised(networks.mlp()), torch.randn(60, 1, 8, 8)
    objective = bs.Objective(model, F.mse_loss, (inputs, 1.3 * model(inputs).detach()))
    return objective, [noisy(model, 0.02), networks.shuffle_chain(noisy(model, 0.02), 1)], None


@pytest.fixture
def winning(family, monkeypatch):
    """The first search to which the family applies, with its last candidate made to win."""

    def prefer(found):
        return next((each for each in found[::-1] if each.method == family.name), found[0])

    needed = {family.name, family.name.removeprefix("base to ")}
    monkeypatch.setattr(search, "_STEPS", {"checkpoint": 2, "layer": 2})
    monkeypatch.setattr(
        best, "FAMILIES", [each for each in FAMILIES if each.name in needed or not each.optional]
    )
    monkeypatch.setattr(final_test, "best_of", prefer)
    monkeypatch.setattr(final_test, "_wins", lambda *_, **__: True)
    for build in (fine_tunes, trained_apart, one_fine_tune):
        objective, checkpoints, base = build()
        merged = bs.best_merge(objective, *checkpoints, base=base, budget=1e6)
        if family.name in merged.result.method:
            return merged, objective.model, [*checkpoints, base]
    pytest.fail("It applies to none of the cases.")


@each_family
def test_its_merge_loads_and_replays_from_a_file(family, winning, tmp_path):
    merged, model, checkpoints = winning
    result = merged.result
    assert not result.untried.size and result.score.notnull().all()
    assert result.method.sel(candidate=result.chosen) == family.name
    bs.save(result, tmp_path / "merge.nc")
    again = bs.apply_recipe(tmp_path / "merge.nc", model, *checkpoints[::-1])
    torch.testing.assert_close(again, dict(merged), atol=0, rtol=0)
    copy.deepcopy(model).load_state_dict(merged)
    # Only what was fitted on data is stored, and a formula needs none.
    stored = result.recipe_tensors.values.tobytes()
    weights = [name for name, _ in model.named_parameters() if f"tensor {name}".encode() in stored]
    is_fitted = bool(family.derives and not family.formula) or family.name.endswith("RegMean")
    assert bool(weights) == is_fitted


@each_family
def test_the_manual_describes_and_cites_it(family):
    row = f"| {family.name} | {family.words} | {family.reference} |"
    page = (Path(__file__).parents[2] / "docs/merging.md").read_text("utf-8")
    assert row.replace("  ", " ") in page.splitlines()


@pytest.mark.parametrize("family", [f for f in FAMILIES if f.formula], ids=lambda f: f.name)
def test_a_formula_is_exported_only_if_mergekit_has_a_form_for_it(family, monkeypatch, request):
    monkeypatch.setattr(nn.Sequential, "save_pretrained", None, raising=False)
    monkeypatch.setattr(mergekit, "_obstacle", lambda *_: None)
    result = request.getfixturevalue("winning")[0].result
    exported = yaml.safe_load(result.mergekit.item())
    assert bool(exported) == bool(family.mergekit)
    if family.name == "TIES":
        scale = float(result.coefficient.isel(ingredient=-1, layer=0))
        assert (exported["merge_method"], exported["parameters"]["lambda"]) == ("ties", scale)


@pytest.mark.parametrize("family", [f for f in FAMILIES if f.name == "DARE"])
def test_the_recipe_of_an_unknown_family_is_refused(family, winning):
    merged, model, checkpoints = winning
    newer = merged.result.assign(recipe=merged.result.recipe.item().replace("DARE", "Unknown"))
    with pytest.raises(bs.BasinscopeError, match=r"newer basinscope: .*Unknown"):
        bs.apply_recipe(newer, model, *checkpoints)


def test_wudi_is_where_the_gradient_of_its_loss_and_ridge_vanishes():
    vectors = [size * torch.randn(3, 5, dtype=torch.float64) for size in (1, 0.1, 4)]
    found = wudi([*vectors, 0 * vectors[0]], input_axis=1).requires_grad_()
    interference = sum(((found - v) @ v.T).square().sum() / v.square().sum() for v in vectors)
    (interference + 3 / 5 * (found - sum(vectors)).square().sum()).backward()
    assert found.grad.abs().max() < 1e-12
    torch.testing.assert_close(wudi([v.T for v in vectors], input_axis=0), found.T)
    torch.testing.assert_close(wudi(vectors, input_axis=None), sum(vectors) / 3)


def test_the_inputs_of_each_matrix_are_found():
    transposed = pytest.importorskip("transformers.pytorch_utils").Conv1D(nf=3, nx=2)
    model = nn.Sequential(nn.Embedding(4, 2), transposed, nn.Linear(3, 5))
    assert Reader(model).input_axes == {"1.weight": 0, "2.weight": 1}
