"""Buffers, random streams and autocast across the stages of a step."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from basinscope.optim import RungeKutta
from tests.optim.problems import BASES, closure_of, flat, problem


class Odd(nn.Module):
    """Buffers that are reassigned, resized, sparse, expanded or made late."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.LazyBatchNorm1d(affine=False)
        self.register_buffer("calls", torch.tensor(0), persistent=False)
        self.register_buffer("grown", torch.zeros(0))
        self.register_buffer("sparse", torch.eye(2).to_sparse())
        self.register_buffer("expanded", torch.ones(1).expand(4))
        self.seen = []

    def forward(self, x):
        self.seen.append(int(self.calls))
        self.calls = self.calls + 1
        self.grown.resize_(len(self.grown) + 1).fill_(1)
        return self.norm(self.linear(x))


@pytest.mark.parametrize("given", [True, False])
def test_unusual_buffers_end_as_after_one_pass(given):
    model, x = Odd(), torch.randn(5, 3)
    optimizer = RungeKutta(BASES["sgd"](model.parameters()), "rk4", model=model if given else None)
    for _ in range(2):
        optimizer.step(lambda: model(x).sin().sum().backward())
    assert model.seen == [0] * 4 + [1] * 4
    assert model.calls == len(model.grown) == model.norm.num_batches_tracked == 2


def test_buffers_of_a_module_outside_the_optimizer_are_found():
    trunk, head, x = nn.BatchNorm1d(3), nn.Linear(3, 1), torch.randn(5, 3)
    RungeKutta(BASES["sgd"](head.parameters())).step(lambda: head(trunk(x)).sum().backward())
    assert trunk.num_batches_tracked == 1
    assert_close(trunk.running_mean, 0.1 * x.mean(0))


def test_buffers_inside_a_compiled_function_are_found():
    model, inputs, targets = problem(torch.float32)
    compiled, criterion = torch.compile(lambda x: model(x), backend="eager"), nn.CrossEntropyLoss()
    optimizer = RungeKutta(BASES["sgd"](model.parameters()))
    for _ in range(2):
        optimizer.step(lambda: criterion(compiled(inputs), targets).backward())
    assert model.norm.num_batches_tracked == 2


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_module_is_compiled_once():
    model, graphs = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = RungeKutta(BASES["sgd"](model.parameters()))
    for _ in range(3):
        optimizer.step(lambda: compiled(torch.randn(4, 3)).sin().sum().backward())
    assert len(graphs) == 1 and model[1].num_batches_tracked == 3


def test_every_stage_draws_the_same_numbers_from_every_generator():
    weight = torch.ones(1, requires_grad=True)
    draws = []

    def draw():
        draws.append((torch.rand(1).item(), np.random.rand(), random.random()))
        weight.square().sum().backward()

    for step in (RungeKutta(BASES["sgd"]([weight]), "rk4").step, lambda closure: closure()):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(3)
        step(draw)
        draw()
    first, following = draws[-2:]
    assert draws[:5] == [first] * 4 + [following]


def test_a_step_inside_autocast_sees_fresh_weights():
    ends = []
    for cache in (True, False):
        model, *batch = problem(torch.float32)
        optimizer = RungeKutta(torch.optim.SGD(model.parameters(), lr=1.0))
        with torch.autocast("cpu", dtype=torch.bfloat16, cache_enabled=cache):
            for _ in range(2):
                optimizer.step(closure_of(model, *batch))
        ends.append(flat(model))
    assert torch.equal(*ends)


def test_accumulation_inside_the_closure_equals_one_batch():
    model, x = nn.Linear(3, 1).double(), torch.randn(8, 3).double()
    twin = copy.deepcopy(model)
    for net, pieces in ((model, 1), (twin, 4)):

        def closure(net=net, pieces=pieces):
            net.zero_grad(set_to_none=False)
            for piece in x.chunk(pieces):
                (net(piece).cosh().mean() / pieces).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)

        RungeKutta(BASES["momentum"](net.parameters()), "rk4").step(closure)
    assert_close(flat(model), flat(twin))


def test_a_gradient_in_one_stage_only_counts_as_zero_in_the_other():
    x, y = (torch.ones((), requires_grad=True) for _ in range(2))
    optimizer = RungeKutta(torch.optim.SGD([x, y], lr=0.5))
    optimizer.step(lambda: (x if x > 0.75 else 2 * y).backward())
    assert (x.item(), y.item()) == (0.75, 0.5)
