import dataclasses
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import xarray as xr
from scipy import stats

from basinscope import BasinscopeError
from basinscope.studies.planning import plan_study
from basinscope.studies.runner import run_study
from basinscope.studies.runs import Store, load_tensors
from tests.studies import toy


@pytest.fixture(autouse=True)
def fresh():
    toy.computed.clear()
    toy.failing.clear()


def run(out, **options):
    return run_study(toy.STUDY, scale="cpu", out=out, **options)


def strict(path):
    return json.loads(path.read_text(), parse_constant=lambda name: pytest.fail(name))


def test_a_study_writes_its_files_and_repeats_no_run(tmp_path):
    summary = run(tmp_path)
    assert len(toy.computed) == len(set(toy.computed)) == 6
    assert summary == strict(tmp_path / "summary.json") == run(tmp_path)
    assert len(toy.computed) == 6
    first, second = summary["claims"]
    assert (first["id"], first["verdict"], second["id"]) == ("1", "reproduced", "a")
    ends = xr.load_dataset(tmp_path / "short-ends.nc").end.values
    assert first["interval"] == pytest.approx(
        stats.t.interval(0.95, 2, ends.mean(), stats.sem(ends))
    )
    assert second["value"] == pytest.approx(xr.load_dataset(tmp_path / "long-ends.nc").end.mean())
    assert strict(tmp_path / "experiments/short/summary.json")["numbers"]["nothing"] is None
    page = (tmp_path / "report.html").read_text()
    assert "Walks &lt;drift&gt; up." in page and "Ends of long walks" in page


def test_an_interrupted_study_resumes_to_the_same_numbers(tmp_path):
    whole = run(tmp_path / "whole")
    toy.computed.clear()
    toy.failing.add(toy.long(toy.Settings())[1])
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken")
    assert len(toy.computed) == 4
    toy.failing.clear()
    torch.manual_seed(123)
    assert run(tmp_path / "broken")["claims"] == whole["claims"]
    assert len(toy.computed) == 6


def test_the_plan_counts_shared_runs_once_and_writes_nothing(tmp_path):
    def plan(**options):
        return plan_study(toy.STUDY, scale="cpu", out=tmp_path / "out", **options)

    assert [step.seconds for step in plan().steps] == [300, 300]
    assert plan(experiments=["long"]).seconds == 600
    assert "About 10.0 min" in str(plan())
    assert not toy.computed and not (tmp_path / "out").exists()
    assert run(tmp_path / "out", experiments=["short"])["missing"] == ["long"]
    assert plan().seconds == 300


def test_results_of_other_settings_are_not_reported(tmp_path):
    run(tmp_path)
    summary = run(tmp_path, config={"drift": -10}, experiments=["short"])
    assert [(c["id"], c["verdict"]) for c in summary["claims"]] == [("1", "contradicted")]
    assert summary["missing"] == ["long"]


def test_an_experiments_record_stands_in_for_its_runs(tmp_path):
    whole = run(tmp_path / "first")
    shutil.copytree(tmp_path / "first/experiments", tmp_path / "second/experiments")
    toy.computed.clear()
    assert run(tmp_path / "second")["claims"] == whole["claims"]
    assert not toy.computed
    assert "Ends of long walks" in (tmp_path / "second/report.html").read_text()
    assert run(tmp_path / "second", experiments=["short"])["claims"] == whole["claims"]
    assert len(toy.computed) == 3


def test_another_scale_does_not_overwrite_the_results(tmp_path):
    run(tmp_path, experiments=["short"])
    (tmp_path / "summary.json").unlink()
    study = dataclasses.replace(toy.STUDY, scales={"smoke": toy.Settings(seeds=2)})
    with pytest.raises(BasinscopeError, match="Resume with --scale cpu"):
        run_study(study, scale="smoke", out=tmp_path)


def test_workers_that_share_a_store_compute_a_run_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(Store(tmp_path).folder, [toy.Walk(0, 1.0)] * 3))
    assert len(set(results)) == len(toy.computed) == 1


def test_a_run_leaves_the_random_state_alone_and_1_is_1_point_0(tmp_path):
    before = torch.get_rng_state()
    Store(tmp_path).result(toy.Walk(0, 1.0))
    assert torch.equal(torch.get_rng_state(), before)
    assert Store(tmp_path).has(toy.Walk(0, 1)) and not Store(tmp_path).has(toy.Walk(0, 1.5))


def test_a_checkpoint_holds_no_objects(tmp_path):
    torch.save({"x": Path("a")}, tmp_path / "end.pt")
    with pytest.raises(pickle.UnpicklingError):
        load_tensors(tmp_path / "end.pt")


def test_bad_requests_are_refused_before_any_work(tmp_path):
    with pytest.raises(BasinscopeError, match="Did you mean shortcuts"):
        run_study("shortcut", scale="cpu", out=tmp_path)
    with pytest.raises(BasinscopeError, match=r"no scale 'huge'. Choose from cpu"):
        run_study(toy.STUDY, scale="huge", out=tmp_path)
    with pytest.raises(BasinscopeError, match="Did you mean short"):
        run(tmp_path, experiments=["shrot"])
    (tmp_path / "summary.json").write_text('{"verdict": "same"}')
    with pytest.raises(BasinscopeError, match="not from the study toy"):
        run(tmp_path)
    with pytest.raises(BasinscopeError, match="Cannot write into"):
        run(tmp_path / "summary.json")
    assert not toy.computed
