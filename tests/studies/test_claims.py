import math

import numpy as np
import pytest

from basinscope.studies.claims import (
    Claim,
    Estimate,
    above,
    below,
    exactly,
    merged,
    over_seeds,
    ratio_over_seeds,
    within,
)

YES, NO, OPEN = (above("x", Estimate(1, 0.5, 1.5), threshold) for threshold in (0, 2, 1))


def test_intervals_from_three_seeds_cover_the_truth_95_times_in_100():
    samples = np.random.default_rng(0).normal(2, 3, (2000, 3))
    covered = [low < 2 < high for _, low, high in map(over_seeds, samples)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


def test_a_ratio_and_its_inverse_agree():
    ratio, inverse = ratio_over_seeds([1, 4, 16]), ratio_over_seeds([1, 1 / 4, 1 / 16])
    assert (ratio.value, ratio.low) == pytest.approx((4, 1 / inverse.high))


def test_the_whole_interval_decides():
    assert (YES.verdict, NO.verdict, OPEN.verdict) == ("reproduced", "contradicted", "undecided")
    estimate = Estimate(1, 0.5, 1.5)
    assert below("x", estimate, 2).verdict == "reproduced"
    assert within("x", estimate, 0, 2).verdict == "reproduced"
    assert within("x", estimate, 0.9, 1.1).verdict == "undecided"
    assert within("x", estimate, 2, 3).verdict == "contradicted"
    assert above("x", exactly(1), 1).verdict == "contradicted"
    assert above("x", exactly(math.inf), 1).verdict == "reproduced"
    assert below("x", exactly(-math.inf), 1).verdict == "reproduced"


@pytest.mark.parametrize("values", [[], [5], [5, 5, math.nan], [5, 5, math.inf]])
def test_too_few_seeds_or_one_that_diverged_decide_nothing(values):
    assert above("x", over_seeds(values), 0).verdict == "undecided"


def test_a_claim_holds_only_if_all_its_checks_do():
    def verdict(*checks):
        (claim,) = merged(Claim("1", "It holds.", [check]) for check in checks)
        return claim.verdict

    assert verdict(YES, YES) == "reproduced"
    assert verdict(YES, OPEN) == "undecided"
    assert verdict(YES, OPEN, NO) == "contradicted"
    assert verdict(YES, NO.unless(True, "not converged")) == "undecided"
    assert Claim("1", "It holds.", []).verdict == "undecided"
