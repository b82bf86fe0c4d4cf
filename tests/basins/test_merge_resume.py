"""An interrupted `best_merge` goes on where it stopped."""

from itertools import count

import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from torch import nn

import basinscope as bs
from basinscope.basins.merging import best, families, learning, search
from basinscope.runtime import timing
from tests.basins.test_families import fine_tunes, trained_apart

ENDS = [{"weight": torch.tensor([weights])} for weights in ([2.0, 0], [0, 1.0])]


class Work:
    """Counts what a search does on data, and presses Ctrl-C once `stop_at` pieces are done."""

    def __init__(self, monkeypatch):
        self.count, self.stop_at, self._is_searching = 0, None, False
        self._wrap(monkeypatch, search.Search, "point")  # Each score begins with one.
        self._wrap(monkeypatch, learning.CoefficientLearner, "slopes")
        self._wrap(monkeypatch, search, "aligned_if_needed")
        self._wrap(monkeypatch, families, "regmean")
        self._wrap(monkeypatch, families, "repaired_mean")
        searched = best._searched

        def watched(*arguments):
            self._is_searching = True
            found = searched(*arguments)
            self._is_searching = False  # The final test is no part of it.
            return found

        monkeypatch.setattr(best, "_searched", watched)

    def _wrap(self, monkeypatch, owner, name):
        real = getattr(owner, name)

        def counted(*arguments):
            if self._is_searching and self.count == self.stop_at:
                self.stop_at = None
                raise KeyboardInterrupt
            self.count += self._is_searching
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)


@pytest.fixture(autouse=True)
def short_and_seeded(monkeypatch):
    monkeypatch.setattr(search, "_STEPS", {"checkpoint": 4, "layer": 4})
    torch.manual_seed(0)


def line(shift=0.0, loss=F.mse_loss):
    inputs = torch.randn(60, 2, generator=torch.Generator().manual_seed(0))
    data = inputs, inputs.sum(1, keepdim=True) + shift
    return bs.Objective(nn.Linear(2, 1, bias=False), loss, data)


@pytest.mark.parametrize("build", [fine_tunes, trained_apart])
def test_it_repeats_nothing_and_ends_with_the_same_weights(build, tmp_path, monkeypatch):
    objective, checkpoints, base = build()
    work = Work(monkeypatch)

    def merge(name):
        return bs.best_merge(objective, *checkpoints, base=base, budget=1e6, out=tmp_path / name)

    expected, total = merge("whole.nc"), work.count
    work.count = 0
    for stop in (4, total // 2, total - 4):  # The last is within the learning.
        work.stop_at = stop
        with pytest.raises(KeyboardInterrupt):
            merge("parts.nc")
    for found in (merge("parts.nc"), merge("parts.nc")):  # The second finds it complete.
        assert work.count == total
        torch.testing.assert_close(dict(found), dict(expected), atol=0, rtol=0)
        xr.testing.assert_equal(found.result, expected.result)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["parts.nc", "whole.nc"]


def test_what_the_clock_decided_stands_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_STEPS", {"checkpoint": 30, "layer": 2})
    ticks, final_test = count(), best.final_test
    monkeypatch.setattr(timing, "clock", lambda: next(ticks))
    hurried = []

    def press_ctrl_c(found, _):
        hurried.extend(each.name for each in found.candidates)
        raise KeyboardInterrupt

    monkeypatch.setattr(best, "final_test", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        bs.best_merge(line(), *ENDS, budget=60, out=tmp_path / "a.nc")
    monkeypatch.setattr(best, "final_test", final_test)
    monkeypatch.setattr(timing, "clock", lambda: 0)
    result = bs.best_merge(line(), *ENDS, budget=60, out=tmp_path / "a.nc").result
    assert result.candidate.values.tolist() == hurried
    assert "of 30 steps of learning by checkpoint" in result.left_out.item()


def test_other_work_is_refused_in_any_task_unless_it_may_be_overwritten(tmp_path):
    def merge(second, ends=ENDS, **options):
        return bs.best_merge({"a": line(), "b": second}, *ends, out=tmp_path / "a.nc", **options)

    merge(line(1))
    for call, difference in [
        (lambda: merge(line(2)), "in task 2, the data differs"),
        (lambda: merge(line(1, F.l1_loss)), "the model or the loss differs"),
        (lambda: merge(line(1), [ENDS[0]] * 2), r"the weights differ \(checkpoint 2\)"),
        (lambda: merge(line(1), budget=7), "budget was 300 and is now 7"),
    ]:
        with pytest.raises(bs.BasinscopeError, match=f"holds other work: {difference}"):
            call()
    assert bs.load(tmp_path / "a.nc").score.equals(merge(line(1)).result.score)
    replaced = merge(line(2), overwrite=True).result
    assert bs.load(tmp_path / "a.nc").score.equals(replaced.score)


def test_a_mistaken_call_leaves_nothing_that_would_refuse_the_right_one(tmp_path):
    with pytest.raises(bs.BasinscopeError, match="gives only 'loss'"):
        bs.best_merge(line(), *ENDS, metric="accuracy", out=tmp_path / "a.nc")
    assert not list(tmp_path.iterdir())
