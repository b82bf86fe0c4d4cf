"""What users stored with the first release is taken up where it stopped. See make.py."""

import importlib.util
import json
import shutil
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import basinscope as bs
from basinscope.studies.planning import STUDIES, plan_study
from basinscope.studies.runner import run_study
from basinscope.studies.runs import Run, Store
from tests.releases import programs
from tests.releases.programs import STORED
from tests.scale.conftest import points  # noqa: F401
from tests.studies import toy

EXPECTED = torch.load(STORED / "expected.pt", weights_only=True)
# The modules that the first release's docs name, and what they take from each.
DOCUMENTED = {
    "basins.stuck": "stuck_branches",
    "findings.finding": "Finding",
    "formats.directions": "read_directions, write_directions",
    "integrations.hub": "hub_objective",
    "integrations.hub_models": "hub_weights",
    "integrations.lightning_callback": "MonitorCallback",
    "integrations.transformers_callback": "MonitorCallback",
    "studies.claims": "Claim, over_seeds, within",
    "studies.definition": "Experiment, Outcome, Study",
    "studies.planning": "plan_study",
    "studies.runner": "run_study",
    "studies.runs": "Run, load_tensors, save_tensors",
    "studies.settings": "Count",
    "training.loop": "initialise, train, steps_per_epoch",
}


def copied(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


def assert_numbers(result, expected, rtol=1e-6):
    found = programs.numbers(result)
    # A barrier's interval allows for skew, which the first release's did not, and a search for
    # eigenvalues goes on for longer.
    changed = "barrier_low", "barrier_high", " error", " residual", " products"
    expected = {k: v for k, v in expected.items() if not k.endswith(changed)}
    assert_close(
        {name: found[name] for name in expected}, expected, rtol=rtol, atol=1e-8, equal_nan=True
    )


@pytest.mark.parametrize("name", ["surface", "compare"])
def test_an_unfinished_job_resumes_and_repeats_no_point(name, tmp_path, points):  # noqa: F811
    out = copied(name, tmp_path) / "result.nc"
    assert bs.load(out).attrs["complete"] == 0
    programs.JOBS[name](out)
    assert points.count == EXPECTED[name]["left"] < EXPECTED[name]["points"]
    assert_numbers(bs.load(out), EXPECTED[name]["numbers"], rtol=1e-5)


def test_an_unfinished_inspection_ends_with_the_same_numbers(tmp_path):
    """It redoes its stages, and its verdict rests on further steps."""
    out = copied("inspect", tmp_path) / "result.nc"
    result = programs.inspect(out)
    kept = ("/evaluation loss", "/eigenvalues eigenvalue", "/surface loss")
    assert result.attrs["complete"] == 1
    assert_numbers(result, {name: EXPECTED["inspect"]["numbers"][name] for name in kept}, rtol=1e-4)


def test_a_monitors_folder_is_continued(tmp_path):
    out = copied("monitor", tmp_path)
    model = programs.network(bs.load_weights(out / "checkpoints/step-000000004.safetensors"))
    monitor = programs.monitored(model, out, 4, start_step=4)
    assert [int(file.stem[5:]) for file in monitor.checkpoints] == [0, 2, 4, 6, 8]
    result, expected = bs.load(out / "monitor.nc"), EXPECTED["monitor"]
    assert_numbers(result, {name: expected[name] for name in ("/ loss", "/ distance")})
    assert_numbers(result, {"/ sharpness": expected["/ sharpness"]}, rtol=0.02)


def test_a_runge_kutta_state_steps_to_the_recorded_weights():
    saved = torch.load(STORED / "runge-kutta.pt", weights_only=True)
    assert saved["optimizer"]["step_size_control"]["multiplier"] < 1
    model = programs.network(saved["model"])
    optimizer = programs.runge_kutta(model)
    optimizer.load_state_dict(saved["optimizer"])
    programs.train(model, optimizer, 3)
    assert_close(model.state_dict(), EXPECTED["runge-kutta"])


def test_the_runs_of_a_shipped_study_are_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "_compute", lambda _, run: pytest.fail(f"{run.key} is repeated"))
    (claim,) = programs.norms_study(copied("norms", tmp_path))["claims"]
    assert claim["value"] == pytest.approx(EXPECTED["norms"])


def test_a_users_own_study_keeps_its_runs_and_their_seeds(tmp_path):
    toy.computed.clear()
    toy.failing.clear()
    summary = run_study(toy.STUDY, scale="cpu", out=copied("toy", tmp_path))
    assert toy.computed == toy.long(toy.Settings())
    assert [claim["value"] for claim in summary["claims"]] == pytest.approx(EXPECTED["toy"])


@pytest.mark.slow
@pytest.mark.parametrize(("study", "scale"), programs.SCALES)
def test_every_run_has_its_first_key(study, scale):
    keys = json.loads((STORED / "keys.json").read_text())[f"{study} {scale}"]
    assert programs.key_digests(study, scale).items() >= keys.items()


def test_a_renamed_run_finds_what_it_stored_and_a_subclass_does_not():
    @dataclass(frozen=True)
    class Stroll(toy.Walk, stored_as="Walk"):
        pass

    class Longer(Stroll):
        pass

    store = Store(STORED / "toy/runs", read_only=True)
    assert store.has(Stroll(0, 10.0)) and not store.has(Longer(0, 10.0))
    assert Stroll(0, 1, Stroll(1, 1)).key == toy.Walk(0, 1, toy.Walk(1, 1)).key


def test_no_shipped_run_takes_its_key_from_its_class_name(tmp_path):
    for study in STUDIES:
        plan_study(study, scale="smoke", out=tmp_path)
    shipped = [kind for kind in Run.__subclasses__() if kind.__module__.startswith("basinscope")]
    assert shipped and all("_stored_as" in vars(kind) for kind in shipped)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_documented_module_imports_without_a_warning(name):
    # Run a second time, since another test may have imported it and used up its warning.
    spec = importlib.import_module(f"basinscope.{name}").__spec__
    with warnings.catch_warnings(action="error"):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert all(getattr(module, each) for each in DOCUMENTED[name].split(", "))
