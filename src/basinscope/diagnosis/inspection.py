"""`inspect`: the loss landscape around one checkpoint, and what it means for training."""

from collections.abc import Sequence
from dataclasses import replace
from math import isfinite, nan
from typing import Any, Unpack, get_args

import xarray as xr

from basinscope.curvature.operators import MatrixOptions, Method
from basinscope.curvature.preconditioners import OptimizerState, Preconditioner
from basinscope.diagnosis import planning
from basinscope.diagnosis.curvatures import CurvatureAtPoint, HessianAtPoint, users_optimizer
from basinscope.diagnosis.inspection_plans import plan_curvature, plan_first_order
from basinscope.diagnosis.inspection_summary import inspection_tree
from basinscope.diagnosis.planning import Plan
from basinscope.diagnosis.problems.search import ProblemSearch
from basinscope.diagnosis.recovery import Recovery
from basinscope.diagnosis.trees import StageResults
from basinscope.findings import convergence, verdicts
from basinscope.findings.convergence import Stationarity
from basinscope.findings.points import Advice
from basinscope.jobs.job import RunOptions, run_job
from basinscope.jobs.stages import NOT_ASKED, LeftOut
from basinscope.linalg.symmetric import NotFiniteError
from basinscope.objective.gradient_check import GradientMismatchError
from basinscope.objective.landscape import Landscape, ObjectiveLike, landscape_of
from basinscope.runtime.checks import one_of, positive_number
from basinscope.slices.subspaces import moving_names
from basinscope.slices.surfaces import surface
from basinscope.weights.points import NamedWeights, Weights, weights_name

# Each stage's words, and its parts of the plan.
_STAGES = {
    "loss": ("the loss", ()),
    "problems": ("the search for problems", ("problems",)),
    "convergence": (
        "the steps that give the verdict",
        ("gradient step", "short runs", "negative curvature", "Gauss-Newton step"),
    ),
    "sharpness": ("the sharpness", ("extreme eigenvalues", "optimizer's sharpness")),
    "layers": ("the curvature by layer", ("layers",)),
    "density": ("the density", ("density",)),
    "surface": ("the surface", ("surface",)),
}


def inspect(
    objective: ObjectiveLike,
    weights: Weights = None,
    *,
    stages: Sequence[str] | None = None,
    budget: float = 300,
    examples: int | None = None,
    optimizer: OptimizerState | None = None,
    threshold: float | None = None,
    saddle_ratio: float = verdicts.SADDLE_RATIO,
    flat_ratio: float = verdicts.FLAT_RATIO,
    method: Method = "autograd",
    memory: float | None = None,
    **run: Unpack[RunOptions],
) -> xr.DataTree:
    """Diagnose one checkpoint: what is wrong with it, is it converged, and how sharp is it?

    A recorded forward and backward pass names problems such as dead units, a vanishing gradient
    or unscaled inputs. Steps that are found on some examples and tried on others show how much
    loss can still be recovered. The rest of the budget goes to the Hessian's extreme eigenvalues,
    its trace by layer, its spectral density, and the loss landscape around the point. Batch norm
    runs as in training.

    Parameters
    ----------
    objective
        The model, its loss and its data.
    weights
        A checkpoint's path, a state dict, a module, or None for the model's own weights.
    stages
        What to measure, of "loss", "problems", "convergence", "sharpness", "layers", "density"
        and "surface"; by default all. What a stage needs is measured too. Without "convergence",
        the verdict is "undecided".
    budget
        The seconds that the work is fitted to. What a verdict needs is always measured.
    examples
        How many examples to measure on. By default the budget decides.
    optimizer
        The optimizer, or its state dict, whose stability limit is wanted. By default
        it is the one saved in the checkpoint, or else plain gradient descent.
    threshold
        The point is still descending if some step recovers more loss than this. By default
        it is the larger of 5% of the loss and 1% of the best constant prediction's loss.
    saddle_ratio
        A step along negative curvature is tried if an eigenvalue lies below minus this share of
        the largest in size. It is a saddle if that step leads down and the gradient does not.
    flat_ratio
        It is flat if no eigenvalue exceeds this share of the loss in size.
    method
        How Hessian-vector products are computed, as in `hessian`.
    memory
        The most bytes that the Hessian's work may hold, as in `hessian`.
    **run
        How the work runs. None of these changes a value.

        - `out`: a netCDF file. Work is stored as it finishes, and the same call resumes.
        - `overwrite`: whether to start afresh, and replace whatever `out` holds.
        - `ray`: where Ray workers share the points: "local", "auto" or a cluster's address.

    Returns
    -------
    xarray.DataTree
        A leaf for each measurement. `attrs["verdict"]` is "still descending", "saddle", "flat",
        "minimum, within tolerance" or "undecided". `attrs["problems"]` is a JSON list, the worst
        first, of records with `kind`, `where` (names of modules), `evidence` and `fix`.
        `attrs["summary"]` has the figures and the findings as JSON.

    Examples
    --------
    >>> import json
    >>> dead = first | {"1.bias": first["1.bias"] - 100}
    >>> worst = json.loads(bs.inspect(objective, dead, budget=1).attrs["problems"])[0]
    >>> worst["where"]
    ['1']
    """
    landscape = landscape_of(objective, weights)
    plan = Plan(landscape, budget, examples)
    named = [stages] if isinstance(stages, str) else _STAGES if stages is None else stages
    wanted = {"loss", *(one_of("A stage", name, _STAGES) for name in named)}
    if wanted & {"convergence", "layers", "density"}:
        wanted.add("sharpness")
    for name, (words, parts) in _STAGES.items():
        if name not in wanted:
            plan.skipped.update(parts)
            plan.left_out.append(LeftOut(words, NOT_ASKED))
    given = {"threshold": threshold, "saddle_ratio": saddle_ratio, "flat_ratio": flat_ratio}
    limits = {k: positive_number(k, value) for k, value in given.items() if value is not None}
    one_of("method", method, get_args(Method))
    matrix: MatrixOptions = {"method": method, "memory": memory}
    if memory is not None:
        positive_number("memory", memory)
    point = NamedWeights(landscape.point(weights), weights_name(weights, "model"))
    scaling = users_optimizer(optimizer, weights, landscape.model, plan.left_out)

    def work(landscape: Landscape) -> xr.DataTree:
        with StageResults.shown(landscape.job, "inspect") as stages:
            return _Inspection(landscape, point, plan, stages, limits).run(scaling, matrix)

    options: dict[str, Any] = {"budget": budget, "examples": examples, **given, "method": method}
    options["the optimizer"] = scaling and str(scaling.rule)
    if len(wanted) < len(_STAGES):
        options["stages"] = sorted(wanted)
    return run_job(landscape, "inspect", {point.name: point}, options, work, **run)


class _Inspection:
    """The stages in their order, the cheapest first. Each adds to what is known of the point."""

    def __init__(
        self,
        landscape: Landscape,
        point: NamedWeights,
        plan: Plan,
        stages: StageResults,
        limits: dict[str, Any],
    ) -> None:
        self._landscape, self._point, self._plan, self._stages = landscape, point, plan, stages
        self._known = replace(Stationarity(loss=nan, threshold=nan), **limits)
        self._has_threshold = "threshold" in limits
        self._advice: Advice | None = None

    def run(self, scaling: Preconditioner | None, matrix: MatrixOptions) -> xr.DataTree:
        landscape, point, plan = self._landscape, self._point, self._plan
        plan.settle(landscape.job, lambda: plan_first_order(plan, landscape, point), "first plan")
        search = ProblemSearch(landscape, point, self._stages, plan.left_out)
        evaluated = landscape.variant(examples=plan.steps["loss"].examples)
        loss = self._stages.measure("evaluation", lambda: evaluated.evaluate(point))["loss"]
        if "problems" in plan.steps or not isfinite(loss):
            examples = plan.steps.get("problems", plan.steps["loss"]).examples
            search.run(plan.steps["loss"].examples, examples)
        else:
            search.is_complete = False
        hessian = HessianAtPoint(point, matrix, plan.left_out)
        try:
            if search.is_finite:
                recovery = self._try_first_order_steps() if "gradient step" in plan.steps else None
                plan.settle(
                    landscape.job, lambda: plan_curvature(plan, landscape, point, scaling, hessian)
                )
                if "extreme eigenvalues" in plan.steps:
                    self._measure_curvature(recovery, scaling, hessian)
                self._measure_surface()
        except NotFiniteError as error:
            used = max(step.examples for step in plan.steps.values())
            subset = landscape.variant(batchnorm="batch", examples=3 * used, held_out=False)
            search.explain_not_finite(subset, str(error))
        except GradientMismatchError:  # Of every parameter.
            plan.left_out.append(
                LeftOut("the curvature", "no parameter's gradient is the slope of the loss")
            )
        results = self._stages.results
        return inspection_tree(point.name, search, self._known, self._advice, results, plan)

    def _try_first_order_steps(self) -> Recovery:
        plan = self._plan
        recovery = Recovery(self._landscape, self._point, plan.steps["gradient step"].examples)
        self._stages.results["descent"] = recovery.try_gradient(plan.allowed("gradient step"))
        recovery.try_short_runs(plan.allowed("short runs"))
        self._note(recovery)
        return recovery

    def _measure_curvature(
        self, recovery: Recovery | None, scaling: Preconditioner | None, hessian: HessianAtPoint
    ) -> None:
        curvature = CurvatureAtPoint(self._landscape, hessian, self._plan, self._stages)
        if (ends := curvature.both_ends(self._known.saddle_ratio)) is None:
            return
        largest, smallest = (float(value) for value in ends["eigenvalue"][[0, -1]])
        error = float(ends["residual"][-1])
        self._known = replace(self._known, largest=largest, smallest=smallest, smallest_error=error)
        self._advice = curvature.advice(scaling)
        curvature.measure_layers()
        if recovery and not (self._known.recovered_by(convergence.GRADIENT) or self._known.is_flat):
            curvature.release()
            self._try_second_order_steps(recovery, hessian)
        curvature.measure_density()

    def _try_second_order_steps(self, recovery: Recovery, hessian: HessianAtPoint) -> None:
        plan = self._plan
        if self._known.curves_down and (products := plan.allowed("negative curvature")):
            threshold, steps = self._known.threshold, plan.allowed("short runs")
            recovery.try_negative_curvature(hessian, products, threshold, steps)
            self._note(recovery)
        is_open = self._landscape.task.loss is not None and not self._known.recovered_by()
        if is_open and (products := plan.allowed("Gauss-Newton step")):
            recovery.try_gauss_newton(hessian, products)
            self._note(recovery)

    def _note(self, recovery: Recovery) -> None:
        self._known = replace(
            self._known,
            loss=recovery.loss,
            threshold=self._known.threshold if self._has_threshold else recovery.default_threshold,
            trials=recovery.trials,
            held_apart=recovery.held_apart,
            smallest_elsewhere=recovery.curvature_elsewhere,
        )
        self._stages.results["recovery"] = recovery.result(self._known.threshold)

    def _measure_surface(self) -> None:
        landscape, point = self._landscape, self._point
        if not (affordable := self._plan.allowed("surface")):
            return
        around = landscape.variant(examples=self._plan.steps["surface"].examples, held_out=False)
        grid = planning.grid_for(affordable)
        if not any(point[name].any() for name in moving_names(landscape.layout, point)):
            grid["directions"] = "none"  # Scaled to weights of zero, they would vanish.
        self._stages.measure("surface", lambda: surface(around, point, **grid))
