"""Each copy of a model takes as much memory as its weights, so few may be alive at once."""

import gc
import weakref

import pytest
import torch

import basinscope as bs
from basinscope.objective.landscape import landscape_of
from basinscope.objective.model_copies import ModelCopies
from tests.cases import CASES

pytestmark = pytest.mark.usefixtures("small_pictures")


def monitored(case):
    optimizer = torch.optim.SGD(case.model.parameters(), 0.1)
    with bs.Monitor(case.objective(), optimizer, every=1) as monitor:
        monitor.step()


def pair(measure, **options):
    return lambda case: measure(case.objective(), case.moved(1), case.moved(2), **options)


MOST_COPIES = {
    "evaluate": (1, lambda case: case.objective().evaluate(case.moved(1))),
    "line": (1, pair(bs.line, points=3)),
    "profile": (1, pair(bs.profile, points=5)),
    "align": (1, pair(bs.align)),
    "eigenvalues": (1, lambda case: bs.eigenvalues(case.objective(), tol=0.1)),
    "noise_scale": (1, lambda case: bs.noise_scale(case.objective())),
    "Monitor": (1, monitored),
    "surface": (2, lambda case: bs.surface(case.objective(), points=3, directions="hessian")),
    "connect": (2, pair(bs.connect, steps=2, points=3)),
    "inspect": (3, lambda case: bs.inspect(case.objective(), budget=1e5)),
    "best_merge": (2, pair(bs.best_merge, budget=1e5)),
    "compare": (3, pair(bs.compare, budget=1e5)),
}


@pytest.fixture
def alive(monkeypatch):
    """How many copies hold memory as each is made. Without the collector, so a cycle counts."""
    weights, counts, new = [], [], ModelCopies.new

    def count():
        return sum(weight() is not None for weight in weights)

    def counted(*arguments):
        replica = new(*arguments)
        weights.append(weakref.ref(next(iter(replica.tensors.values()))))
        counts.append(count())
        return replica

    monkeypatch.setattr(ModelCopies, "new", counted)
    torch.optim.Adam([torch.zeros(1)])  # Its first use imports more, which keeps callers' frames.
    gc.disable()
    yield counts, count
    gc.enable()


@pytest.mark.parametrize("name", MOST_COPIES)
def test_a_call_holds_few_copies_and_frees_them_as_it_ends(name, alive):
    (most, call), (counts, count_now) = MOST_COPIES[name], alive
    call(CASES["mlp"]())
    assert 1 <= max(counts) <= most
    assert count_now() == 0


def test_the_owner_counts_the_copies_of_a_call_and_its_variants():
    landscape = landscape_of(CASES["mlp"]().objective())
    landscape.evaluate()
    landscape.variant(examples=8).evaluate()
    assert landscape.copies.most_alive == 1
    for _ in range(3):
        landscape.differentiable()
    assert landscape.copies.most_alive == 2
