"""Trials of one length at several rates, and what their paired losses show."""

import math
from dataclasses import dataclass, field

import numpy as np

from basinscope.linalg.sampling import t_factor
from basinscope.objective.measurement import Array, standard_error
from basinscope.training.trials import TrialEnd

# Rates lie on this scale, of six notches in a decade, so that they are round numbers.
_MANTISSAS = (1, 1.5, 2.2, 3.3, 4.7, 6.8)


def rate_at(notch: int) -> float:
    decade, place = divmod(notch, len(_MANTISSAS))
    return float(f"{_MANTISSAS[place]}e{decade}")


def notch_of(rate: float) -> int:
    return round(len(_MANTISSAS) * math.log10(rate))


@dataclass(frozen=True)
class Judge:
    """Compares losses on the same batches, in which the luck of the examples mostly cancels."""

    start: Array  # The loss of each batch before training.
    shares: Array
    repetition: float = 1.0  # Of the examples in those batches.

    def mean(self, losses: Array) -> float:
        return float(losses @ self.shares)

    def error(self, differences: Array) -> float:
        return float(standard_error(differences, self.shares)) * math.sqrt(self.repetition)

    def is_worse(self, losses: Array, other: Array) -> bool:
        """By more than the 95% interval of the difference, and more than rounding."""
        batches = len(self.shares)
        margin = t_factor(batches) * self.error(losses - other) if batches > 1 else 0
        return self.mean(losses - other) > margin + 1e-4 * abs(self.mean(other))


@dataclass
class Round:
    judge: Judge
    length: int
    ends: dict[int, TrialEnd] = field(default_factory=dict)  # By notch.

    def loss(self, notch: int) -> float:
        losses = self.ends[notch].losses
        return self.judge.mean(np.array(losses)) if losses else math.inf

    def losses(self, notch: int) -> Array:
        return np.array(self.ends[notch].losses)

    @property
    def ranked(self) -> list[int]:
        """The notches that did not diverge, best first."""
        finite = sorted(notch for notch, end in self.ends.items() if end.losses)
        return sorted(finite, key=self.loss)

    @property
    def gains(self) -> bool:
        """Whether the best trial clearly lowered the loss."""
        ranked = self.ranked
        return bool(ranked) and self.judge.is_worse(self.judge.start, self.losses(ranked[0]))

    def is_like_best(self, notch: int) -> bool:
        if not self.ends[notch].losses:
            return False
        return not self.judge.is_worse(self.losses(notch), self.losses(self.ranked[0]))

    def error(self, notch: int) -> float:
        """The standard error of a trial's difference from the best."""
        if not self.ends[notch].losses:
            return math.nan
        return self.judge.error(self.losses(notch) - self.losses(self.ranked[0]))
