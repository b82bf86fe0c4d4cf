"""The few lines with which a report and the terminal open, and the caveats with which they end."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from basinscope.findings.finding import Finding

WIDTH, MOST_LINES = 100, 5


@dataclass(frozen=True)
class Opening:
    """The answer and what to do. The first `findings` gave them, and need not repeat them."""

    sentences: list[str]
    findings: int

    @classmethod
    def of(cls, findings: Sequence[Finding]) -> "Opening":
        if not findings:
            return cls([], 0)
        first, *others = findings
        opening = cls(list(filter(None, [first.headline, first.action])), 1)
        # Where the answer comes without an action, the next finding says what follows from it.
        if others and not first.action and not others[0].action:
            opening = opening._with(others[0].headline, 2)
        warnings = (each.topic for each in findings[opening.findings :] if each.tone == "warning")
        if topics := list(dict.fromkeys(map(str.lower, warnings))):
            opening = opening._with(f"See also, below: {', '.join(topics)}.", opening.findings)
        return opening

    @property
    def lines(self) -> list[str]:
        return [line for sentence in self.sentences for line in wrapped(sentence)]

    def _with(self, sentence: str, findings: int) -> "Opening":
        longer = Opening([*self.sentences, sentence], findings)
        return longer if len(longer.lines) <= MOST_LINES else self


def as_text(findings: Sequence[Finding]) -> str:
    """The answer, the other findings and the caveats, as paragraphs for a terminal."""
    opening = Opening.of(findings)
    said = [line for each in findings[: opening.findings] for line in wrapped(each.detail, "  ")]
    paragraphs = [opening.lines, said]
    for each in findings[opening.findings :]:
        lines = wrapped(each.headline) + wrapped(each.action, "  ") + wrapped(each.detail, "  ")
        paragraphs.append(lines)
    if caveats := caveats_of(findings):
        paragraphs.append(["Caveats", *(line for each in caveats for line in wrapped(each, "  "))])
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def caveats_of(findings: Sequence[Finding]) -> list[str]:
    """Each once, however many findings it applies to."""
    return list(dict.fromkeys(caveat for finding in findings for caveat in finding.caveats))
