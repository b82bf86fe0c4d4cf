import numpy as np
import pytest
import torch
from scipy.stats import norm

from basinscope.linalg.distribution import Distribution, exact_condition, exact_index
from basinscope.linalg.hutchinson import Sketch, block_traces, xtrace
from basinscope.linalg.quadrature import gauss_rules
from basinscope.linalg.symmetric import rounding
from basinscope.runtime.timing import Budget
from tests.linalg.matrices import HARD, Chosen, Dense, bulk, like_a_network


def distribution_of(matrix, probes, steps, **options):
    rules = gauss_rules(matrix, probes, steps, **options)
    return Distribution(rules, matrix.size, rounding(matrix))


def test_the_sketch_beats_plain_probes_on_a_decaying_spectrum():
    matrix = Dense(100 / np.arange(1, 301) ** 1.5)
    sketched = xtrace(matrix, 60)
    plain = xtrace(matrix, 60, memory=0)
    assert sketched.products == plain.products == 60
    assert sketched.se < plain.se / 5
    for estimate in (sketched, plain):
        assert abs(estimate.value - float(matrix.matrix.trace())) < 4 * estimate.se


def test_each_sample_is_that_of_a_sketch_without_its_probe():
    matrix = Dense(like_a_network(40)).matrix.numpy()
    probes = np.random.default_rng(1).choice([-1.0, 1.0], (40, 6))
    basis, triangle = np.linalg.qr(matrix @ probes)
    expected = []
    for index, probe in enumerate(probes.T):
        others = np.linalg.qr(matrix @ np.delete(probes, index, axis=1)).Q
        rest = probe - others @ (others.T @ probe)
        expected.append(np.trace(others.T @ matrix @ others) + rest @ matrix @ rest)
    sketch = Sketch(triangle, basis.T @ probes, basis.T @ matrix @ basis)
    np.testing.assert_allclose(sketch.samples, expected, rtol=1e-9)


@pytest.mark.parametrize(("products", "vectors"), [(25, 100), (40, 20)])
def test_the_standard_error_is_the_spread_over_seeds(products, vectors):
    """On this spectrum the samples are correlated, and their spread alone is too small."""
    matrix = Dense(0.7 ** np.arange(100))
    found = [xtrace(matrix, products, memory=800 * vectors, seed=seed) for seed in range(150)]
    errors = np.array([each.value for each in found]) - float(matrix.matrix.trace())
    stated = np.sqrt(np.mean([each.se**2 for each in found]))
    assert 0.85 < stated / np.sqrt(np.mean(errors**2)) < 1.4
    assert abs(errors.mean()) < 3 * stated / np.sqrt(len(found))
    assert {each.products for each in found} == {products}


def test_small_and_low_rank_traces_are_exact():
    assert xtrace(Dense([1, 2, -4]), 10).value == pytest.approx(-1)
    assert xtrace(Dense([5, -2, *[0] * 98]), 20).value == pytest.approx(3)
    assert xtrace(Chosen(np.zeros(100)), 20).value == 0


@pytest.mark.parametrize("products", [40, 100])
def test_block_traces(products):
    matrix = Dense(like_a_network(100))
    diagonal = matrix.matrix.diagonal().numpy()
    expected = [diagonal[:30].sum(), diagonal[30:].sum(), diagonal.sum()]
    estimate = block_traces(matrix, [[slice(30)], [slice(30, 50), slice(50, 100)]], products)
    assert (np.abs(estimate.value - expected) <= 4 * estimate.se + 1e-9).all()
    assert estimate.products == products


def test_a_spent_budget_ends_the_estimators_early():
    matrix, spent = Chosen(bulk(500)), Budget(0, torch.device("cpu"))
    assert block_traces(matrix, [], 100, budget=spent).products == 2
    assert xtrace(matrix, 100, budget=spent).products == 4
    assert [len(rule.nodes) for rule in gauss_rules(matrix, 3, 50, budget=spent)] == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_three_vectors_give_the_density_of_a_whole_basis(dtype):
    matrix = Chosen(like_a_network(), dtype)
    lean = distribution_of(matrix, 3, 40, memory=matrix.bytes(3))
    assert matrix.largest_block == 1
    whole = distribution_of(matrix, 3, 40)
    grid, width = np.linspace(-5, 105, 200), whole.resolution()
    np.testing.assert_allclose(
        lean.density(grid, width)[0], whole.density(grid, width)[0], rtol=0.01, atol=1e-5
    )


@pytest.mark.parametrize("steps", [3, 10, 30])
def test_quadrature_bounds_hold_for_the_probes_own_measure(steps):
    matrix = Chosen(like_a_network(200))
    (rule,) = gauss_rules(matrix, 1, steps)
    (exact,) = gauss_rules(matrix, 1, 200)
    np.testing.assert_allclose(exact.nodes, matrix.spectrum[::-1], atol=1e-9)
    for level in [-200, -1.1, -0.051, 0, 0.5, 7, 200, *rule.nodes[:2]]:
        low, high = rule.mass_below(level)
        assert low - 1e-9 <= exact.weights[exact.nodes < level].sum() <= high + 1e-9


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", HARD)
def test_hard_spectra_lie_within_the_bounds(name, dtype):
    matrix = Chosen(HARD[name], dtype)
    seen = distribution_of(matrix, 4, 30)
    index, condition = seen.index(1e-6), seen.condition(1e-6)
    assert index.low <= exact_index(matrix.spectrum) <= index.high
    assert condition.low * (1 - 1e-5) <= exact_condition(matrix.spectrum) <= condition.high
    width = seen.resolution()
    grid = np.linspace(matrix.spectrum[-1], matrix.spectrum[0], 50)
    density, se, *_ = seen.density(grid, width)
    expected = norm.pdf(grid[:, None], matrix.spectrum, width).mean(axis=1)
    assert (np.abs(density - expected) <= 6 * se + 2e-3 * expected.max()).all()


def test_bounds_are_tight_when_the_spectrum_keeps_away_from_zero():
    matrix = Chosen([*np.linspace(-3, -1, 500), *np.linspace(1, 4, 1500)])
    seen = distribution_of(matrix, 8, 60)
    index, condition = seen.index(1e-6), seen.condition(1e-6)
    assert 0.22 < index.low <= 0.25 <= index.high < 0.28
    assert condition.low <= exact_condition(matrix.spectrum) <= condition.high < 1.2 * condition.low
    assert index.value == pytest.approx(0.25, abs=0.01)
    assert condition.value == pytest.approx(exact_condition(matrix.spectrum), rel=0.05)


def test_exact_condition_picks_an_eigenvalue_and_knows_zero():
    assert exact_condition(np.arange(1.0, 16)) == 15 / 2
    assert exact_condition(np.array([1, 1e-7, -1e-7])) == np.inf
    assert exact_index(np.array([1, -1e-7, -1e-5, 0])) == 0.25
