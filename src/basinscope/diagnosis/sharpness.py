"""The sharpness of each checkpoint of `compare`: plain, and with rescaling taken out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import xarray as xr

from basinscope.curvature.extremes import describe, population_eigenpairs
from basinscope.curvature.operators import Curvature, hessian
from basinscope.diagnosis.planning import Plan, Request
from basinscope.diagnosis.trees import StageResults
from basinscope.errors import BasinscopeError
from basinscope.jobs.stages import LeftOut
from basinscope.linalg.lanczos import Goal
from basinscope.objective.landscape import Landscape
from basinscope.weights.points import NamedWeights

_PLAIN, _SCALE_FREE = "sharpness", "scale-free sharpness"
_ENDS = ("", "_low", "_high")


def sharpness_requests(product: float, checkpoints: int) -> list[Request]:
    """For a plan, given the seconds that a product takes for each example."""
    request = partial(Request, unit="products", cost=product, wanted=30, least=8)
    return [
        request(_PLAIN, share=0.08, repeats=checkpoints, overhead=4),
        request(_SCALE_FREE, share=0.06, repeats=checkpoints, overhead=2),
    ]


@dataclass
class Sharpness:
    """Results by checkpoint, all on the same groups of examples, with each group's `deviation`."""

    plain: dict[str, xr.Dataset] = field(default_factory=dict)
    scale_free: dict[str, xr.Dataset] = field(default_factory=dict)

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


def measure_sharpness(
    landscape: Landscape,
    named: list[NamedWeights],
    plan: Plan,
    stages: StageResults,
    memory: float | None,
) -> Sharpness:
    """What the plan allows. The barriers stand without it, so an error only leaves it out."""
    if not (products := plan.allowed(_PLAIN)):
        plan.left_out.append(LeftOut("the sharpness"))
        return Sharpness()
    # A job that was planned without the second kind goes on as it began.
    if not (free_products := _SCALE_FREE in plan.steps and plan.allowed(_SCALE_FREE)):
        plan.left_out.append(LeftOut("the sharpness that ignores rescaling"))
    examples, found = plan.steps[_PLAIN].examples, Sharpness()
    training = landscape.variant(batchnorm="batch", examples=examples, held_out=False)

    def measure(number: int, point: NamedWeights) -> None:
        operator = cache(partial(hessian, training, point, memory=memory))
        plain = partial(_largest, operator, products)
        found.plain[point.name] = stages.measure(f"sharpness_{number}", plain, "Sharpness")
        if free_products:
            free = partial(_largest, lambda: operator().scaled_by_weights(), free_products)
            found.scale_free[point.name] = landscape.job.stage(f"scale_free_{number}", free)

    try:
        for number, point in enumerate(named, start=1):
            measure(number, point)
    except BasinscopeError as error:
        plan.left_out.append(LeftOut("the sharpness", str(error)))
        found.scale_free.clear()
    stages.results |= found.leaves()
    return found if len(found.plain) == len(named) else Sharpness()


def _largest(build: Callable[[], Curvature], products: int) -> xr.Dataset:
    operator, goal = build(), Goal(tol=1e-2)
    pairs = population_eigenpairs(operator, goal, max_products=products)
    result = describe(pairs, operator, goal)
    if pairs.population is not None and not pairs.population.note:
        result["deviation"] = "group", pairs.population.deviations[:, 0]
    return result
