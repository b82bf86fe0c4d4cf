"""The whole study at the smoke scale, and the other scales as far as they can go offline."""

import math
import shutil
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from basinscope import BasinscopeError, datasets
from basinscope.studies.claims import merged
from basinscope.studies.optimizers.data import splits
from basinscope.studies.optimizers.study import PAPER
from basinscope.studies.optimizers.tasks import Method
from basinscope.studies.optimizers.training import Training, trained
from basinscope.studies.planning import plan_study
from basinscope.studies.runs import Store


@pytest.mark.slow
def test_the_smoke_scale_measures_every_claim(tmp_path):
    # VGG takes NIN's way through the study. Every run counts as converged, to reach the verdicts.
    anything = {"convergence": {"fitted": 100.0, "absolute": 100.0}}
    config = {"nin": anything, "lstm": anything, "measuring": {"line_points": 3, "products": 4}}
    plan = plan_study("optimizers", scale="smoke", out=tmp_path, config=config)
    experiments = [step.experiment for step in plan.steps if step.experiment.name != "vgg"]
    outcomes = {each.name: each.conclude(plan.settings, plan.store) for each in experiments}
    claims = {claim.id: claim for claim in merged(c for o in outcomes.values() for c in o.claims)}
    assert list(claims) == [*"123", "3s", *"4567", "7s", "8", "8s", *"abcdefghi"]

    # Four epochs stay in one basin, and the optimizer decides how far a switch leads.
    assert claims["1"].verdict == "contradicted"
    assert [c.verdict for c in claims["5"].checks] == ["contradicted", "reproduced", "reproduced"]
    assert all("did not converge" in check.reason for name in "bc" for check in claims[name].checks)
    assert claims["a"].checks[2].verdict == "reproduced"  # The gradient is not Adam's step.
    assert claims["7"].checks[0].estimate.value < 0.25  # A bad start learns nothing.
    assert claims["e"].checks[1].estimate.value < 0  # These ends are not minima yet.
    assert 0.8 < claims["d"].checks[1].estimate.value < 1.25  # Trials find what the grid does.
    ends = outcomes["generalisation"].datasets["ends"]
    assert (ends.train_loss < ends.initial_loss).sel(arm=["sgd", "adam"]).all()
    assert [plot.name for plot in outcomes["nin"].plots] == ["minima", "barycentric", "bilinear"]

    # The reported numbers are those of the stored weights.
    task, found = plan.settings.lstm.task, outcomes["lstm"].datasets
    model, (inputs, targets), guesses = task.model(0), splits(task.data).test, []
    for base in ("sgd", "adam"):
        model.load_state_dict(trained(plan.settings.lstm, base, 2).weights(plan.store))
        logits, reported = model(inputs).detach(), found["ends"].sel(optimizer=base, seed=2)
        assert float(reported.test_loss) == pytest.approx(float(cross_entropy(logits, targets)))
        guesses.append(logits.argmax(1))
    differing = float((guesses[0] != guesses[1]).double().mean())
    assert found["distances"].disagreement.sel(seed=2).item() == pytest.approx(differing)


def test_later_claims_reuse_the_runs_of_the_first(tmp_path):
    plan = plan_study("optimizers", scale="cpu", out=tmp_path, experiments=["nin", "switching"])
    new = [run for run in plan.steps[1].to_do if isinstance(run, Training)]
    assert len(new) == 2 * 3 * 3 and all(run.parent in plan.steps[0].record.runs for run in new)


@pytest.mark.slow
def test_a_stored_search_spares_the_runs_that_it_tried(tmp_path):
    def plan(folder):
        return plan_study("optimizers", scale="smoke", out=tmp_path / folder, experiments=["lstm"])

    whole = plan("whole")
    run = trained(whole.settings.lstm, "sgd", 1)
    search, kept = run.rate, plan("kept").store
    shutil.copytree(whole.store.folder(search), kept.root / search.key)

    assert {*whole.steps[0].to_do} - {*plan("kept").steps[0].to_do} == {search, *search.candidates}
    assert kept.result(run).train_loss == whole.store.result(run).train_loss
    assert not any(map(kept.has, search.candidates))


@pytest.fixture
def stand_in_data(monkeypatch):
    def load(name, split, *, examples, window=None):
        if window:
            return torch.randint(65, (2, examples, window)).unbind()
        return torch.rand(examples, 3, 32, 32), torch.randint(10, (examples,))

    monkeypatch.setattr(datasets, "load", load)
    yield
    splits.cache_clear()


@pytest.mark.parametrize("name", ["nin", "vgg", "lstm", "regression", "transformer", "advice"])
@pytest.mark.slow
def test_the_paper_scale_builds_and_takes_its_first_steps(name, stand_in_data, tmp_path):
    task = getattr(PAPER, name).task
    few = replace(task, epochs=2, data=replace(task.data, train=2, validation=1, test=1))
    result = Store(tmp_path).result(Training(few, Method("sgd"), 0.01, seed=1))
    assert math.isfinite(result.test_loss) and 0 < result.distance[0] != result.distance[1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"nin": {"task": {"epoch": 3}}}, "Did you mean nin.task.epochs"),
        ({"nin": {"rates": {"adma": [0.1]}}}, "Did you mean nin.rates.adam"),
        ({"vgg": {"optimizers": ["sgd", "rmsprop"]}}, "must include sgd and adam"),
        ({"regression": {"optimizers": ["sgd", "sgd"]}}, "each once"),
        ({"probes": {"epochs": [3, 4]}}, "one even number"),
        ({"probes": {"bases": ["sgd"]}}, "must include adam"),
        ({"lstm": {"task": {"data": {"name": "digits"}}}}, "lstm reads text"),
        ({"contrasted": ["sgd"]}, "at least two"),
    ],
)
def test_bad_settings_are_refused_before_any_work(config, message, tmp_path):
    with pytest.raises(BasinscopeError, match=message):
        plan_study("optimizers", scale="smoke", out=tmp_path, config=config)
