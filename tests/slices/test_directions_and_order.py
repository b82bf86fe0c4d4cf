"""Random directions, the order of checkpoints, and arguments that are refused."""

import numpy as np
import pytest
import torch

import basinscope as bs
from basinscope.objective.landscape import landscape_of
from basinscope.slices.subspaces import random_directions
from basinscope.weights.ordering import in_order
from tests.cases import CASES


@pytest.fixture
def cnn():
    return CASES["batchnorm_cnn"]()


def directions(case, normalisation):
    objective = case.objective()
    return random_directions(
        landscape_of(objective).layout, landscape_of(objective).point(), normalisation, seed=0
    )


def test_normalisations(cnn):
    weights = cnn.model.state_dict()
    (noise, other), (by_filter, _) = directions(cnn, "none"), directions(cnn, "filter")
    assert set(noise) == {"0.weight", "3.weight", "7.weight"}
    for name, raw in noise.items():
        weight = weights[name]
        assert not torch.equal(raw, other[name])
        filters = [d * w.norm() / d.norm() for d, w in zip(raw, weight, strict=True)]
        torch.testing.assert_close(by_filter[name], torch.stack(filters))
        torch.testing.assert_close(
            directions(cnn, "layer")[0][name], raw * weight.norm() / raw.norm()
        )
        torch.testing.assert_close(directions(cnn, "weight")[0][name], raw * weight.abs())


def test_a_surface_follows_its_seed_and_its_saved_directions(cnn, tmp_path):
    objective, file = cnn.objective(), tmp_path / "directions.h5"
    first = bs.surface(objective, points=3, seed=1, save_directions=file)
    np.testing.assert_array_equal(bs.surface(objective, points=3, seed=1).loss, first.loss)
    np.testing.assert_array_equal(bs.surface(objective, points=3, directions=file).loss, first.loss)
    assert not np.allclose(bs.surface(objective, points=3, seed=2).loss, first.loss)


def test_zero_weights_give_no_filter_directions(cnn):
    zeros = {name: value * ("running" in name) for name, value in cnn.moved(1).items()}
    with pytest.warns(bs.BasinscopeWarning, match='directions="none"'):
        bs.surface(cnn.objective(), zeros, points=2)


def test_checkpoints_come_in_natural_order(tmp_path):
    names = ["init.pt", "epoch2.pt", "epoch9.pt", "epoch10.pt", "last.pt"]
    run = [tmp_path / name for name in names]
    for path in (*run, tmp_path / "notes.txt"):
        path.touch()
    assert in_order(tmp_path) == in_order(sorted(run)) == in_order(run) == run
    assert in_order(f"{tmp_path}/epoch*.pt") == in_order([run[3], run[1], run[2]]) == run[1:4]
    for chosen in (["warm.pt", "cool.pt", "end.pt"], ["a.pt", "last.pt", "z.pt"]):
        assert in_order(chosen) == chosen


def test_a_straight_run_still_has_a_plane(cnn):
    run = [
        {k: v + step * v.is_floating_point() for k, v in cnn.moved(1).items()}
        for step in (0.0, 0.5, 1.0)
    ]
    result = bs.trajectory(cnn.objective(), run, points=3)
    np.testing.assert_allclose(result.explained_variance, [1, 0], atol=1e-6)
    assert np.isfinite(result.loss).all()


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda o: bs.surface(o, points=31_623), "1,000,014,129 points; the limit is"),
        (lambda o: bs.line(o, None, None, points=10**9), "1,000,000,000 points"),
        (lambda o: bs.line(o, None, None, points=1), "points is 1"),
        (lambda o: bs.line(o, None, None, span=(1, 0)), r"span is \(1, 0\)"),
        (lambda o: bs.line(o, None, None, tolerance=-1), "tolerance is -1"),
        (lambda o: bs.line(o, None, 3), "not a int"),
        (lambda o: bs.surface(o, directions="filters"), "directions is 'filters'"),
        (lambda o: bs.surface(o, directions=[{"0.bias": torch.ones(9)}] * 2), "does not fit"),
        (lambda o: bs.plane(o, None, None, None), "span no plane"),
        (lambda o: bs.profile(o, None, None), "no direction to follow"),
        (lambda o: bs.trajectory(o, [None, None]), "at least 3 checkpoints"),
        (lambda o: bs.trajectory(o, [None] * 3), "do not differ"),
        (lambda o: bs.surface(o.model), "Build one"),
    ],
)
def test_bad_arguments_are_named(measure, message, cnn):
    with pytest.raises(bs.BasinscopeError, match=message):
        measure(cnn.objective())


def test_a_run_that_dwarfs_the_others_is_named():
    model = torch.nn.Linear(3, 1, bias=False)
    objective = bs.Objective(model, torch.nn.MSELoss(), (torch.randn(8, 3), torch.randn(8, 1)))
    sound, diverged = ([{"weight": size * torch.randn(1, 3)} for _ in "abc"] for size in (1, 1e6))
    with pytest.warns(bs.BasinscopeWarning, match="'diverged' travels"):
        bs.trajectory(objective, {"sound": sound, "diverged": diverged}, points=2)
