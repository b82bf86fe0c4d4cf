"""The search for problems: it runs every check, tries the fixes, and puts both into words."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
import xarray as xr

from basinscope.diagnosis.checks import not_finite
from basinscope.diagnosis.problems.check import Check, Symptom, all_checks
from basinscope.diagnosis.problems.fixes import FixTrials
from basinscope.diagnosis.problems.subject import Subject
from basinscope.diagnosis.trees import Diagnosis
from basinscope.errors import BasinscopeError, brief
from basinscope.findings.finding import Finding
from basinscope.findings.problems import Problem, TriedFix, layers_in_words, trial_in_words
from basinscope.findings.words import listed, percent
from basinscope.jobs.stages import LeftOut
from basinscope.objective.landscape import Landscape
from basinscope.runtime.logs import UNSUPPORTED
from basinscope.runtime.progress import track
from basinscope.training.parts import Parts
from basinscope.weights.points import NamedWeights


class ProblemSearch:
    """The problems at one point. A job keeps what the checks find and what the fixes gain."""

    def __init__(self, diagnosis: Diagnosis, point: NamedWeights) -> None:
        self._diagnosis, self._point = diagnosis, point
        self._found: dict[Check, Symptom] = {}
        self.is_complete = False

    @property
    def is_finite(self) -> bool:
        return not_finite.CHECK not in self._found

    @property
    def fixable(self) -> list[Check]:
        """The checks whose fix can be expressed, and is yet to be tried."""
        found = self._found.items()
        return [check for check, seen in found if check.candidates and not (seen.fix or seen.tried)]

    def run(self, loss_examples: int, examples: int) -> None:
        """The loss on `loss_examples`, and the checks on `examples`."""
        subject = Subject(self._diagnosis, self._point, loss_examples, examples)
        for check in all_checks():
            if self.is_finite and (symptom := subject.symptom(check)):
                self._found[check] = symptom
        for reason, kinds in subject.failures.items():
            names = listed([f'"{kind}"' for kind in kinds], len(kinds))
            self._diagnosis.left_out.append(LeftOut(f"the check for {names}", reason))
        self.is_complete = not subject.failures

    @torch.inference_mode(False)
    def try_fixes(self, examples: int, steps: int) -> None:
        """In runs of `steps`, on three parts of `examples` each."""
        training = self._diagnosis.training
        loss = float(self._diagnosis.results["evaluation"]["loss"])
        trials = FixTrials(Parts.dealt(training, examples), self._point, loss, steps)

        def fields(check: Check) -> dict[str, Any]:
            tried = trials.tried(check, self._found[check])
            return asdict(tried) if tried else {}

        for check in track(self.fixable, "Trying fixes"):
            try:
                stored = training.job.remember(f"fix of {check.kind}", partial(fields, check))
            except (BasinscopeError, *UNSUPPORTED) as error:
                name = f'the fix for "{check.kind}"'
                self._diagnosis.left_out.append(LeftOut(name, brief(error)))
            else:
                tried = TriedFix(**stored) if stored else None
                self._found[check] = replace(self._found[check], tried=tried)

    def explain_not_finite(self, landscape: Landscape, error: Exception) -> None:
        """For values that later work met. They end it, and are then the only problem."""
        unexplained = Symptom([], "a measurement met NaN or infinity", str(error))
        self._found = {not_finite.CHECK: not_finite.origin(landscape, self._point) or unexplained}

    def problems(self) -> list[Problem]:
        """The worst first."""
        return [self._problem(check, seen) for check, seen in self._found.items()]

    def findings(self) -> list[Finding]:
        """One for each problem."""
        return [self._finding(check, seen) for check, seen in self._found.items()]

    def _problem(self, check: Check, seen: Symptom) -> Problem:
        evidence = " ".join([f"{seen.sign[0].upper()}{seen.sign[1:]}.", *self._details(seen)])
        return Problem(check.kind, seen.where, evidence, seen.fix or check.fix, seen.tried)

    def _finding(self, check: Check, seen: Symptom) -> Finding:
        details = self._details(seen)
        if len(seen.where) > 1:
            details.append(f"It concerns {layers_in_words(seen.where, 12)}.")
        return Finding(
            topic=check.kind.capitalize(),
            headline=f"{self._point.name} {check.phrase}: {seen.sign}.",
            detail=" ".join([*details, trial_in_words(seen.tried)]),
            tone="warning",
            action=seen.fix or check.fix,
        )

    def _details(self, seen: Symptom) -> list[str]:
        sentences = [seen.detail] if seen.detail else []
        if (signals := self._diagnosis.results.get("signals")) is not None:
            traces = abs(signals["trace"])
            there, total = float(traces[signals["layer"].isin(seen.where)].sum()), traces.sum()
            if there > total / 2:
                sentences.append(f"Of the layers' curvature, {percent(there / total)} lies there.")
        return sentences


def no_problem_finding(name: str, signals: xr.Dataset) -> Finding:
    detail = (
        f"The checks followed {signals.sizes['layer']} layers on {signals.attrs['examples']:,} "
        "examples, forward and backward."
    )
    return Finding("Problems", f"No problem was found in {name}.", detail)
