"""One point: its surface, its curvature and what they mean."""

from dataclasses import asdict
from typing import Any, Unpack

import xarray as xr

from basinscope.basins.stuck import stuck_branches
from basinscope.core.checks import positive_number
from basinscope.core.objective import Objective
from basinscope.core.weights import Named, Weights, weights_name
from basinscope.curvature.densities import density_of
from basinscope.curvature.extremes import describe, eigenpairs, eigenvalues_of
from basinscope.curvature.operators import Curvature, MatrixOptions, hessian
from basinscope.curvature.preconditioners import OptimizerState, Preconditioner
from basinscope.curvature.traces import trace_of
from basinscope.diagnosis import planning
from basinscope.diagnosis.learning_rates import PLAIN_DESCENT, advice_for, users_optimizer
from basinscope.diagnosis.planning import Plan, Want
from basinscope.diagnosis.trees import budget_finding, scalars_of, titled, tree_of
from basinscope.errors import BasinscopeError
from basinscope.findings import points, verdicts
from basinscope.findings.overview import loss_finding
from basinscope.findings.points import Advice
from basinscope.findings.verdicts import Stationarity
from basinscope.linalg.lanczos import Goal
from basinscope.progress import say
from basinscope.slices.descents import descent
from basinscope.slices.surfaces import surface

# The lowest eigenvalue is wanted only to a fraction of the saddle limit.
_BOTH_ENDS = Goal(1, "both", tol=5e-3, floor=0.5)
_ORDER = ("surface", "eigenvalues", "preconditioned", "descent", "density", "layers")


def inspect(
    objective: Objective,
    weights: Weights = None,
    *,
    budget: float = 300,
    examples: int | None = None,
    optimizer: OptimizerState | None = None,
    threshold: float | None = None,
    saddle_ratio: float = verdicts.SADDLE_RATIO,
    flat_ratio: float = verdicts.FLAT_RATIO,
    method: str = "autograd",
    memory: float | None = None,
) -> xr.DataTree:
    """Is this point a minimum, how sharp is it, and which learning rate can it take?

    The measurements are fitted to `budget` seconds, on `examples` if that is given.
    `attrs["verdict"]` is "still descending", "saddle", "flat", "minimum, within tolerance" or
    "undecided". Curvature is taken with `batchnorm="batch"`, which is what training sees.
    The advice is for `optimizer`, or the one saved in the checkpoint, or else plain descent.
    """
    plan = Plan(objective, budget, examples)
    limits = {"threshold": threshold, "saddle_ratio": saddle_ratio, "flat_ratio": flat_ratio}
    limits = {k: positive_number(k, value) for k, value in limits.items() if value is not None}
    name = weights_name(weights, "model")
    point = Named(objective.point(weights), name)
    objective.variant(examples=32).require_finite(point, name)
    options: Any = {"method": method, "memory": memory}
    left_out: list[str] = []
    scaling = users_optimizer(optimizer, weights, objective.model, left_out)
    _fill(plan, objective, point, scaling, options)
    say(str(plan))

    def subset(step: str) -> Objective:
        return objective.variant(examples=plan.steps[step].examples)

    results = {"evaluation": subset("loss").evaluate(point)}
    training = objective.variant(batchnorm="batch", held_out=False)
    standing, advice = _curvature(training, point, plan, scaling, limits, results, **options)
    try:
        results["branches"] = stuck_branches(subset("extreme eigenvalues"), point)
    except BasinscopeError as error:
        left_out.append(f"the check of residual branches ({str(error).rstrip('.')})")
    if cells := plan.allowed("surface"):
        around = subset("surface").variant(held_out=False)
        results["surface"] = surface(around, point, points=planning.grid_side(cells))
    left_out += [f"the {step}" for step in ("surface", "density", "layers") if step not in results]

    stuck = points.branches_finding(results["branches"]) if "branches" in results else None
    findings = [
        points.point_finding(name, standing),
        *([stuck] if stuck else []),
        points.advice_finding(advice),
        loss_finding(results["evaluation"]),
        *budget_finding(plan, left_out),
    ]
    summary = {
        "verdict": standing.verdict,
        "checkpoint": name,
        **scalars_of(results["evaluation"]),
        "point": asdict(standing),
        "learning_rate": asdict(advice),
        "stuck_branches": [] if not stuck else _stuck_names(results["branches"]),
    }
    if "branches" in results and not results["branches"].sizes.get("branch"):
        del results["branches"]
    ordered = {key: results[key] for key in _ORDER if key in results} | results
    return tree_of("inspect", ordered, summary, findings, plan)


def _stuck_names(branches: xr.Dataset) -> list[str]:
    return [str(name) for name in branches["branch"].values[branches["stuck"].values]]


def _fill(
    plan: Plan,
    objective: Objective,
    point: Named,
    scaling: Preconditioner | None,
    options: MatrixOptions,
) -> None:
    alone = objective.variant(held_out=False)
    cell = planning.seconds_per_point(alone, point)
    product = planning.seconds_per_product(alone.variant(batchnorm="batch"), point, options)
    sets = 1 if objective.held_out is None else 2
    plan.add(Want("loss", "point", 0.05, sets * cell, 1, 1, optional=False, overhead=3))
    adaptive = Want("optimizer's sharpness", "products", 0.1, product, 20, 8, optional=False)
    plan.add(
        Want("line search", "points", 0.02, 1.5 * cell, 13, 7, optional=False, overhead=3),
        Want("extreme eigenvalues", "products", 0.33, product, 60, 12, optional=False, overhead=4),
        *([adaptive] if scaling and scaling.rule.adaptive else []),
        Want("layers", "products", 0.04, product, 16, 6),
        Want(
            "density",
            "products",
            0.2 if scaling and scaling.rule.adaptive else 0.3,
            product,
            120,
            30,
        ),
    )
    plan.add(Want("surface", "points", 0.26, cell, 31 * 31, 25, overhead=4), at_most=2048)


def _curvature(
    training: Objective,
    point: Named,
    plan: Plan,
    scaling: Preconditioner | None,
    limits: dict[str, Any],
    results: dict[str, xr.Dataset],
    **options: Unpack[MatrixOptions],
) -> tuple[Stationarity, Advice]:
    """Everything that needs the Hessian, on one set of kept graphs."""
    examples = plan.steps["extreme eigenvalues"].examples
    operator = hessian(training.variant(examples=examples), point, **options)
    most = plan.allowed("extreme eigenvalues")
    goal = _BOTH_ENDS if operator.size > 1 else Goal()
    pairs = eigenpairs(operator, goal, max_products=most, seconds=max(plan.seconds_left, 1) * 2)
    results["eigenvalues"] = describe(pairs, operator, goal)
    # On its own sample, a subset's gradient descends even at a true minimum of all the data.
    elsewhere = training.variant(examples=examples, draw=1)
    largest, smallest = float(pairs.values[0]), float(pairs.values[-1])
    search = descent(
        elsewhere, point.name, point, operator.gradient, largest, plan.allowed("line search")
    )
    results["descent"] = search
    lowest = pairs.vectors[-1:].clone()
    loss = float(search["loss"][0])
    known = {
        "loss": loss,
        "drop": float(search["drop"]),
        "largest": largest,
        "smallest": smallest,
        "smallest_error": float(pairs.residuals[-1]),
        "threshold": verdicts.default_threshold(loss),
    } | limits
    del pairs
    advice = _advice(operator, scaling, plan, results)
    if products := plan.allowed("layers"):
        results["layers"] = trace_of(operator, products=products, by_layer=True)
    if products := plan.allowed("density"):
        probes = max(products // 30, 2)
        results["density"] = density_of(operator, probes=probes, steps=products // probes)
    del operator
    if Stationarity(**known).verdict == verdicts.SADDLE and examples < training.examples:
        known["smallest_elsewhere"] = float(
            (hessian(elsewhere, point, **options).apply(lowest) * lowest).sum()
        )
    return Stationarity(**known), advice


def _advice(
    operator: Curvature, scaling: Preconditioner | None, plan: Plan, results: dict[str, xr.Dataset]
) -> Advice:
    if scaling is None:
        return advice_for(PLAIN_DESCENT, results["eigenvalues"])
    scaled = operator.preconditioned(scaling)
    roots = scaling.roots()
    if not scaling.rule.adaptive and all(roots.get(name) == 1 for name in operator.names):
        return advice_for(scaling.rule, results["eigenvalues"])
    most = plan.allowed("optimizer's sharpness") if scaling.rule.adaptive else 20
    found = eigenvalues_of(scaled, Goal(tol=1e-2), max_products=most)
    results["preconditioned"] = titled(found, f"Sharpness as {scaling.rule.name} sees it")
    return advice_for(scaling.rule, found)
