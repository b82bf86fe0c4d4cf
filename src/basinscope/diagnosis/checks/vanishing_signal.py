"""Differences between examples that fade from layer to layer."""

import numpy as np

from basinscope.diagnosis.checks import dead_units, saturated_units
from basinscope.diagnosis.problems.check import Check, Symptom
from basinscope.diagnosis.problems.layer_table import lost_spread, steepest
from basinscope.diagnosis.problems.rescaling import rescaled_layers
from basinscope.diagnosis.problems.specimens import linear, network, task
from basinscope.diagnosis.problems.subject import Subject
from basinscope.findings.problems import layers_in_words
from basinscope.findings.words import number


def _find(subject: Subject) -> Symptom | None:
    signals = subject.signals
    spread, gradient = signals["input_spread"].values, signals["gradient"].dropna("layer").values
    if not spread.size or any(subject.symptom(e.CHECK) for e in (dead_units, saturated_units)):
        return None
    # A last layer that starts at zero still reads a signal, and a shortcut still predicts one.
    if not np.fmax(spread[-1], float(signals["prediction_spread"])) < lost_spread(signals):
        return None
    where, detail = steepest(signals, 1 / spread.clip(min=1e-7 * spread[0])), ""
    if len(gradient) > 1 and gradient[-1] > 0:
        share = number(gradient[0] / gradient[-1])
        detail = f"The first layer gets {share} of the last's gradient."
    return Symptom(
        where,
        f"differences between examples fade to {number(spread[-1] / spread[0])} of their size, "
        f"most in {layers_in_words(where, 1)}",
        detail,
    )


CHECK = Check(
    kind="vanishing signal",
    rank=50,
    phrase="has a vanishing signal",
    rule="the differences between examples fade to 0.1% by the last layer",
    names="where they fade most",
    find=_find,
    fix="Start the weights at a scale that keeps the signal (He's for ReLU), or add residual "
    "connections or normalisation.",
    candidates=rescaled_layers,
    broken=lambda: task(network(b=linear(scale=1e-5))),
    broken_in=["b"],
    healthy=lambda: task(network(b=linear(scale=0.1))),
)
