"""The runs behind the claims."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr
from torch.testing import assert_close

from basinscope import BasinscopeError
from basinscope.studies.optimizers import training
from basinscope.studies.optimizers.data import Data, splits
from basinscope.studies.optimizers.measuring import DistanceFromFork, ExtremeEigenvalues, Line
from basinscope.studies.optimizers.networks import Net, Transformer
from basinscope.studies.optimizers.probe_sweeps import ProbeSweep
from basinscope.studies.optimizers.settings import Convergence
from basinscope.studies.optimizers.tasks import Method, Workload
from basinscope.studies.optimizers.training import RateTuning, Training, converged
from basinscope.studies.runs import Store

DIGITS = Data("digits", 64, 32, 32, size=4)
TASK = Workload(Net("mlp", 1 / 64, depth=1, dropout=0.1), DIGITS, 6, 16, cooldown=0.7)


def test_the_splits_share_no_example():
    rows = torch.cat([inputs.flatten(1) for inputs, _ in splits(replace(DIGITS, size=8))])
    assert len(rows.unique(dim=0)) == 64 + 32 + 32
    with pytest.raises(BasinscopeError, match="Ask for fewer"):
        splits(replace(DIGITS, train=1437))


def test_an_interrupted_run_continues_exactly(tmp_path, monkeypatch):
    run = Training(TASK, Method("adam", "heun"), 0.05, seed=1)
    whole, resumed = Store(tmp_path / "whole"), Store(tmp_path / "resumed")
    expected = whole.result(run)
    save, epochs = training.save_tensors, []

    def save_then_stop(tensors, path):
        save(tensors, path)
        epochs.extend([tensors["log"]["epoch"]] if "log" in tensors else [])
        if epochs == [1, 2, 3]:
            raise KeyboardInterrupt

    monkeypatch.setattr(training, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("basinscope.jobs.store.WAIT_OVER_COST", 0)
    monkeypatch.setattr(training, "save_tensors", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        resumed.result(run)
    xr.testing.assert_equal(resumed.result(run).drop_vars("seconds"), expected.drop_vars("seconds"))
    assert epochs == [1, 2, 3, 4, 5, 6]


def test_a_switch_to_the_same_stateless_optimizer_changes_nothing(tmp_path):
    store, stayed = Store(tmp_path), Training(TASK, Method("sgd"), 0.3, seed=1, stored=(3,))
    switched = replace(stayed, parent=stayed, branch_epoch=3, stored=())
    assert_close(switched.weights(store), stayed.weights(store), rtol=0, atol=0)
    travel = store.result(DistanceFromFork(stayed, switched, 3))
    assert travel.stayed == travel.switched > 0


def test_rates_are_chosen_on_validation_data_among_converged_runs():
    def result(rate, loss, validation, test):
        scalars = {"rate": rate, "train_loss": loss, "initial_loss": 2.0}
        errors = {"validation_error": validation, "test_error": test}
        return xr.Dataset(
            {"loss": ("epoch", [loss] * 6), **scalars, **errors}, {"epoch": range(1, 7)}
        )

    class Known:
        def result(self, run):
            diverged = result(run.rate, math.nan, math.nan, math.nan)
            return {
                1: result(1, 1.5, 0.1, 0.1),  # best of all, but unconverged
                2: result(2, 0.01, 0.3, 0.2),
                3: result(3, 0.01, 0.2, 0.3),
            }.get(run.rate, diverged)

    def chosen(*rates):
        candidates = tuple(Training(TASK, Method("sgd"), rate, 0) for rate in rates)
        return RateTuning(candidates, Convergence()).compute(Known(), None).rate

    assert chosen(1, 2, 3, 4) == 3 and chosen(4, 1) == 1
    assert chosen(3, 4.5) == 3 and chosen(0.5, 1) == 2  # The grid grows past its edge.


EPOCHS = np.arange(1, 101)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (2 * np.exp(-EPOCHS / 10), True),
        (2 * np.exp(-EPOCHS / 10) + 0.3 * (EPOCHS % 7 == 0), True),
        (2 * np.exp(-np.minimum(EPOCHS, 90) / 35), False),
        (np.where(EPOCHS < 85, 1.0, 0.01), True),
        (np.where(EPOCHS > 75, 0.1 + np.exp(75.0 - EPOCHS), np.nan), True),
        (np.full(100, 2.0), False),
        (np.where(EPOCHS < 50, 0.01, np.nan), False),
    ],
    ids=[
        "levelled",
        "spiky",
        "frozen-by-the-cooldown",
        "at-zero",
        "branch",
        "never-trained",
        "diverged",
    ],
)
def test_the_convergence_test(loss, expected):
    run = xr.Dataset({"loss": ("epoch", loss), "initial_loss": 2, "train_loss": loss[-1]})
    task = replace(TASK, epochs=100, cooldown=0.1)
    assert converged(run.assign_coords(epoch=EPOCHS), task, Convergence()) == expected


def test_measurements_of_a_diverged_run_are_missing_and_not_errors(tmp_path):
    store = Store(tmp_path)
    sound, ruined = (Training(TASK, Method("sgd"), rate, seed=1) for rate in (0.1, 1e30))
    assert np.isnan(store.result(ruined).test_error)
    assert np.isnan(store.result(Line(sound, ruined, 3, 64)).barrier)
    assert np.isnan(store.result(ExtremeEigenvalues(ruined, "both", 64, 0.01, 10)).largest)


def test_a_sweep_measures_the_probe_against_the_step(tmp_path):
    """At a tiny rate the gradient barely turns, so the update probe is the step itself."""
    task = replace(TASK, net=replace(TASK.net, dropout=0.0), epochs=2, batch_size=64)
    ends = Store(tmp_path).result(ProbeSweep(task, "adam", (1e-4,), 0.3, 1)).isel(rate=0, mark=-1)
    model = task.model(1)
    inputs, targets = splits(DIGITS).train
    loss = task.loss(model(inputs), targets)
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
    cosine = torch.cosine_similarity(gradient, gradient.sign(), dim=0)  # Adam's first step
    assert float(ends.angle.sel(variant="gradient")) == pytest.approx(
        cosine.acos().rad2deg(), abs=1
    )
    assert float(ends.probe_length.sel(variant="update")) == pytest.approx(1, abs=0.02)
    assert ends.angle.sel(variant="update") < 15


def test_the_transformer_cannot_see_ahead():
    model, tokens = Transformer(5, 6, 8, 2, 0.0), torch.randint(4, (2, 6))
    changed = torch.cat([tokens[:, :4], tokens[:, 4:] + 1], dim=1)
    assert_close(model(tokens)[..., :4], model(changed)[..., :4])
    assert not torch.allclose(model(tokens)[..., 4], model(changed)[..., 4])
