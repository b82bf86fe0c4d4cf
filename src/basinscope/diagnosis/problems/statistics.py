"""Batch-norm statistics that no longer fit the weights or the data."""

import xarray as xr
from torch import Tensor

from basinscope.diagnosis.problems.observed_pass import owner
from basinscope.findings.problems import Problem, layers_in_words
from basinscope.findings.words import number, with_error
from basinscope.objective.landscape import Landscape
from basinscope.objective.threshold import default_threshold
from basinscope.training.parts import Parts
from basinscope.training.trials import Candidate, Trials
from basinscope.weights.points import Point

# Running averages always lag a little, so the usual threshold is too keen.
_THRESHOLDS = 4


def stale_statistics(landscape: Landscape, point: Point, signals: xr.Dataset) -> Problem | None:
    """Estimate the statistics again on some examples, and see what that gains on others."""
    layers = [owner(name) for name in point if name.endswith(".running_var")]
    if not (landscape.has_batchnorm and layers) or _is_untrained(point, signals):
        return None
    stored = landscape.variant(batchnorm="keep", held_out=False)
    parts = Parts.dealt(stored, stored.examples // 2, choosing=False)
    fresh = parts.fit.with_statistics(point)
    tried = Trials(parts, point).confirm(Candidate("fresh statistics", fresh))
    before, after, gain = tried.before, tried.after, tried.gain
    if gain.low <= 0:
        return None
    if not gain.value > _THRESHOLDS * default_threshold(
        stored, fresh, after.loss, parts.confirm.examples
    ):
        return None
    distances = {layer: _distance(point, fresh, layer) for layer in layers}
    ranked = sorted(layers, key=distances.__getitem__, reverse=True)
    where = [layer for layer in ranked if distances[layer] >= distances[ranked[0]] / 4]
    shown_on = "other examples" if parts.held_apart else "the same examples"
    return Problem(
        "stale statistics",
        where,
        f"Estimating them again lowers the loss from {number(before.loss)} to "
        f"{number(after.loss)}. That was tried: it gains {with_error(gain.value, gain.se)} on "
        f"{shown_on}. They are furthest off in {layers_in_words(where[:1])}.",
        "Estimate them again before you evaluate: torch.optim.swa_utils.update_bn(loader, model).",
    )


def _is_untrained(point: Point, signals: xr.Dataset) -> bool:
    """A new network has no statistics yet, and predicts nothing with or without them."""
    is_new = not any(each.any() for name, each in point.items() if name.endswith(".running_mean"))
    return is_new and not float(signals["loss"]) < 0.8 * float(signals["shuffled_loss"])


def _distance(stored: Point, fresh: Point, layer: str) -> float:
    """The shift of the means in standard deviations, and the log of their ratio, squared."""

    def moments(point: Point) -> tuple[Tensor, Tensor]:
        return point[f"{layer}.running_mean"], point[f"{layer}.running_var"].clamp(min=0) + 1e-5

    (mean, variance), (true_mean, true_variance) = moments(stored), moments(fresh)
    shift = (mean - true_mean).square() / true_variance
    return float((shift + (variance / true_variance).log().square() / 4).mean())
