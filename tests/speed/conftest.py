import numpy as np
import pytest
import torch

from basinscope.objective.landscape import landscape_of
from basinscope.runtime import precision, timing
from basinscope.slices import sampling
from basinscope.slices.evaluation import programs, strategies
from basinscope.slices.evaluation.point_evaluator import PointEvaluator
from basinscope.slices.subspaces import Subspace, random_directions

ROWS = np.column_stack([np.ones(5), np.linspace(-1, 1, 5), np.linspace(0.7, -0.4, 5)])


@pytest.fixture
def force(monkeypatch):
    """Use a strategy wherever it passes its check, however small the model and the job."""
    monkeypatch.setattr(programs, "_FAN_IN_PER_TERM", 0)

    def forced(**options):
        strategy = strategies.Strategy(traced=True, **options)
        monkeypatch.setattr(strategies, "choose", lambda *_: (strategy, None))

    return forced


@pytest.fixture
def fast_bfloat16(monkeypatch):
    """A clock on which bfloat16 takes a tenth of the time. It gives a way to slow a layer down."""
    now = [0.0]

    def tick(seconds=1e-6):
        now[0] += seconds / 10 if torch.is_autocast_enabled("cpu") else seconds
        return now[0]

    def slow_down(layer):
        layer.register_forward_hook(lambda *_: tick(1e-3) and None)

    monkeypatch.setattr(timing, "clock", tick)
    monkeypatch.setitem(precision._REDUCED, "cpu", ("bfloat16",))
    monkeypatch.setattr(sampling, "_LEAST_SECONDS", 0)
    return slow_down


@pytest.fixture
def log(caplog):
    caplog.set_level("INFO", "basinscope")
    return caplog


def plane_of(objective, seed=0):
    landscape = landscape_of(objective)
    origin = landscape.point()
    return Subspace.around(origin, random_directions(landscape.layout, origin, "layer", seed))


def walk(objective, subspace, rows=ROWS, expected=1000):
    """The scalars at each row, and the fast paths that gave them."""
    landscape = landscape_of(objective)
    measured = PointEvaluator(landscape, subspace, expected).measure(rows)
    found = [point[""].scalars for _, point in measured]
    return found, landscape.choices.reported(landscape.evaluator().name).get("shortcuts", [])
