"""A slice in bfloat16 keeps its tolerance against float32, or goes back to float32."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from basinscope.objective.landscape import landscape_of
from basinscope.slices.evaluation import programs, strategies
from basinscope.slices.evaluation.point_evaluator import PointEvaluator
from tests.speed.conftest import plane_of


class Offset(nn.Module):
    """Far from the origin its input is large, and the sum then loses all of bfloat16's digits."""

    def forward(self, x):
        offset = 1024 * (x.abs().amax() > 8)
        return (x + offset - offset).tanh()


@pytest.fixture
def objective(request, fast_bfloat16):
    model = nn.Sequential(nn.Linear(8, 16), getattr(request, "param", nn.Tanh)(), nn.Linear(16, 3))
    fast_bfloat16(model[0])
    inputs = torch.randn(128, 8)
    return bs.Objective(model, F.cross_entropy, (inputs, inputs[:, :3].argmax(1)))


@pytest.fixture(autouse=True)
def untraced(monkeypatch):
    monkeypatch.setattr(strategies, "LEAST_SECONDS", np.inf)


def surfaces(objective, reach, **options):
    grid = {"points": 19, "span": (-reach, reach)}
    return bs.surface(objective, tolerance=0.05, **grid, **options), bs.surface(objective, **grid)


def test_a_surface_keeps_its_tolerance_and_its_extremes(objective, tmp_path):
    found, exact = surfaces(objective, 2, out=tmp_path / "surface.nc")
    assert found.precision == "bfloat16" and "precision" not in exact.attrs
    errors = abs(found.loss / exact.loss - 1)
    assert errors.where(found.evaluated).max() > 1e-5 and errors.max() < 0.05
    assert errors.where(found.evaluated).max() < found.interpolation_error < 0.05
    assert (found.loss.min(), found.loss.max()) == (exact.loss.min(), exact.loss.max())
    assert found.anchor_loss == exact.anchor_loss


@pytest.mark.parametrize(
    ("objective", "reach", "precision"),
    [(Offset, 3, "auto"), (nn.Tanh, 0.002, "auto"), (nn.Tanh, 2, "float32")],
    indirect=["objective"],
    ids=["wrong far out", "a span below its digits", "turned off"],
)
def test_where_bfloat16_will_not_do_every_point_is_exact(objective, reach, precision):
    found, exact = surfaces(objective, reach, precision=precision)
    assert found.precision == "float32"
    assert (found.loss == exact.loss).values[found.evaluated.values].all()


def test_a_short_slice_stays_in_float32(objective, monkeypatch):
    monkeypatch.setattr("basinscope.slices.sampling._LEAST_SECONDS", 4)
    assert bs.surface(objective, points=19, tolerance=0.05).precision == "float32"


def test_a_line_keeps_its_barrier_exact(objective):
    end = {name: -3 * weight for name, weight in objective.model.state_dict().items()}
    found, exact = (bs.line(objective, None, end, points=101, tolerance=t) for t in (0.05, None))
    assert found.precision == "bfloat16"
    assert found.barrier == pytest.approx(float(exact.barrier), abs=1e-3)


def test_a_traced_replay_runs_in_bfloat16_too(objective, force, monkeypatch):
    force(together=16)
    monkeypatch.setattr("basinscope.slices.sampling._fastest_precision", lambda *_: "bfloat16")
    objective.model[0]._forward_hooks.clear()
    found, exact = surfaces(objective, 2)
    errors = abs(found.loss / exact.loss - 1)
    assert found.precision == "bfloat16" and "traced" in found.evaluator
    assert errors.where(found.evaluated).max() > 1e-5 and errors.max() < 0.05


def test_the_rounding_of_the_weights_averages_out_over_the_batches(force):
    """Each output is one weight, which plain rounding would leave 0.3% too low in every batch."""
    force()
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[0].requires_grad_(False).weight.fill_(1)
    nn.init.constant_(model[1].weight, 1.003)
    data = torch.ones(64, 1), torch.zeros(64, 1)
    objective = bs.Objective(model, F.l1_loss, data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "_FAN_IN_PER_TERM", np.inf)
        evaluator = PointEvaluator(landscape_of(objective), plane_of(objective), 1000)
        ((_, found),) = evaluator.measure(np.array([[1.0, 0, 0]]), "bfloat16")
    assert found[""].loss == 1 + 3 / 8 * 2**-7  # Three of the eight batches round it up.
