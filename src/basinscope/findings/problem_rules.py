"""The rules that name a problem from the signals by layer, the branches and the losses."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from basinscope.findings.problems import Problem, layers_in_words
from basinscope.findings.words import number, percent, with_error

LEAST_EXAMPLES = 16  # On fewer, a unit may be off, or a held-out loss high, by chance.
DEAD_SHARE = 0.8
SATURATED_SHARE = 0.75
LARGE_INPUT, SMALL_INPUT, UNEVEN_INPUTS = 20.0, 0.01, 100.0
LARGE_OUTPUT, FORWARD_GROWTH, BACKWARD_GROWTH = 20.0, 20.0, 1e3
VANISHED = 1e-3
ACCURACY_GAP, LOSS_GAP = 0.15, 0.1


def is_at_chance(signals: xr.Dataset) -> bool:
    """Whether the loss is about as low when each output meets another example's target."""
    loss, shuffled = float(signals["loss"]), float(signals["shuffled_loss"])
    return shuffled - loss < 0.05 * abs(loss)


def signal_problems(signals: xr.Dataset) -> Iterator[Problem]:
    if not signals.sizes["layer"]:
        return
    # Past the point where the signal is lost, every unit is constant, and that is not its fault.
    is_reached = ~(signals["input_spread"].values < _vanished(signals))
    # The last layer's units are off or saturated wherever a prediction is confident.
    is_reached[-1] &= is_at_chance(signals)
    reached = signals.isel(layer=is_reached)
    blocked = list(filter(None, [_dead(reached), _saturated(reached)]))
    yield from blocked
    yield from filter(None, [_unscaled(signals), _exploding(signals) or _exploding_back(signals)])
    if not blocked and (vanishing := _vanishing(signals)):
        yield vanishing


def _vanished(signals: xr.Dataset) -> float:
    """The spread below which a signal is lost. Large inputs may shrink to the usual size first."""
    return VANISHED * min(float(signals["input_spread"][0]), 1)


def _names(signals: xr.Dataset, chosen: np.ndarray) -> list[str]:
    return [str(name) for name in signals["layer"].values[chosen]]


def _above(signals: xr.Dataset, variable: str, limit: float) -> tuple[list[str], str]:
    """The layers with a share of at least `limit`, the highest first, and that share."""
    shares = np.nan_to_num(signals[variable].values)
    order = np.argsort(-shares, kind="stable")
    return _names(signals, order[shares[order] >= limit]), percent(shares.max(initial=0))


def _dead(signals: xr.Dataset) -> Problem | None:
    where, share = _above(signals, "dead", DEAD_SHARE)
    if not where:
        return None
    return Problem(
        "dead units",
        where,
        f"In layer {where[0]}, {share} of the units are off on all "
        f"{signals.attrs['examples']:,} examples tried. They pass no gradient, so they stay off.",
        "Start again from before they died, with a lower learning rate or a warm-up. "
        "If they were off from the start, check the initial weights and biases.",
    )


def _saturated(signals: xr.Dataset) -> Problem | None:
    where, share = _above(signals, "saturated", SATURATED_SHARE)
    if not where:
        return None
    return Problem(
        "saturated units",
        where,
        f"In layer {where[0]}, {share} of the activations lie at a bound of their function. "
        "There they pass under 2% of the gradient.",
        "Start that layer with smaller weights, or normalise what it reads. "
        "If it saturated in training, lower the learning rate.",
    )


def _unscaled(signals: xr.Dataset) -> Problem | None:
    largest, median = signals["largest_feature"].values, signals["median_feature"].values
    # A norm after the layer, or weights to match, undo a scale that all features share.
    passed_on = ~signals["normalised"].values.astype(bool)
    large = (largest > LARGE_INPUT) & passed_on & (signals["output_size"].values > 3)
    small = (largest < SMALL_INPUT) & passed_on & (signals["output_spread"].values < SMALL_INPUT)
    uneven = (largest > LARGE_INPUT) & (largest > UNEVEN_INPUTS * median)
    if not (found := large | small | uneven).any():
        return None
    first, where = int(found.argmax()), _names(signals, found)
    return Problem(
        "unscaled inputs",
        where,
        f"Layer {where[0]} reads features of size up to {number(largest[first])}, where about 1 "
        f"is usual. Their median size is {number(median[first])}, as a root mean square."
        + _curvature_share(signals, where[:1]),
        "Scale each input feature to a mean of 0 and a standard deviation of 1, and train again.",
    )


def _steepest(signals: xr.Dataset, sizes: np.ndarray) -> list[str]:
    """The layers across which `sizes` rises by at least half as many decades as across any."""
    rises = np.nan_to_num(np.diff(np.log(sizes.clip(1e-300, 1e300))))
    return _names(signals, np.flatnonzero(rises >= rises.max() / 2))


def _exploding(signals: xr.Dataset) -> Problem | None:
    sizes = np.append(signals["input_size"].values, signals["output_size"].values[-1])
    slopes = signals["weight_slope"].dropna("layer").values
    # Large outputs can be right. They are not if the loss grows in proportion to them.
    too_large = slopes.size and slopes[-1] > 0.8 * abs(float(signals["loss"]))
    if not (too_large and sizes[-1] > max(LARGE_OUTPUT, FORWARD_GROWTH * sizes[0])):
        return None
    where = _steepest(signals, sizes)
    return Problem(
        "exploding signal",
        where,
        f"Activations grow from {number(sizes[0])} to {number(sizes[-1])}, most in "
        f"{layers_in_words(where, 1)}. The loss of {number(signals['loss'])} grows with their size."
        + _curvature_share(signals, where),
        "Start with smaller weights there, or add normalisation. "
        "If they grew in training, lower the learning rate and clip the gradient.",
    )


def _exploding_back(signals: xr.Dataset) -> Problem | None:
    known = signals.isel(layer=signals["gradient"].values > 0)
    gradient = known["gradient"].values
    # Targets in large units make the gradient grow too, but not for the size of the activations.
    both = gradient, gradient * known["output_spread"].values
    if len(gradient) < 2 or not all(each[0] > BACKWARD_GROWTH * each[-1] for each in both):
        return None
    where = _steepest(known, 1 / gradient)
    return Problem(
        "exploding signal",
        where,
        f"The gradient grows {number(gradient[0] / gradient[-1])} times on its way back to layer "
        f"{known['layer'].values[0]}. No one learning rate suits both ends."
        + _curvature_share(signals, where),
        "Add residual connections, or use fewer layers. In a recurrent layer, start with smaller "
        "weights and clip the gradient.",
    )


def _vanishing(signals: xr.Dataset) -> Problem | None:
    spread, gradient = signals["input_spread"].values, signals["gradient"].dropna("layer").values
    # A last layer that starts at zero still reads a signal, and a shortcut still predicts one.
    left = np.fmax(spread[-1], float(signals["prediction_spread"]))
    if not left < _vanished(signals):
        return None
    where = _steepest(signals, 1 / spread.clip(min=1e-7 * spread[0]))
    back = ""
    if len(gradient) > 1 and gradient[-1] > 0:
        back = f" The first layer gets {number(gradient[0] / gradient[-1])} of the last's gradient."
    return Problem(
        "vanishing signal",
        where,
        f"Differences between examples fade to {number(spread[-1] / spread[0])} of their size, "
        f"most in {layers_in_words(where, 1)}.{back}",
        "Start the weights at a scale that keeps the signal (He's for ReLU), or add residual "
        "connections or normalisation.",
    )


def _curvature_share(signals: xr.Dataset, where: list[str]) -> str:
    if not (total := float(abs(signals["trace"]).sum())):
        return ""
    share = float(abs(signals["trace"].sel(layer=where)).sum()) / total
    return f" Of the layers' curvature, {percent(share)} lies there." if share > 0.5 else ""


def stuck_problem(branches: xr.Dataset, stuck: list[str]) -> Problem:
    return Problem(
        "stuck branch",
        stuck,
        f"In {stuck[0]}, three or more layers in a row are near zero. Both the gradient and the "
        f"curvature vanish there, in {len(stuck)} of {branches.sizes['branch']} branches.",
        "Start all but one layer of each branch at the usual scale.",
    )


def overfitting(evaluation: xr.Dataset, shuffled_loss: float, threshold: float) -> Problem | None:
    """A gap to the held-out data that is beyond its error, and large for the task."""
    if (
        min(evaluation.attrs.get(key, 0) for key in ("examples", "held_out_examples"))
        < LEAST_EXAMPLES
    ):
        return None
    loss, held_out = float(evaluation["loss"]), float(evaluation["held_out_loss"])
    errors = float(evaluation["loss_se"]), float(evaluation["held_out_loss_se"])
    gap = held_out - loss - 2 * np.nan_to_num(np.hypot(*errors))
    if "accuracy" in evaluation:
        right, right_held_out = evaluation["accuracy"], evaluation["held_out_accuracy"]
        is_large = bool(right - right_held_out > ACCURACY_GAP)
        more = f" Accuracy falls from {percent(right)} to {percent(right_held_out)}."
    else:
        is_large, more = gap > LOSS_GAP * (shuffled_loss - loss), ""
    if not (is_large and gap > max(threshold, abs(loss) / 2)):
        return None
    return Problem(
        "overfitting",
        [],
        f"The loss is {number(loss)} on the data and {with_error(held_out, errors[1])} on "
        f"held-out data.{more}",
        "Use an earlier checkpoint, more data, augmentation or weight decay. "
        "First check that both sets are prepared alike.",
    )
