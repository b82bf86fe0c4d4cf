"""The rules that turn numbers into verdicts."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

SAME, DIFFERENT, UNDECIDED = "same", "different", "undecided"
DESCENDING, SADDLE, FLAT = "still descending", "saddle", "flat"
MINIMUM = "minimum, within tolerance"

SAME_BASIN, SAME_AFTER_ALIGNMENT = "same basin", "same after alignment"
JOINED, NO_PATH = "joined by a curve", "no path found"
# From the closest relation to the most distant. A set of checkpoints gets its worst pair's.
RELATIONS = (SAME_BASIN, SAME_AFTER_ALIGNMENT, JOINED, UNDECIDED, NO_PATH)

SADDLE_RATIO = 0.01
FLAT_RATIO = 1e-6


@dataclass(frozen=True)
class Barrier:
    """A path's barrier and its verdict, on the held-out data if there was some."""

    verdict: str
    value: float
    se: float
    low: float
    high: float
    threshold: float
    held_out: bool
    ends: tuple[float, ...]  # The losses there.


def judge_path(path: xr.Dataset, threshold: float | None = None) -> Barrier:
    """Same if the whole 95% interval lies below the threshold, different if it lies above."""
    prefix = "held_out_" if "held_out_barrier" in path else ""
    value, se, low, high = (
        float(path.get(f"{prefix}barrier{part}", np.nan)) for part in ("", "_se", "_low", "_high")
    )
    loss = path[f"{prefix}loss"]
    ends = loss.reindex({loss.dims[0]: [0, 1]}).values
    if threshold is None:
        # A stored path that has none was judged by this rule when it was measured.
        threshold = float(path.get("default_threshold", max(0.02, 0.05 * abs(ends.mean()))))
    if (
        not np.isfinite(ends).all()
        or int(path["evaluated"].sum() if "evaluated" in path else loss.size) < 3
    ):
        verdict = UNDECIDED
    elif not np.isfinite(value) or low > threshold:  # The first: it diverges on the way.
        verdict = DIFFERENT
    else:
        verdict = SAME if high <= threshold else UNDECIDED
    return Barrier(verdict, value, se, low, high, threshold, bool(prefix), tuple(ends.tolist()))
