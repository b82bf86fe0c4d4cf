"""The verdict rules on made-up numbers whose answer is plain."""

import numpy as np
import pytest
import xarray as xr

from basinscope.studies.optimizers import batchnorm, minima, runge_kutta, separating
from basinscope.studies.optimizers.comparing import barrier_check, if_converged
from basinscope.studies.optimizers.generalisation import rank_correlation
from basinscope.studies.optimizers.settings import Rules
from basinscope.studies.optimizers.study import SMOKE

JITTER = xr.DataArray([0.99, 1.0, 1.01], dims="seed")
ALPHA = xr.DataArray(np.linspace(0, 1, 13), {"alpha": np.linspace(0, 1, 13)})


def by_optimizer(*values):
    return xr.DataArray(list(values), {"optimizer": ["sgd", "rmsprop", "adam"]}) * JITTER


def lines(*barriers, ends):
    barrier = xr.DataArray(list(barriers), dims="pair") * JITTER
    return xr.Dataset({"barrier": barrier, "loss": ends + 4 * ALPHA * (1 - ALPHA) * barrier})


@pytest.mark.parametrize(
    ("barriers", "ends", "verdict"),
    [
        ((1.0, 0.05), 0.01, "reproduced"),
        ((1.0, 0.05), 2.0, "contradicted"),
        ((1.0, 0.0), 0.01, "contradicted"),
        ((1.0, 0.02), 0.01, "undecided"),
        ((1.0, np.nan), 0.01, "undecided"),
    ],
)
def test_every_pair_needs_a_barrier(barriers, ends, verdict):
    assert barrier_check("", lines(*barriers, ends=ends), Rules()).verdict == verdict


def test_one_unconverged_run_withholds_the_verdict():
    check = barrier_check("", lines(1.0, ends=0.0), Rules())
    assert if_converged([check], xr.DataArray([True, True])) == [check]
    (withheld,) = if_converged([check], xr.DataArray([True, True]), xr.DataArray([False]))
    assert (withheld.verdict, withheld.reason) == ("undecided", "1 of 3 runs did not converge")


@pytest.mark.parametrize(
    ("train", "test", "verdict"),
    [
        ((0.05, 0.01, 0.02), (0.11, 0.10, 0.12), "reproduced"),
        ((0.05, 0.09, 0.02), (0.11, 0.10, 0.12), "contradicted"),
        ((0.05, 0.01, 0.02), (0.11, 0.10, 0.20), "contradicted"),
    ],
)
def test_accuracy_rule(train, test, verdict):
    ends = xr.Dataset({"train_error": by_optimizer(*train), "test_error": by_optimizer(*test)})
    assert minima.accuracy_claim("", ends, Rules()).verdict == verdict


def test_a_tie_in_training_accuracy_counts_against_the_claim_despite_rounding():
    error = by_optimizer(0, 0, 0) * 0 + 0.03
    error.loc[{"optimizer": "sgd"}] += np.array([1e-9, 0, -2e-9])
    claim = minima.accuracy_claim(
        "", xr.Dataset({"train_error": error, "test_error": error}), Rules()
    )
    assert (claim.checks[0].verdict, str(claim.checks[0].estimate)) == ("contradicted", "0")


@pytest.mark.parametrize(
    ("sgd", "adam", "verdict"), [(0.2, 0.1, "reproduced"), (0.1, 0.2, "contradicted")]
)
def test_with_dropout_sgd_must_fit_less_than_adam(sgd, adam, verdict):
    error = by_optimizer(sgd, 0, adam).drop_sel(optimizer="rmsprop")
    loss = error.expand_dims(epoch=[1, 2])
    ends = xr.Dataset({"train_error": error, "train_loss": error, "test_error": 0 * error})
    outcome = separating.conclude_dropout(SMOKE, {"ends": ends.assign(loss=loss)})
    assert outcome.claims[0].verdict == verdict


@pytest.mark.parametrize(("ratio", "verdict"), [(0.5, "reproduced"), (2.0, "contradicted")])
def test_with_dropout_heun_must_end_below_sgd(ratio, verdict):
    loss = xr.DataArray([[0.4, 0.5, 0.6]], {"base": ["sgd"], "seed": [1, 2, 3]})
    curve = loss.expand_dims(epoch=[1, 2])
    plain = xr.Dataset({"train_loss": loss, "test_error": loss, "loss": curve})
    found = {"plain": plain, "augmented": ratio * plain.expand_dims(tableau=["heun"])}
    (claim,) = separating.conclude_heun(SMOKE, found).claims
    assert (claim.id, claim.verdict) == ("8s", verdict)
    assert claim.checks[0].estimate.value == pytest.approx(ratio)


@pytest.mark.parametrize(
    ("usual", "bad", "verdict"),
    [(0.1, 0.9, "reproduced"), (0.1, 0.5, "contradicted"), (0.9, 0.9, "undecided")],
)
def test_at_full_width_only_the_bad_start_may_stay_on_the_plateau(usual, bad, verdict):
    axes = {"batchnorm": ["without"], "start": ["usual", "N(-1, 1)"]}
    error = xr.DataArray([[usual, bad]], axes) * JITTER
    ends = xr.Dataset(dict.fromkeys(("train_error", "train_loss", "test_error"), error))
    found = {"ends": ends.assign(loss=error.expand_dims(epoch=[1, 2]))}
    (claim,) = separating.conclude_full_width(SMOKE, found).claims
    assert (claim.id, claim.verdict) == ("7s", verdict)
    assert claim.checks[0].estimate.value == pytest.approx(1 - bad)


def test_width_rule():
    assert minima.width_claim("", by_optimizer(1, 2, 4)).verdict == "reproduced"
    assert minima.width_claim("", by_optimizer(4, 2, 1)).verdict == "contradicted"
    by_seed = by_optimizer(1, 1.01, 1.1) * xr.DataArray([1, 3, 9], dims="seed")
    verdicts = [check.verdict for check in minima.width_claim("", by_seed).checks]
    assert verdicts == ["reproduced", "contradicted"]


def test_a_barriers_shape_ignores_its_height_and_its_chord():
    tent = batchnorm.shape_of(xr.Dataset({"loss": 7 * (0.5 - abs(ALPHA - 0.5)) + 3 * ALPHA}))
    assert (float(tent.breadth), float(tent.bumpiness)) == pytest.approx((0.5, 1))
    humps = batchnorm.shape_of(xr.Dataset({"loss": abs(np.sin(2 * np.pi * ALPHA))}))
    assert humps.bumpiness > 2


def test_rank_correlation_is_taken_within_each_seed():
    first = xr.DataArray([[1, 2, 3], [1, 2, 3]], dims=("seed", "arm"))
    second = xr.DataArray([[1, 10, 1000], [3, 2, 1]], dims=("seed", "arm"))
    assert rank_correlation(first, second.T).values == pytest.approx([1, -1])


def test_equal_time_stops_the_slower_variant_early_and_validation_picks_the_rate():
    mark = xr.DataArray(np.linspace(0, 1, 11), {"mark": np.linspace(0, 1, 11)})
    rate = xr.DataArray([0.1, 0.2, np.nan], {"rate": [0.1, 0.2, 0.4]})
    seconds = xr.DataArray([1.0, 4.0], {"variant": ["plain", "update"]})
    curves = xr.Dataset({"validation_loss": 2 - rate * mark, "test_loss": 2 + rate * mark})
    curves = curves.assign(seconds=seconds * mark + 0 * rate, angle=mark, probe_length=1 + mark)
    result = runge_kutta.compared(xr.broadcast(curves)[0])
    assert (result.rate == 0.2).all()
    assert result.test_loss.sel(budget="gradients").values == pytest.approx([2.2, 2.2])
    assert result.test_loss.sel(budget="time").values == pytest.approx([2.2, 2.05])
