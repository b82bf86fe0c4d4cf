"""Every measurement on one device, held against the CPU in float64."""

import copy
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import basinscope as bs
from basinscope.errors import BasinscopeError, BasinscopeWarning, brief
from basinscope.jobs.stages import NO_TIME
from basinscope.runtime.devices import choose_device
from basinscope.runtime.progress import track
from basinscope.runtime.switches import ignoring_warnings, seeded

_EXAMPLES, _CLASSES = 64, 3


class _Sequence(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(4, _CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.body(images[:, 0])
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "MLP": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, _CLASSES)),
    "CNN": lambda: nn.Sequential(
        *(nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(12, _CLASSES)),
    ),
    "LSTM": lambda: _Sequence(nn.LSTM(4, 4, batch_first=True)),
    "attention": lambda: _Sequence(
        nn.TransformerEncoderLayer(4, 2, 6, activation="gelu", batch_first=True)
    ),
}


def _products(objective: bs.Objective, _other: Any) -> Any:
    matrix = bs.hessian(objective, matrix="gauss-newton")
    return matrix @ np.cos(np.arange(matrix.size))


def _critical_rate(objective: bs.Objective, _other: Any) -> Any:
    optimizer = torch.optim.SGD(objective.model.parameters())
    return bs.find_learning_rate(objective, optimizer, steps=100, batch_size=16)["critical_rate"]


def _monitored(objective: bs.Objective, _other: Any) -> Any:
    optimizer = torch.optim.SGD(objective.model.parameters(), 0.1)
    return bs.Monitor(objective, optimizer, examples=_EXAMPLES).close()["sharpness"]


def _merge_scores(objective: bs.Objective, other: Any) -> Any:
    """Of the two checkpoints. A search that fails on the device is an error."""
    result = bs.best_merge(objective, None, other, budget=60).result
    for name, reason in zip(result["untried"].values, result["reason"].values, strict=True):
        if reason != NO_TIME:
            raise BasinscopeError(f"It could not try {name}: {reason}")
    return result["score"][:2]


# What each takes of a model and other weights, and how far it may be from the reference, relative
# to the largest value. Iterations stop at a tolerance, and random probes differ between devices.
MEASUREMENTS: dict[str, tuple[Callable[[bs.Objective, Any], Any], float]] = {
    "evaluate": (lambda o, other: o.evaluate(other)["loss"], 1e-5),
    "line": (lambda o, other: bs.line(o, None, other, points=5)["loss"], 1e-5),
    "surface": (lambda o, _: bs.surface(o, points=3, span=(-0.3, 0.3))["loss"], 1e-5),
    "functional_distance": (lambda o, b: bs.functional_distance(o, None, b)["distance"], 1e-4),
    "hessian": (_products, 1e-4),
    "eigenvalues": (lambda o, _: bs.eigenvalues(o)["eigenvalue"], 2e-3),
    "spectrum": (lambda o, _: bs.spectrum(o, parameters="*.bias")["eigenvalue"], 1e-4),
    "trace": (lambda o, _: bs.trace(o, parameters="*.bias", products=60)["trace"], 2e-2),
    "density": (lambda o, _: bs.density(o, probes=1, steps=16)["max_eigenvalue"], 2e-2),
    "align": (lambda o, other: bs.align(o, None, other).result["distance_after"], 1e-4),
    "merge": (lambda o, other: bs.merge(o, None, other, method="weights").result["loss"], 1e-3),
    "best_merge": (_merge_scores, 1e-4),
    "connect": (lambda o, other: bs.connect(o, None, other, steps=2, points=3)["loss"], 2e-2),
    "noise_scale": (lambda o, _: 1 / bs.noise_scale(o)["noise_scale_low"], 1e-3),
    "find_learning_rate": (_critical_rate, 1e-2),
    "Monitor": (_monitored, 2e-2),
}


@dataclass(frozen=True)
class Agreement:
    measurement: str
    model: str
    error: float = np.nan
    failure: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= MEASUREMENTS[self.measurement][1]


def run_checks(device: str | None) -> tuple[torch.device, list[Agreement]]:
    """On the device that an objective would choose, unless one is named."""
    chosen = choose_device(device, nn.Linear(1, 1))
    return chosen, [check for name in track(MODELS, "Self-test") for check in _checks(name, chosen)]


def _checks(name: str, device: torch.device) -> Iterator[Agreement]:
    with seeded(0):
        model, other = MODELS[name](), MODELS[name]().state_dict()
        data = torch.randn(_EXAMPLES, 1, 4, 4), torch.randint(_CLASSES, (_EXAMPLES,))
    reference = bs.Objective(copy.deepcopy(model).double(), F.cross_entropy, data, device="cpu")
    tested = None
    for measurement, (measure, _) in MEASUREMENTS.items():
        try:
            tested = tested or bs.Objective(model, F.cross_entropy, data, device=device)
            with ignoring_warnings(category=BasinscopeWarning):  # The models are untrained.
                found, expected = (np.asarray(measure(o, other)) for o in (tested, reference))
            error = np.abs(found - expected).max() / np.abs(expected).max()
            yield Agreement(measurement, name, float(error))
        except Exception as error:  # Whatever it is, it belongs in the table.
            yield Agreement(measurement, name, failure=brief(error))


def table(device: torch.device, checks: list[Agreement]) -> str:
    """Markdown, for a bug report."""
    found = {(check.measurement, check.model): check for check in checks}

    def cell(check: Agreement) -> str:
        shown = "error" if check.failure else f"{check.error:.0e}"
        return shown if check.passed else f"**FAILED** {shown}"

    rows = [["Measurement", *MODELS, "Limit"]]
    for name, (_, limit) in MEASUREMENTS.items():
        rows.append([name, *(cell(found[name, model]) for model in MODELS), f"{limit:.0e}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    failed = sum(not check.passed for check in checks)
    return "\n".join(
        [
            f"basinscope {bs.__version__}, torch {torch.__version__}, Python "
            f"{platform.python_version()}, {platform.platform()}",
            f"Relative error on {device} in float32, against the CPU in float64:",
            "",
            *(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows),
            "",
            *(f"- {c.measurement}, {c.model}: {c.failure}" for c in checks if c.failure),
            f"{len(checks) - failed} passed, {failed} failed",
        ]
    )
