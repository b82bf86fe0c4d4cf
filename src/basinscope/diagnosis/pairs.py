"""Two checkpoints, taken through the stages of `compare` until a low path joins them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import xarray as xr

from basinscope.basins.alignment import align
from basinscope.basins.curves import Curve, train_curve
from basinscope.basins.distance import functional_distance
from basinscope.basins.repair import refreshing, repaired_line
from basinscope.core.objective import Objective
from basinscope.core.weights import Named, Point
from basinscope.diagnosis.planning import TOLERANCE, Plan
from basinscope.diagnosis.trees import Leaves, titled
from basinscope.errors import BasinscopeError
from basinscope.findings import verdicts
from basinscope.findings.paths import Relation
from basinscope.slices.directions import random_directions
from basinscope.slices.jobs import current_job
from basinscope.slices.lines import line
from basinscope.slices.planes import NoPlaneError, plane
from basinscope.slices.subspaces import Subspace, distance, norm
from basinscope.slices.surfaces import surface


class Pair:
    """`place` is where its results go in the tree."""

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        leaves: Leaves,
        place: str,
        first: Named,
        second: Named,
        threshold: float | None,
    ) -> None:
        self._whole, self._plan, self._leaves, self._place = objective, plan, leaves, place
        self._objective = objective.variant(examples=plan.steps["line"].examples)
        self._first, self._second, self._threshold = first, second, threshold
        self._aligned: Named | None = None
        self._curve: Curve | None = None
        self.relation = Relation(first.name, second.name)
        self.results: dict[str, xr.Dataset] = {}

    def measure_line(self) -> None:
        self._judge("line", lambda: self._line_to(self._second, "line"), "The straight line")
        if self._objective.task.loss is not None:
            self._measure(
                "distance", lambda: functional_distance(self._objective, self._first, self._second)
            )

    def measure_aligned(self) -> None:
        if self._is_joined() or not self._affords("aligned line", "Alignment"):
            return
        try:
            weights = current_job().tensors(f"{self._place}aligned", lambda: self._alignment[0])
            account = self._measure("alignment", lambda: self._alignment[1])
        except BasinscopeError as error:
            self.relation.notes.append(f"Alignment failed: {error}")
            return
        if not account["moved"].sum():
            self.relation.notes.append("No reordering of units brings them closer.")
            return
        aligned = self._aligned = Named(
            self._objective.point(weights), f"{self._second.name}, aligned"
        )
        self._judge(
            "aligned", lambda: self._line_to(aligned, "aligned line"), "The line after alignment"
        )
        # Recomputed batch-norm statistics are the repair already, so it is then not planned.
        planned = "repaired line" in self._plan.steps
        if planned and not self._is_joined() and self._affords("repaired line", "Repair"):
            points = self._points("repaired line")
            self._judge(
                "repaired",
                lambda: repaired_line(self._objective, self._first, aligned, points=points),
                "The line after alignment and repair",
            )

    def measure_curve(self) -> None:
        if self.relation.verdict != verdicts.NO_PATH:
            return
        if self._affords("curve training", "A curve") and self._affords("curve", "A curve"):
            end, steps = self._aligned or self._second, self._plan.allowed("curve training")
            curve = self._curve = train_curve(self._whole, self._first, end, steps=steps)
            on_subset = replace(curve, objective=refreshing(self._objective))
            self._judge(
                "curve", lambda: on_subset.measure(points=self._points("curve")), "A trained curve"
            )

    def plane(
        self, objective: Objective, third: Named | None, grid: Mapping[str, Any]
    ) -> xr.Dataset:
        """Through both, and the most telling third point that there is."""
        with suppress(NoPlaneError):
            if third is None and self._curve is not None:
                curve = replace(self._curve, objective=refreshing(objective))
                return titled(curve.plane(**grid), "The plane of the curve")
        with suppress(NoPlaneError):
            if other := third or self._aligned:
                return plane(objective, self._first, self._second, other, **grid)
        with suppress(NoPlaneError):
            return plane(objective, self._first, self._second, self._aside(), **grid)
        return surface(objective, self._first, **grid)

    @cached_property
    def _alignment(self) -> tuple[Point, xr.Dataset]:
        """By weights; and by activations if that moved units, left a barrier, and does better."""
        alone = self._objective.variant(held_out=False)
        ends = self.results["line"]["loss"].sel(alpha=[0, 1])
        low_enough = float(ends.mean()) + self.relation.stages["line"].threshold
        attempts = []
        for method in ("weights", "activations"):
            permuted = align(self._objective, self._first, self._second, method=method)
            point = self._objective.point(permuted)
            middle = alone.measure(Subspace.through([self._first, point]).at((0.5, 0.5)))[""].loss
            attempts.append((middle, point, permuted.result))
            if middle < low_enough or not permuted.result["moved"].sum():
                break
        return min(attempts, key=lambda attempt: attempt[0])[1:]

    def _aside(self) -> Named:
        """Beside the average, by half the distance between the two."""
        layout = self._whole.layout
        middle = Subspace.through([self._first, self._second]).at((0.5, 0.5))
        direction, _ = random_directions(layout, middle, "filter", self._whole.seed)
        length = norm(replace(layout, names=tuple(direction)), direction)
        step = distance(layout, self._first, self._second) / (2 * length or 1)
        return Named(Subspace.around(middle, [direction]).at((1, step)), "a random direction")

    def _line_to(self, end: Named, step: str) -> xr.Dataset:
        return line(
            self._objective, self._first, end, points=self._points(step), tolerance=TOLERANCE
        )

    def _points(self, step: str) -> int:
        """An odd number, so that the plain average is among them."""
        points = self._plan.allowed(step)
        return points - 1 + points % 2

    def _affords(self, step: str, what: str) -> bool:
        if not self._plan.allowed(step):
            self.relation.notes.append(f"{what} was not tried: it does not fit the budget.")
        return bool(self._plan.allowed(step))

    def _is_joined(self) -> bool:
        return any(barrier.verdict == verdicts.SAME for barrier in self.relation.stages.values())

    def _measure(self, name: str, compute: Callable[[], xr.Dataset], title: str = "") -> xr.Dataset:
        self.results[name] = self._leaves.measure(self._place + name, compute, title)
        return self.results[name]

    def _judge(self, stage: str, compute: Callable[[], xr.Dataset], title: str) -> None:
        barrier = verdicts.judge_path(self._measure(stage, compute, title), self._threshold)
        self._threshold = barrier.threshold  # One threshold for all the stages.
        self.relation.stages[stage] = barrier
