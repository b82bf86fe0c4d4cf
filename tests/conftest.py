import pytest
import torch
from hypothesis import HealthCheck, settings

from basinscope.diagnosis import planning
from basinscope.runtime import precision
from tests.cases import CASES

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# The models are tiny, and the tests run in parallel processes.
torch.set_num_threads(1)


@pytest.fixture
def small_pictures(monkeypatch):
    """`inspect` and `compare` measure a plane of 3 × 3 points, where they would take hundreds."""
    monkeypatch.setattr(planning, "grid_for", lambda _, real=planning.grid_for: real(9))


@pytest.fixture
def unrendered_figures(monkeypatch):
    """A report's figures are built but not laid out, for tests of which files a command writes."""
    monkeypatch.setattr("basinscope.reporting.figures.svg_text", lambda _: "<svg></svg>")


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]()


@pytest.fixture(autouse=True)
def float32_is_fastest(monkeypatch):
    """So that no test depends on the processor. `fast_bfloat16` undoes it."""
    monkeypatch.setitem(precision._REDUCED, "cpu", ())
