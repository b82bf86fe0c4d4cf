"""Two checkpoints, taken through the stages of `compare` until a low path joins them."""

from dataclasses import replace

import xarray as xr

from basinscope.basins.alignment import align
from basinscope.basins.curves import Curve, train_curve
from basinscope.basins.distance import functional_distance
from basinscope.basins.repair import refreshing, repaired_line
from basinscope.core.objective import Objective
from basinscope.core.weights import Named
from basinscope.diagnosis.planning import Plan
from basinscope.diagnosis.trees import titled
from basinscope.errors import BasinscopeError
from basinscope.findings import verdicts
from basinscope.findings.paths import Relation
from basinscope.slices.directions import random_directions
from basinscope.slices.lines import line
from basinscope.slices.planes import plane
from basinscope.slices.subspaces import Subspace, distance, norm
from basinscope.slices.surfaces import surface


def _on(curve: Curve, objective: Objective) -> Curve:
    return replace(curve, objective=refreshing(objective))


class Pair:
    def __init__(
        self, objective: Objective, plan: Plan, first: Named, second: Named, threshold: float | None
    ) -> None:
        self._whole, self._plan, self._threshold = objective, plan, threshold
        self._objective = objective.variant(examples=plan.steps["line"].examples)
        self._first, self._second = first, second
        self._aligned: Named | None = None
        self._curve: Curve | None = None
        self.relation = Relation(first.name, second.name)
        self.results: dict[str, xr.Dataset] = {}

    def measure_line(self) -> None:
        path = line(self._objective, self._first, self._second, points=self._points("line"))
        self._record("line", path, "The straight line")
        if self._objective.task.loss is not None:
            self.results["distance"] = functional_distance(
                self._objective, self._first, self._second
            )

    def measure_aligned(self) -> None:
        if self._is_joined() or not self._affords("aligned line", "Alignment"):
            return
        try:
            permuted = align(self._objective, self._first, self._second)
        except BasinscopeError as error:
            self.relation.notes.append(f"Alignment failed: {error}")
            return
        self.results["alignment"] = permuted.result
        if not permuted.result["moved"].sum():
            self.relation.notes.append("No reordering of units brings them closer.")
            return
        self._aligned = Named(self._objective.point(permuted), f"{self._second.name}, aligned")
        ends = (self._objective, self._first, self._aligned)
        path = line(*ends, points=self._points("aligned line"))
        self._record("aligned", path, "The line after alignment")
        # Recomputed batch-norm statistics are the repair already, so it is then not planned.
        planned = "repaired line" in self._plan.steps
        if planned and not self._is_joined() and self._affords("repaired line", "Repair"):
            path = repaired_line(*ends, points=self._points("repaired line"))
            self._record("repaired", path, "The line after alignment and repair")

    def measure_curve(self) -> None:
        if self.relation.verdict != verdicts.NO_PATH:
            return
        if not (self._affords("curve", "A curve") and self._affords("curve training", "A curve")):
            return
        training = self._plan.steps["curve training"]
        self._curve = train_curve(
            self._whole,
            self._first,
            self._aligned or self._second,
            steps=self._plan.allowed("curve training") or training.least,
            seconds=max(self._plan.seconds_left / 2, 1) / training.repeats,
        )
        path = _on(self._curve, self._objective).measure(points=self._points("curve"))
        self._record("curve", path, "A trained curve")

    def plane(self, objective: Objective, side: int) -> xr.Dataset:
        """Through both, and the most telling third point that there is."""
        first, second, layout = self._first, self._second, objective.layout
        if self._curve is not None:
            return titled(_on(self._curve, objective).plane(points=side), "The plane of the curve")
        if self._aligned is not None and distance(layout, first, self._aligned):
            return plane(objective, first, second, self._aligned, points=side)
        middle = Subspace.through([first, second]).at((0.5, 0.5))
        direction, _ = random_directions(layout, middle, "filter", objective.seed)
        length = norm(
            layout, {name: direction.get(name, 0 * middle[name]) for name in layout.names}
        )
        try:
            step = distance(layout, first, second) / (2 * length or 1)
            aside = Named(Subspace.around(middle, [direction]).at((1, step)), "a random direction")
            return plane(objective, first, second, aside, points=side)
        except BasinscopeError:  # They are one point.
            return surface(objective, first, points=side)

    def _points(self, step: str) -> int:
        """An odd number, so that the plain average is among them."""
        points = self._plan.allowed(step) or self._plan.steps[step].least
        return points - 1 + points % 2

    def _affords(self, step: str, what: str) -> bool:
        if not self._plan.allowed(step):
            self.relation.notes.append(f"{what} was not tried: it does not fit the budget.")
        return bool(self._plan.allowed(step))

    def _is_joined(self) -> bool:
        return any(barrier.verdict == verdicts.SAME for barrier in self.relation.stages.values())

    def _record(self, stage: str, path: xr.Dataset, title: str) -> None:
        barrier = verdicts.judge_path(path, self._threshold)
        self._threshold = barrier.threshold  # One threshold for all the stages.
        self.relation.stages[stage] = barrier
        self.results[stage] = titled(path, title)
