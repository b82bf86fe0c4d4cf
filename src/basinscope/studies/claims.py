"""From numbers to verdicts: an interval over seeds is held against a threshold."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

__all__ = ["Claim", "above", "below", "over_seeds", "within"]

Verdict = Literal["reproduced", "contradicted", "undecided"]


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if math.isnan(self.low) or self.low == self.high:
            return f"{self.value:.3g}"
        return f"{self.value:.3g} [{self.low:.3g}, {self.high:.3g}]"


def exactly(value: float) -> Estimate:
    """A number that no seed affects."""
    return Estimate(float(value), float(value), float(value))


def over_seeds(values: ArrayLike) -> Estimate:
    """The mean of one value a seed, with Student's 95% interval.

    One seed gives no interval. Nor does a seed that diverged: dropping it would flatter the rest.

    Parameters
    ----------
    values
        One number for each seed.

    Returns
    -------
    Estimate
        `value`, `low` and `high`. The ends are NaN where there is no interval.

    Examples
    --------
    >>> from basinscope.studies.claims import over_seeds
    >>> print(over_seeds([1.9, 2.0, 2.1]))
    2 [1.75, 2.25]
    """
    sample = np.asarray(values, dtype=float).ravel()
    with np.errstate(invalid="ignore"):
        mean = float(sample.mean()) if sample.size else math.nan
    if sample.size < 2 or not np.isfinite(sample).all():
        return Estimate(mean, math.nan, math.nan)
    half = float(stats.t.ppf(0.975, sample.size - 1) * sample.std(ddof=1) / math.sqrt(sample.size))
    return Estimate(mean, mean - half, mean + half)


def ratio_over_seeds(values: ArrayLike) -> Estimate:
    """The geometric mean of one positive value a seed, with the interval taken on logarithms."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return Estimate(*np.exp(over_seeds(np.log(np.asarray(values, dtype=float)))).tolist())


@dataclasses.dataclass(frozen=True)
class Check:
    """One measured quantity, the rule it was held to, and the result."""

    what: str
    estimate: Estimate
    rule: str
    verdict: Verdict
    reason: str = ""

    def unless(self, condition: bool, reason: str) -> "Check":
        """Withhold the verdict if `condition` holds, as when the runs have not converged."""
        return dataclasses.replace(self, verdict="undecided", reason=reason) if condition else self

    def __str__(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.what}: {self.estimate}; the rule is {self.rule}: {self.verdict}{reason}."


def within(what: str, estimate: Estimate, low: float, high: float) -> Check:
    """Reproduced if the whole interval lies between `low` and `high`, contradicted if none does.

    Parameters
    ----------
    what
        The quantity in words, for the report.
    estimate
        Its value and interval, as from `over_seeds`.
    low, high
        The ends of the range in which the claim puts the quantity.

    Returns
    -------
    Check
        Its `verdict` is "reproduced", "contradicted", or otherwise "undecided".

    Examples
    --------
    >>> from basinscope.studies.claims import over_seeds, within
    >>> within("Norm", over_seeds([1.9, 2.0, 2.1]), 1.5, 2.5).verdict
    'reproduced'
    """
    return _check(what, estimate, low, high, f"between {low:g} and {high:g}")


def above(what: str, estimate: Estimate, threshold: float) -> Check:
    """Reproduced if the whole interval lies above `threshold`, contradicted if none of it does.

    Parameters
    ----------
    what, estimate
        The quantity in words, and its value and interval, as in `within`.
    threshold
        The value that the claim says it exceeds.

    Returns
    -------
    Check
        Its `verdict` is "reproduced", "contradicted", or otherwise "undecided".

    Examples
    --------
    >>> from basinscope.studies.claims import above, over_seeds
    >>> above("Norm", over_seeds([1.9, 2.0, 2.1]), 1.9).verdict
    'undecided'
    """
    return _check(what, estimate, threshold, math.inf, f"above {threshold:g}")


def below(what: str, estimate: Estimate, threshold: float) -> Check:
    """Reproduced if the whole interval lies below `threshold`, contradicted if none of it does.

    Parameters
    ----------
    what, estimate
        The quantity in words, and its value and interval, as in `within`.
    threshold
        The value that the claim says it stays under.

    Returns
    -------
    Check
        Its `verdict` is "reproduced", "contradicted", or otherwise "undecided".

    Examples
    --------
    >>> from basinscope.studies.claims import below, over_seeds
    >>> below("Norm", over_seeds([1.9, 2.0, 2.1]), 1).verdict
    'contradicted'
    """
    return _check(what, estimate, -math.inf, threshold, f"below {threshold:g}")


def _check(what: str, estimate: Estimate, low: float, high: float, rule: str) -> Check:
    if math.isnan(estimate.low) or math.isnan(estimate.high):
        return Check(what, estimate, rule, "undecided", "no interval: one seed, or no finite value")
    if (low < estimate.low or low == -math.inf) and (estimate.high < high or high == math.inf):
        return Check(what, estimate, rule, "reproduced")
    outside = estimate.high <= low or high <= estimate.low
    return Check(what, estimate, rule, "contradicted" if outside else "undecided")


@dataclasses.dataclass(frozen=True)
class Claim:
    """A statement that holds if all its checks do. The first check is its headline figure.

    Parameters
    ----------
    id
        A number for a paper's claim, or a letter for a question. The checks of experiments that use
        the same id are joined.
    statement
        The claim in one sentence.
    checks
        What `within`, `above` or `below` gave.
    note
        Anything that a reader needs to understand the checks.

    Examples
    --------
    >>> from basinscope.studies.claims import Claim, over_seeds, within
    >>> check = within("Norm", over_seeds([1.9, 2.0, 2.1]), 1.5, 2.5)
    >>> claim = Claim("1", "The norm is near 2.", [check])
    >>> Claim.from_summary(claim.summary()).verdict
    'reproduced'
    """

    id: str
    statement: str
    checks: Sequence[Check]
    note: str = ""

    @property
    def verdict(self) -> Verdict:
        """Contradicted if any check is, reproduced if all are, and otherwise undecided."""
        verdicts = {check.verdict for check in self.checks}
        if "contradicted" in verdicts:
            return "contradicted"
        return "reproduced" if verdicts == {"reproduced"} else "undecided"

    def summary(self) -> dict[str, Any]:
        """Write the claim as plain values.

        Returns
        -------
        dict
            Its entry in `summary.json`.
        """
        headline = self.checks[0].estimate if self.checks else exactly(math.nan)
        return {
            "id": self.id,
            "statement": self.statement,
            "verdict": self.verdict,
            **_figures(headline),
            "note": self.note,
            "checks": [
                {"what": check.what, **_figures(check.estimate), "rule": check.rule}
                | {"verdict": check.verdict, "reason": check.reason}
                for check in self.checks
            ],
        }

    @classmethod
    def from_summary(cls, entry: dict[str, Any]) -> "Claim":
        """Read a claim back.

        Parameters
        ----------
        entry
            What `summary` gave.

        Returns
        -------
        Claim
            With the same checks and verdict.
        """
        checks = []
        for check in entry["checks"]:
            estimate = Estimate(*np.array([check["value"], *check["interval"]], float).tolist())
            rule, verdict, reason = check["rule"], check["verdict"], check["reason"]
            checks.append(Check(check["what"], estimate, rule, verdict, reason))
        return cls(entry["id"], entry["statement"], checks, entry["note"])


def _figures(estimate: Estimate) -> dict[str, Any]:
    return {"value": estimate.value, "interval": [estimate.low, estimate.high]}


def merged(claims: Iterable[Claim]) -> list[Claim]:
    """One claim for each id, with the checks of every experiment that tested it."""
    by_id: dict[str, Claim] = {}
    for claim in claims:
        if first := by_id.get(claim.id):
            note = " ".join(dict.fromkeys(filter(None, [first.note, claim.note])))
            claim = Claim(claim.id, first.statement, [*first.checks, *claim.checks], note)
        by_id[claim.id] = claim
    return [by_id[name] for name in sorted(by_id)]
