import numpy as np
import pytest

from basinscope.slices import programs, strategies
from basinscope.slices.subspaces import Subspace
from basinscope.slices.walking import Walker

ROWS = np.column_stack([np.ones(5), np.linspace(-1, 1, 5), np.linspace(0.7, -0.4, 5)])


@pytest.fixture
def force(monkeypatch):
    """Use a strategy wherever it passes its check, however small the model and the job."""
    monkeypatch.setattr(programs, "_FAN_IN_PER_TERM", 0)

    def forced(**options):
        strategy = strategies.Strategy(traced=True, **options)
        monkeypatch.setattr(strategies, "choose", lambda *_: (strategy, None))

    return forced


def plane_of(objective, seed=0):
    from basinscope.slices.directions import random_directions

    origin = objective.point()
    return Subspace.around(origin, random_directions(objective.layout, origin, "layer", seed))


def walk(objective, subspace, rows=ROWS, expected=1000):
    """The scalars at each row, and the shortcuts that gave them."""
    walker = Walker(objective, subspace, expected)
    found = [point[""].scalars for _, point in walker.measure(rows)]
    return found, objective.choices.reported(objective.evaluator().name).get("shortcuts", [])
