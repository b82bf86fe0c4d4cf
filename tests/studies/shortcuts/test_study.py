import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import typer
import xarray as xr
from typer.testing import CliRunner

from basinscope import BasinscopeError
from basinscope.cli.study_command import study
from basinscope.models import half_squared_error
from basinscope.studies.planning import plan_study
from basinscope.studies.runs import Store
from basinscope.studies.shortcuts.networks import Net, Unskipped
from basinscope.studies.shortcuts.spectra import spectrum_at
from basinscope.studies.shortcuts.study import SCALES

SETUP = SCALES["smoke"].setup


def invoke(*arguments):
    app = typer.Typer()
    app.command()(study)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.slow
def test_the_smoke_scale_finds_what_the_theorem_predicts(tmp_path):
    config = {"depths": [2, 4], "paths": {"snapshots": 3, "tanh_snapshots": 3}}
    plan = plan_study("shortcuts", scale="smoke", out=tmp_path, config=config)
    outcomes = {
        each.name: each.conclude(plan.settings, plan.store) for each in plan.study.experiments
    }
    checks = {claim.id: claim.checks for each in outcomes.values() for claim in each.claims}
    assert list(checks) == [*"12345abcde", "2s", "3s", "4s"]
    predicted = {
        "1": [0],  # Depth leaves the condition number of 2-shortcuts as it is.
        "4": [0, 1],  # 3-shortcuts stall, and 1-shortcuts are conditioned like orthogonal weights.
        "4s": [0],  # Nearer to zero, 3-shortcuts stall all the more.
        "5": [0, 1],  # Deeper networks end with smaller weights.
        "a": [3],  # The measured eigenvalues are Theorem 1's.
        "b": [1, 2],  # Near zero, tanh is the identity.
        "c": [0, 3],  # Neither pooling makes the condition number grow.
        "e": [0, 2, 3],  # The laws of leaving zero.
    }
    for name, positions in predicted.items():
        assert all(checks[name][n].verdict == "reproduced" for n in positions), checks[name]
    assert checks["1"][1].estimate.value > 1.5  # Orthogonal weights do get worse with depth.
    assert checks["3"][0].estimate.value < 0.5  # Linear 2-shortcuts go most of the way.
    assert checks["d"][0].estimate.value > 0
    index = outcomes["dynamics"].datasets["2-shortcut"]["index"]
    assert (index.isel(snapshot=0) > 0.4).all() and (index.isel(snapshot=-1) < 0.3).all()
    assert outcomes["escape"].datasets["steps"].steps.sel(scale=0).isnull().all()


@pytest.mark.slow
def test_the_command_writes_an_experiment_and_repeats_nothing(tmp_path):
    arguments = "shortcuts", "--out", tmp_path, "--experiment", "norms"
    (claim,) = json.loads(invoke(*arguments, "--json"))["claims"]
    assert (claim["id"], claim["verdict"]) == ("5", "reproduced")
    norms = xr.load_dataset(tmp_path / "norms-norms.nc").weight_norm.sel(kind="linear")
    slope = np.log(norms.sel(depth=8) / norms.sel(depth=2)).mean() / np.log(4)
    assert claim["value"] == pytest.approx(float(slope))
    assert (tmp_path / "experiments/norms/norms.png").exists()
    assert "Nothing to run" in invoke(*arguments, "--dry-run")


@pytest.mark.slow
def test_the_paper_scale_plans_and_takes_its_first_steps(tmp_path):
    plan = json.loads(
        invoke("shortcuts", "--scale", "paper", "--out", tmp_path, "--dry-run", "--json")
    )
    assert plan["seconds"] > 86400 and not list(tmp_path.iterdir())
    brief = {"setup": {"data": "digits", "examples": 200, "test_examples": 50, "seeds": 1}}
    (step,) = plan_study(
        "shortcuts", scale="paper", out=tmp_path, config=brief, experiments=["norms"]
    ).steps
    deepest = step.to_do[-1]
    result = Store(tmp_path).result(replace(deepest, setup=replace(deepest.setup, epochs=2)))
    assert deepest.net.depth == 128 and result.loss.min() < result.initial_loss.min()


@pytest.mark.parametrize(
    "net",
    [Net(2, 0, init="xavier"), Net(2, 2, scale=1, mid="tanh", batchnorm="after")],
    ids=["second moments", "batch norm"],
)
def test_spectra_are_those_of_the_public_model_on_the_real_examples(net):
    model, problem, weights = net.build().double(), SETUP.problem(), net.starts(1)[0].double()
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def loss(flat):
        pieces = flat.split([shape.numel() for shape in shapes.values()])
        named = {name: p.view(shapes[name]) for name, p in zip(shapes, pieces, strict=True)}
        output = torch.func.functional_call(model, named, problem.inputs)
        return half_squared_error(output, problem.targets)

    expected = torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, weights)).flip(0)
    np.testing.assert_allclose(spectrum_at(SETUP, net, weights).eigenvalue, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"depths": [2, 5]}, "must be even"),
        ({"depths": [8, 2]}, "ascending"),
        ({"seeds": 3}, "Did you mean setup.seeds"),
        ({"setup": {"device": "gpu"}}, "cannot be used here"),
    ],
)
def test_bad_settings(tmp_path, config, message):
    with pytest.raises(BasinscopeError, match=message):
        plan_study("shortcuts", scale="cpu", out=tmp_path, config=config)


@pytest.mark.slow
def test_relu_networks_can_stop_at_a_lower_depth(tmp_path):
    config = {"depths": [2, 4, 8], "deepest_relu": 4, "setup": {"epochs": 30}}
    plan = plan_study(
        "shortcuts", scale="smoke", out=tmp_path, config=config, experiments=["norms"]
    )
    outcome = plan.steps[0].experiment.conclude(plan.settings, plan.store)
    norms = outcome.datasets["norms"].weight_norm
    assert norms.notnull().all("seed").values.tolist() == [[True] * 3, [True, True, False]]
    relu = norms.sel(kind="ReLU")
    slope = np.log2(relu.sel(depth=4) / relu.sel(depth=2)).mean()
    assert outcome.claims[0].checks[1].estimate.value == pytest.approx(float(slope))


def test_without_its_shortcuts_a_network_is_its_branches_in_a_row():
    model, x = Unskipped(4, 2, init="xavier", mid="relu").build(), torch.randn(5, 10)
    a, b, c, d = model.parameters()
    torch.testing.assert_close(model(x), ((x @ a.T).relu() @ b.T @ c.T).relu() @ d.T)


def test_the_command_loads_without_torch():
    code = "import sys, basinscope.cli.study_command; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
