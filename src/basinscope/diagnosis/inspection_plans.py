"""How `inspect` spends its budget: first on what needs no Hessian, and the rest on curvature."""

from basinscope.curvature.preconditioners import Preconditioner
from basinscope.diagnosis import planning
from basinscope.diagnosis.curvatures import HessianAtPoint
from basinscope.diagnosis.planning import Plan, Request
from basinscope.diagnosis.recovery import run_batch_size
from basinscope.objective.landscape import Landscape
from basinscope.weights.points import Point

_GRADIENT_COST = 3


def plan_first_order(plan: Plan, landscape: Landscape, point: Point) -> None:
    """The loss, the problems and the steps that need only gradients."""
    cell = plan.seconds_per_point(landscape.variant(held_out=False), point)
    least_curvature = planning.least_curvature(planning.PRODUCT_COST * cell)
    share = 1.0 if least_curvature > plan.seconds_left / 2 else 0.5
    sets, passes = 1 if landscape.held_out is None else 2, 8 + 4 * landscape.has_batchnorm
    plan.add(Request("loss", "point", 0.12 * share, sets * cell, 1, 1, False, overhead=2))
    plan.add(Request("problems", "pass", 0.18 * share, passes * cell, 1, 1, False), at_most=512)
    # Each of the three parts of the examples is also checked and measured where it starts.
    search = Request("gradient step", "points", 0.4 * share, cell, 8, 3, False, overhead=13)
    plan.add(search, at_most=2048)
    if search.name in plan.skipped:
        return
    part = plan.steps[search.name].examples
    batch = run_batch_size(part)
    if landscape.has_batchnorm or not landscape.data.divisible:
        batch = min(part, landscape.data.blocks[0].sizes[0])
    step = _GRADIENT_COST * cell * batch / part
    runs = Request("short runs", "steps", 0.3 * share, step, 120, 6, False, overhead=part / batch)
    plan.add(runs, at_most=part, whole=True)


def plan_curvature(
    plan: Plan,
    landscape: Landscape,
    point: Point,
    scaling: Preconditioner | None,
    hessian: HessianAtPoint,
) -> None:
    alone = landscape.variant(held_out=False)
    cell = plan.seconds_per_point(alone, point)
    product = planning.PRODUCT_COST * cell
    if "extreme eigenvalues" not in plan.skipped:
        product = planning.seconds_per_product(alone.variant(batchnorm="batch"), hessian, cell)
    is_costly = planning.least_curvature(product) > planning.ALWAYS_SECONDS
    scaled = [Request("optimizer's sharpness", "products", 0.1, product, 30, 6, is_costly)]
    scaled *= scaling is not None and scaling.rule.adaptive
    plan.add(
        Request("extreme eigenvalues", "products", 0.3, product, 60, 10, is_costly, overhead=4),
        *scaled,
        Request("layers", "products", 0.04, product, 16, 6, is_costly),
        Request("negative curvature", "products", 0.08, product, 30, 8, is_costly, overhead=6),
        Request("Gauss-Newton step", "products", 0.04, product, 12, 4, is_costly, overhead=4),
        Request("density", "products", 0.3 - 0.1 * len(scaled), product, 120, 30),
    )
    plan.add(Request("surface", "points", 0.24, cell, 700, 25, is_costly, overhead=4), at_most=2048)
