"""One thing that the measurements say, in plain words."""

from dataclasses import dataclass
from typing import Literal

Tone = Literal["good", "warning", "neutral"]


@dataclass(frozen=True)
class Finding:
    topic: str
    headline: str
    detail: str
    tone: Tone = "neutral"
