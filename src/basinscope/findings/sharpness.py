"""Which of several checkpoints is sharper, from paired differences on the same examples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from basinscope.findings.finding import Finding
from basinscope.findings.words import number, percent, population_in_words
from basinscope.linalg.sampling import t_factor

TIE = "tie"
_SAME_UP_TO = 0.02  # Rescaled copies agree far more closely than this, and other networks do not.
_SETTLING_ERRORS = 2.8  # A difference of so many standard errors is shown four times in five.
_CAVEAT = "No measure of sharpness predicts generalisation reliably; choose by the held-out loss."

Results = Mapping[str, xr.Dataset]


@dataclass(frozen=True)
class Difference:
    """One largest eigenvalue less another, with a 95% interval; of their logarithms if `ratio`."""

    value: float
    se: float
    reach: float  # Of the interval, for the choice of examples alone.
    low: float
    high: float
    ratio: bool

    @classmethod
    def between(cls, first: xr.Dataset, second: xr.Dataset) -> "Difference | None":
        """Both have each group's `deviation`. None if either has no interval."""
        pair = first, second
        if not all("deviation" in each and each["population"].notnull().all() for each in pair):
            return None
        raw, estimate, error = (
            np.array([float(each[name][0]) for each in pair])
            for name in ("eigenvalue", "population", "residual")
        )
        ratio = bool((estimate > 0).all() and (raw > 0).all())
        unit = raw if ratio else np.ones(2)
        if ratio:
            raw, estimate = np.log(raw), np.log(estimate)
        a, b = (each["deviation"].values / size for each, size in zip(pair, unit, strict=True))
        # Only running out of memory gives them different groups.
        se = float(np.linalg.norm(a - b if len(a) == len(b) else np.concatenate([a, b])))
        value = float(estimate[0] - estimate[1])
        reach = math.hypot(t_factor(min(len(a), len(b))) * se, raw[0] - raw[1] - value)
        # Lanczos approaches a largest eigenvalue from below.
        above, below = (float(each) for each in error / unit)
        return cls(value, se, reach, value - reach - below, value + reach + above, ratio)

    @property
    def is_nil(self) -> bool:
        return self.ratio and abs(self.value) + self.reach < _SAME_UP_TO

    def examples_to_settle(self, examples: int) -> int | None:
        """If the difference is as large as it seems. None if it is too small for that to help."""
        if not self.value or not self.se or self.is_nil:
            return None
        needed = examples * max(2, (_SETTLING_ERRORS * self.se / self.value) ** 2)
        return int(float(f"{needed:.2g}"))


class SharpnessRanking:
    """The sharpest checkpoint is named only if it beats every other at the 95% level.

    Having to beat all keeps the chance of a false call near 5% however many there are.
    """

    def __init__(self, plain: Results, scale_free: Results) -> None:
        self._plain, self._scale_free = plain, scale_free
        self.top, *others = sorted(plain, key=lambda name: -_estimate(plain[name]))
        found = {name: Difference.between(plain[self.top], plain[name]) for name in others}
        known = {name: each for name, each in found.items() if each is not None}
        self.rival, self.lead = others[0], None
        if len(known) == len(others):
            self.rival = min(known, key=lambda name: known[name].low)
            self.lead = known[self.rival]
        self._leads = self.lead is not None and self.lead.low > 0
        nil = (name for name in others if (free := self._free(name)) and free.is_nil)
        self.rescaled_from = next(nil, None) if self._leads else None
        self.sharper = self.top if self._leads and self.rescaled_from is None else TIE

    @property
    def examples_to_settle(self) -> int | None:
        if self.lead is None or self._leads:
            return None
        return self.lead.examples_to_settle(int(self._plain[self.top].attrs["examples"]))

    def finding(self) -> Finding:
        rival = self.rescaled_from or self.rival
        headline, advice = self._answer()
        parts = [advice, f"The largest eigenvalue is {_values(self._plain, self.top, rival)}."]
        if self._scale_free:
            values = _values(self._scale_free, self.top, rival)
            parts.append(f"The sharpness that ignores rescaling is {values}.")
        if self.lead is not None:
            parts.append("The ranges are 95% intervals.")
        return Finding("Sharpness", headline, " ".join(parts).strip(), caveats=[_CAVEAT])

    def _answer(self) -> tuple[str, str]:
        top, rival, lead = self.top, self.rival, self.lead
        if lead is None:
            notes = (each.attrs.get("population_note") for each in self._plain.values())
            return "Which is sharper is not known.", next(filter(None, notes), "")
        if self.rescaled_from is not None:
            return (
                f"The larger curvature of {top} is only a matter of scale.",
                f"With the size of the weights taken out, it is as sharp as {self.rescaled_from}.",
            )
        if not self._leads:
            needed = self.examples_to_settle
            return f"{top} and {rival} tie in sharpness{self._for_the_top}.", (
                f"About {needed:,} examples would settle it, if the gap is as large as it seems."
                if needed
                else "They are too close for more examples to matter."
            )
        than = rival if len(self._plain) == 2 else f"the other {len(self._plain) - 1}"
        headline = f"{top} is sharper than {than}"
        if lead.ratio:
            headline += f", by {_excess(lead.low)} or more"
        free = self._free(rival)
        if free is None:
            return f"{headline}.", "Whether that is more than rescaling was not measured."
        if free.low > 0:
            return f"{headline}.", "That holds with the size of the weights taken out, too."
        turned = f"{rival} is the sharper" if free.high < 0 else f"it ties with {rival}"
        return (
            f"{headline}, but that may be only rescaling.",
            f"With the size of the weights taken out, {turned}.",
        )

    @property
    def _for_the_top(self) -> str:
        return f", at the top of the {len(self._plain)}" if len(self._plain) > 2 else ""

    def _free(self, other: str) -> Difference | None:
        if not self._scale_free:
            return None
        return Difference.between(self._scale_free[self.top], self._scale_free[other])


def _estimate(result: xr.Dataset) -> float:
    raw = result["eigenvalue"]
    return float(result.get("population", raw).fillna(raw)[0])


def _excess(log_ratio: float) -> str:
    factor = math.exp(log_ratio)
    if factor >= 2:
        return f"a factor of {number(float(f'{factor:.2g}'))}"
    return percent(float(f"{factor - 1:.2g}"))


def _values(results: Results, *names: str) -> str:
    def one(name: str) -> str:
        result = results[name].isel(mode=0)
        at_least = "" if result["converged"] else "at least "
        return population_in_words(result) or f"{at_least}{number(result['eigenvalue'])}"

    return " and ".join(f"{one(name)} for {name}" for name in names)
