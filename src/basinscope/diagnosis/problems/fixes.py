"""What a fix gains in a short run, against the same run without it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from basinscope.diagnosis.problems.check import Check, FixSetting, Symptom
from basinscope.diagnosis.recovery import run_batch_size
from basinscope.findings.problems import TriedFix
from basinscope.objective.gains import Paired
from basinscope.objective.threshold import adam_epsilon
from basinscope.runtime.switches import seeded
from basinscope.training.parts import Parts
from basinscope.training.runs import Descent
from basinscope.training.trials import Candidate, Trials
from basinscope.weights.points import Point

# Each side gets its best rate, or a fix could win only by suiting the one that was used.
RATES = (1e-4, 1e-3, 1e-2)


def tried_fix(change: str, paired: Paired, parts: Parts) -> TriedFix:
    if not parts.held_apart:
        change += ", judged on the examples that it was fitted to"
    return TriedFix(change, paired.gain.value, paired.gain.low, paired.gain.high)


class FixTrials:
    """Tries the fixes of one network's problems. They share the run without any fix."""

    def __init__(self, parts: Parts, point: Point, loss: float, steps: int) -> None:
        self._parts, self._point, self._steps = parts, point, steps
        batch_size = run_batch_size(parts.fit.examples)
        self._runs = [Descent.adam(rate, steps, batch_size, adam_epsilon(loss)) for rate in RATES]

    def tried(self, check: Check, symptom: Symptom) -> TriedFix | None:
        """The best of the check's candidates, if it has any for this network."""
        assert check.candidates is not None
        setting = FixSetting(self._point, self._parts.fit, self._runs)
        with seeded(setting.fit.seed, setting.fit.device):  # A fix may draw new weights.
            candidates = list(check.candidates(setting, symptom))
        if not candidates:
            return None
        trials = Trials(self._parts, self._point)
        change, best = self._best(trials, check.kind, candidates)
        paired = trials.confirm(best, against=self._without_a_fix)
        change += f", then {self._steps} steps of Adam, against those steps alone"
        return tried_fix(change, paired, self._parts)

    @cached_property
    def _without_a_fix(self) -> Candidate:
        trials = Trials(self._parts, self._point)
        _, best = self._best(trials, "no fix", [Candidate("as it is")])
        return Candidate("no fix", trials.point(best))

    def _best(
        self, trials: Trials, label: str, candidates: Sequence[Candidate]
    ) -> tuple[str, Candidate]:
        """The name of the one that ends lowest, and that one with its run."""
        pairs = [(c, run) for c in candidates for run in ([c.run] if c.run else self._runs)]
        trained = [replace(c, name=f"{label} {i}", run=run) for i, (c, run) in enumerate(pairs)]
        losses = [outcome.loss for outcome in trials.outcomes(trained)]
        best = losses.index(min(losses))
        return pairs[best][0].name, trained[best]
