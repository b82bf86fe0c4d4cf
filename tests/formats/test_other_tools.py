"""The files of tomgoldstein/loss-landscape, made here the way that tool makes them."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from basinscope.errors import BasinscopeError
from basinscope.formats.directions import read_directions, write_directions
from basinscope.formats.loss_landscape import write_surface
from basinscope.formats.ranges import parse_range
from basinscope.formats.results import load, save

X, Y = np.linspace(-1, 1, 5), np.linspace(0, 2, 3)


def height(x, y):
    return 2 + x + 10 * y


def their_surface(path, *, done=15, **extra):
    """Declared (nx, ny), and filled point by point with x running fastest."""
    losses, accuracies = np.full((2, len(X), len(Y)), -1.0)
    for index, (x, y) in enumerate([(x, y) for y in Y for x in X][:done]):
        losses.flat[index], accuracies.flat[index] = height(x, y), 50 + index
    content = {"xcoordinates": X, "ycoordinates": Y, "train_loss": losses, "train_acc": accuracies}
    return write(path, dir_file="nets/directions.h5", **(content | extra))


def write(path, **content):
    with h5py.File(path, "w") as file:
        file.update({name: value for name, value in content.items() if value is not None})
    return path


def test_a_surface_that_is_not_square_keeps_each_loss_at_its_point(tmp_path):
    surface = load(their_surface(tmp_path / "s.h5"))
    xr.testing.assert_allclose(surface.loss, height(surface.x, surface.y).transpose("y", "x"))
    assert surface.accuracy.sel(x=-0.5, y=1) == 0.56
    assert (surface.attrs["kind"], surface.attrs["dir_file"]) == ("surface", "nets/directions.h5")


def test_a_half_finished_surface_has_gaps_and_is_written_back_for_the_tool_to_resume(tmp_path):
    surface = load(their_surface(tmp_path / "s.h5", done=7))
    assert surface.evaluated.values.ravel().tolist() == [True] * 7 + [False] * 8
    xr.testing.assert_equal(surface.loss.notnull(), surface.evaluated)
    save(surface, tmp_path / "s.nc")
    write_surface(load(tmp_path / "s.nc"), tmp_path / "back.h5")
    with h5py.File(tmp_path / "s.h5") as theirs, h5py.File(tmp_path / "back.h5") as ours:
        assert set(ours) == set(theirs)
        assert ours["train_loss"].shape == (len(Y), len(X))
        for name in ("train_loss", "train_acc", "xcoordinates", "ycoordinates"):
            np.testing.assert_allclose(ours[name][()].ravel(), theirs[name][()].ravel())


def test_a_file_is_read_while_its_job_holds_it_open(tmp_path):
    path = their_surface(tmp_path / "s.h5", done=7)
    job = "import h5py, sys; f = h5py.File(sys.argv[1], 'r+'); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", job, path], **pipes) as running:
        assert running.stdout.readline()
        assert load(path).evaluated.sum() == 7


def test_a_curve_with_a_test_loss(tmp_path):
    curve = load(write(tmp_path / "c.h5", xcoordinates=X, train_loss=X**2, test_loss=X**2 + 1))
    assert curve.loss.dims == ("x",)
    np.testing.assert_array_equal(curve.held_out_loss, X**2 + 1)


def test_eigenvalue_maps_come_without_a_loss_and_may_hold_minus_one(tmp_path):
    content = {"min_eig": [-1.0, -2, 1, 1, 1], "max_eig": [5.0, 6, -1, -1, -1]}
    surface = load(write(tmp_path / "e.h5", xcoordinates=X, **content))
    np.testing.assert_array_equal(surface.min_eigenvalue, [-1, -2, np.nan, np.nan, np.nan])
    assert surface.loss.isnull().all()


def test_a_projection_finds_the_directions_and_the_surface_beside_it(tmp_path):
    path = write(tmp_path / "d[1].h5_proj_cos.h5", proj_xcoord=[1, 0.5, 0], proj_ycoord=[2, 1, 0])
    assert set(load(path)) == {"path_x", "path_y"}
    write(tmp_path / "d[1].h5", explained_variance_ratio_=[0.8, 0.1])
    their_surface(tmp_path / "d[1].h5_[-1.0,1.0,5]x[0.0,2.0,3].h5")
    their_surface(tmp_path / "d[1].h5_[-1.0,1.0,5]x[0.0,2.0,3]_rawdata.h5", done=2)
    found = load(path)
    assert found.attrs["kind"] == "trajectory"
    assert found.explained_variance.values.tolist() == [0.8, 0.1]
    assert found.evaluated.all()
    write_surface(found, tmp_path / "all.h5")
    xr.testing.assert_allclose(load(tmp_path / "all.h5"), found)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"train_loss": np.ones(4)}, "train_loss has 4 values.* 5 by 3"),
        ({"train_loss": "high"}, "train_loss is missing, or is not an array of numbers"),
        ({"xcoordinates": [0, np.nan]}, "xcoordinates is not a list of finite"),
        ({"xcoordinates": np.arange(1e4), "ycoordinates": np.arange(1e4)}, "more than 25,000,000"),
        ({"proj_xcoord": [0, 1], "proj_ycoord": [0]}, "two matching axes"),
        ({"xcoordinates": None, "xdirection/0": [1.0]}, "holds directions"),
    ],
)
def test_a_malformed_surface_is_explained(tmp_path, change, cause):
    with pytest.raises(BasinscopeError, match=cause):
        load(their_surface(tmp_path / "s.h5", **change))


def network():
    """Twelve parameters, so that "10" sorts after "2"; one is tied, and there are buffers."""
    model = nn.Sequential(nn.BatchNorm1d(3), *(nn.Linear(3, 3) for _ in range(5)), nn.Linear(3, 2))
    model[5].weight = model[1].weight
    return model


def their_directions(path, tensors):
    steps = {
        f"{group}/{index}": np.full(tensor.shape, sign * index, dtype="f4")
        for group, sign in (("xdirection", 1), ("ydirection", -1))
        for index, tensor in enumerate(tensors)
    }
    return write(path, **steps)


@pytest.mark.parametrize("layout", ["parameters", "states", "states without counters"])
def test_directions_are_read_in_numeric_order(tmp_path, layout):
    model = network()
    tensors = dict(model.named_parameters()) if layout == "parameters" else model.state_dict()
    if layout == "states without counters":
        del tensors["0.num_batches_tracked"]
    x, y = read_directions(their_directions(tmp_path / "d.h5", tensors.values()), model)
    expected = {name: i for i, (name, t) in enumerate(tensors.items()) if t.is_floating_point()}
    assert {name: step.unique().item() for name, step in x.items()} == expected
    assert {name: -step.unique().item() for name, step in y.items()} == expected


@pytest.mark.parametrize(("moved", "count"), [("5.weight", 13), ("0.running_mean", 17)])
def test_directions_are_written_in_the_order_that_the_tool_walks(tmp_path, moved, count):
    model = network()
    step = torch.randn_like(model.state_dict()[moved], dtype=torch.bfloat16)
    write_directions([{moved: step}, {}], model, tmp_path / "d.h5")
    with h5py.File(tmp_path / "d.h5") as file:
        assert len(file["xdirection"]) == len(file["ydirection"]) == count
    x, y = read_directions(tmp_path / "d.h5", model)
    assert torch.equal(x.pop(moved.replace("5.", "1.")), step.float())
    assert not any(other.any() for other in [*x.values(), *y.values()])


def test_directions_that_do_not_fit_are_refused(tmp_path):
    model, path = nn.Linear(3, 2), tmp_path / "d.h5"
    with pytest.raises(BasinscopeError, match=r"13 tensors.* 2 parameters"):
        read_directions(their_directions(path, list(network().parameters())), model)
    with pytest.raises(BasinscopeError, match=r"\(2, 4\) in the file, and weight is \(2, 3\)"):
        read_directions(their_directions(path, list(nn.Linear(4, 2).parameters())), model)
    write_directions([{}], model, path, overwrite=True)
    with pytest.raises(BasinscopeError, match="no group 'ydirection'"):
        read_directions(path, model)
    with pytest.raises(BasinscopeError, match="'wieght', which the model does not"):
        write_directions([{"wieght": torch.ones(2, 3)}], model, path)


def test_ranges():
    assert parse_range("-1:1:51") == (-1, 1, 51)
    assert parse_range("-.5:1.5e0:401.0") == (-0.5, 1.5, 401)
    for bad in ("", "0:1", "0:1:2:3", "a:1:5", "1:0:5", "0:inf:5", "0:1:1", "0:1:2.5", "0:1:nan"):
        with pytest.raises(BasinscopeError, match="range"):
            parse_range(bad)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.floats().map(str) | st.integers().map(str) | st.text(), max_size=4))
def test_any_text_is_a_usable_range_or_an_error(parts):
    try:
        low, high, count = parse_range(":".join(parts))
    except BasinscopeError:
        return
    assert count >= 2
    assert np.isfinite(np.linspace(low, high, 3)).all()
