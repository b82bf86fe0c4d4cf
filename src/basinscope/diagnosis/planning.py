"""Fitting examples and points to a time budget."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from basinscope.curvature.operators import Curvature
from basinscope.jobs.stages import LeftOut
from basinscope.objective.job import Job
from basinscope.objective.landscape import Landscape
from basinscope.runtime.checks import positive_number, whole_number
from basinscope.runtime.devices import synchronise
from basinscope.runtime.progress import say
from basinscope.weights.points import Point

# The rest of the budget absorbs set-up, drawing and the error of the timings.
PLANNED_SHARE = 0.75
USUAL_LEAST_EXAMPLES = 256
TOLERANCE = 0.02
PRODUCT_COST = 7  # A Hessian product, in evaluations of the loss.
# What takes fewer seconds than this is measured whatever the budget.
ALWAYS_SECONDS = 5
_FEW_PRODUCTS, _FEW_EXAMPLES = 14, 16
_PROBE_SECONDS = 0.1


@dataclass(frozen=True)
class Request:
    """A measurement: the count it would like, and the least that is worth taking."""

    name: str
    unit: str
    share: float  # Of the budget. What it leaves goes to the next.
    cost: float  # Seconds for each example and unit.
    wanted: int
    least: int
    optional: bool = True
    repeats: int = 1
    overhead: float = 0  # Units' worth of set-up.

    def seconds(self, examples: int, count: int) -> float:
        return self.cost * examples * self.repeats * (count + self.overhead) if count else 0.0

    def count_within(self, seconds: float, examples: int) -> int:
        each = self.cost * examples * self.repeats
        count = min(self.wanted, int(seconds / each - self.overhead))
        return count if count >= self.least else 0 if self.optional else self.least


@dataclass(frozen=True)
class Step:
    """A measurement as it was planned."""

    want: Request  # Stored plans have it under this name.
    examples: int
    count: int

    @property
    def seconds(self) -> float:
        return self.want.seconds(self.examples, self.count)

    def __str__(self) -> str:
        times = f"{self.want.repeats} × " if self.want.repeats > 1 else ""
        what = (
            f"up to {times}{self.count} {self.want.unit} on {self.examples:,} examples, "
            f"{max(self.seconds, 1):.0f} s"
        )
        return f"{self.want.name:<24}{what if self.count else 'only if time is left'}"


class Plan:
    """What will be measured, on how many examples, and how long that should take."""

    def __init__(self, landscape: Landscape, budget: float, examples: int | None) -> None:
        self.budget = positive_number("budget", budget)
        self.available = landscape.examples
        self._fixed = None if examples is None else whole_number("examples", examples)
        self._batch = landscape.data.blocks[0].sizes[0]
        self._started = time.monotonic() - min(landscape.seconds_spent, self.budget / 2)
        self._job, self._spare = landscape.job, 0.0
        self._allowed: dict[str, int] = {}
        self._cell = 0.0
        self.steps: dict[str, Step] = {}
        self.left_out: list[LeftOut] = []
        self.skipped: set[str] = set()  # Requests that are not planned.

    @property
    def seconds_left(self) -> float:
        return self.budget - (time.monotonic() - self._started)

    def settle(self, job: Job, fill: Callable[[], None], key: str = "plan") -> None:
        """Add steps with `fill`, or take those of the job being resumed, and print them."""
        earlier = dict(self.steps)

        def made() -> dict[str, Any]:
            fill()
            return {"steps": [asdict(s) for name, s in self.steps.items() if name not in earlier]}

        self._job, self._spare = job, 0.0
        steps = job.remember(key, made)["steps"]
        added = {
            s["want"]["name"]: Step(Request(**s["want"]), s["examples"], s["count"]) for s in steps
        }
        self.steps = earlier | added
        if added:
            say(self._in_words(list(added.values()), is_first=not earlier))

    def seconds_per_point(self, landscape: Landscape, point: Point) -> float:
        """Timed once, for all the parts of a plan."""
        self._cell = self._cell or seconds_per_point(landscape, point, self.budget / 200)
        return self._cell

    def add(self, *requests: Request, at_most: int | None = None, whole: bool = False) -> None:
        """Plan measurements on one shared subset, or on the `whole` data."""
        if not (requests := tuple(each for each in requests if each.name not in self.skipped)):
            return
        pool = PLANNED_SHARE * max(self.seconds_left, 0)
        room = self._spare + pool * sum(request.share for request in requests)
        most = min(at_most or self.available, self.available)
        examples = most if whole else self._examples(requests, room, most)
        # Each first gets its least, if there is room for all; the shares divide what remains.
        floors = [request.seconds(examples, request.least) for request in requests]
        floors = floors if sum(floors) <= room else [0] * len(requests)
        free, shares = room - sum(floors), sum(request.share for request in requests)
        self._spare = 0
        for request, floor in zip(requests, floors, strict=True):
            self._spare += floor + free * request.share / shares
            count = max(request.count_within(self._spare, examples), request.least * (floor > 0))
            self.steps[request.name] = Step(request, examples, count)
            self._spare -= self.steps[request.name].seconds

    def _examples(self, requests: tuple[Request, ...], room: float, most: int) -> int:
        """Counts give way before the examples fall below the usual least."""
        if self._fixed is not None:
            return min(self._fixed, self.available)
        ample = room / sum(request.seconds(1, request.wanted) for request in requests)
        sparing = room / sum(request.seconds(1, request.least) for request in requests)
        # Less than one batch says little, so what is optional is rather left out.
        least = min(self._batch, 32) if all(request.optional for request in requests) else 2
        needed = [request for request in requests if not request.optional] or requests
        bare = room / sum(request.seconds(1, 2 * request.least) for request in needed)
        examples = int(max(ample, min(sparing, USUAL_LEAST_EXAMPLES), min(bare, 64), least))
        if examples >= most:
            return most
        # Whole batches: batch norm makes a short one much sharper.
        return examples - examples % self._batch if examples > self._batch else examples

    def allowed(self, name: str) -> int:
        """The planned count, cut down if the work has fallen behind. It is decided once."""
        if name not in self.steps:
            return 0
        if name not in self._allowed:
            self._allowed[name] = self._job.remember(f"count {name}", lambda: self._fitting(name))
        return self._allowed[name]

    def _fitting(self, name: str) -> int:
        step, names = self.steps[name], list(self.steps)
        later = [self.steps[each] for each in names[names.index(name) :]]
        ahead = sum(each.seconds for each in later)
        left = max(self.seconds_left, 0)
        if not step.count:  # Stages that were not needed may have left it room.
            spare = step.want.count_within(PLANNED_SHARE * left - ahead, step.examples)
            # Earlier steps matter more, so its least may also push out optional ones after it.
            needed = sum(each.seconds for each in later if not each.want.optional)
            fits = (
                step.want.seconds(step.examples, step.want.least) <= PLANNED_SHARE * left - needed
            )
            return spare or step.want.least * fits
        if ahead <= 0.9 * left:
            return step.count
        return step.want.count_within(0.9 * left * step.seconds / ahead, step.examples)

    def record(self) -> dict[str, Any]:
        steps = [asdict(step) for step in self.steps.values()]
        return {"budget": self.budget, "available_examples": self.available, "steps": steps}

    def __str__(self) -> str:
        return self._in_words(list(self.steps.values()), is_first=True)

    def _in_words(self, steps: list[Step], *, is_first: bool) -> str:
        first = f"Plan for a budget of {self.budget:g} s, with {self.available:,} examples:"
        lines = [first if is_first else f"Next, with {max(self.seconds_left, 0):.0f} s left:"]
        lines += [f"  {step}" for step in steps]
        if sum(step.seconds for step in steps) > max(self.seconds_left, 0):
            lines.append("Even the least that gives a verdict will take longer than the budget.")
        return "\n".join(lines)


def least_curvature(product: float) -> float:
    """The seconds of the least that is worth having, given those of a product on one example."""
    return _FEW_PRODUCTS * _FEW_EXAMPLES * product


def grid_for(affordable: int) -> dict[str, Any]:
    """The options of a plane that should take about this many evaluations.

    A fine grid needs under half its cells; the plan's reserve covers one that needs them all.
    The side is odd, so that the centre is a cell.
    """
    side = math.isqrt(2 * affordable if affordable >= 150 else affordable)
    return {"points": side - 1 + side % 2, "tolerance": TOLERANCE}


def seconds_per_point(landscape: Landscape, point: Point, patience: float = 0) -> float:
    """The time of one loss evaluation per example of `data`, held-out data included.

    On a few examples, a large model mostly reads its weights. So more are timed, until a pass
    takes `patience` seconds.
    """

    def prepared(subset: Landscape) -> Callable[[], object]:
        return lambda: subset.measure(point)

    return _seconds_per_example(landscape, prepared, patience)


def seconds_per_product(
    landscape: Landscape, hessian: Callable[[Landscape], Curvature], per_point: float
) -> float:
    if per_point > _PROBE_SECONDS:  # Timing would cost more than it could save.
        return PRODUCT_COST * per_point

    def prepared(subset: Landscape) -> Callable[[], object]:
        operator = hessian(subset)
        vector = torch.ones(1, operator.size, dtype=operator.dtype, device=operator.device)
        return lambda: operator.apply(vector)

    return _seconds_per_example(landscape, prepared)


def _seconds_per_example(
    landscape: Landscape, prepared: Callable[[Landscape], Callable[[], object]], patience: float = 0
) -> float:
    """Time ever larger subsets, until one takes long enough to trust."""
    examples = 2
    while True:
        subset = landscape.variant(examples=examples)
        run = prepared(subset)
        run()  # The first run checks the loss and sets kernels up.
        synchronise(landscape.device)
        start = time.perf_counter()
        run()
        synchronise(landscape.device)
        seconds = time.perf_counter() - start
        long_enough = (
            max(5 * _PROBE_SECONDS, patience * (examples < 8)) if examples < 16 else _PROBE_SECONDS
        )
        if subset.examples == landscape.examples or seconds > long_enough:
            return seconds / subset.examples
        del run
        examples *= 16 if examples < 16 and seconds < _PROBE_SECONDS else 4
