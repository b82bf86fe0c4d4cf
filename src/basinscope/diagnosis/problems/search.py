"""The search for problems: every check that needs no Hessian of the whole network."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial

from basinscope.basins.stuck import stuck_branches
from basinscope.batches import nested
from basinscope.batches.frozen import store
from basinscope.curvature.second_order.differentiable import twice_differentiable
from basinscope.diagnosis.problems.not_finite import broken_weights, first_not_finite
from basinscope.diagnosis.problems.observed_pass import batches_within
from basinscope.diagnosis.problems.signals import signals
from basinscope.diagnosis.problems.statistics import stale_statistics
from basinscope.diagnosis.problems.wiring import wiring_problems
from basinscope.diagnosis.trees import StageResults
from basinscope.errors import BasinscopeError, brief
from basinscope.findings import problem_rules
from basinscope.findings.points import stuck_names
from basinscope.findings.problems import Problem, worst_first
from basinscope.objective.gradient_check import GradientMismatchError
from basinscope.objective.landscape import Landscape
from basinscope.objective.threshold import default_threshold
from basinscope.runtime.logs import UNSUPPORTED
from basinscope.weights.points import NamedWeights


class ProblemSearch:
    """Runs the checks at one point, with batch norm as in training. A job keeps what they find."""

    def __init__(
        self, landscape: Landscape, point: NamedWeights, stages: StageResults, left_out: list[str]
    ) -> None:
        self._landscape, self._point = landscape, point
        self._stages, self._left_out = stages, left_out
        self._found: list[Problem] = []
        self._threshold = math.nan
        self.is_complete = True

    @property
    def is_finite(self) -> bool:
        return not any(problem.kind == "not finite" for problem in self._found)

    def run(self, loss_examples: int, examples: int) -> None:
        """The loss on `loss_examples`, and the recorded passes on `examples`."""
        point, evaluated = self._point, self._landscape.variant(examples=loss_examples)
        subset = self._landscape.variant(examples=examples, held_out=False)
        training = subset.variant(batchnorm="batch")
        evaluation = self._stages.measure("evaluation", lambda: evaluated.evaluate(point))
        self._check("weights", lambda: [broken_weights(subset, point)])
        if not math.isfinite(evaluation["loss"]):
            self.explain_not_finite(evaluated, f"The loss is {float(evaluation['loss'])}.")
        elif suspect := _with_first_nan(self._landscape):
            self._check("data", lambda: [first_not_finite(suspect, point)] * self.is_finite)
        if not self.is_finite:
            return
        if evaluated.held_out is not None:
            loss = float(evaluation["loss"])
            self._threshold = default_threshold(self._landscape, point, loss, evaluated.examples)
        with self._attempting("the recorded pass"):
            self._keep_gradients(training)
            table = self._stages.measure("signals", lambda: signals(training, point))
            if not table["finite"]:
                return self.explain_not_finite(training, "The gradient is not finite.")
            self._check("statistics", lambda: [stale_statistics(subset, point, table)])
        with self._attempting("the check of residual branches"):
            self._stages.measure("branches", lambda: stuck_branches(subset, point))
        with self._attempting("the check of the gradient's path"):
            self._check("wiring", lambda: self._wiring(training))

    def explain_not_finite(self, landscape: Landscape, evidence: str) -> None:
        """Find where the values begin. `evidence` stands if a recorded pass does not show it."""
        unexplained = Problem("not finite", [], evidence, "Check the data and the loss for NaN.")
        with self._attempting("the search for the first NaN"):
            if self.is_finite:
                self._check("origin", lambda: [first_not_finite(landscape, self._point)])
        self._found += [unexplained] * self.is_finite

    def problems(self) -> list[Problem]:
        """All that the results so far show, the worst first."""
        results, found = self._stages.results, list(self._found)
        if not self.is_finite:
            return found
        shuffled = math.nan
        if "signals" in results:
            found += problem_rules.signal_problems(results["signals"])
            shuffled = float(results["signals"]["shuffled_loss"])
        if "branches" in results and (stuck := stuck_names(results["branches"])):
            found.append(problem_rules.stuck_problem(results["branches"], stuck))
        if problem := problem_rules.overfitting(results["evaluation"], shuffled, self._threshold):
            found.append(problem)
        return worst_first(found)

    def _keep_gradients(self, training: Landscape) -> None:
        """Some models keep a part of their graph only in training mode, which is no fault."""
        context = partial(twice_differentiable, device=training.device)
        with suppress(GradientMismatchError):
            network = training.differentiable(self._point, None, (training.layout.names, context))
            training.use_mode(network.run_mode)

    def _wiring(self, training: Landscape) -> Iterator[Problem]:
        blocking = {"dead units", "saturated units", "vanishing signal", "stuck branch"}
        is_blocked = any(problem.kind in blocking for problem in self.problems())
        network = training.differentiable(self._point)
        weighted = batches_within(network, training)[0]
        return wiring_problems(network, self._point, weighted, is_blocked=is_blocked)

    def _check(self, name: str, find: Callable[[], Iterable[Problem | None]]) -> None:
        stored = self._landscape.job.remember(
            f"problems of {name}", lambda: [asdict(each) for each in find() if each]
        )
        self._found += [Problem(**fields) for fields in stored]

    @contextmanager
    def _attempting(self, what: str) -> Iterator[None]:
        """A model that one check cannot run still gets the others, and the report says so."""
        try:
            yield
        except (BasinscopeError, *UNSUPPORTED) as error:
            self._left_out.append(f"{what} ({brief(error).rstrip('.')})")
            self.is_complete = False


def _with_first_nan(landscape: Landscape) -> Landscape | None:
    """The objective on the first batch that holds a NaN, which a subset may have missed."""
    for batch in landscape.data.cut():
        dense = (each for each in nested.tensors(batch) if not each.is_sparse)
        if any(each.isnan().any() for each in dense):
            return landscape.with_data(store([batch]))
    return None
