"""The objective of the driver, built again on a Ray worker."""

from collections.abc import Collection
from typing import Any

import torch

from basinscope.objective.landscape import Landscape, landscape_of
from basinscope.objective.objective import Objective
from basinscope.objective.task import Task


def rebuilt_landscape(
    module: torch.nn.Module, task: Task, batch: Any, seed: int, resting: Collection[str] = ()
) -> Landscape:
    """On the worker's own device, with one `batch` as its data, and `resting` as in `RunMode`."""
    for name, layer in module.named_modules():  # The driver's copy came in evaluation mode.
        layer.training = name not in resting
    rebuilt = Objective(
        module,
        task.loss,
        iter([batch]),
        seed=seed,
        forward=task.forward,
        penalty=task.penalty,
        metrics=task.metrics,
        device="cuda" if torch.cuda.is_available() else "cpu",
    )
    landscape = landscape_of(rebuilt)
    landscape.replica.load(landscape.point())
    landscape.model = landscape.replica.module  # One copy is enough here.
    return landscape
