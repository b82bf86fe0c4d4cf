"""Stages: the pieces of work that a call fits to its budget. A `Runner` runs them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

NO_TIME, NOT_ASKED = "no time", "not asked for"


@dataclass(frozen=True)
class LeftOut:
    """Something that was not measured or tried, and why."""

    name: str
    reason: str = NO_TIME

    def __str__(self) -> str:
        return self.name if self.reason == NO_TIME else f"{self.name} ({self.reason.rstrip('.')})"


class OutOfTime(Exception):
    """Ends a stage that has used its time. Its work stands, and the message says what it lacks."""


@dataclass(frozen=True)
class Allowance:
    """What a stage may spend: `count` units on `examples` if it has a cost, or else some time."""

    examples: int
    count: int
    # The share of its time that is gone. A resumed job is given the same answers again.
    time_used: Callable[[], float]

    def require_time(self) -> None:
        if self.time_used() >= 1:
            raise OutOfTime("the rest")

    def while_time_lasts(self, items: Iterable[T]) -> Iterator[T]:
        """The first is given in any case."""
        for number, item in enumerate(items):
            if number:
                self.require_time()
            yield item


@dataclass(frozen=True)
class Cost:
    """The units that a stage would like, the least that are worth taking, and the time of one."""

    unit: str
    each: float  # Seconds for each example and unit.
    wanted: int = 1
    least: int = 1
    repeats: int = 1
    overhead: float = 0  # Units' worth of set-up.

    def seconds(self, examples: int, count: int) -> float:
        return self.each * examples * self.repeats * (count + self.overhead) if count else 0.0

    def count_within(self, seconds: float, examples: int) -> int:
        """0 if not even the least fits."""
        count = min(
            self.wanted, int(seconds / (self.each * examples * self.repeats) - self.overhead)
        )
        return count if count >= self.least else 0


@dataclass(frozen=True, eq=False)
class Stage:
    """A piece of work, with its cost and what it needs."""

    name: str
    run: Callable[[Allowance], object]
    share: float  # Of the time. What it leaves goes to the next.
    cost: Cost | None = None  # Without one, it watches its own time.
    words: str = ""  # For a list of what was left out, if the name would not do.
    topic: str = ""  # By which a user asks for it, together with the others of that topic.
    optional: bool = True
    needs: Sequence["Stage"] = ()
    when: Callable[[], object] = lambda: True  # Whether what is known by its turn calls for it.
    instead: Callable[[], object] = lambda: None  # Called if it is left out then.
    forgives: tuple[type[Exception], ...] = ()  # Errors that leave it out, and end nothing else.
