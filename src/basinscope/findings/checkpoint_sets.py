"""Findings about three or more checkpoints: which share a basin, and which is the odd one out."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from basinscope.findings import verdicts
from basinscope.findings.finding import Finding, Tone
from basinscope.findings.paths import REESTIMATE, SAFE, Relation
from basinscope.findings.words import listed, number

_CHECK = "Check their average before you rely on it."
_NOT_KNOWN = "Some barriers are not known well enough; more examples would narrow them."
_AFTERWARDS = {
    verdicts.SAME_AFTER_ALIGNMENT: "a low path after alignment",
    verdicts.JOINED: "a low path on a trained curve",
    verdicts.NO_PATH: "no low path among those tried",
    verdicts.UNDECIDED: "no verdict",
}


def set_findings(relations: Sequence[Relation], *, recomputed: bool) -> list[Finding]:
    """The answer and what to do, in the same few lines for any number of checkpoints."""
    losses = _losses(relations)
    basins, worse = _basins(relations, losses), _clearly_worse(relations)
    apart = [each for each in relations if not any(_within(each, basin) for basin in basins)]
    evidence = [_barriers(apart, "between them") if apart else _barriers(relations, "among them")]
    evidence += _later_stages(apart)
    if worse:
        usual = np.median([loss for loss, _ in losses.values()])
        figures = listed([f"{number(losses[name][0])} for {name}" for name in worse])
        evidence.insert(0, f"The loss is {figures}, against a median of {number(usual)}.")
    blocked = [each for each in apart if each.barriers["line"].verdict == verdicts.DIFFERENT]
    tone: Tone = "warning" if blocked or worse else "neutral" if apart else "good"
    answer = Finding("Basin", _answer(basins, apart, blocked, worse), " ".join(evidence), tone)

    good = worth_averaging(relations)
    if apart and not (blocked or worse):
        return [answer, Finding("Averaging", _CHECK, _NOT_KNOWN, tone)]
    if len(good) < 2:
        aligned = all(each.verdict in verdicts.RELATIONS[:2] for each in relations) and not worse
        advice = "Align them before averaging." if aligned else "Do not average them as they are."
        detail = "`basinscope merge` aligns and averages checkpoints, and measures the result."
        return [answer, Finding("Averaging", advice, detail, tone)]
    others = [name for name in losses if name not in good]
    odd = [n for n in others if n in worse or any(_within(e, [n, *good]) for e in blocked)]
    advice = f"Leave {listed(odd)} out of an average." if odd else _CHECK if others else SAFE
    if len(odd) >= len(good):
        advice = f"Average only within one basin, as with {listed(good)}."
    if odd and (undecided := [name for name in others if name not in odd]):
        advice += f" It is undecided whether {listed(undecided)} can join it."
    return [answer, Finding("Averaging", advice, REESTIMATE if recomputed else "", tone)]


def worth_averaging(relations: Sequence[Relation]) -> list[str]:
    """Those in the largest basin, but for any whose loss is clearly higher."""
    worse = _clearly_worse(relations)
    return [name for name in _basins(relations, _losses(relations))[0] if name not in worse]


def _answer(
    basins: list[list[str]], apart: list[Relation], blocked: list[Relation], worse: list[str]
) -> str:
    main, total = basins[0], sum(map(len, basins))
    higher = f"{listed(worse)} {'has' if len(worse) == 1 else 'have'} a clearly higher loss"
    if len(basins) == 1:
        if worse:
            return f"All {total} checkpoints share a basin, but {higher}."
        return f"All {total} checkpoints are in the same basin."
    besides = f", and {higher}" if worse else ""
    outside = [name for basin in basins[1:] for name in basin]
    if len(main) == 1:
        are = "are" if blocked == apart else "are shown to be"
        return f"No two of the {total} checkpoints {are} in the same basin as they stand{besides}."
    if blocked and len(outside) >= len(main):
        return f"The {total} checkpoints fall into {len(basins)} sets: {_sets(basins)}{besides}."
    odd = [n for n in outside if any(_within(e, [n, *main]) for e in blocked)]
    if not odd:
        return f"It is undecided whether {listed(outside)} can join the other {len(main)}{besides}."
    verb = "is" if len(odd) == 1 else "are"
    besides = ", with a clearly higher loss" if worse == odd else besides
    return f"{listed(odd)} {verb} outside the basin that {len(main)} others share{besides}."


def _sets(basins: list[list[str]]) -> str:
    shown = "; ".join(listed(basin) for basin in basins[:3])
    return f"{shown}; and {len(basins) - 3} more" if len(basins) > 3 else shown


def _within(relation: Relation, names: Iterable[str]) -> bool:
    return {relation.first, relation.second} <= set(names)


def _losses(relations: Sequence[Relation]) -> dict[str, tuple[float, float]]:
    """Each checkpoint's loss and its standard error."""
    return {
        name: (loss, error)
        for each in relations
        for name, loss, error in zip(
            (each.first, each.second), each.barriers["line"].ends, each.end_errors, strict=True
        )
    }


def _clearly_worse(relations: Sequence[Relation]) -> list[str]:
    """Those above the median by more than the threshold, beyond two standard errors of each."""
    losses = _losses(relations)
    usual, error = np.median(list(losses.values()), axis=0)
    limit = usual + np.median([each.default_threshold for each in relations])
    worse = [name for name, (loss, se) in losses.items() if loss - 2 * np.hypot(se, error) > limit]
    return sorted(worse, key=lambda name: -losses[name][0])


def _basins(
    relations: Sequence[Relation], losses: dict[str, tuple[float, float]]
) -> list[list[str]]:
    """Sets in which every pair has a low straight line, the largest first."""
    split = [each for each in relations if each.verdict != verdicts.SAME_BASIN]
    left, basins = list(losses), []
    while left:
        basin = list(left)
        while inside := [each for each in split if _within(each, basin)]:
            counts = Counter(name for each in inside for name in (each.first, each.second))
            basin.remove(max(counts, key=lambda name: (counts[name], losses[name][0])))
        basins.append(basin)
        left = [name for name in left if name not in basin]
    return sorted(basins, key=len, reverse=True)


def _barriers(relations: Sequence[Relation], where: str) -> str:
    barriers = [each.barriers["line"] for each in relations]
    data = "held-out data" if barriers[0].held_out else "the given data"
    values = _range([np.inf if np.isnan(each.value) else each.value for each in barriers])
    return (
        f"On the straight lines {where}, the barrier is {values} on {data}, and the threshold "
        f"{_range([each.threshold for each in barriers])}."
    )


def _range(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(map(number, (min(values), max(values)))))


def _later_stages(apart: Sequence[Relation]) -> list[str]:
    """What became of the pairs that the straight line did not join."""
    counts = Counter(each.verdict for each in apart)
    found = [f"{text} for {counts[each]}" for each, text in _AFTERWARDS.items() if counts[each]]
    notes = dict.fromkeys(note for each in apart for note in each.untried)
    return [f"Of those {len(apart)} pairs, there is {listed(found)}.", *notes] if apart else []
