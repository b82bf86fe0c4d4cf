"""Intervals for the distribution of the examples, against dense Hessians."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import basinscope as bs
from basinscope.curvature.product_passes import ProductPasses
from basinscope.findings.overview import findings_of
from basinscope.findings.words import number
from basinscope.objective.measurement import Measurement, standard_error

SCALES = torch.tensor([2.0, 1.4, 1.0, 0.5, 0.2], dtype=torch.float64)
NAMES = ["population", "population_low", "population_high"]


def inputs(examples, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(examples, 5, generator=generator, dtype=torch.float64) * SCALES


def least_squares(x, loss=F.mse_loss, **options):
    """Its Hessian is the mean of 2xxᵀ, so on the distribution it is 2·diag(SCALES²)."""
    model = nn.Linear(5, 1, bias=False).double()
    nn.init.constant_(model.weight, 0.3)
    return bs.Objective(model, loss, (x, x[:, :1]), **options)


def network(examples=256, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3)).double()
    x = inputs(examples)
    return bs.Objective(model, F.cross_entropy, (x, x[:, :3].argmax(1)), **options)


def test_intervals_hold_the_population_where_the_solvers_error_does_not():
    truth, held, solver = 2 * SCALES.numpy() ** 2, [], []
    for seed in range(25):
        objective = least_squares(inputs(64, seed), batch_size=8)
        ends, trace = bs.eigenvalues(objective, k=2, which="both"), bs.trace(objective)
        wanted = np.append(truth[[0, 1, 3, 4]], truth.sum())
        low, high = (np.append(ends[name], trace[name]) for name in NAMES[1:])
        held.append((low <= wanted) & (wanted <= high))
        solver.append(abs(ends.eigenvalue[0] - truth[0]) <= ends.error[0])
    assert np.mean(held, axis=0).min() >= 0.8 and np.mean(held) < 1 and not any(solver)


@pytest.mark.parametrize("batch_size", [None, 64])
def test_the_width_is_that_of_the_examples_own_curvatures(batch_size):
    x = inputs(1024)
    objective = least_squares(x, batch_size=batch_size)
    for found, each in [
        (bs.eigenvalues(objective), 2 * x[:, 0] ** 2),
        (bs.trace(objective), 2 * x.square().sum(1)),
    ]:
        width = (found.population_high - found.population_low).item()
        assert width == pytest.approx(2 * 2.13 * float(each.std()) / 32, rel=0.4)


def test_the_noise_of_probes_is_not_taken_for_that_of_examples():
    """Every example has the same trace, while its zᵀHz varies from 0 to 100 times that."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randint(2, (32, 100), generator=generator) * 2.0 - 1
    found = bs.trace(bs.Objective(nn.Linear(100, 1), F.mse_loss, (x, x[:, :1])), products=90)
    assert found.population_low <= 202 <= found.population_high
    assert found.population_high - found.population_low < 0.2 * 202


def test_the_interval_includes_the_solvers_error():
    rough, fine = (bs.trace(network(), products=products) for products in (4, 100))
    assert rough.population_low <= rough.trace_low and rough.trace_high <= rough.population_high
    assert fine.trace_low == fine.trace_high and fine.population_low < fine.population_high


def test_sorted_examples_do_not_widen_it():
    x = inputs(512)
    found = bs.eigenvalues(least_squares(x[x[:, 0].abs().argsort()]))
    assert found.population_high / found.population_low < 1.5


def test_a_penalty_shifts_it_and_a_summed_loss_scales_it():
    x = inputs(256)
    plain = bs.trace(least_squares(x))[NAMES].to_array()
    shifted = bs.trace(least_squares(x, penalty=lambda model: model.weight.square().sum()))
    summed = bs.trace(least_squares(x, nn.MSELoss(reduction="sum")))
    np.testing.assert_allclose(shifted[NAMES].to_array(), plain + 10)
    np.testing.assert_allclose(summed[NAMES].to_array(), plain * 256)


@pytest.mark.parametrize(
    "measure", [bs.eigenvalues, lambda *a, **k: bs.trace(*a, products=99, **k)]
)
def test_a_layers_interval_is_that_of_its_block(measure):
    layers, block = measure(network(), by_layer=True), measure(network(), parameters="2")
    np.testing.assert_allclose(layers.sel(layer="2")[NAMES].to_array(), block[NAMES].to_array())


@pytest.mark.parametrize(
    "options", [{"method": "finite-difference"}, {"matrix": "gauss-newton"}, {"memory": 2_000}]
)
def test_every_way_to_multiply_gives_the_same_interval(options):
    objective = least_squares(inputs(64))
    found, plain = (bs.eigenvalues(objective, **each)[NAMES] for each in (options, {}))
    np.testing.assert_allclose(found.to_array(), plain.to_array(), rtol=1e-4)


def one_graph():
    def forward(model, batch):
        features, edges, targets = batch
        return model(features).index_add(0, edges[0], model(features)[edges[1]]), targets

    x, edges = inputs(64), torch.arange(60).view(2, 30)
    return bs.Objective(nn.Linear(5, 5).double(), F.mse_loss, [(x, edges, x)], forward=forward)


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (one_graph, "one graph"),
        (lambda: network(8), "16 examples or more, and has 8"),
        (lambda: network(64, batch_size=32), "4 or more batches .* has 2"),
    ],
)
@pytest.mark.parametrize("measure", [bs.eigenvalues, bs.trace])
@pytest.mark.parametrize("by_layer", [False, True])
def test_without_groups_there_is_a_reason_and_no_interval(build, why, measure, by_layer):
    found = measure(build(), by_layer=by_layer)
    assert found[NAMES].to_array().isnull().all()
    assert re.search(why, found.attrs["population_note"])


def test_an_unsettled_search_gives_no_interval():
    found = bs.eigenvalues(network(), max_products=1)
    assert found.population.isnull().all() and "more products" in found.attrs["population_note"]
    assert "population_note" not in bs.eigenvalues(network()).attrs


def test_it_costs_one_product_for_an_eigenvalue_and_none_for_a_trace(monkeypatch):
    rows, multiply = [], ProductPasses._add_products

    def counted(self, term, size, directions, totals):
        rows.append(len(next(iter(directions.values()))))
        multiply(self, term, size, directions, totals)

    monkeypatch.setattr(ProductPasses, "_add_products", counted)
    objective = network(batch_size=32)
    assert int(bs.eigenvalues(objective).products) + 1 == sum(rows) / 8
    rows.clear()
    assert int(bs.trace(objective, products=30).products) == sum(rows) / 8


def test_the_interval_is_narrow_where_the_examples_hardly_differ():
    objective = network()
    x = inputs(1).expand(32, 5) + 1e-3 * inputs(32, 1)
    objective = bs.Objective(objective.model, F.cross_entropy, (x, torch.zeros(32).long()))
    found = bs.eigenvalues(objective)
    assert found.population_high / found.population_low < 1.005


def test_scaling_by_weights_matches_the_dense_matrix_and_ignores_rescaling():
    objective = network()
    state = objective.model.state_dict()
    factors = {"0.weight": 10, "0.bias": 10, "2.weight": 0.1, "2.bias": 1}
    rescaled = {name: value * factors[name] for name, value in state.items()}
    sizes = torch.cat([value.flatten() for value in state.values()]).abs()
    dense = sizes[:, None] * bs.hessian(objective).dense() * sizes
    for weights in (state, rescaled):
        top = bs.eigenvalues(objective, weights, preconditioner="weights", tol=1e-6)
        trace = bs.trace(objective, weights, preconditioner="weights", products=99)
        assert top.eigenvalue.item() == pytest.approx(torch.linalg.eigvalsh(dense)[-1])
        assert trace["trace"].item() == pytest.approx(dense.trace())
    assert (
        bs.eigenvalues(objective, rescaled).eigenvalue > 20 * bs.eigenvalues(objective).eigenvalue
    )


def test_scaling_by_weights_follows_the_operator_to_other_weights():
    objective = least_squares(inputs(16))
    operator = bs.hessian(objective, preconditioner="weights")
    before = operator.dense()
    operator.move_to({name: 2 * value for name, value in operator.point.items()})
    torch.testing.assert_close(operator.dense(), 4 * before)


def test_the_losss_interval_leans_toward_the_few_large_losses():
    """The fourth power of a normal variable has the mean 3, which a few draws carry."""
    errors = np.random.default_rng(0).standard_normal((400, 64)) ** 2
    shares, held = np.full(64, 1 / 64), []
    for losses in errors**2:
        scalars = {"loss": losses.mean(), "loss_se": float(standard_error(losses, shares))}
        low, high = Measurement(scalars, losses, shares).interval()
        held.append([low <= 3 <= high, abs(scalars["loss"] - 3) <= 2 * scalars["loss_se"]])
    skewed, plain = np.mean(held, axis=0)
    assert plain < 0.85 and 0.9 < skewed < 0.99


def test_losses_without_skew_get_students_interval():
    losses = torch.linspace(1, 3, 32, dtype=torch.float64)[:, None]
    data, held_out = ((torch.zeros(32, 5).double(), (k * losses).sqrt()) for k in (1, 2))
    model = nn.Linear(5, 1, bias=False).double()
    found = bs.Objective(model, F.mse_loss, data, held_out=held_out).evaluate()
    expected = np.array(stats.t.interval(0.95, 31, 2, stats.sem(losses.flatten().numpy())))
    assert [found.loss_low, found.loss_high] == pytest.approx(expected, rel=1e-4)
    ends = [found.held_out_loss_low, found.held_out_loss_high]
    assert ends == pytest.approx(2 * expected, rel=1e-4)


def test_eigenvalues_at_zero_have_finite_intervals():
    """Sixteen examples with three outputs leave most of the 75 eigenvalues at zero."""
    found = bs.eigenvalues(network(16), k=36, matrix="gauss-newton")
    assert (found.population_low > -100 * found.eigenvalue[0]).all()
    assert (found.population_high < 100 * found.eigenvalue[0]).all()


def test_a_finding_leads_with_the_interval():
    for found in (bs.eigenvalues(network()), bs.trace(network(), products=8)):
        (finding,) = findings_of([found])
        assert f"(95% interval {number(found.population_low.item())} to" in finding.headline
