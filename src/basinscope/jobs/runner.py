"""The one runner of stages. A job stores all that it decides by the clock, so a resume agrees."""

from collections.abc import Callable, Collection
from dataclasses import asdict
from itertools import count
from typing import Any

from basinscope.errors import BasinscopeError, brief
from basinscope.jobs import plans
from basinscope.jobs.plans import Step
from basinscope.jobs.stages import NO_TIME, NOT_ASKED, Allowance, LeftOut, OutOfTime, Stage
from basinscope.objective.landscape import Landscape
from basinscope.runtime.progress import say
from basinscope.runtime.timing import Budget


class Runner:
    """Plans the stages that are added, and runs them within a budget.

    `examples` fixes the examples of every stage, and `topics` are those that were asked for.
    """

    def __init__(
        self,
        landscape: Landscape,
        budget: Budget,
        examples: int | None = None,
        topics: Collection[str] | None = None,
    ) -> None:
        self.budget, self.available = budget, landscape.examples
        self._job, self._batch = landscape.job, landscape.data.blocks[0].sizes[0]
        self._examples, self._topics = examples, topics
        self.steps: dict[Stage, Step] = {}
        self.left_out: list[LeftOut] = []
        self._pending: list[Stage] = []
        self._counts: dict[Stage, int] = {}
        self._reasons: dict[Stage, str] = {}  # Of those that were left out.
        self._spare = 0.0

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        """Stages refer to their runner. That cycle would keep the call's copies of the model."""
        for stages in (self.steps, self._pending, self._counts, self._reasons):
            stages.clear()

    def add(self, *stages: Stage, at_most: int | None = None, whole: bool = False) -> None:
        """Plan stages on one shared subset of `at_most` examples, or on the `whole` of those."""
        asked = self._asked_among(stages)
        # They run last, or else before the first stage that needs them.
        waiting = (i for i, each in enumerate(self._pending) if set(each.needs) & set(asked))
        place = next(waiting, len(self._pending))
        self._pending[place:place] = asked
        if steps := [Step(stage, stage.cost) for stage in asked if stage.cost]:
            most = min(at_most or self.available, self.available)
            self.steps |= {step.stage: step for step in self._planned(steps, most, whole)}

    def run(self) -> None:
        """Print the plan of the stages that have not had their turn, and run them."""
        if steps := [self.steps[stage] for stage in self._pending if stage in self.steps]:
            say(self._in_words(steps))
        while self._pending:
            if (stage := self._pending[0]).when():
                self._run(stage)
            del self._pending[0]
        self._spare = 0.0

    def count(self, stage: Stage) -> int:
        """How many units a waiting stage may take, or 0 if it is left out. It is decided once."""

        def decide() -> int:
            if stage not in self.steps:
                return int(self.budget.left > 0 or not stage.optional)
            later = self._pending[self._pending.index(stage) + 1 :]
            steps = [self.steps[each] for each in later if each in self.steps]
            return self.steps[stage].count_now(steps, self.budget.left)

        if stage not in self._counts:
            self._counts[stage] = self._job.remember(f"count {stage.name}", decide)
        return self._counts[stage]

    def is_asked(self, *topics: str) -> bool:
        """Whether any of them is."""
        return self._topics is None or any(topic in self._topics for topic in topics)

    def record(self) -> dict[str, Any]:
        return {
            "budget": self.budget.seconds,
            "available_examples": self.available,
            "steps": [step.record() for step in self.steps.values()],
            "left_out": [asdict(each) for each in self.left_out],
        }

    def _asked_among(self, stages: tuple[Stage, ...]) -> list[Stage]:
        if self._topics is None:
            return list(stages)
        topics = set(self._topics)
        for stage in reversed(stages):
            if stage.topic in topics:
                topics |= {need.topic for need in stage.needs}
        for stage in stages:
            if stage.topic not in topics:
                self._leave_out(stage, NOT_ASKED)
        return [stage for stage in stages if stage.topic in topics]

    def _planned(self, steps: list[Step], most: int, whole: bool) -> list[Step]:
        stored = (self._job.recall("plan") or {"steps": []})["steps"]
        known = {each["want"]["name"]: (each["examples"], each["count"]) for each in stored}
        if all(step.stage.name in known for step in steps):
            return [Step(step.stage, step.cost, *known[step.stage.name]) for step in steps]
        room = self._spare + plans.room_for(steps, self.budget.left)
        if whole:
            examples = most
        elif self._examples:
            examples = min(self._examples, self.available)
        else:
            examples = plans.examples_for(steps, room, most, self._batch)
        steps = plans.fitted(steps, room, examples)
        self._spare = room - sum(step.seconds for step in steps)
        self._job.record("plan", {"steps": [*stored, *(step.record() for step in steps)]})
        return steps

    def _run(self, stage: Stage) -> None:
        reason = next((self._reasons[each] for each in stage.needs if each in self._reasons), None)
        if reason or not (units := self.count(stage)):
            self._leave_out(stage, reason or NO_TIME)
            stage.instead()
            return
        examples = self.steps[stage].examples if stage in self.steps else self.available
        try:
            stage.run(Allowance(examples, units, self._stopwatch(stage)))
        except OutOfTime as rest:
            self.left_out.append(LeftOut(f"{rest} of {stage.words or stage.name}"))
        except stage.forgives as error:
            self._leave_out(
                stage, str(error) if isinstance(error, BasinscopeError) else brief(error)
            )

    def _stopwatch(self, stage: Stage) -> Callable[[], float]:
        """It has its share of what is left, among the stages that are still to come."""
        left, readings = self.budget.left, count()

        def used() -> float:
            shares = stage.share + sum(each.share for each in self._pending[1:] if each.when())
            return (1 - now / left) * shares / stage.share if (now := self.budget.left) else 1.0

        return lambda: self._job.remember(f"time of {stage.name} {next(readings)}", used)

    def _leave_out(self, stage: Stage, reason: str) -> None:
        self._reasons[stage] = reason
        if (entry := LeftOut(stage.words or stage.name, reason)) not in self.left_out:
            self.left_out.append(entry)

    def _in_words(self, steps: list[Step]) -> str:
        left = self.budget.left
        first = f"Plan for a budget of {self.budget.seconds:g} s, with {self.available:,} examples:"
        lines = [first if len(steps) == len(self.steps) else f"Next, with {left:.0f} s left:"]
        lines += [f"  {step}" for step in steps]
        if sum(step.seconds for step in steps) > left:
            lines.append("Even the least that gives a verdict will take longer than the budget.")
        return "\n".join(lines)
