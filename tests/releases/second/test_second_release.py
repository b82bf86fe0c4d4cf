"""What users stored with the second release opens whole, and is taken up where it stopped."""

import csv
import html
import shutil
from unittest.mock import patch

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from torch.testing import assert_close

import basinscope as bs
from basinscope.jobs.product_cache import StoredProducts
from basinscope.slices.samples import Samples
from basinscope.training.trials import Trials
from tests.releases import programs as first
from tests.releases.second import programs
from tests.releases.second.programs import STORED

pytestmark = pytest.mark.filterwarnings("ignore:The rate makes no", "ignore:Step [0-9]+, ")

EXPECTED = torch.load(STORED / "expected.pt", weights_only=True)
# Of each file: its verdict, the kinds and places of its problems, and words of its first finding.
SAID = {
    "inspect.nc": ("minimum, within tolerance", [("dead units", ["0"])], "83.3% of the units"),
    "compare.nc": ("same after alignment", [], "in the same basin after alignment"),
    "best_merge-tasks.nc": ("undecided", [], "its mean loss is 0.385 against 0.439"),
    "best_merge-seeds.nc": ("undecided", [], "its loss is 0.253 against 0.263"),
    "learning_rate.nc": (None, [], "from 0.022 to 2.2"),
    "noise_scale.nc": (None, [], "cannot be told from zero"),
    "monitor/monitor.nc": (None, [("instability", ["3"])], "Alarm at step 21"),
}


def resumed(name, tmp_path):
    folder = shutil.copytree(STORED / "unfinished" / name, tmp_path / name)
    return getattr(programs, name)(folder / "result.nc")


def assert_as_undisturbed(result, name, *variables, rtol=1e-6):
    found, expected = first.numbers(result), first.numbers(bs.load(STORED / f"{name}.nc"))
    assert result.attrs["complete"] == 1 and found.keys() >= expected.keys()
    for each in variables or expected:
        assert_close(found[each], expected[each], rtol=rtol, atol=1e-9, equal_nan=True, msg=each)


def counting(owner, method):
    return patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


@pytest.mark.parametrize("name", SAID)
def test_a_result_opens_whole_and_exports(name, tmp_path):
    result = bs.load(STORED / name)
    tree = result if isinstance(result, xr.DataTree) else xr.DataTree(result)
    with h5py.File(STORED / name) as file:
        for path, node in tree.subtree_with_keys:
            for key, raw in file[path].items():
                if isinstance(raw, h5py.Dataset) and (key in node.variables or not raw.is_scale):
                    values = raw.asstr()[()] if raw.dtype.kind == "O" else raw[()]
                    np.testing.assert_array_equal(node[key].values, values, err_msg=key)
            assert node.attrs == {key: file[path].attrs[key] for key in node.attrs}
    bs.export(STORED / name, tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file))


def test_the_summary_and_the_report_say_what_that_release_said(tmp_path):
    bs.report([STORED / name for name in SAID], tmp_path / "report.html")
    page = html.unescape((tmp_path / "report.html").read_text(encoding="utf-8"))
    for name, (verdict, problems, words) in SAID.items():
        found = bs.summary(STORED / name)
        assert found.verdict == verdict
        assert [(each.kind, each.where) for each in found.problems] == problems
        assert words in found.findings[0].headline and words in page


@pytest.mark.parametrize("name", programs.MERGES)
def test_a_recipe_gives_the_weights_of_its_search(name):
    checkpoints = programs.weights(*programs.MERGES[name], "base")
    found = bs.apply_recipe(STORED / f"best_merge-{name}.nc", programs.network(), *checkpoints)
    assert_close(found, EXPECTED[f"merge of {name}"], rtol=1e-12, atol=1e-12)


def test_a_monitor_keeps_its_alarms_and_goes_on(tmp_path):
    out = shutil.copytree(STORED / "monitor", tmp_path / "monitor")
    before = bs.summary(out / "monitor.nc")
    model = programs.network()
    model.load_state_dict(bs.load_weights(out / "checkpoints/step-000000040.safetensors"))
    monitor = programs.monitored(model, out, 20, start_step=40)
    after = bs.summary(out / "monitor.nc")
    assert after.problems[0] == before.problems[0] == monitor.alarms[0]
    assert_close(after.signals["loss"].values[:39], before.signals["loss"].values[:39])
    assert {0, 20, 21, 40, 60} <= {int(file.stem[5:]) for file in monitor.checkpoints}
    for name in ("loss", "distance"):
        found = monitor.result[name].sel(step=[0, 20, 21, 40, 60]).values
        assert found == pytest.approx(EXPECTED["monitor"][f"/ {name}"][[0, 1, 2, 3, -1]].numpy())


def test_a_runge_kutta_state_steps_to_the_recorded_weights():
    saved = torch.load(STORED / "runge-kutta.pt", weights_only=True)
    model = first.network(saved["model"])
    optimizer = first.runge_kutta(model)
    optimizer.load_state_dict(saved["optimizer"])
    first.train(model, optimizer, 3)
    assert_close(model.state_dict(), EXPECTED["runge-kutta"])


@pytest.mark.parametrize(
    ("name", "variables"),
    [("line", []), ("compare", ["/line loss", "/aligned loss", "/plane loss"])],
)
def test_an_unfinished_job_measures_only_its_last_points(name, variables, tmp_path):
    with counting(Samples, "packed") as points:
        result = resumed(name, tmp_path)
    assert points.call_count == 3
    assert_as_undisturbed(result, name, *variables)


@pytest.mark.parametrize(
    ("name", "variable"),
    [("surface", "/ loss"), ("inspect", "/eigenvalues eigenvalue")],
)
def test_an_unfinished_job_reads_its_products_back(name, variable, tmp_path):
    with (
        counting(StoredProducts, "__call__") as asked,
        counting(StoredProducts, "_is_worth_storing") as computed,
    ):
        result = resumed(name, tmp_path)
    assert asked.call_count - computed.call_count == 4
    # A search for eigenvalues now goes on for longer.
    assert_as_undisturbed(result, name, variable, rtol=1e-3)


def test_an_unfinished_search_for_a_rate_repeats_no_trial(tmp_path):
    with counting(Trials, "_outcome") as trials:
        result = resumed("learning_rate", tmp_path)
    assert trials.call_count == result.sizes["trial"] - 4
    assert_as_undisturbed(result, "learning_rate")
