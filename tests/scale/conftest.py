import pytest

from basinscope.slices import sampling
from tests.cases import CASES


@pytest.fixture
def mlp():
    return CASES["mlp"]()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "result.nc"


class Points:
    """Counts the points that slices measure, and calls `action` when `at` of them are done."""

    def __init__(self, walker_for):
        self.count, self.at, self.action = 0, None, None
        self._walker_for = walker_for

    def interrupt_after(self, count):
        def press_ctrl_c():
            raise KeyboardInterrupt

        self.after(count, press_ctrl_c)
        return pytest.raises(KeyboardInterrupt)

    def after(self, count, action):
        self.at, self.action = self.count + count, action

    def walker_for(self, *arguments):
        walker = self._walker_for(*arguments)
        measure = walker.measure

        def counted(rows):
            for each in measure(rows):
                if self.count == self.at:
                    self.at = None
                    self.action()
                self.count += 1
                yield each

        walker.measure = counted
        return walker


@pytest.fixture
def points(monkeypatch):
    counter = Points(sampling.walker_for)
    monkeypatch.setattr(sampling, "walker_for", counter.walker_for)
    return counter
