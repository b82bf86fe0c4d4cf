"""Stages fit their budget, given their costs. The clock is the tests' own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import basinscope as bs
from basinscope.diagnosis import planning
from basinscope.jobs.runner import Runner
from basinscope.jobs.stages import Cost, LeftOut, Stage
from basinscope.objective.landscape import landscape_of
from basinscope.runtime import timing

LANDSCAPE = landscape_of(bs.Objective(nn.Linear(1, 1), F.mse_loss, (torch.zeros(10_000, 1),) * 2))


class Bench:
    """A runner whose stages note what they were allowed, and take as long as they said."""

    def __init__(self, budget, **options):
        self.now, self.ran = 0.0, {}
        timing.clock = lambda: self.now
        self.runner = Runner(LANDSCAPE, timing.Budget(budget, torch.device("cpu")), **options)

    def stage(self, name, share, each, wanted, least, **fields):
        def run(allowed):
            self.ran[name] = allowed.examples, allowed.count
            self.now += each * allowed.examples * allowed.count

        return Stage(name, run, share, Cost("points", each, wanted, least), topic=name, **fields)

    def with_usual_stages(self, each):
        needed = self.stage("needed", 0.4, each, 50, 10, optional=False)
        self.runner.add(needed, self.stage("extra", 0.3, 7 * each, 100, 30))
        self.runner.add(self.stage("picture", 0.3, each, 700, 25))
        return self

    def run(self):
        self.runner.run()
        return self.ran


@pytest.fixture(autouse=True, scope="module")
def real_clock_afterwards():
    clock = timing.clock
    yield
    timing.clock = clock


@given(budget=st.floats(10, 1e4), each=st.floats(1e-7, 1e-2))
def test_the_work_fits_and_keeps_what_is_needed(budget, each):
    bench = Bench(budget).with_usual_stages(each)
    assert bench.run()["needed"][1] >= 10
    assert bench.now <= budget


def test_no_budget_cuts_a_verdict_to_a_handful_of_examples():
    bench = Bench(1e-3)
    bench.with_usual_stages(each=1.0)
    bench.runner.run()
    assert bench.ran == {"needed": (8, 10)}


def test_an_ample_budget_takes_everything():
    ran = Bench(1e6).with_usual_stages(1e-6).run()
    assert ran == {"needed": (10_000, 50), "extra": (10_000, 100), "picture": (10_000, 700)}


def test_examples_overrides_the_budget_and_the_plan_says_so(monkeypatch):
    monkeypatch.setattr("basinscope.jobs.runner.say", (said := []).append)
    assert Bench(1, examples=300).with_usual_stages(1.0).run() == {"needed": (300, 10)}
    assert "longer than the budget" in said[0]


def test_work_that_falls_behind_is_cut():
    bench = Bench(100).with_usual_stages(1e-4)
    assert all(step.count for step in bench.runner.steps.values())
    bench.now = 99
    assert bench.run()["needed"][1] == 10
    assert bench.runner.left_out == [LeftOut("extra"), LeftOut("picture")]


def test_time_that_was_not_needed_goes_to_what_did_not_fit():
    bench = Bench(100, examples=10)
    bench.runner.add(bench.stage("needless", 0.9, 0.1, 70, 5, when=lambda: False))
    bench.runner.add(picture := bench.stage("picture", 0.1, 0.1, 700, 25))
    assert bench.runner.steps[picture].count == 0
    assert bench.run() == {"picture": (10, 75)} and not bench.runner.left_out


def test_an_early_stage_leaves_the_least_to_later_ones():
    bench = Bench(100, examples=10)
    bench.runner.add(bench.stage("a", 0.9, 0.1, 500, 5), bench.stage("b", 0.1, 0.1, 50, 30))
    assert bench.run()["b"][1] >= 30 and bench.now <= 75


def test_a_stage_brings_in_what_it_needs_and_runs_after_it():
    bench = Bench(100, topics={"last"})
    stage = partial(bench.stage, share=0.2, each=1e-9, wanted=1, least=1)
    first = stage("first")
    second = stage("second", needs=[first])
    bench.runner.add(first, stage("other"), second, stage("last", needs=[second]))
    assert list(bench.run()) == ["first", "second", "last"]
    assert bench.runner.left_out == [LeftOut("other", "not asked for")]


def test_a_forgiven_error_leaves_out_the_stage_and_those_that_need_it():
    def fail(_):
        raise bs.BasinscopeError("It (really) broke.")

    bench = Bench(100)
    broken = Stage("broken", fail, share=1, forgives=(bs.BasinscopeError,))
    bench.runner.add(broken, bench.stage("next", 1, 1e-9, 1, 1, needs=[broken]))
    bench.runner.add(bench.stage("apart", 1, 1e-9, 1, 1))
    assert list(bench.run()) == ["apart"]
    assert bench.runner.left_out == [LeftOut(n, "It (really) broke.") for n in ("broken", "next")]


def test_stages_without_a_cost_share_the_time_that_is_left():
    bench, ends = Bench(64), []

    def work(seconds, allowed):
        ends.append(None)
        for _ in allowed.while_time_lasts(range(seconds)):
            ends[-1] = bench.now = bench.now + 1

    shares = {"short": (16, 2), "long": (99, 1), "longer": (99, 3), "late": (1, 1e-9)}
    bench.runner.add(*(Stage(name, partial(work, n), share) for name, (n, share) in shares.items()))
    bench.run()
    assert ends == [16, 28, 64]
    left_out = [each.name for each in bench.runner.left_out]
    assert left_out == ["the rest of long", "the rest of longer", "late"]


@pytest.mark.parametrize(
    ("affordable", "side"), [(25, 5), (48, 5), (149, 11), (150, 17), (700, 37)]
)
def test_a_grid_is_the_largest_with_a_centre_that_can_be_afforded(affordable, side):
    """From 150 evaluations on, half of the cells are expected to be interpolated."""
    assert planning.grid_for(affordable) == {"points": side, "tolerance": planning.TOLERANCE}
