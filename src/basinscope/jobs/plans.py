"""Fitting the examples and the counts of stages to the time that is left."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from basinscope.jobs.stages import Cost, Stage

# The rest of the budget absorbs set-up, drawing and the error of the timings.
_PLANNED_SHARE = 0.75
_USUAL_LEAST_EXAMPLES = 256
_LEAST_EXAMPLES = 8  # No verdict or advice may rest on fewer, whatever the budget.


@dataclass(frozen=True)
class Step:
    """A stage as it was planned."""

    stage: Stage
    cost: Cost
    examples: int = 0
    count: int = 0

    @property
    def seconds(self) -> float:
        return self.cost.seconds(self.examples, self.count)

    @property
    def least_seconds(self) -> float:
        return self.cost.seconds(self.examples, self.cost.least)

    def count_within(self, seconds: float) -> int:
        count = self.cost.count_within(seconds, self.examples)
        return count if self.stage.optional else max(count, self.cost.least)

    def count_now(self, later: Sequence["Step"], left: float) -> int:
        """The planned count, cut down if the work has fallen behind."""
        ahead = self.seconds + sum(step.seconds for step in later)
        if self.count:
            is_behind = ahead > 0.9 * left
            return self.count_within(0.9 * left * self.seconds / ahead) if is_behind else self.count
        # Stages that were not needed may have left it room.
        if spare := self.count_within(_PLANNED_SHARE * left - ahead):
            return spare
        # Earlier steps matter more, so its least may also push out optional ones after it.
        needed = sum(step.seconds for step in later if not step.stage.optional)
        return self.cost.least if self.least_seconds <= _PLANNED_SHARE * left - needed else 0

    def record(self) -> dict[str, Any]:
        stage, cost = self.stage, asdict(self.cost)
        cost["cost"] = cost.pop("each")
        want = {"name": stage.name, "share": stage.share, "optional": stage.optional, **cost}
        return {"want": want, "examples": self.examples, "count": self.count}

    def __str__(self) -> str:
        times = f"{self.cost.repeats} × " if self.cost.repeats > 1 else ""
        what = (
            f"up to {times}{self.count} {self.cost.unit} on {self.examples:,} examples, "
            f"{max(self.seconds, 1):.0f} s"
        )
        return f"{self.stage.name:<24}{what if self.count else 'only if time is left'}"


def room_for(steps: Sequence[Step], left: float) -> float:
    """The seconds that their shares come to."""
    return _PLANNED_SHARE * left * sum(step.stage.share for step in steps)


def examples_for(steps: Sequence[Step], room: float, most: int, batch: int) -> int:
    """The size of one subset for all. Counts give way before it falls below the usual least."""
    ample = room / sum(step.cost.seconds(1, step.cost.wanted) for step in steps)
    sparing = room / sum(step.cost.seconds(1, step.cost.least) for step in steps)
    needed = [step for step in steps if not step.stage.optional]
    # Less than one batch says little, so what is optional is rather left out.
    least = max(_LEAST_EXAMPLES, 0 if needed else min(batch, 32))
    bare = room / sum(step.cost.seconds(1, 2 * step.cost.least) for step in needed or steps)
    examples = int(max(ample, min(sparing, _USUAL_LEAST_EXAMPLES), min(bare, 64), least))
    if examples >= most:
        return most
    # Whole batches: batch norm makes a short one much sharper.
    whole = examples - examples % batch
    return whole if whole >= _LEAST_EXAMPLES else examples


def fitted(steps: Sequence[Step], room: float, examples: int) -> list[Step]:
    """Each first gets its least, if there is room for all; the shares divide what remains."""
    steps = [replace(step, examples=examples) for step in steps]
    floors = sum(step.least_seconds for step in steps)
    all_fit = floors <= room
    free = room - floors if all_fit else room
    shares, spare, planned = sum(step.stage.share for step in steps), 0.0, []
    for step in steps:
        spare += free * step.stage.share / shares + (step.least_seconds if all_fit else 0)
        count = max(step.count_within(spare), step.cost.least if all_fit else 0)
        planned.append(replace(step, count=count))
        spare -= planned[-1].seconds
    return planned
