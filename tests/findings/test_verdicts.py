"""The verdict rules at their edges, and the words that follow."""

import numpy as np
import pytest
import xarray as xr

import basinscope as bs
from basinscope.findings.overview import findings_of
from basinscope.findings.verdicts import Stationarity, judge_path
from tests.cases import CASES


def path(low, high, ends=0.1, middle=0.2):
    barrier = {"barrier": (low + high) / 2, "barrier_low": low, "barrier_high": high}
    return xr.Dataset({"loss": ("alpha", [ends, middle, ends]), **barrier}, {"alpha": [0, 0.5, 1]})


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        (path(0, 0.019), "same"),
        (path(0.019, 0.021), "undecided"),
        (path(0.021, 0.03), "different"),
        (path(0.021, 0.099, ends=2), "same"),
        (path(0.101, 0.2, ends=2), "different"),
        (path(np.nan, np.nan, middle=np.nan), "different"),
        (path(np.nan, np.nan, ends=np.nan), "undecided"),
        (path(0, 0).isel(alpha=[0, 2]), "undecided"),
    ],
)
def test_basin_rule(line, verdict):
    assert judge_path(line).verdict == verdict


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "minimum, within tolerance"),
        ({"drop": 0.03, "smallest": -5}, "still descending"),
        ({"smallest": -0.11}, "saddle"),
        ({"smallest": -0.11, "smallest_elsewhere": 0.01}, "undecided"),
        ({"smallest_error": 0.2}, "undecided"),
        ({"largest": 1e-9, "smallest": -1e-9}, "flat"),
    ],
)
def test_point_rule(change, verdict):
    usual = {"loss": 0.1, "drop": 0.01, "largest": 10, "smallest": -0.007, "smallest_error": 0.01}
    assert Stationarity(**usual | change, threshold=0.02).verdict == verdict


@pytest.mark.parametrize(("mode", "advises"), [("keep", False), ("batch", True)])
def test_a_rate_is_advised_only_from_batch_statistics(mode, advises):
    result = bs.eigenvalues(CASES["batchnorm_cnn"]().objective(batchnorm=mode))
    (finding,) = findings_of([result])
    assert (f"rate of {2 / float(result.eigenvalue[0]):.3g}" in finding.detail) == advises
