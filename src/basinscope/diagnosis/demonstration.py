"""The demo: two good runs and a broken one from one initial point, on the digits."""

import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from basinscope import datasets
from basinscope.diagnosis.comparison import compare
from basinscope.diagnosis.inspection import inspect
from basinscope.diagnosis.planning import TOLERANCE
from basinscope.diagnosis.trees import titled
from basinscope.formats.checkpoints import save_weights
from basinscope.formats.ownership import require_replaceable
from basinscope.objective.objective import Objective
from basinscope.runtime.progress import task
from basinscope.slices.planes import plane
from basinscope.training.loop import initialise, train
from basinscope.weights.points import NamedWeights

EPOCHS = 20
BATCH_SIZE = 64
PLANE_POINTS = 41
_MAKER = "demo"
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "adam": partial(torch.optim.Adam, lr=0.01),
    "broken": partial(torch.optim.Adam, lr=0.3),  # So high a rate kills the units.
}


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def objective() -> Objective:
    """The demo's objective, which also serves as a SPEC for its checkpoints."""
    data, held_out = (datasets.load("digits", split) for split in ("train", "test"))
    return Objective(initialise(network, seed=0), cross_entropy, data, held_out=held_out)


def demonstrate(out: Path, *, overwrite: bool = False) -> xr.DataTree:
    """Train the runs into `out`, compare the good ones, and inspect Adam's and the broken one."""
    for name in _OPTIMIZERS:
        require_replaceable(out / f"{name}.pt", _MAKER, overwrite=overwrite)
    function = objective()
    data = datasets.load("digits", "train")
    sgd, adam, broken = (_train(function.model, name, data, out) for name in _OPTIMIZERS)
    compared = compare(function, sgd, adam, budget=40, examples=function.examples)
    inspected = inspect(function, adam, budget=30, examples=function.examples)
    diagnosed = inspect(function, broken, budget=5, examples=256)
    start = NamedWeights(function.model.state_dict(), "initial point")
    both = plane(function, start, sgd, adam, points=PLANE_POINTS, tolerance=TOLERANCE)
    trees = compared, inspected, diagnosed
    summary, closer, faults = (json.loads(tree.attrs["summary"]) for tree in trees)
    problems = faults.pop("findings")[: len(faults["problems"])]
    findings = problems + closer.pop("findings") + summary["findings"]
    summary |= {"kind": "demo", "inspect": closer, "broken": faults, "findings": findings}
    root = xr.Dataset(attrs=compared.attrs | {"kind": "demo", "summary": json.dumps(summary)})
    both = titled(both, "The plane through the initial point and both good runs")
    # Of the broken network, only the figure that shows its problem.
    diagnosed = diagnosed.drop_nodes([name for name in diagnosed.children if name != "signals"])
    return xr.DataTree.from_dict(
        {"/": root, "broken": diagnosed, "runs": both, "compare": compared, "inspect": inspected}
    )


def _train(initial: nn.Module, name: str, data: tuple[Tensor, Tensor], out: Path) -> Path:
    model = copy.deepcopy(initial)
    optimizer = _OPTIMIZERS[name](model.parameters())
    with task(f"Training {name}.pt", EPOCHS) as advance:
        train(
            model,
            optimizer,
            cross_entropy,
            data,
            epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            order_seed=0,
            on_epoch=lambda _: advance(),
        )
    path = out / f"{name}.pt"
    save_weights({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path, _MAKER)
    return path
