"""A problem of a network: its kind, its modules, the evidence and the fix."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xarray as xr

from basinscope.findings.words import listed, number


@dataclass(frozen=True)
class TriedFix:
    """What a fix gained on examples that played no part in making it.

    Parameters
    ----------
    change
        What was changed, in words.
    gain
        How much lower the loss is with the change than without it.
    low, high
        The gain's 95% interval. It is NaN if the data gives only one loss.

    Examples
    --------
    >>> bs.TriedFix("smaller weights in layer 3", gain=0.4, low=0.3, high=0.5).low > 0
    True
    """

    change: str
    gain: float
    low: float
    high: float


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a network, with the evidence and the fix.

    Parameters
    ----------
    kind
        Its name, such as "dead units".
    where
        The names of the modules, the most affected first. None are named if all are meant.
    evidence
        What was seen.
    fix
        What to do about it.
    tried
        What the fix gained, or None if it was not tried.

    Examples
    --------
    >>> dead = first | {"1.bias": first["1.bias"] - 100}
    >>> bs.summary(bs.inspect(objective, dead, stages=["problems"])).problems[0].where
    ['1']
    """

    kind: str
    where: list[str]
    evidence: str
    fix: str
    tried: TriedFix | None = None


def problems_of(result: xr.Dataset | xr.DataTree) -> Iterator[Problem]:
    for fields in json.loads(result.attrs.get("problems", "[]")):
        if tried := fields.pop("tried", None):
            # JSON has no NaN.
            change, *numbers = (tried[key] for key in ("change", "gain", "low", "high"))
            tried = TriedFix(change, *(math.nan if each is None else each for each in numbers))
        yield Problem(**fields, tried=tried)


def layers_in_words(names: Sequence[str], most: int = 2) -> str:
    """As in "layer 3", or "layers conv1, conv2 and 4 more"."""
    if not names:
        return "the model's own forward or its loss"
    return f"{'layers' if len(names) > 1 else 'layer'} {listed(names, most + 1)}"


def trial_in_words(tried: TriedFix | None) -> str:
    if tried is None:
        return "The fix is the usual remedy, and was not tried."
    said = f"This fix was tried: {tried.change}."
    interval = f"95% interval {number(tried.low)} to {number(tried.high)}"
    if not math.isfinite(tried.gain):
        return f"{said} A run diverged, so there is no gain to give."
    if math.isnan(tried.low):
        return f"{said} Its gain in loss is {number(tried.gain)}, with no interval."
    if tried.low > 0:
        return f"{said} It lowers the loss by {number(tried.gain)} ({interval})."
    return f"{said} It was not shown to help: its gain is {number(tried.gain)} ({interval})."
