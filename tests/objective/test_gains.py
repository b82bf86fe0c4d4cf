"""The interval of a gain, against SciPy and distributions whose mean is known."""

import numpy as np
import pytest
from scipy import stats

from basinscope.objective.gains import Paired, gain, mean_gain
from basinscope.objective.measurement import Measurement


def falling_by(falls):
    shares = np.full(len(falls), 1 / len(falls))
    return Paired(Measurement.of(falls + 2, shares), Measurement.of(0 * falls + 2, shares))


def test_without_skew_the_interval_over_tasks_is_that_of_welch():
    a, b = np.random.default_rng(0).normal(size=(2, 15))
    a, b = 5 * np.r_[a[:4], -a[:4]], 1 + np.r_[b, -b]
    found = mean_gain([falling_by(a), falling_by(b)], [1, 3])
    expected = stats.ttest_ind(a / 2, -3 * b / 2, equal_var=False).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_interval_holds_where_a_few_examples_carry_the_gain(sign):
    """The fourth power of a normal variable has the mean 3."""
    held = []
    for falls in sign * np.random.default_rng(1).standard_normal((400, 64)) ** 4:
        found = gain(*falling_by(falls))
        error = abs(found.value - 3 * sign)
        held.append([found.low <= 3 * sign <= found.high, error <= 2 * found.se])
    skewed, plain = np.mean(held, axis=0)
    assert plain < 0.87 and 0.9 < skewed < 0.99


def test_a_gain_that_few_examples_carry_allows_for_rare_losses():
    """As when weights are scaled up: most examples gain a little, and one in 100 loses much."""
    random = np.random.default_rng(2)
    before = random.lognormal(0, 2.5, (400, 128))
    after = before / 2 + 1000 * (random.random(before.shape) < 0.01)
    shares, truth = np.full(128, 1 / 128), np.exp(2.5**2 / 2) / 2 - 10
    pairs = zip(before, after, strict=True)
    found = [gain(*(Measurement.of(side, shares) for side in pair)) for pair in pairs]
    too_high = [[each.low > truth, each.value - 2 * each.se > truth] for each in found]
    ours, plain = np.mean(too_high, axis=0)
    assert ours < 0.08 and plain > 0.15


def test_one_batch_or_a_loss_that_is_not_finite_gives_no_interval():
    for falls, value in (([1.0], 1), ([1.0, -np.inf], -np.inf)):
        with np.errstate(invalid="ignore"):
            before, _ = falling_by(np.array(falls))
        found = gain(before, Measurement.of(np.full(len(falls), 2.0), before.shares))
        assert found.value == value and np.isnan([found.low, found.high]).all()
