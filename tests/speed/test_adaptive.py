import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import basinscope as bs
from basinscope.objective.measurement import Measurement
from basinscope.slices import sampling
from basinscope.slices.adaptive import AdaptiveSampler
from basinscope.slices.samples import Samples
from tests.cases import CASES

AXIS = np.linspace(-1, 1, 31)
Y, X = np.meshgrid(AXIS, AXIS, indexing="ij")
BOWL = 0.2 + 3 * X**2 + Y**2 + 0.5 * np.sin(3 * X) * Y
TOLERANCE, FLOOR = 0.02, 0.01


def sampled(truth, seed=0, first=(), axes=(AXIS, AXIS), guide=None, **others):
    samples, asked = Samples(truth.size), []

    def evaluate(cells):
        asked.extend(cells)
        for cell in cells:
            scalars = {name: a.flat[cell] for name, a in {"loss": truth, **others}.items()}
            samples.put(cell, {"": Measurement(scalars, np.empty(0), np.empty(0))})

    rough = None if guide is None else lambda: sampled(guide)
    AdaptiveSampler(axes, TOLERANCE, lambda _: FLOOR, seed).run(samples, evaluate, first, rough)
    assert len(asked) == len(set(asked))
    return samples


def worst(found, truth):
    finite = np.isfinite(truth.ravel())
    found, truth = found[finite], truth.ravel()[finite]
    return (abs(found - truth) / np.maximum(abs(truth), FLOOR)).max()


SMOOTH = {
    "bowl": BOWL,
    "decades": np.exp(6 * (X**2 + Y**2) + X * Y) / 50,
    "negative": BOWL - 9,
    "through zero": BOWL - 1.5,
    "zero floor": np.maximum(BOWL - 1, 0),
    "narrow well": 2.3 - 2.2 * np.exp(-(X**2 + Y**2) / 0.02),
    "cliff": BOWL + 4 * (X + 0.4 * Y > 0.3),
    "spike": BOWL + 5 * np.exp(-((X - 0.45) ** 2 + (Y + 0.5) ** 2) / 0.006),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_every_cell_is_within_the_tolerance(name):
    samples = sampled(SMOOTH[name])
    assert worst(samples.scalars["loss"], SMOOTH[name]) <= TOLERANCE
    assert samples.interpolation_error <= TOLERANCE
    if name in ("bowl", "decades", "negative"):
        assert samples.evaluated.mean() < 0.3


@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_measured_cells_are_untouched_and_the_seed_decides_which(seed):
    first, again = sampled(BOWL, seed), sampled(BOWL, seed)
    assert np.array_equal(first.scalars["loss"], again.scalars["loss"])
    assert np.array_equal(first.scalars["loss"][first.evaluated], BOWL.ravel()[first.evaluated])
    assert 0 < first.interpolation_error <= TOLERANCE
    assert first.evaluated[[first.scalars["loss"].argmin(), first.scalars["loss"].argmax()]].all()


@pytest.mark.parametrize(
    "truth",
    [
        BOWL * np.exp(0.05 * np.random.default_rng(0).standard_normal(X.shape)),
        2.3 + 1e-3 * np.random.default_rng(0).standard_normal(X.shape),
        np.full(X.shape, 2.3),
        np.zeros(X.shape),
        np.full(X.shape, np.nan),
    ],
    ids=["rough", "rough plateau", "flat", "zero", "diverged"],
)
def test_what_cannot_be_interpolated_is_measured_whole(truth):
    samples = sampled(truth)
    assert samples.evaluated.all()
    assert samples.interpolation_error == 0


WAVES = BOWL * np.exp(0.6 * np.sin(7 * X) * np.cos(6 * Y + X))


def test_a_guide_of_the_same_shape_saves_points():
    guided = sampled(WAVES, guide=WAVES * (1.2 + 0.1 * X))
    assert worst(guided.scalars["loss"], WAVES) <= TOLERANCE
    assert guided.evaluated.sum() < 0.6 * sampled(WAVES).evaluated.sum()


@pytest.mark.parametrize(
    "guide",
    [WAVES.T, SMOOTH["cliff"], np.ones(X.shape), np.where(X > 0.8, np.nan, WAVES)],
    ids=["turned", "cliff", "flat", "diverged"],
)
def test_a_wrong_guide_costs_no_accuracy(guide):
    assert worst(sampled(WAVES, guide=guide).scalars["loss"], WAVES) <= TOLERANCE


def test_a_surface_on_many_examples_is_guided_and_still_measured_on_all(monkeypatch):
    inputs, sizes, sample = torch.randn(2048, 2), [], sampling.sample
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    objective = bs.Objective(
        model, lambda y, t: (y - t).sin().square().mean(), (inputs, inputs[:, :1])
    )
    grid = {"points": 31, "span": (-4, 4)}
    exact = bs.surface(objective, **grid)
    monkeypatch.setattr(
        sampling, "sample", lambda on, *a, **k: sizes.append(on.examples) or sample(on, *a, **k)
    )
    found = bs.surface(objective, **grid, tolerance=0.005)
    assert sizes == [256]
    np.testing.assert_allclose(found.loss, exact.loss, rtol=0.005)
    measured = found.evaluated.values
    np.testing.assert_allclose(found.loss.values[measured], exact.loss.values[measured], rtol=1e-5)


def test_a_shallow_surface_keeps_its_shape():
    truth = 2.3 + 1e-3 * SMOOTH["narrow well"]
    found = sampled(truth).scalars["loss"]
    assert abs(found - truth.ravel()).max() <= TOLERANCE * np.ptp(truth)


@pytest.mark.parametrize("missing", [np.nan, np.inf])
def test_every_diverged_cell_is_a_measured_one(missing):
    truth = np.where(X + 0.5 * Y**2 > 0.8, missing, BOWL)
    samples = sampled(truth)
    diverged = ~np.isfinite(truth.ravel())
    assert np.array_equal(~np.isfinite(samples.scalars["loss"]), diverged)
    assert samples.evaluated[diverged].all()
    assert not samples.evaluated.all()
    assert worst(samples.scalars["loss"], truth) <= TOLERANCE


def test_a_spike_of_one_cell_at_an_anchor_does_not_spread():
    truth = BOWL.copy()
    truth.flat[200] *= 10
    assert worst(sampled(truth, first=[200]).scalars["loss"], truth) <= TOLERANCE


def test_the_held_out_loss_is_held_to_the_tolerance_too():
    held_out, accuracy = SMOOTH["narrow well"], (BOWL < 1) * 1.0
    found = sampled(BOWL, held_out_loss=held_out, accuracy=accuracy).scalars
    assert worst(found["held_out_loss"], held_out) <= TOLERANCE
    assert 0 <= found["accuracy"].min() < found["accuracy"].max() <= 1


def test_a_line_measures_the_top_of_its_barrier():
    alpha = np.linspace(0, 1, 101)
    truth = 0.1 + 3 * alpha + np.sin(np.pi * alpha**1.3)
    samples = sampled(truth, first=[0, 100], axes=[alpha])
    assert samples.evaluated[(truth - 3 * alpha).argmax()]
    assert samples.evaluated.mean() < 0.4


def test_a_real_surface_agrees_with_the_exact_one():
    objective = CASES["mlp"]().objective()
    exact = bs.surface(objective, points=21)
    adaptive = bs.surface(objective, points=21, tolerance=TOLERANCE)
    assert adaptive.evaluated.mean() < 0.5
    np.testing.assert_allclose(adaptive.loss, exact.loss, rtol=TOLERANCE)
