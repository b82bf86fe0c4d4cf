"""Batches of any structure add up to the loss on all the data, or say that they do not."""

import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import basinscope as bs
from basinscope.batches.frozen import count
from tests.objective.odd_models import INPUTS, LABELS, Plain

SIZES = [9, 9, 4]
VALUES = torch.linspace(-3, 3, 22)
IGNORING = torch.where(torch.arange(22) < 7, -100, LABELS)


@dataclasses.dataclass(frozen=True)
class Fields:
    x: torch.Tensor
    y: torch.Tensor


class Attributes:
    def __init__(self, x, y):
        self.x, self.y = x, y


class Slotted:
    __slots__ = ("x", "y")
    __init__ = Attributes.__init__


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Plain()


def batches_of(kind, *columns):
    return [kind(*parts) for parts in zip(*(each.split(SIZES) for each in columns), strict=True)]


def pair(*parts):
    return parts


LOSSES = {
    "cross-entropy": (IGNORING, F.cross_entropy),
    "mean": (VALUES, lambda out, y: (out[:, 0] - y).abs().mean()),
    "masked": (VALUES, lambda out, y: ((out[:, 0] - y).square() * (y > -2)).sum() / (y > -2).sum()),
    "two means": (VALUES, lambda out, y: (F.l1_loss(out[:, 0], y) + 3 * out.square().mean()) / 2),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", [Fields, Attributes, Slotted])
def test_objects_are_weighted_by_what_the_loss_divides_by(model, kind, name):
    targets, loss = LOSSES[name]
    batches = batches_of(kind, INPUTS.double(), targets)
    objective = bs.Objective(model, None, batches, forward=lambda m, b: loss(m(b.x), b.y))
    expected = loss(model(INPUTS), targets).item()
    assert objective.examples == 22
    assert float(objective.evaluate().loss) == pytest.approx(expected, rel=1e-5)
    assert bs.hessian(objective).loss == pytest.approx(expected, rel=1e-5)


def test_a_model_may_assign_to_the_attributes_of_its_batch(model):
    def forward(model, batch):
        batch.x = model(batch.x)
        return batch.x, batch.y

    objective = bs.Objective(
        model, F.cross_entropy, batches_of(Attributes, INPUTS, LABELS), forward=forward
    )
    expected = F.cross_entropy(model(INPUTS), LABELS).item()
    assert [float(objective.evaluate().loss) for _ in "12"] == pytest.approx([expected] * 2)


def test_lists_of_unequal_items_count_by_the_item(model):
    bags = list(INPUTS.split([1, 2, 3, 4, 5, 2, 5]))
    targets = [{"labels": LABELS[: len(bag)]} for bag in bags]

    def forward(model, batch):
        return sum(
            F.cross_entropy(model(bag), target["labels"])
            for bag, target in zip(*batch, strict=True)
        ) / len(batch[0])

    batches = [(bags[:5], targets[:5]), (bags[5:], targets[5:])]
    result = bs.Objective(model, None, batches, forward=forward).evaluate()
    assert result.attrs["examples"] == 7
    assert float(result.loss) == pytest.approx(forward(model, (bags, targets)).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("batch", "examples"),
    [
        (([torch.zeros(3), torch.zeros(5)], torch.zeros(2)), 2),
        ((torch.zeros(6, 2), [torch.zeros(n) for n in range(6)]), 6),
        ([(torch.zeros(n), 1) for n in range(1, 4)], 3),
        ((torch.zeros(7, 2), torch.zeros(2, 30), [torch.zeros(7), torch.zeros(7)]), 7),
    ],
)
def test_examples_are_counted(batch, examples):
    assert count(batch) == examples


@pytest.mark.parametrize("own", [False, True])
def test_terms_with_different_denominators_are_warned_of_and_weighted_by_size(model, own):
    """The first examples have all their labels, so no check on those alone would see it."""

    def loss(output, target):
        return F.cross_entropy(output, target[0]) + F.mse_loss(output[:, 0], target[1])

    batches = batches_of(lambda x, *y: (x, y), INPUTS, IGNORING.roll(10), VALUES)
    options = {"forward": lambda m, batch: loss(m(batch[0]), batch[1])} if own else {}
    with pytest.warns(bs.BasinscopeWarning, match="weighted by their sizes"):
        found = bs.Objective(model, None if own else loss, batches, **options).evaluate()
    expected = sum(len(x) * loss(model(x), y).item() for x, y in batches) / 22
    assert float(found.loss) == pytest.approx(expected, rel=1e-5)


def test_a_contrastive_loss_is_warned_of(model):
    def loss(output, _):
        return F.cross_entropy(output @ output.T, torch.arange(len(output)))

    with pytest.warns(bs.BasinscopeWarning, match="not a weighted mean"):
        bs.Objective(model, loss, batches_of(pair, INPUTS, LABELS)).evaluate()


@pytest.mark.parametrize("mix", ["adjacency", "mean"])
def test_one_graph_is_never_cut(model, mix):
    def forward(model, batch):
        x, adjacency, y = batch
        return model(adjacency @ x if mix == "adjacency" else x - x.mean(0)), y

    graph = INPUTS, torch.rand(22, 22) / 10, LABELS
    objective = bs.Objective(model, F.cross_entropy, [graph], forward=forward)
    found = bs.inspect(objective, stages=["loss"], budget=1e5, examples=8)
    expected = F.cross_entropy(*forward(model, graph)).item()
    assert float(found["evaluation"].loss) == pytest.approx(expected, rel=1e-5)


def test_a_distribution_as_output(model):
    class Policy(Plain):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x)[:, 0], 1.0)

    def loss(policy, actions):
        return -policy.log_prob(actions).mean()

    first, second = Policy(), Policy()
    objective = bs.Objective(first, loss, batches_of(pair, INPUTS, VALUES))
    result = objective.evaluate()
    assert float(result.loss) == pytest.approx(loss(first(INPUTS), VALUES).item(), rel=1e-5)
    assert result.loss_se > 0
    gap = (first(INPUTS).loc - second(INPUTS).loc).square().mean().sqrt().item()
    assert float(bs.functional_distance(objective, first, second).distance) == pytest.approx(gap)


@pytest.mark.parametrize("kind", [Fields, Attributes, Slotted])
def test_a_job_does_not_resume_on_other_objects(model, kind, tmp_path):
    def line(inputs):
        objective = bs.Objective(
            model,
            F.cross_entropy,
            batches_of(kind, inputs, LABELS),
            forward=lambda m, b: (m(b.x), b.y),
        )
        return bs.line(objective, None, None, points=2, out=tmp_path / "line.nc")

    first = line(INPUTS)
    assert line(INPUTS.clone()).loss.equals(first.loss)
    with pytest.raises(bs.BasinscopeError, match="the data differs"):
        line(torch.cat([INPUTS[:-1], INPUTS[:1]]))


_own = torch.Generator(), np.random.default_rng()
DRAWS = {
    "torch": lambda n: torch.rand(n),
    "numpy": lambda n: torch.from_numpy(np.random.rand(n)).float(),
    "python": lambda n: torch.tensor([random.random() for _ in range(n)]),
    "own torch": lambda n: torch.rand(n, generator=_own[0]),
    "own numpy": lambda n: torch.from_numpy(_own[1].random(n)).float(),
}


@pytest.mark.parametrize("place", ["forward", "loss"])
@pytest.mark.parametrize("source", DRAWS)
def test_random_draws_are_the_same_in_every_pass_and_differ_between_batches(source, place):
    """The loss is mean(t)·w², with one t in (0, 1) for each example."""
    draw, model = DRAWS[source], nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    data = [(torch.ones(5, 1), torch.zeros(5))] * 40
    if place == "forward":
        options = {"loss": None, "forward": lambda m, b: draw(len(b[0])) * m(b[0])[:, 0] ** 2}
    else:
        options = {"loss": lambda output, _: (draw(len(output)) * output[:, 0] ** 2).mean()}
    state = _own[0].get_state()
    objective = bs.Objective(model, data=data, **options)
    result = objective.evaluate()
    assert float(result.loss) == pytest.approx(0.5, abs=0.07)
    assert float(result.loss_se) == pytest.approx(12**-0.5 / 200**0.5, rel=0.25)
    assert objective.evaluate().loss == result.loss
    assert bs.hessian(objective).dense().item() == pytest.approx(2 * float(result.loss), rel=1e-5)
    assert_close(_own[0].get_state(), state)
