"""The sharpness of each checkpoint of `compare`: plain, and with rescaling taken out."""

from functools import partial
from typing import Any

import xarray as xr

from basinscope.curvature.extremes import describe, population_eigenpairs
from basinscope.curvature.hessians import hessian
from basinscope.diagnosis.trees import Diagnosis
from basinscope.errors import BasinscopeError
from basinscope.jobs.stages import Allowance, Cost, Stage
from basinscope.linalg.lanczos import Goal
from basinscope.weights.points import NamedWeights

_ENDS = ("", "_low", "_high")


class Sharpness:
    """Results by checkpoint, all on the same groups of examples, with each group's `deviation`."""

    def __init__(
        self, diagnosis: Diagnosis, named: list[NamedWeights], memory: float | None
    ) -> None:
        self._diagnosis, self._named, self._memory = diagnosis, named, memory
        self._training = diagnosis.training
        self.plain: dict[str, xr.Dataset] = {}
        self.scale_free: dict[str, xr.Dataset] = {}

    def stages(self, product: float, share: float) -> list[Stage]:
        """Given the seconds of a product on one example. The barriers stand without them."""
        cost = Cost("products", product, wanted=30, least=8, repeats=len(self._named), overhead=4)
        stage = partial(Stage, cost=cost, forgives=(BasinscopeError,))
        plain = stage("sharpness", self._measure_plain, words="the sharpness", share=0.08 * share)
        free = stage(
            "scale-free sharpness",
            self._measure_scale_free,
            words="the sharpness that ignores rescaling",
            share=0.06 * share,
            needs=[plain],
        )
        return [plain, free]

    def leaves(self) -> dict[str, xr.Dataset]:
        """Both kinds in one result for each checkpoint, by its place in the tree."""
        leaves = {}
        for number, (name, result) in enumerate(self.plain.items(), start=1):
            if self.scale_free:
                free = self.scale_free[name]
                result = result.assign({f"scale_free{e}": free[f"population{e}"] for e in _ENDS})
            leaves[f"sharpness_{number}"] = result.drop_vars("deviation", errors="ignore")
        return leaves

    def summary(self) -> dict[str, dict[str, Any]]:
        names = [kind + end for kind in ("population", "scale_free") for end in _ENDS]
        return {
            checkpoint: {name: float(leaf[name][0]) for name in names if name in leaf}
            for checkpoint, leaf in zip(self.plain, self.leaves().values(), strict=True)
        }

    def _measure_plain(self, allowed: Allowance) -> None:
        found = {}
        for number, point in enumerate(self._named, start=1):
            largest = partial(self._largest, point, allowed, scale_free=False)
            found[point.name] = self._diagnosis.measure(f"sharpness_{number}", largest, "Sharpness")
        self.plain = found

    def _measure_scale_free(self, allowed: Allowance) -> None:
        found = {}
        for number, point in enumerate(self._named, start=1):
            largest = partial(self._largest, point, allowed, scale_free=True)
            found[point.name] = self._training.job.stage(f"scale_free_{number}", largest)
        self.scale_free = found

    def _largest(self, point: NamedWeights, allowed: Allowance, *, scale_free: bool) -> xr.Dataset:
        subset, goal = self._training.variant(examples=allowed.examples), Goal(tol=1e-2)
        operator = hessian(subset, point, memory=self._memory)
        if scale_free:
            operator = operator.scaled_by_weights()
        pairs = population_eigenpairs(operator, goal, max_products=allowed.count)
        result = describe(pairs, operator, goal)
        if pairs.population is not None and not pairs.population.note:
            result["deviation"] = "group", pairs.population.deviations[:, 0]
        return result
