"""What a merge gained or lost, in plain words."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from basinscope.findings.finding import Finding, Tone
from basinscope.findings.words import listed, number, percent, with_error
from basinscope.jobs.stages import NO_TIME
from basinscope.objective.provenance import options_of

if TYPE_CHECKING:  # Reports are drawn without PyTorch.
    from basinscope.basins.merging.averaging import AveragingGain

BETTER, UNDECIDED, NO_BETTER = "better", "undecided", "no better merge"


def merge_finding(result: xr.Dataset) -> Finding:
    """The merged network against the best of its parents."""
    prefix = "held_out_" if "held_out_loss" in result else ""
    loss, role = result[f"{prefix}loss"], result["role"]
    parents = loss[role == "parent"]
    merged = float(loss[role == "merged"][0])
    best = parents[parents.fillna(np.inf).values.argmin()]
    figures = "; ".join(
        f"{name}: {with_error(value, error)}"
        for name, value, error in zip(
            loss["network"].values, loss, result[f"{prefix}loss_se"], strict=True
        )
    )
    detail = f"Losses on {'held-out' if prefix else 'the given'} data: {figures}."
    tone: Tone = "good" if merged <= best else "warning"
    if "gain" in result:
        low, high = float(result["gain_low"]), float(result["gain_high"])
        detail += f" The gain over the best parent is {_gain(result, number)}."
        tone = "good" if low > 0 else "neutral" if high >= 0 else "warning"
    if tone == "warning":
        detail += " Use that parent, or search for a better merge with best_merge or merge --best."
    headline = (
        f"The merged network's loss is {number(merged)}, against {number(best)} for its best "
        f"parent, {best['network'].item()}."
    )
    return Finding("Merge", headline, detail, tone)


def with_gain(advice: Finding, found: "AveragingGain", *, of_all: bool) -> Finding:
    """The advice of `compare` on averaging, with what the average was measured to gain."""
    average = "Their average" if of_all else f"The average of {listed(found.parents)}"
    change, sign = ("gains", 1) if found.gain >= 0 else ("loses", -1)
    ends = sorted(sign * end for end in (found.low, found.high))
    measured = (
        f"{average} {change} {number(abs(found.gain))} in {found.measure} "
        f"against {found.best} (95% interval {number(ends[0])} to {number(ends[1])}). "
        "`basinscope merge --best` searches for a better merge."
    )
    is_safe = advice.tone == "good"
    if is_safe and found.is_better:
        share = f", or {percent(found.gain / found.best_loss)}" if found.best_loss > 0 else ""
        headline = f"Averaging them helps: it lowers the loss by {number(found.gain)}{share}."
        advice = replace(advice, headline=headline)
    elif is_safe:
        verdict = f"{found.best} alone is better" if found.is_worse else "it shows no gain"
        advice = replace(advice, headline=f"Averaging them is safe, but {verdict}.", tone="neutral")
    return replace(advice, detail=f"{advice.detail} {measured}".strip())


def metric_of(result: xr.Dataset) -> tuple[str, Callable[[Any], str], Callable[[Any], str]]:
    """The name of what was chosen by, and how a value and a difference of it are written."""
    metric = str(options_of(result)["metric"])
    mean = "weighted mean" if metric == "loss" and "loss_weight" in result else "mean"
    name = f"{mean} {metric}" if result.sizes["task"] > 1 else metric
    if metric == "accuracy":
        return name, percent, lambda share: f"{number(100 * float(share))} points"
    return name, number, number


def best_merge_finding(result: xr.Dataset) -> Finding:
    """Whether any merge beats the best checkpoint, and by how much."""
    name, form, difference = metric_of(result)
    single, merge = result["finalist_name"].values[:2, 0]
    before, after = map(form, _task_mean(result, "score"))
    verdict = result["verdict"].item()
    headline = {
        BETTER: f"A merge beats the best checkpoint, {single}: "
        f"its {name} is {after} against {before}.",
        UNDECIDED: f"A merge may beat the best checkpoint, {single}, but the gain is within noise: "
        f"its {name} is {after} against {before}.",
        NO_BETTER: f"No merge beats the best checkpoint, so the result is {single} itself.",
    }[verdict]
    examples = result["examples"].sum("task")
    sentences = [f"Of {result.sizes['candidate']} candidates, the best merge is: {merge}."]
    if verdict == NO_BETTER:
        sentences.append(f"Its {name} is {after} against {before}.")
    elif undone := _forgetting_undone(result):
        headline, sentences = undone, [headline, *sentences]
    sentences.append(
        f"The gain is {_gain(result, difference)}, on {int(examples.sel(part='report')):,} "
        "examples that played no part in the search."
    )
    if verdict == UNDECIDED:
        sentences.append("The merge is returned; more examples would settle it.")
    sentences += [*_other_scores(result), *_caveats(result)]
    if verdict == NO_BETTER and NO_TIME in result.get("reason", ()):
        headline = f"The budget ran out before a merge beat {single}, which is the result."
        action = "Search again with a larger budget. Loading the model counts against it too."
        return Finding("Merge", headline, " ".join(sentences), "warning", action)
    tone: Tone = "good" if verdict == BETTER else "neutral"
    return Finding("Merge", headline, " ".join(sentences), tone)


def _way_back(result: xr.Dataset) -> list[np.ndarray]:
    """The scores of the base, the fine-tune and the best merge on each task."""
    return [result["base_score"].values, result["tuned_score"].values, result["test_score"].data[1]]


def _forgetting_undone(result: xr.Dataset) -> str:
    """Empty unless one fine-tune is worse than its base on some task."""
    if "base_score" not in result:
        return ""
    sign = 1 if options_of(result)["maximize"] else -1
    undone, kept = list[str](), list[str]()
    for task, base, tuned, merge in zip(result["task"].values, *_way_back(result), strict=True):
        if sign * (tuned - base) < 0:
            share = (merge - tuned) / (base - tuned)
            undone.append(f"{_share(share)} of what was forgotten on {task}")
        elif tuned != base:
            kept.append(f"{_share((merge - base) / (tuned - base))} of the gain on {task}")
    keeps = f", and keeps {listed(kept)}" if kept else ""
    return f"A merge gets back {listed(undone)}{keeps}." if undone else ""


def _share(share: float) -> str:
    return "all" if share >= 0.995 else f"{share:.0%}" if share >= 0.005 else "none"


def _task_mean(result: xr.Dataset, name: str) -> xr.DataArray:
    """For the best checkpoint and the best merge."""
    is_loss = (options_of(result)["metric"] if name == "score" else name) == "loss"
    weights = result.get("loss_weight", 1) if is_loss else 1
    return (result[f"test_{name}"] * weights).mean("task", skipna=False)[:2]


def _gain(result: xr.Dataset, form: Callable[[Any], str]) -> str:
    value, low, high = (form(result[name]) for name in ("gain", "gain_low", "gain_high"))
    return f"{value} (95% interval {low} to {high})"


def _other_scores(result: xr.Dataset) -> list[str]:
    metric, form = options_of(result)["metric"], metric_of(result)[1]
    sentences = []
    for name, written in (("loss", number), ("accuracy", percent)):
        if name != metric and f"test_{name}" in result:
            before, after = map(written, _task_mean(result, name))
            sentences.append(f"Its {name} is {after} against {before}.")
    if "base_score" in result:
        rows = zip(result["task"].values, *_way_back(result), strict=True)
        each = "; ".join(f"{task} {listed([form(v) for v in values])}" for task, *values in rows)
        sentences.append(f"The {metric} of the base, the fine-tune and the merge: {each}.")
    elif result.sizes["task"] > 1:
        rows = zip(result["task"].values, *result["test_score"].values[1:], strict=True)
        each = "; ".join(f"{task} {form(own)} ({form(best)})" for task, own, best in rows)
        sentences.append(f"Its {metric} by task, with each specialist's in brackets: {each}.")
    return sentences


def _caveats(result: xr.Dataset) -> list[str]:
    aligned, left_out = int(result["aligned"].sum()), result["left_out"].item()
    caveats = []
    if aligned:
        caveats.append(f"{aligned} of the checkpoints had to be aligned first.")
    if left_out:
        caveats.append(f"Not tried, for lack of time unless a cause is given: {left_out}.")
    if "held_out" not in result.attrs:
        caveats.append(
            "If the checkpoints were trained on the objective's data, so are these figures: give "
            "it validation data."
        )
    return caveats
