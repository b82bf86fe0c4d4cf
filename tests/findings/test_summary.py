"""`summary` reads any result, and says what the command says."""

import copy
import dataclasses
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
import xarray as xr
from torch import nn

import basinscope as bs
from basinscope.cli.outputs import result_text
from basinscope.formats.summaries import to_json

TESTS = Path(__file__).parents[1]
FINISHED = sorted(TESTS.glob("formats/stored/*.nc"))
UNFINISHED = [TESTS / f"releases/stored/{n}/result.nc" for n in ("inspect", "compare", "surface")]
VERDICTS = {"inspect", "compare", "best_merge"}


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))


@pytest.fixture
def objective():
    return bs.Objective(network(), nn.MSELoss(), (torch.randn(24, 3), torch.randn(24, 1)))


@pytest.mark.parametrize("file", FINISHED, ids=lambda file: file.stem)
def test_every_stored_result_has_a_summary(file):
    found, result = bs.summary(file), bs.load(file)
    assert found == bs.summary(result)
    assert str(found) and found._repr_html_()
    if file.stem in VERDICTS:
        assert found.verdict == (result.attrs.get("verdict") or result["verdict"].item())
    else:
        assert found.verdict is None
    if found.findings and isinstance(result, xr.Dataset):
        assert result_text(result, "file.nc", as_json=False) == f"{found}\n\nSaved: file.nc"


@pytest.mark.parametrize("file", UNFINISHED, ids=lambda file: file.parent.name)
def test_an_unfinished_result_has_no_verdict(file):
    found = bs.summary(str(file))
    assert (found.verdict, found.problems) == (None, ())
    assert "unfinished" in str(found)


def test_merges_and_alignments_are_read_as_they_are_returned(objective):
    for call, topic in ((bs.merge, "Merge"), (bs.align, "Alignment")):
        assert bs.summary(call(objective, None, network())).findings[0].topic == topic
    with pytest.raises(bs.BasinscopeError, match="Cannot summarise a OrderedDict"):
        bs.summary(network().state_dict())


def test_problems_come_back_as_they_were_stored_with_or_without_a_trial():
    tried = bs.Problem("dead units", ["a"], "Seen.", "Do.", bs.TriedFix("new", 1, math.nan, 2))
    untried = {"kind": "overfitting", "where": [], "evidence": "Seen.", "fix": "Do."}
    tree = xr.DataTree(xr.Dataset(attrs={"problems": to_json([tried, untried])}))
    found = bs.summary(xr.DataTree.from_dict({"run": tree}))
    assert found.problems == (tried, bs.Problem(**untried))
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.verdict = "fine"


def test_the_html_escapes_the_names_that_users_gave(objective, tmp_path):
    torch.save(network().state_dict(), file := tmp_path / "<img src=x>.pt")
    page = bs.summary(objective.evaluate(file))._repr_html_()
    assert "&lt;img src=x&gt;" in page and "<img" not in page


def test_an_alarm_is_both_a_problem_and_the_stored_dict(objective):
    monitor = bs.Monitor(objective, torch.optim.SGD(objective.model.parameters(), 0.1))
    objective.model[0].weight.data.fill_(math.nan)
    with pytest.warns(bs.BasinscopeWarning):
        monitor.step(torch.tensor(1.0))
    found = bs.summary(monitor)
    (alarm,) = found.problems
    assert isinstance(alarm, bs.Problem)
    assert (alarm.kind, alarm.where, alarm.step, alarm.tried) == ("not finite", ["0"], 1, None)
    assert json.loads(json.dumps(monitor.alarms)) == json.loads(monitor.result.alarms) == [alarm]
    for again in (copy.deepcopy(alarm), pickle.loads(pickle.dumps(alarm))):
        assert (again.step, again["step"]) == (1, 1)
    assert found.signals.step.values.tolist() == [1]


def test_a_monitor_is_read_before_its_first_step(objective, tmp_path):
    optimizer = torch.optim.SGD(objective.model.parameters(), 0.1)
    with bs.Monitor(objective, optimizer, every=5, out=tmp_path) as monitor:
        for found in (bs.summary(monitor), bs.summary(tmp_path / "monitor.nc")):
            assert (found.problems, found.signals) == ((), None)
        assert bs.plot(monitor.result).axes
