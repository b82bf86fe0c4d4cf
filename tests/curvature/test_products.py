"""The wrappers around products compose, and keep the keys under which jobs stored them."""

import torch

import basinscope as bs
from basinscope.objective.base_job import Job
from tests.cases import CASES


def test_a_block_of_a_scaled_matrix_is_the_scaled_block():
    case = CASES["mlp"]()
    whole = bs.hessian(case.objective(), dtype=torch.float64)
    names = whole.names[-2:]
    sizes = whole.layout.flatten(whole.point).abs().double()
    start = whole.spans(names)[0].start
    expected = (sizes[:, None] * whole.dense() * sizes)[start:, start:]
    torch.testing.assert_close(whole.scaled_by_weights().block(names).dense(), expected)
    torch.testing.assert_close(whole.block(names).scaled_by_weights().dense(), expected)


def test_a_subset_is_scaled_on_either_side_of_the_wrapper():
    whole = bs.hessian(CASES["mlp"]().objective(), batch_size=4)
    sizes, vector = whole.layout.flatten(whole.point).abs(), whole.gradient
    part = whole.on_every(2) @ (sizes * vector)
    assert not torch.allclose(part, whole @ (sizes * vector))
    torch.testing.assert_close(whole.scaled_by_weights().on_every(2) @ vector, sizes * part)
    torch.testing.assert_close(whole.on_every(2).scaled_by_weights() @ vector, sizes * part)


def test_stored_products_keep_their_keys(monkeypatch):
    keys = []

    def products(job, identity, multiply):
        keys.append(repr(identity[1:4]))
        return multiply()

    monkeypatch.setattr(Job, "products", products)
    model = torch.nn.Linear(2, 2)
    data = torch.randn(8, 2), torch.randn(8, 2)
    whole = bs.hessian(bs.Objective(model, torch.nn.MSELoss(), data))
    stepped = whole.preconditioned(torch.optim.SGD(model.parameters(), 0.1))
    for each in (whole, whole.on_every(2), stepped.block(["bias"]), whole.scaled_by_weights()):
        each @ torch.ones(each.size)
    assert keys == [
        "[('weight', 'bias'), 1, True]",
        "[('weight', 'bias'), 2, True]",
        "[('bias',), 1, False]",
        "[('weight', 'bias'), 1, 'weights']",
    ]
