"""Stages: the pieces of work that a call fits to its budget."""

from dataclasses import dataclass

NO_TIME, NOT_ASKED = "no time", "not asked for"


@dataclass(frozen=True)
class LeftOut:
    """Something that was not measured or tried, and why."""

    name: str
    reason: str = NO_TIME

    def __str__(self) -> str:
        return self.name if self.reason == NO_TIME else f"{self.name} ({self.reason.rstrip('.')})"
