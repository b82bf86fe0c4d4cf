"""The wrappers around products compose, and keep the keys under which jobs stored them."""

import torch

import basinscope as bs
from basinscope.curvature.product_passes import ProductPasses
from basinscope.objective.base_job import Job
from basinscope.runtime import timing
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


def test_timing_a_product_takes_one_term_and_counts_them_all(monkeypatch):
    data = torch.randn(12, 2), torch.randn(12, 2)
    whole = bs.hessian(bs.Objective(torch.nn.Linear(2, 2), torch.nn.MSELoss(), data), batch_size=4)
    taken = []
    monkeypatch.setattr(ProductPasses, "_add_products", lambda *_: taken.append(1))
    monkeypatch.setattr(timing, "clock", lambda: 5.0 * len(taken))
    assert (whole.time_product(), len(taken)) == (15, 1)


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
    for each in (whole, stepped.block(["bias"]), whole.scaled_by_weights()):
        each @ torch.ones(each.size)
    assert keys == [
        "[('weight', 'bias'), 1, True]",
        "[('bias',), 1, False]",
        "[('weight', 'bias'), 1, 'weights']",
    ]
