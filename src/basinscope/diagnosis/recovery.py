"""The loss that can be recovered from a point, by a few steps tried on fresh examples."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, fields
from functools import cached_property, partial
from itertools import cycle, islice

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from basinscope.batches.frozen import count
from basinscope.curvature.extremes import eigenpairs
from basinscope.curvature.operators import Curvature
from basinscope.diagnosis.problems.observed_pass import batches_within, gradients_of
from basinscope.diagnosis.trials import disjoint_parts
from basinscope.findings import convergence
from basinscope.findings.convergence import Trial
from basinscope.linalg.lanczos import Goal
from basinscope.linalg.symmetric import NotFiniteError, inner_products, multiply, norm
from basinscope.objective.gains import gain
from basinscope.objective.landscape import Landscape
from basinscope.objective.measurement import Measurement
from basinscope.objective.provenance import labelled
from basinscope.objective.threshold import adam_epsilon, default_threshold
from basinscope.runtime.progress import task
from basinscope.slices import subspaces
from basinscope.slices.samples import Samples
from basinscope.weights.points import NamedWeights, Point

# The weights after a step of some length.
Move = Callable[[float], Point]
Hessian = Callable[..., Curvature]

_POINTS = 6  # Of a line search that follows Hessian products.
_STEPS_IN_A_RUN = 30
_USUAL_RATE, _HIGHEST_RATE = 1e-2, 1.0
_DAMPING = 1e-3  # As a share of the curvature along the gradient.


def run_batch_size(examples: int) -> int:
    return min(32, max(examples // 2, 2))


class Recovery:
    """Tries steps from one point, with batch norm as in training.

    On any sample, the gradient descends and the Hessian curves down, even at a true minimum.
    So one part of the examples finds a direction, a second chooses the length, and a third shows
    the gain. Data that cannot be split plays all three parts.
    """

    def __init__(self, landscape: Landscape, point: NamedWeights, examples: int) -> None:
        training = landscape.variant(batchnorm="batch", held_out=False)
        parts = disjoint_parts(training, 3, examples)
        self.held_apart = parts is not None
        self._finding, self._choosing, self._showing = parts or [training] * 3
        self._whole, self._point = landscape, point
        self._reach = max(subspaces.norm(landscape.layout, point), 1.0)
        self._job = landscape.job
        self.tried: dict[str, xr.Dataset] = {}

    @property
    def trials(self) -> dict[str, Trial]:
        numbers = [each.name for each in fields(Trial)[1:]]
        return {
            step: Trial(step, *(float(found[name]) for name in numbers))
            for step, found in self.tried.items()
        }

    @property
    def loss(self) -> float:
        return float(self.tried[convergence.GRADIENT]["start_loss"])

    @property
    def default_threshold(self) -> float:
        return self._job.remember("default threshold", lambda: self._threshold_at(self.loss))

    @property
    def curvature_elsewhere(self) -> float | None:
        """Along the lowest eigenvector, on the examples that show the gains."""
        found = self.tried.get(convergence.NEGATIVE_CURVATURE)
        return None if found is None else float(found["elsewhere"])

    def try_gradient(self, points: int) -> xr.Dataset:
        """Also gives the line search as a result of its own."""

        def search() -> xr.Dataset:
            length = math.hypot(*(norm(each.flatten()) for each in self._gradient.values()))
            move = partial(self._along, self._gradient, -1)
            found = self._search([move], self._aim, length**2, length, points)
            return found.assign(gradient_norm=length)

        found = self._keep(convergence.GRADIENT, search)
        along = [name for name, each in found.items() if each.ndim]
        line = found[[*along, "gradient_norm"]].assign(drop=found["expected"])
        weights = {self._point.name: self._point}
        return labelled(line, "descent", self._choosing, weights, {"points": points})

    def try_short_runs(self, steps: int) -> None:
        self._keep(convergence.SHORT_RUN, lambda: self._runs(self._point, self._gradient, steps))
        vars(self).pop("_gradient", None)  # It is as large as the model.

    def try_gauss_newton(self, hessian: Hessian, products: int) -> None:
        def search() -> xr.Dataset:
            operator = hessian(self._finding, matrix="gauss-newton")
            step = _conjugate_gradients(operator, products)
            move = partial(self._along, operator.layout.unflatten(step), -1)
            return self._search([move], 0.3, 1, norm(step), _POINTS)

        self._keep(convergence.GAUSS_NEWTON, search)

    def try_negative_curvature(
        self, hessian: Hessian, products: int, threshold: float, steps: int
    ) -> None:
        """Both ways along the lowest eigenvector. If that helps a little, a run goes on from it."""
        direction: Point = {}

        def lowest() -> Point:
            operator = hessian(self._finding)
            goal = Goal(1, "smallest", tol=0.02, floor=0.5)
            pairs = eigenpairs(operator, goal, max_products=products)
            return {"value": torch.tensor(pairs.values)} | {
                f"vector {name}": part
                for name, part in operator.layout.unflatten(pairs.vectors[0].clone()).items()
            }

        found = self._job.tensors("lowest eigenvector", lowest)
        for name in self._finding.layout.names:
            if f"vector {name}" in found:
                direction[name] = found[f"vector {name}"].to(self._point[name])

        def search() -> xr.Dataset:
            moves = [partial(self._along, direction, sign) for sign in (1, -1)]
            bend = math.sqrt(max(-float(found["value"]) / 2, 0))
            result = self._search(moves, math.sqrt(self._aim), bend, 1, _POINTS)
            elsewhere = hessian(self._showing)
            vector = elsewhere.layout.flatten(direction).to(elsewhere.dtype)
            return result.assign(
                elsewhere=float(inner_products(elsewhere.apply(vector[None]), vector))
            )

        first = self._keep(convergence.NEGATIVE_CURVATURE, search)
        trials = self.trials
        if trials[convergence.NEGATIVE_CURVATURE].recovers(0) and not any(
            trial.recovers(threshold) for trial in trials.values()
        ):
            start = self._along(direction, (1, -1)[int(first["move"])], float(first["length"]))
            self._keep(
                convergence.ESCAPE, lambda: self._runs(start, self._gradient_at(start), steps)
            )

    def result(self, threshold: float) -> xr.Dataset:
        """A row for each kind of step."""
        rows = np.array([astuple(trial)[1:] for trial in self.trials.values()])
        columns = {
            each.name: ("trial", row) for each, row in zip(fields(Trial)[1:], rows.T, strict=True)
        }
        scalars = {"loss": self.loss, "threshold": threshold, "held_apart": self.held_apart}
        table = xr.Dataset(columns | scalars, {"trial": list(self.tried)})
        return labelled(table, "recovery", self._showing, {self._point.name: self._point})

    def _keep(self, step: str, search: Callable[[], xr.Dataset]) -> xr.Dataset:
        weights = {self._point.name: self._point}
        self.tried[step] = self._job.stage(
            f"trial of {step}", lambda: labelled(search(), "trial", self._choosing, weights)
        )
        return self.tried[step]

    @cached_property
    def _before(self) -> tuple[Measurement, Measurement]:
        chosen, shown = (part.measure(self._point)[""] for part in (self._choosing, self._showing))
        if not math.isfinite(chosen.loss + shown.loss):
            raise NotFiniteError("The loss is not finite on some examples.")
        return chosen, shown

    def _threshold_at(self, loss: float) -> float:
        return default_threshold(self._whole, self._point, loss, self._showing.examples)

    @cached_property
    def _aim(self) -> float:
        """The gain that sets the length of the first step tried."""
        loss = abs(self._before[0].loss)
        threshold = self._threshold_at(loss)
        return min(threshold, loss / 2) or threshold

    @cached_property
    def _gradient(self) -> Point:
        return self._gradient_at(self._point)

    def _gradient_at(self, point: Point) -> Point:
        network = self._finding.differentiable(point)
        total: Point = {}
        terms: list[Callable[[], Tensor]] = [
            partial(network.loss, each) for each in batches_within(network, self._finding)
        ]
        with network.running(), torch.inference_mode(False), torch.enable_grad():
            for term in [*terms, network.penalty]:
                for name, part in gradients_of(term(), network).items():
                    total[name] = total[name] + part if name in total else part
        return total

    def _along(self, direction: Mapping[str, Tensor], sign: int, length: float) -> Point:
        point = self._point
        moved = {n: point[n].add(d.to(point[n]), alpha=sign * length) for n, d in direction.items()}
        return point | moved

    def _runs(self, start: Point, gradient: Point, steps: int) -> xr.Dataset:
        """Adam with its rate falling to zero, at a few rates. Its first step is rate·sign(g)."""
        runs = min(max(steps // _STEPS_IN_A_RUN, 2), 4)
        network = self._finding.differentiable(start)
        batches = network.weighted_batches(run_batch_size(self._finding.examples))
        order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(0)).tolist()
        examples = sum(count(each.batch) for each in batches)

        def run(rate: float) -> Point:
            network.load(start)
            adam = torch.optim.Adam(
                network.parameters.values(), rate, eps=adam_epsilon(self._before[0].loss)
            )
            with network.running(), torch.inference_mode(False), torch.enable_grad():
                for number, index in enumerate(islice(cycle(order), steps // runs)):
                    adam.param_groups[0]["lr"] = rate * (1 - number / (steps // runs))
                    scale = examples / count(batches[index].batch)
                    loss = scale * network.loss(batches[index]) + network.penalty()
                    found = gradients_of(loss, network)
                    for name, parameter in network.parameters.items():
                        parameter.grad = found.get(name)
                    adam.step()
                    adam.zero_grad()
                    if not loss.isfinite():
                        break
            return start | {name: p.detach().clone() for name, p in network.parameters.items()}

        slope = sum(float(each.abs().sum()) for each in gradient.values())
        first = min(2 * self._aim / slope, _USUAL_RATE) if slope else 0
        return self._search([run], first, 1, self._reach / _HIGHEST_RATE, runs)

    def _search(
        self, moves: Sequence[Move], aim: float, slope: float, speed: float, points: int
    ) -> xr.Dataset:
        """Choose the best of `moves` and its length, and show its gain on the last part.

        The first length is `aim` / `slope`. The weights move by `speed` for each unit of length,
        and never by more than their own norm.
        """
        before, shown_before = self._before
        longest = self._reach / speed if 0 < speed < math.inf and aim and slope else 0.0
        best, lowest, weights = (0, 0.0), before.loss, None
        lines = [{0.0: before} for _ in moves]
        with task("Trying steps", len(moves) * points) as advance:
            for index, (move, line) in enumerate(zip(moves, lines, strict=True)):
                length = longest and min(aim / slope, longest)
                while length and len(line) <= points:
                    line[length] = self._choosing.measure(moved := move(length))[""]
                    if line[length].loss < lowest:
                        best, lowest, weights = (index, length), line[length].loss, moved
                    length = next_length({t: each.loss for t, each in line.items()}, longest)
                    advance()
        after = shown_before if weights is None else self._showing.measure(weights)[""]
        shown = gain(shown_before, after, self._showing.data)
        samples, lengths = Samples(len(lines[best[0]])), sorted(lines[best[0]])
        for place, length in enumerate(lengths):
            samples.put(place, {"": lines[best[0]][length]})
        return samples.dataset(step=np.array(lengths)).assign(
            move=best[0],
            length=best[1],
            expected=before.loss - lowest,
            start_loss=(before.loss + shown_before.loss) / 2,
            **shown.variables("gain"),
        )


def next_length(losses: Mapping[float, float], longest: float) -> float:
    """Where a line search should look next, on a logarithmic scale. 0 ends it."""
    lengths = sorted(losses)
    values = np.nan_to_num([losses[length] for length in lengths], nan=np.inf)
    place = int(values.argmin())
    best = lengths[place]
    if place == 0:
        return lengths[1] / 5
    if place == len(lengths) - 1:
        return min(3 * best, longest) if best < longest else 0.0
    if place == 1:
        return best / 3
    neighbour = lengths[place - 1 if values[place - 1] < values[place + 1] else place + 1]
    return math.sqrt(best * neighbour) if abs(math.log(best / neighbour)) > 0.7 else 0.0


def _conjugate_gradients(operator: Curvature, products: int) -> Tensor:
    """(G + damping)⁻¹·gradient, as far as so many products reach."""
    residual = operator.gradient.clone()
    step, direction = torch.zeros_like(residual), residual.clone()
    squares, damping = norm(residual) ** 2, None
    enough = 1e-6 * squares
    for _ in range(products if squares else 0):
        product = multiply(operator, direction[None])[0]
        curvature = float(inner_products(direction, product))
        if not curvature > 0:
            break
        damping = damping or _DAMPING * curvature / squares
        length = squares / (curvature + damping * norm(direction) ** 2)
        step.add_(direction, alpha=length)
        residual.sub_(product.add_(direction, alpha=damping), alpha=length)
        before, squares = squares, norm(residual) ** 2
        if squares <= enough:
            break
        direction.mul_(squares / before).add_(residual)
    return step
