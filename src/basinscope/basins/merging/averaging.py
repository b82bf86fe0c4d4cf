"""Weight averaging (a model soup), after permutation alignment and with repair."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, count

import numpy as np
import xarray as xr

from basinscope.basins.merging.adapters import sharing_factors
from basinscope.basins.merging.reading import Reader, listed
from basinscope.basins.repair import Repair
from basinscope.basins.symmetry.alignment import (
    METHODS,
    ExplainedStateDict,
    Matching,
    choose_matching,
    finite_points,
)
from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.linalg.sampling import Estimate
from basinscope.objective.gains import gain
from basinscope.objective.landscape import HELD_OUT, Landscape, ObjectiveLike, landscape_of
from basinscope.objective.provenance import labelled
from basinscope.runtime.checks import one_of
from basinscope.slices.mixtures import between
from basinscope.slices.samples import Samples
from basinscope.slices.sampling import sample_points
from basinscope.slices.subspaces import mean_of
from basinscope.weights.points import NamedWeights, Point, Weights, distinct_names

_ROUNDING = 1e-4  # Of the loss.


def merge(
    objective: ObjectiveLike,
    *checkpoints: Weights,
    method: str = "auto",
    align: bool = True,
    repair: bool = True,
) -> ExplainedStateDict:
    """Merge several checkpoints into one model by aligning, averaging and repairing them.

    For checkpoints that were fine-tuned from one model, this weight averaging is a uniform model
    soup. Networks that were trained apart first need permutation alignment: each is aligned to the
    first, and three or more then in turn to the mean of the others (Ainsworth et al., 2023).
    LoRA adapters are averaged as their products, and cut back to their rank.

    It warns if the result is worse than a parent. `best_merge` searches for one that is better.

    Parameters
    ----------
    objective
        The model, its loss and its data.
    *checkpoints
        Two or more paths, state dicts or modules, or one folder of them. None stands for the
        model's own weights.
    method
        How units are matched: by "weights", "activations" or "loss", as in `align`. "auto" matches
        by weights; if that moves units it tries activations too, and keeps the merge with the
        lower loss on the objective's data.
    align
        Whether to align the checkpoints before they are averaged.
    repair
        Whether to estimate batch-norm statistics again, and to rescale the other hidden units
        (REPAIR; Jordan et al., 2023) if that lowers the loss on the objective's data.

    Returns
    -------
    dict
        The merged state dict, in the precision of the checkpoints. Its attribute `result` is a
        dataset with the loss of each parent, after each stage, and of the merged network, and the
        `gain` over the best parent with its 95% interval.

    Examples
    --------
    >>> soup = bs.merge(objective, first, second)
    >>> model.load_state_dict(soup)
    <All keys matched successfully>
    >>> soup.result.role.values.tolist()
    ['parent', 'parent', 'stage', 'stage', 'merged']
    """
    landscape = landscape_of(objective)
    one_of("method", method, ("auto", *METHODS))
    checkpoints = tuple(listed(checkpoints))
    if len(checkpoints) < 2:
        raise BasinscopeError(
            f"merge needs two or more checkpoints and got {len(checkpoints)}. "
            "Pass them one by one, or pass the folder that holds them."
        )
    names = distinct_names(checkpoints, (f"checkpoint {number}" for number in count(1)))
    reader = Reader(landscape.model, landscape)
    given = (reader.completed(reader.read(each, note=True), landscape) for each in checkpoints)
    parents = finite_points(landscape, dict(zip(names, given, strict=True)))
    landscape.unsaved |= reader.unsaved
    points, landscape = list(parents.values()), between(landscape, parents)
    stored = landscape.variant(batchnorm="keep")  # Each network as it would be used.

    @cache
    def average(matching: Matching | None) -> tuple[Point, bool]:
        parts = sharing_factors(points if matching is None else matching.points)
        return repaired_mean(landscape, parts) if repair else (mean_of(parts), False)

    def loss_of(matching: Matching) -> float:
        return stored.measure_data(average(matching)[0]).loss

    chosen = choose_matching(landscape, points, method, loss_of) if align else None
    merged, rescaled = average(chosen)

    state = reader.state_dict(merged, reader.dtypes)
    stages = {"averaged": points} | ({"aligned": chosen.points} if chosen else {})
    result = _losses(stored, parents, stages, reader.fitted(state, "The merge"))
    options = {"method": chosen and chosen.method, "align": align, "repair": repair}
    result = labelled(result.assign(rescaled=rescaled), "merge", stored, parents, options)
    return ExplainedStateDict(state, lambda: result)


def repaired_mean(landscape: Landscape, points: list[Point]) -> tuple[Point, bool]:
    """The repaired mean, and whether its units were rescaled."""
    repair = Repair(landscape, points)
    candidates = [mean_of(points)]
    if repair.targets:
        candidates.append(repair.at([1 / len(points)] * len(points)))
    if landscape.has_batchnorm:
        candidates = [landscape.with_statistics(candidate) for candidate in candidates]
    if len(candidates) == 1:
        return candidates[0], False
    stored = landscape.variant(batchnorm="keep")
    plain, rescaled = (stored.measure_data(candidate).loss for candidate in candidates)
    return (candidates[1], True) if rescaled < plain else (candidates[0], False)


def _losses(
    landscape: Landscape,
    parents: Mapping[str, Point],
    stages: Mapping[str, list[Point]],
    merged: Point,
) -> xr.Dataset:
    roles = ["parent"] * len(parents) + ["stage"] * len(stages) + ["merged"]
    # A parent's file may well be called "merged".
    names = distinct_names(
        [NamedWeights({}, name) for name in (*stages, "merged", *parents)], roles
    )
    names = names[len(stages) + 1 :] + names[: len(stages) + 1]
    means = (mean_of(sharing_factors(points)) for points in stages.values())
    points = chain(parents.values(), means, [merged])
    samples = sample_points(landscape, points, len(roles), "Losses", keep_units=True)
    result = samples.dataset(network=np.array(names)).assign_coords(role=("network", roles))
    found = _against_best_parent(samples, list(parents))
    if found.is_worse:
        warnings.warn(
            f"The merge is worse than its parent {found.best}: its {found.measure} "
            f"is {found.loss:.3g} against {found.best_loss:.3g}. "
            "Use that parent, or search for a better merge with best_merge or merge --best.",
            BasinscopeWarning,
            stacklevel=3,
        )
    return result.assign(Estimate(found.gain, found.se, found.low, found.high).variables("gain"))


@dataclass(frozen=True)
class AveragingGain:
    """The best parent's loss less a merge's, with its 95% interval, as `compare` stores it."""

    parents: list[str]
    best: str
    best_loss: float
    loss: float
    gain: float
    se: float
    low: float
    high: float
    held_out: bool

    @property
    def measure(self) -> str:
        return "held-out loss" if self.held_out else "loss"

    @property
    def is_better(self) -> bool:
        return self.low > _ROUNDING * abs(self.best_loss)

    @property
    def is_worse(self) -> bool:
        diverged = np.isfinite(self.best_loss) and not np.isfinite(self.loss)
        return bool(diverged or self.high < -_ROUNDING * abs(self.best_loss))


def averaging_gain(landscape: Landscape, parents: Mapping[str, Point]) -> AveragingGain:
    """Of the plain mean."""
    points = [*parents.values(), mean_of(list(parents.values()))]
    samples = sample_points(landscape, points, len(points), "Their average", keep_units=True)
    return _against_best_parent(samples, list(parents))


def _against_best_parent(samples: Samples, parents: list[str]) -> AveragingGain:
    """The parents are the first samples and the merge the last. Held-out data decides."""
    prefix = HELD_OUT if HELD_OUT in samples.kept else ""
    loss, kept = samples.scalars[f"{prefix}loss"], samples.kept[prefix]
    best = int(np.nan_to_num(loss[: len(parents)], nan=np.inf).argmin())
    before, after = kept[best], kept[len(loss) - 1]
    found = gain(before, after, among=len(parents))
    figures = before.loss, after.loss, found.value, found.se, found.low, found.high
    return AveragingGain(parents, parents[best], *figures, held_out=bool(prefix))
