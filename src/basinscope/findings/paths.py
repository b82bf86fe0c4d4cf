"""Findings about paths between checkpoints: whether they share a basin."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from basinscope.findings import verdicts
from basinscope.findings.finding import Finding, Tone
from basinscope.findings.verdicts import DIFFERENT, SAME, Barrier
from basinscope.findings.words import number, percent, with_error

_STAGE_WORDS = {
    "line": "On the straight line",
    "aligned": "After aligning the second to the first",
    "repaired": "With activation statistics repaired too",
    "refined": "After refining the alignment on the loss",
    "curve": "On a trained curve",
}
SAFE = "Averaging them is safe."
REESTIMATE = "Estimate the batch-norm statistics again afterwards, as `basinscope merge` does."
_ANSWERS: dict[str, tuple[str, Tone]] = {
    verdicts.SAME_BASIN: ("{} are in the same basin.", "good"),
    verdicts.SAME_AFTER_ALIGNMENT: ("{} are in the same basin after alignment.", "warning"),
    verdicts.JOINED: ("{} are in different basins, joined by a curve.", "warning"),
    verdicts.NO_PATH: ("{} are in different basins: no path of low loss was found.", "warning"),
    verdicts.UNDECIDED: ("It is undecided whether {} share a basin.", "neutral"),
}


@dataclass
class Relation:
    """Two checkpoints and the barrier at each stage that was tried."""

    first: str
    second: str
    barriers: dict[str, Barrier] = field(default_factory=dict)
    halfway: dict[str, float] = field(default_factory=dict)  # The loss, at each stage.
    end_errors: tuple[float, ...] = ()  # The standard errors of the two's own losses.
    default_threshold: float = 0.0  # Whichever threshold the barriers were judged by.
    notes: list[str] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)  # What the budget left out, in sentences.

    @property
    def is_blocked(self) -> bool:
        """Whether every line that was tried has a barrier."""
        lines = (barrier for name, barrier in self.barriers.items() if name != "curve")
        return all(barrier.verdict == DIFFERENT for barrier in lines)

    @property
    def verdict(self) -> str:
        found = {name: barrier.verdict for name, barrier in self.barriers.items()}
        if found["line"] == SAME:
            return verdicts.SAME_BASIN
        if SAME in (found.get("aligned"), found.get("repaired"), found.get("refined")):
            return verdicts.SAME_AFTER_ALIGNMENT
        if self.is_blocked and found.get("curve") == SAME:
            return verdicts.JOINED
        return verdicts.NO_PATH if self.is_blocked and not self.untried else verdicts.UNDECIDED


def _barrier_in_words(barrier: Barrier) -> str:
    if not np.isfinite(barrier.value):
        return "the loss diverges"
    interval = f"95% interval {number(barrier.low)} to {number(barrier.high)}"
    known = interval if np.isfinite(barrier.high) else "one batch gives no error"
    return f"the barrier is {with_error(barrier.value, barrier.se)} ({known})"


def _evidence(barriers: Mapping[str, Barrier]) -> str:
    first = next(iter(barriers.values()))
    sentences = [
        f"{_STAGE_WORDS[name]}, {_barrier_in_words(found)}." for name, found in barriers.items()
    ]
    data = "held-out data" if first.held_out else "the given data"
    losses = f"Their losses are {' and '.join(map(number, first.ends))}."
    return " ".join([losses, *sentences, f"The threshold is {number(first.threshold)}, on {data}."])


def relation_findings(relation: Relation, *, recomputed: bool) -> list[Finding]:
    """The answer for two checkpoints, and what to do."""
    headline, tone = _ANSWERS[relation.verdict]
    if relation.is_blocked and "curve" not in relation.barriers:
        aligned = ", also after alignment" if "aligned" in relation.barriers else ""
        headline, tone = f"A barrier separates {{}} on the straight line{aligned}.", "warning"
    evidence = " ".join([_evidence(relation.barriers), *relation.notes, *relation.untried])
    if recomputed:
        evidence += " These losses are with batch-norm statistics estimated again on this data."
    names = f"{relation.first} and {relation.second}"
    return [
        Finding("Basin", headline.format(names), evidence, tone),
        _averaging_finding(relation, recomputed=recomputed),
    ]


def _averaging_finding(relation: Relation, *, recomputed: bool) -> Finding:
    line, halfway = relation.barriers["line"], relation.halfway
    loss, better = min(zip(line.ends, (relation.first, relation.second), strict=True))
    detail = f"Their average has a loss of {number(halfway['line'])}"
    tone: Tone = "warning"
    if relation.verdict == verdicts.SAME_BASIN:
        advice, tone = SAFE, "good"
        if halfway["line"] > loss + max(line.threshold, *relation.end_errors):
            advice, tone = f"Keep {better}: it is better than their average.", "neutral"
        detail += f", against {number(loss)} for {better}."
        if recomputed:
            detail += f" {REESTIMATE}"
    elif relation.verdict == verdicts.SAME_AFTER_ALIGNMENT:
        advice = "Do not average them as they are: align them first."
        *_, stage = halfway  # The one that removed the barrier.
        command = "basinscope merge --method loss" if stage == "refined" else "basinscope merge"
        detail += f", and {number(halfway[stage])} after alignment. `{command}` makes that one."
    elif line.verdict == DIFFERENT:
        advice = "Averaging them is not safe."
        detail += f", against {number(loss)} for {better}."
    else:
        advice, tone = "Check their average before you rely on it.", "neutral"
        detail += ". The line's barrier is not known well enough; more examples would narrow it."
    return Finding("Averaging", advice, detail, tone)


def path_finding(path: xr.Dataset, ends: str) -> Finding:
    """Whether a line or a curve, measured on its own, has a barrier."""
    barrier = verdicts.judge_path(path)
    stage = "curve" if path.attrs.get("kind") == "connect" else "line"
    if not np.isin([0, 1], path[path["loss"].dims[0]]).all():
        return Finding("Basin", f"This line does not reach both of {ends}.", "It has no barrier.")
    readings: dict[str, tuple[str, Tone]] = {
        SAME: (f"No barrier separates {ends} on this {stage}.", "good"),
        DIFFERENT: (f"A barrier separates {ends} on this {stage}.", "warning"),
        verdicts.UNDECIDED: (f"It is undecided whether a barrier separates {ends}.", "neutral"),
    }
    headline, tone = readings[barrier.verdict]
    return Finding("Basin", headline, _evidence({stage: barrier}), tone)


def distance_finding(result: xr.Dataset, ends: str) -> Finding:
    distance = with_error(result["distance"], result["distance_se"])
    if not np.isfinite(result["disagreement"]):
        detail = "That is the root mean square of the difference of their outputs."
        return Finding("Behaviour", f"The functional distance of {ends} is {distance}.", detail)
    share = with_error(result["disagreement"], result["disagreement_se"], percent)
    return Finding(
        "Behaviour",
        f"{ends} disagree on {share} of their predictions.",
        f"Their predicted probabilities differ by {distance}, as a root mean square.",
    )
