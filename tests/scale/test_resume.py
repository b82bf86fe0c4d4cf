"""Interrupted jobs go on where they stopped, and refuse to go on as another job."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from typer.testing import CliRunner

import basinscope as bs
from basinscope.cli.app import app
from basinscope.curvature import extremes
from basinscope.diagnosis import planning
from basinscope.formats import atomic
from basinscope.jobs.store import Journal
from tests.cases import CASES

SLICES = {
    "line": lambda c, **run: bs.line(c.objective(), None, c.moved(1), points=9, **run),
    "plane": lambda c, **run: bs.plane(
        c.objective(), None, c.moved(1), c.moved(2), points=3, **run
    ),
    "adaptive": lambda c, **run: bs.surface(c.objective(), points=13, tolerance=0.05, **run),
    "trajectory": lambda c, **run: bs.trajectory(
        c.objective(), [c.moved(seed) for seed in range(3)], points=3, **run
    ),
    "connect": lambda c, **run: bs.connect(
        c.objective(), None, c.moved(1), steps=3, points=7, **run
    ),
}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", SLICES)
def test_an_interrupted_slice_resumes_without_repeating_a_point(name, mlp, out, points):
    expected = SLICES[name](mlp)
    total, points.count = points.count, 0
    with points.interrupt_after(4):
        SLICES[name](mlp, out=out)
    xr.testing.assert_allclose(SLICES[name](mlp, out=out), expected)
    xr.testing.assert_allclose(SLICES[name](mlp, out=out), expected)
    assert points.count == total
    assert list(out.parent.iterdir()) == [out]


def test_a_running_job_can_be_plotted_and_keeps_others_out(mlp, out, points):
    def look():
        seen.append(bs.load(out))
        with pytest.raises(bs.BasinscopeError, match="Another process is writing"):
            bs.surface(mlp.objective(), points=3, out=out, overwrite=True)

    seen = []
    points.after(2, look)
    result = bs.surface(mlp.objective(), points=3, out=out)
    assert (seen[0].complete, result.complete) == (0, 1)
    assert 0 < seen[0].evaluated.sum() < 9 and bs.plot(seen[0]).axes
    xr.testing.assert_equal(seen[0].loss, result.loss.where(seen[0].evaluated))


def test_ctrl_c_on_the_command_line_leaves_a_result_and_says_how_to_resume(out, points):
    command = ["surface", "benchmarks.kills:objective", "--points", "3", "--out", str(out)]
    points.interrupt_after(5)
    stopped = CliRunner().invoke(app, command)
    assert stopped.exit_code == 130 and "Run the same again to resume" in stopped.stderr
    assert bs.load(out).evaluated.sum() == 5 and bs.plot(bs.load(out)).axes


def test_a_result_that_xarray_has_open_is_read(mlp, out):
    expected = SLICES["line"](mlp, out=out)
    with xr.open_dataset(out) as opened:
        xr.testing.assert_equal(bs.load(out), expected)
        xr.testing.assert_equal(SLICES["line"](mlp, out=out), expected)
        np.testing.assert_array_equal(opened.loss, expected.loss)


def test_a_reader_that_blocks_the_output_as_on_windows_costs_no_work(mlp, out, points, monkeypatch):
    replace, refusals = os.replace, [True] * 100

    def blocked(source, target):
        if target == out and refusals and refusals.pop():
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    expected = SLICES["line"](mlp)
    total, points.count = points.count, 0
    monkeypatch.setattr(os, "replace", blocked)
    monkeypatch.setattr(atomic, "_WAITS", [0] * 6)
    with pytest.raises(bs.BasinscopeError, match="is kept; if another program has it open"):
        SLICES["line"](mlp, out=out)
    assert points.count == total
    del refusals[4:]
    SLICES["line"](mlp, out=out)
    assert (points.count, refusals) == (total, [])
    np.testing.assert_array_equal(bs.load(out).loss, expected.loss)
    refusals += [True] * 2
    bs.save(expected.isel(alpha=[0]), out)
    assert bs.load(out).sizes["alpha"] == 1


def other_model(case):
    case.model[1] = nn.ReLU()
    return {}


def other_weights(case):
    case.model.load_state_dict(case.moved(1))
    return {}


def other_data(case):
    case.inputs[3, 0] += 1
    return {}


def other_loss(case):
    case.loss = nn.CrossEntropyLoss(label_smoothing=0.2)
    return {}


def other_metric(case):
    case.options["metrics"] = {"size": lambda output, _: output.square().mean(1)}
    return {}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (other_weights, r"the weights differ \(model\)"),
        (other_data, "the data differs"),
        (other_model, "the model or the loss differs"),
        (other_loss, "the model or the loss differs"),
        (other_metric, "the metric 'size' differs"),
        (lambda _: {"points": 5, "seed": 1}, "points was 3 and is now 5; seed was 0 and is now 1"),
    ],
)
def test_other_work_is_refused_by_name_and_nothing_is_lost(change, named, mlp, out, points):
    mlp.options = {"metrics": {"size": lambda output, _: output.abs().mean(1)}}
    with points.interrupt_after(4):
        bs.surface(mlp.objective(), points=3, out=out)
    before, options = files_in(out.parent), {"points": 3} | change(mlp)
    with pytest.raises(bs.BasinscopeError, match=named):
        bs.surface(mlp.objective(), out=out, **options)
    assert files_in(out.parent) == before


def test_a_file_of_someone_elses_is_replaced_only_on_request(mlp, out, points):
    out.write_text("notes")
    with pytest.raises(bs.BasinscopeError, match="overwrite=True"):
        bs.surface(mlp.objective(), points=3, out=out)
    assert files_in(out.parent) == {out: b"notes"}
    with points.interrupt_after(4):
        bs.surface(mlp.objective(), points=3, out=out, overwrite=True)
    assert bs.surface(mlp.objective(), points=3, out=out).evaluated.all() and points.count == 9


def test_a_result_copied_over_a_begun_job_is_not_overwritten(mlp, out, points, tmp_path):
    with points.interrupt_after(4):
        bs.surface(mlp.objective(), points=3, out=out)
    bs.surface(mlp.objective(), points=2, out=tmp_path / "other.nc")
    shutil.copy(tmp_path / "other.nc", out)
    with pytest.raises(bs.BasinscopeError, match="points was 2"):
        bs.surface(mlp.objective(), points=3, out=out)


def drawn(case, seed, noise=0.0, shift=0.0):
    """An objective on a generator whose randomness no seed of ours reaches."""
    generator = torch.Generator().manual_seed(seed)
    inputs = case.inputs + shift + noise * torch.randn(case.inputs.shape, generator=generator)
    order = torch.randperm(len(inputs), generator=generator)
    batches = ((inputs[rows], case.targets[rows]) for rows in order.split(8))
    return bs.Objective(case.model, F.cross_entropy, batches)


def test_a_shuffle_that_does_not_repeat_resumes_on_the_stored_batches(mlp, out, points):
    with points.interrupt_after(4):
        bs.surface(drawn(mlp, 1), points=3, out=out)
    resumed = bs.surface(drawn(mlp, 2), points=3, out=out)
    xr.testing.assert_equal(resumed, bs.surface(drawn(mlp, 1), points=3))
    assert resumed.attrs["data"] == drawn(mlp, 1).evaluate().attrs["data"]


def test_other_noise_is_told_from_other_data(mlp, out, points):
    with points.interrupt_after(0):
        bs.surface(drawn(mlp, 1, noise=0.3), points=3, out=out)
    with pytest.raises(bs.BasinscopeError, match="the data differs"):
        bs.surface(drawn(mlp, 2, noise=0.3, shift=2), points=3, out=out)
    for seed in (2, 3):  # The second call finds it complete, as after a kill before the report.
        with pytest.warns(bs.BasinscopeWarning, match="came out differently"):
            resumed = bs.surface(drawn(mlp, seed, noise=0.3), points=3, out=out)
        xr.testing.assert_equal(resumed, bs.surface(drawn(mlp, 1, noise=0.3), points=3))


def test_the_eigenvalue_map_resumes_from_its_last_cell(mlp, out, monkeypatch):
    expected = bs.surface(mlp.objective(), points=2, eigenvalues=True)
    solve, calls = extremes.eigenpairs, []

    def interrupted_once(*arguments, **options):
        calls.append(options["seed"])
        if len(calls) == 3:
            raise KeyboardInterrupt
        return solve(*arguments, **options)

    monkeypatch.setattr(extremes, "eigenpairs", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        bs.surface(mlp.objective(), points=2, eigenvalues=True, out=out)
    partial = bs.load(out)
    assert partial.evaluated.all() and partial.max_eigenvalue.count() == 2 and bs.plot(partial).axes
    resumed = bs.surface(mlp.objective(), points=2, eigenvalues=True, out=out)
    xr.testing.assert_equal(resumed, expected)
    assert calls == [0, 1, 2, 2, 3]


@pytest.mark.parametrize("kind", ["inspect", "compare"])
def test_a_diagnosis_resumes_with_its_plan(kind, out, points, small_pictures, monkeypatch):
    case = CASES["mlp"]()
    weights, options = [case.moved(1), case.moved(2)], {}
    if kind == "inspect":  # test_resume_within.py resumes all its stages.
        weights, options = weights[:1], {"stages": ["sharpness", "surface"]}

    def diagnose(**run):
        return getattr(bs, kind)(
            case.objective(), *weights, budget=1e5, examples=24, **options, **run
        )

    expected = diagnose()
    total, points.count = points.count, 0
    with points.interrupt_after(total - 4):
        diagnose(out=out)
    partial = bs.load(out)
    assert partial["running"].evaluated.sum() == 5
    assert bs.plot(partial).axes
    monkeypatch.setattr(planning, "seconds_per_point", None)
    resumed = diagnose(out=out)
    assert points.count == total and resumed.verdict == expected.verdict
    assert json.loads(resumed.plan)["budget"] == 1e5
    for leaf in expected.leaves:
        xr.testing.assert_allclose(resumed[leaf.path].to_dataset(), leaf.to_dataset())


@given(st.lists(st.floats(), min_size=1, max_size=6), st.data())
def test_damage_to_a_journal_costs_only_the_lines_that_it_touches(tmp_path_factory, values, data):
    path = tmp_path_factory.mktemp("journal") / "journal"
    journal = Journal(path)
    for key, value in enumerate(values):
        journal.put(str(key), value)
    content = path.read_bytes()
    end = data.draw(st.integers(1, len(content)))
    path.write_bytes(content[:end])
    Journal(path).put("later", 1.5)
    kept = dict(Journal(path))
    assert kept.pop("later") == 1.5
    assert len(kept) == (content + b"\n")[: end + 1].count(b"\n") - 1
    np.testing.assert_array_equal(list(kept.values()), values[: len(kept)])
