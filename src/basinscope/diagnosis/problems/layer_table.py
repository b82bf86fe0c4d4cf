"""Readings of the table of signals by layer that several checks share."""

import numpy as np
import xarray as xr

from basinscope.findings.words import percent

_VANISHED = 1e-3


def is_at_chance(signals: xr.Dataset) -> bool:
    """Whether the loss is about as low when each output meets another example's target."""
    loss, shuffled = float(signals["loss"]), float(signals["shuffled_loss"])
    return shuffled - loss < 0.05 * abs(loss)


def lost_spread(signals: xr.Dataset) -> float:
    """The spread below which a signal is lost. Large inputs may shrink to the usual size first."""
    return _VANISHED * min(float(signals["input_spread"][0]), 1)


def layer_names(signals: xr.Dataset, chosen: np.ndarray) -> list[str]:
    return [str(name) for name in signals["layer"].values[chosen]]


def blocked_layers(signals: xr.Dataset, variable: str, limit: float) -> tuple[list[str], str]:
    """The layers with a share of at least `limit`, the highest first, and that share."""
    if not signals.sizes["layer"]:
        return [], ""
    # Past the point where the signal is lost, every unit is constant, and that is not its fault.
    is_reached = ~(signals["input_spread"].values < lost_spread(signals))
    # The last layer's units are off or saturated wherever a prediction is confident.
    is_reached[-1] &= is_at_chance(signals)
    shares = np.where(is_reached, np.nan_to_num(signals[variable].values), 0)
    order = np.argsort(-shares, kind="stable")
    return layer_names(signals, order[shares[order] >= limit]), percent(shares.max())


def steepest(signals: xr.Dataset, sizes: np.ndarray) -> list[str]:
    """The layers across which `sizes` rises by at least half as many decades as across any."""
    rises = np.nan_to_num(np.diff(np.log(sizes.clip(1e-300, 1e300))))
    return layer_names(signals, np.flatnonzero(rises >= rises.max() / 2))
