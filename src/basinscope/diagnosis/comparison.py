"""Several checkpoints: their barriers, their distances and whether they can be averaged."""

from dataclasses import asdict
from itertools import combinations, count
from typing import Any, Unpack

import numpy as np
import xarray as xr

from basinscope.basins.merging.averaging import averaging_gain
from basinscope.basins.merging.reading import listed
from basinscope.diagnosis import planning
from basinscope.diagnosis.comparison_stages import add_stages
from basinscope.diagnosis.curvatures import PLAIN_DESCENT, advice_for
from basinscope.diagnosis.pairs import Pair
from basinscope.diagnosis.sharpness import Sharpness
from basinscope.diagnosis.trees import Diagnosis
from basinscope.errors import BasinscopeError
from basinscope.findings import paths
from basinscope.findings.checkpoint_sets import set_findings, worth_averaging
from basinscope.findings.merges import with_gain
from basinscope.findings.sharpness import TIE, SharpnessRanking
from basinscope.findings.summary import scalars_of
from basinscope.findings.verdicts import RELATIONS, SAME, SAME_BASIN
from basinscope.jobs.job import RunOptions, run_job
from basinscope.objective.landscape import Landscape, ObjectiveLike, landscape_of
from basinscope.objective.provenance import labelled
from basinscope.runtime.checks import positive_number
from basinscope.slices.mixtures import between
from basinscope.weights.points import NamedWeights, Weights, distinct_names

_ORDER = ("matrix", "line", "plane", "aligned", "repaired", "curve")


def compare(
    objective: ObjectiveLike,
    *checkpoints: Weights,
    budget: float = 300,
    examples: int | None = None,
    batchnorm: str | None = None,
    threshold: float | None = None,
    align: bool = True,
    curve: bool = True,
    memory: float | None = None,
    **run: Unpack[RunOptions],
) -> xr.DataTree:
    """Decide whether checkpoints lie in the same basin, and whether they can be averaged.

    Each pair is tested for linear mode connectivity on the straight line, then after
    alignment and repair, and then for mode connectivity on a trained curve, until a barrier is
    below `threshold`. Barriers are judged on the held-out data if the objective has some.

    Parameters
    ----------
    objective
        The model, its loss and its data.
    *checkpoints
        Two or more paths, state dicts or modules, or one folder of them. None stands for the
        model's own weights.
    budget
        The seconds that the work is fitted to. What a verdict needs is always measured.
    examples
        How many examples to measure on. By default the budget decides.
    batchnorm
        "recompute", "batch" or "keep", as in `Objective`. By default the statistics are
        recomputed at each point, but for layers that were frozen in training. An objective that
        says "recompute" or "batch" is followed in every layer.
    threshold
        A barrier counts as low if its whole 95% interval is below this. By default it is the
        larger of 5% of the ends' mean loss and 1% of the best constant prediction's loss.
    align
        Whether to try alignment and repair where the straight line is not low.
    curve
        Whether to train a curve where every line has a barrier.
    memory
        The most bytes that the Hessian's work may hold, as in `hessian`.
    **run
        `out`, `overwrite` and `ray`, to store, resume and share the work, as in `line`.

    Returns
    -------
    xarray.DataTree
        A leaf for each measurement. `attrs["verdict"]` is that of the worst pair: "same basin",
        "same after alignment", "joined by a curve", "undecided" or "no path found". A search
        that the budget cut short is "undecided". `attrs["sharper"]` names the checkpoint whose
        largest Hessian eigenvalue exceeds each other's at the 95% level, unless it is a rescaled
        copy of one; otherwise it is "tie". `summary` reads the figures and the findings.

    Examples
    --------
    >>> nearby = {name: 1.01 * tensor for name, tensor in first.items()}
    >>> tree = bs.compare(objective, first, nearby, budget=1)
    >>> bs.summary(tree).verdict
    'same basin'
    """
    checkpoints = tuple(listed(checkpoints))
    landscape = landscape_of(objective, *checkpoints)
    if len(checkpoints) < 2:
        raise BasinscopeError(
            f"compare needs at least 2 checkpoints and got {len(checkpoints)}. Pass them one by "
            "one or as one folder, or use inspect for one."
        )
    time = planning.budget_for(landscape, budget, examples)
    threshold = None if threshold is None else positive_number("threshold", threshold)
    landscape = landscape.as_asked(batchnorm)
    names = distinct_names(checkpoints, (f"checkpoint {number}" for number in count(1)))
    named = [
        NamedWeights(landscape.point(w), name) for w, name in zip(checkpoints, names, strict=True)
    ]
    for each in named:
        landscape.variant(examples=32).require_finite(each, each.name)
    landscape = between(landscape, dict(zip(names, named, strict=True)))
    if batchnorm is None and landscape.batchnorm == "keep":
        landscape = landscape.variant(batchnorm="recompute")

    def work(landscape: Landscape) -> xr.DataTree:
        diagnosis = Diagnosis("compare", landscape, time, examples=examples)
        pairs = [
            Pair(diagnosis, f"pair_{i}_{j}/" if named[2:] else "", a, b, threshold)
            for (i, a), (j, b) in combinations(enumerate(named, start=1), 2)
        ]
        sharpness = Sharpness(diagnosis, named, memory)
        with diagnosis.shown():
            line = add_stages(diagnosis, named, pairs, sharpness, align=align, curve=curve)
            diagnosis.run()
            measured = landscape.variant(examples=diagnosis.steps[line].examples)
            return _conclusion(diagnosis, measured, named, pairs, sharpness)

    options: dict[str, Any] = {"budget": budget, "examples": examples, "threshold": threshold}
    options |= {"align": align, "curve": curve}
    return run_job(landscape, "compare", dict(zip(names, named, strict=True)), options, work, **run)


def _conclusion(
    diagnosis: Diagnosis,
    landscape: Landscape,
    named: list[NamedWeights],
    pairs: list[Pair],
    sharpness: Sharpness,
) -> xr.DataTree:
    names, results = [each.name for each in named], diagnosis.results
    results |= sharpness.leaves()
    if len(pairs) > 1:
        results["matrix"] = _matrix(landscape, named, pairs)
    relations = [pair.relation for pair in pairs]
    verdict = max((relation.verdict for relation in relations), key=RELATIONS.index)
    recomputed = landscape.has_batchnorm and landscape.batchnorm != "keep"
    if len(pairs) == 1:
        findings = paths.relation_findings(relations[0], recomputed=recomputed)
    else:
        findings = set_findings(relations, recomputed=recomputed)
    good = worth_averaging(relations)
    parents = {each.name: each for each in named if each.name in good or len(good) < 2}
    gain = averaging_gain(landscape, parents)
    findings[1] = with_gain(findings[1], gain, of_all=len(parents) == len(named))
    ranking = SharpnessRanking(sharpness.plain, sharpness.scale_free) if sharpness.plain else None
    if ranking:
        findings.append(ranking.finding())
    if len(pairs) == 1 and "distance" in results:
        findings.append(paths.distance_finding(results["distance"], " and ".join(names)))
    advice = {name: advice_for(PLAIN_DESCENT, found) for name, found in sharpness.plain.items()}
    summary = {
        "verdict": verdict,
        "averaging_is_safe": verdict == SAME_BASIN,
        "averaging": asdict(gain),
        "checkpoints": names,
        "pairs": [_pair_summary(pair) for pair in pairs],
        "sharper": ranking.sharper if ranking else TIE,
        "examples_to_settle": ranking and ranking.examples_to_settle,
        "sharpness": sharpness.summary(),
        "learning_rate": {name: asdict(each) for name, each in advice.items()},
    }
    tree = diagnosis.tree(summary, findings, _ORDER)
    tree.attrs["sharper"] = summary["sharper"]
    return tree


def _matrix(landscape: Landscape, named: list[NamedWeights], pairs: list[Pair]) -> xr.Dataset:
    names, size = [each.name for each in named], len(named)
    value, error = np.zeros((size, size)), np.zeros((size, size))
    line, relation = np.full((size, size), SAME, object), np.full((size, size), SAME_BASIN, object)
    for (i, j), pair in zip(combinations(range(size), 2), pairs, strict=True):
        straight, both = pair.relation.barriers["line"], ([i, j], [j, i])
        value[both], error[both] = straight.value, straight.se
        line[both], relation[both] = straight.verdict, pair.relation.verdict
    arrays = {"barrier": value, "barrier_se": error, "verdict": line, "relation": relation}
    matrix = xr.Dataset(
        {key: (("first", "second"), array) for key, array in arrays.items()},
        {"first": names, "second": names},
    )
    return labelled(matrix, "barrier_matrix", landscape, dict(zip(names, named, strict=True)))


def _pair_summary(pair: Pair) -> dict[str, Any]:
    relation, distance = pair.relation, pair.results.get("distance")
    return {
        "first": relation.first,
        "second": relation.second,
        "verdict": relation.verdict,
        "barriers": {stage: asdict(barrier) for stage, barrier in relation.barriers.items()},
        "weight_distance": float(pair.results["line"]["distance"]),
        "functional": None if distance is None else scalars_of(distance),
    }
