"""Files written by earlier releases must still open and draw. See stored/make.py."""

from functools import cache
from pathlib import Path

import pytest

from basinscope.formats.results import load
from basinscope.reporting.figures import plot
from basinscope.reporting.kinds import KINDS

FOLDER = Path(__file__).with_name("stored")


@cache
def stored(kind):
    return load(FOLDER / f"{kind}.nc")


@pytest.mark.parametrize("kind", [*KINDS, "inspect", "compare"])
def test_a_stored_result_opens_and_draws(kind):
    assert stored(kind).attrs["kind"] == kind
    assert any(axes.has_data() for axes in plot(stored(kind)).axes)
