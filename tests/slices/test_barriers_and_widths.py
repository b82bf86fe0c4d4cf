"""Barriers and widths, where the answer is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import basinscope as bs
from basinscope.objective.measurement import Measurement
from basinscope.slices.samples import barrier
from tests.cases import CASES
from tests.oracles import mixed, near, plain_loss, plain_model


def on_one_weight(function):
    """An objective whose loss is `function` of a single weight, and a maker of its state dicts."""
    data = (torch.ones(4, 1), torch.zeros(4))
    objective = bs.Objective(nn.Linear(1, 1, bias=False), lambda o, _: function(o).mean(), data)
    return objective, lambda value: {"weight": torch.tensor([[float(value)]])}


def test_the_barrier_is_measured_from_the_chord():
    objective, at = on_one_weight(lambda w: (w**2 - 1) ** 2 + 3 * w)
    result = bs.line(objective, at(-1), at(1), points=9, span=(-0.5, 1.5))
    assert (float(result.barrier), float(result.barrier_alpha)) == pytest.approx((1, 0.5))
    assert np.isnan(bs.line(objective, at(-1), at(1), span=(0, 0.9)).barrier)


def test_its_error_comes_from_paired_differences():
    case = CASES["mlp"]()
    ends = [case.moved(1, scale=1), case.moved(1, scale=1)]
    ends[1] |= {name: -ends[1][name] for name in ("0.weight", "0.bias", "3.weight")}
    case.targets = plain_model(case, ends[0])(case.inputs.double()).argmax(1)
    result = bs.line(case.objective(), *ends, points=3)
    start, middle, end = (
        F.cross_entropy(
            plain_model(case, mixed(ends, [1 - a, a]))(case.inputs.double()),
            case.targets,
            reduction="none",
        ).detach()
        for a in (0, 0.5, 1)
    )
    heights = middle - (start + end) / 2
    assert float(result.barrier) == near(heights.mean(), rel=1e-4)
    assert float(result.barrier_se) == near(heights.std() / 24**0.5, rel=1e-4)
    # With one point inside, one side is Student's, at 23 degrees of freedom, and the skewed longer.
    sides = [result.barrier - result.barrier_low, result.barrier_high - result.barrier]
    short, long = sides if ((heights - heights.mean()) ** 3).sum() > 0 else sides[::-1]
    assert float(short / result.barrier_se) == pytest.approx(2.069, rel=0.02)
    assert long > short


def test_the_interval_holds_for_all_points_at_once():
    """Nine independent points with no true barrier: pointwise intervals would fail one in five."""
    generator, positions = np.random.default_rng(0), np.linspace(0, 1, 11)
    false_alarms = 0
    for _ in range(200):
        units = generator.standard_normal((11, 40))
        units[[0, -1]] = 0
        path = [Measurement.of(row, np.full(40, 1 / 40)) for row in units]
        false_alarms += barrier(positions, path)[0].low > 0
    assert 1 <= false_alarms <= 12


@given(first=st.integers(1, 50), second=st.integers(1, 50), points=st.integers(2, 7))
def test_swapping_the_ends_mirrors_the_line(first, second, points):
    case = CASES["regression"]()
    objective, ends = case.objective(), [case.moved(first, 2), case.moved(second, 2)]
    there, back = (bs.line(objective, *pair, points=points) for pair in (ends, ends[::-1]))
    np.testing.assert_allclose(there.loss, back.loss[::-1], rtol=1e-4)
    losses = np.array([plain_loss(case, mixed(ends, [1 - a, a])) for a in there.alpha.values])
    height = (losses - np.linspace(losses[0], losses[-1], points)).max()
    assert [there.barrier, back.barrier] == pytest.approx([height, height], abs=1e-4)
    for end in ("barrier_low", "barrier_high"):  # Their factor comes from a simulation.
        assert float(there[end]) == pytest.approx(float(back[end]), rel=0.05, abs=0.02 * losses[0])


def test_a_point_that_diverges_stays_missing():
    objective, at = on_one_weight(lambda w: (w**2 - 0.1).log())
    result = bs.line(objective, at(-1), at(1), points=5)
    assert np.isnan(result.loss).values.tolist() == [False, False, True, False, False]
    assert np.isnan(result.barrier)


def test_an_end_that_diverged_leaves_the_start_exact():
    case = CASES["regression"]()
    broken = case.moved(1) | {"0.bias": torch.full((6,), torch.nan)}
    targets = (case.targets > 0).float()
    objective = bs.Objective(
        case.model, lambda o, t: F.binary_cross_entropy(o.sigmoid(), t), (case.inputs, targets)
    )
    result = bs.line(objective, None, broken, points=3)
    np.testing.assert_array_equal(result.loss, [objective.evaluate().loss, np.nan, np.nan])


@pytest.mark.parametrize("curvature", [0.5, 1e4])
def test_the_width_of_a_parabola_however_narrow(curvature):
    objective, at = on_one_weight(lambda w: curvature * (w - 2) ** 2)
    result = bs.profile(objective, at(2), at(-1), points=11, rise=0.1)
    width = 2 * (0.1 / curvature) ** 0.5
    assert result.width_resolved
    assert (float(result.width), float(result.relative_width)) == pytest.approx(
        (width, width / 2), rel=5e-3
    )


def test_a_basin_wider_than_the_span_is_unresolved():
    objective, at = on_one_weight(lambda w: 1e-4 * w**2)
    result = bs.profile(objective, at(0), at(1), points=5, rise=0.1)
    assert not result.width_resolved
    assert float(result.width) == pytest.approx(2.5)


def test_extrapolated_variances_stay_positive():
    case = CASES["batchnorm_cnn"]()
    result = bs.line(case.objective(), case.moved(1), case.moved(2), points=3, span=(-20, 20))
    assert np.isfinite(result.loss).all()
