"""Which trials to run within a budget, and which rate they speak for.

A coarse round of very short trials finds the region, and a fine round of longer ones the rate.
Costs are in training steps of the planned run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from basinscope.diagnosis.learning_rate.rounds import Round, rate_at
from basinscope.findings.learning_rates import (
    DIVERGED,
    FOUND,
    NO_DIFFERENCE,
    NO_GAIN,
    ROUGH,
    UNBRACKETED,
)
from basinscope.objective.measurement import Measurement
from basinscope.training.trials import Outcome

_COARSE_STRIDE, _FINE_STRIDE = 3, 2  # In notches: factors of 3.2 and 2.2.
_COARSE_SHARE, _MOST_COARSE_TRIALS, _FINE_TRIALS = 1 / 28, 10, 6
_SHORTEST_COARSE = 4
# In fewer steps momentum has hardly built up, and trials survive rates that a whole run does not.
_SHORTEST_TRUSTED = 40
# On a plateau, where every rate kills the network, losses differ by less than this share.
_PLATEAU = 0.02


class Advice(NamedTuple):
    outcome: str
    rate: float
    low: float
    high: float


@dataclass
class Search:
    run: Callable[[Sequence[float], int], list[Outcome]]  # Of several rates at one length.
    start: Measurement  # Of each judging batch, before training.
    steps: int
    left: float
    judging_cost: float
    rounds: list[Round] = field(default_factory=list)

    def explore(self, centre: int) -> None:
        """Run both rounds, beginning around the notch `centre`."""
        length = min(int(_COARSE_SHARE * self.left - self.judging_cost), self.steps // 4)
        stride = _COARSE_STRIDE
        if length >= _SHORTEST_COARSE:
            coarse = self._bracket(length, centre, stride, _MOST_COARSE_TRIALS, wary=True)
            # The shorter the trials, the higher the rate that they prefer.
            centre = coarse.ranked[0] - 1 if coarse.ranked else min(coarse.ends) - 2 * stride
            stride = _FINE_STRIDE
        length = min(int(self.left / _FINE_TRIALS - self.judging_cost), self.steps)
        fine = self._bracket(length, centre, stride, 2 * _FINE_TRIALS, wary=False)
        while fine.ranked and self._try(fine, _untried_beside(fine)):
            pass

    def _bracket(self, length: int, centre: int, stride: int, most: int, *, wary: bool) -> Round:
        self.rounds.append(trials := Round(self.start, length))
        notches = [centre - stride, centre, centre + stride]
        while self._try(trials, notches[: most - len(trials.ends)]):
            notches = _further(trials, stride, wary=wary)
        return trials

    def _try(self, trials: Round, notches: list[int]) -> bool:
        """Run as many of them as the budget allows even if none diverges. Were there any?"""
        notches = notches[: int(self.left / (trials.length + self.judging_cost))]
        ends = self.run([rate_at(notch) for notch in notches], trials.length) if notches else []
        trials.ends.update(zip(notches, ends, strict=True))
        self.left -= sum(end.steps + self.judging_cost for end in ends)
        return bool(notches)

    def advice(self) -> Advice:
        last = self.rounds[-1]
        if not last.ranked:
            return Advice(DIVERGED, np.nan, np.nan, np.nan)
        alike = [notch for notch in last.ends if last.is_like_best(notch)]
        outcome = self._outcome()
        if outcome == NO_DIFFERENCE:
            chosen = sorted(alike)[len(alike) // 2]
            alike += self.rounds[0].ends
        elif outcome == NO_GAIN:
            chosen = min(alike)
        elif outcome == UNBRACKETED:
            chosen = last.ranked[0]
        else:
            chosen = _for_whole_run(last, self.steps)
        return Advice(outcome, *map(rate_at, (chosen, min(chosen, *alike), max(chosen, *alike))))

    def _outcome(self) -> str:
        last = self.rounds[-1]
        if all(trials.is_like_best(notch) for trials in self.rounds for notch in trials.ends):
            return NO_DIFFERENCE
        if not last.gains:
            return NO_GAIN
        if not min(last.ends) < last.ranked[0] < max(last.ends):
            return UNBRACKETED
        return ROUGH if last.length < min(_SHORTEST_TRUSTED, self.steps / 2) else FOUND


def _further(trials: Round, stride: int, *, wary: bool) -> list[int]:
    """The next notch outward, until worse trials lie on both sides of the best."""
    lowest, highest = min(trials.ends), max(trials.ends)
    if not trials.ranked:
        return [lowest - 2 * stride]
    best = trials.loss(trials.ranked[0])
    gain = max(trials.start.loss - best, 0)
    level = best + min(_PLATEAU * abs(best), gain / 10) if wary else best
    open_ends = [notch for notch in (lowest, highest) if trials.loss(notch) <= level]
    if not open_ends:
        return [lowest - stride] if wary and gain < _PLATEAU * abs(best) else []
    # On a tie both ways are tried in turn.
    end = min(open_ends[:: 1 if len(trials.ends) % 2 else -1], key=trials.loss)
    return [end - stride if end == lowest else end + stride]


def _untried_beside(trials: Round) -> list[int]:
    best = trials.ranked[0]
    return [notch for notch in (best - 1, best + 1) if notch not in trials.ends]


def _for_whole_run(trials: Round, steps: int) -> int:
    """The tried notch nearest to the best one for a run of `steps`.

    Ranks locate the trials' optimum, since a parabola is thrown by the cliff beside it. A whole run
    does best about a notch lower, which also keeps it from that cliff.
    """
    top = trials.ranked[:3]
    optimum = np.average(top, weights=[4, 2, 1][: len(top)])
    if trials.length < steps / 2:
        optimum -= 1
    return min(sorted(trials.ranked), key=lambda notch: abs(notch - optimum))
