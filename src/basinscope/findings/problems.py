"""A problem of a network: its kind, its modules, the evidence and the fix."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import xarray as xr

from basinscope.findings.finding import Finding
from basinscope.findings.words import listed

# The worst come first, and a cause before what it can lead to.
_PHRASES = {
    "not finite": "is not finite",
    "no gradient": "has layers that get no gradient",
    "unscaled inputs": "has unscaled inputs",
    "exploding signal": "has an exploding signal",
    "vanishing signal": "has a vanishing signal",
    "stuck branch": "has a stuck residual branch",
    "dead units": "has dead units",
    "saturated units": "has saturated units",
    "softmax twice": "applies softmax twice",
    "stale statistics": "has stale batch-norm statistics",
    "overfitting": "is overfitting",
}
_UNTRIED = "A problem's fix is its usual remedy, and was not tried unless the evidence says so."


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
    >>> bs.summary(bs.inspect(objective, dead, budget=1)).problems[0].where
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
            tried = TriedFix(**{k: math.nan if v is None else v for k, v in tried.items()})
        yield Problem(**fields, tried=tried)


def worst_first(problems: Iterable[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: list(_PHRASES).index(problem.kind))


def layers_in_words(names: Sequence[str], most: int = 2) -> str:
    """As in "layer 3", or "layers conv1, conv2 and 4 more"."""
    if not names:
        return "the model's own forward or its loss"
    return f"{'layers' if len(names) > 1 else 'layer'} {listed(names, most + 1)}"


def problem_finding(name: str, problem: Problem) -> Finding:
    first, _, rest = problem.evidence.partition(". ")
    headline = f"{name} {_PHRASES[problem.kind]}: {first[0].lower()}{first[1:].rstrip('.')}."
    if any(name not in problem.evidence for name in problem.where):
        rest = f"{rest} It concerns {layers_in_words(problem.where, 12)}.".strip()
    return Finding(problem.kind.capitalize(), headline, rest, "warning", problem.fix, (_UNTRIED,))


def no_problem_finding(name: str, signals: xr.Dataset) -> Finding:
    detail = (
        f"The checks followed {signals.sizes['layer']} layers on {signals.attrs['examples']:,} "
        "examples, forward and backward."
    )
    return Finding("Problems", f"No problem was found in {name}.", detail)
