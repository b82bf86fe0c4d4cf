"""What each fast path gains: the time with it switched off, over the time with all of them.

    python -m benchmarks.fast_paths [WORK ...]

Slices are timed by the point, after their set-up. It runs on one core, in processor time.
"""

import sys
import time
import warnings
from contextlib import ExitStack, contextmanager
from math import inf
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.objective.landscape import landscape_of
from basinscope.slices.evaluation.point_evaluator import PointEvaluator
from basinscope.slices.subspaces import Subspace, random_directions
from basinscope.training.loop import initialise
from benchmarks.peers.workloads import CIFAR, SMALL, mlp

RESNET = Path("out/bench/resnet.pt")  # `make bench` trains it.
_ROUNDS, _LONG_SECONDS = 7, 10
_SLICES, _CURVATURE = "basinscope.slices.evaluation", "basinscope.curvature"


def _nothing(*_):
    return False


# What to replace, and by what, to switch each one off.
SWITCHES = {
    "traced": {f"{_SLICES}.strategies.LEAST_SECONDS": inf},
    "frozen layers once": {f"{_SLICES}.replays.Replay.fill_cache": _nothing},
    "linear layers once": {f"{_SLICES}.programs._FAN_IN_PER_TERM": inf},
    "folded batch norm": {f"{_SLICES}.programs.fold_batchnorm": _nothing},
    "points at once": {f"{_SLICES}.strategies._GROUPS_TO_REPAY": inf},
    "turned narrow layers": {f"{_SLICES}.programs.turn_narrow_layers": _nothing},
    "channels last": {"basinscope.objective.autotuning.channels_last_is_faster": _nothing},
    "kept graphs": {f"{_CURVATURE}.product_passes.ProductPasses.kept_bytes": inf},
    "folded graphs": {f"{_CURVATURE}.folding.LEAST_BYTES": inf},
    "direct convolutions": {f"{_CURVATURE}.folding.use_direct_convolutions": _nothing},
    "flat rectifiers": {f"{_CURVATURE}.folding.use_flat_rectifiers": _nothing},
    "probes at once": {f"{_CURVATURE}.product_passes._VECTORISED_BYTES": 0},
    "sketched interval": {f"{_CURVATURE}.operators.Curvature.groups_are_batches": _nothing},
}


def resnet(examples=128, *, head_only=False):
    model = bs.models.resnet()
    model.load_state_dict(bs.load_weights(RESNET))
    for weight in [*model.parameters()][:-2] * head_only:
        weight.requires_grad_(False)
    return bs.Objective(model, cross_entropy, CIFAR["images"]("train", examples))


def nin():
    return bs.Objective(initialise(SMALL["NIN"], 0), cross_entropy, CIFAR["images"]("train", 256))


def perceptron():
    return bs.Objective(initialise(mlp, 0), cross_entropy, bs.datasets.load("mnist", examples=2048))


def narrow():
    def build():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10))

    return bs.Objective(
        initialise(build, 0), cross_entropy, bs.datasets.load("digits", examples=256)
    )


def by_point(objective, points):
    landscape = landscape_of(objective)
    origin = landscape.point()
    subspace = Subspace.around(origin, random_directions(landscape.layout, origin, "filter", 0))
    evaluator = PointEvaluator(landscape, subspace, 100**2)
    rows = np.column_stack([np.ones(points), *np.random.default_rng(0).random((2, points))])
    return lambda: list(evaluator.measure(rows))


def by_product(objective, count):
    matrix = bs.hessian(objective)
    vectors = torch.randn(matrix.size, count)
    return lambda: matrix @ vectors


def whole_search():
    objective = resnet(256)
    return lambda: bs.eigenvalues(objective, k=3, batch_size=32)


_SMALL = ["traced", "points at once", "turned narrow layers"]
WORK = {
    "ResNet-20 slice": (
        lambda: by_point(resnet(), 2),
        ["traced", "folded batch norm", "channels last"],
    ),
    "NIN product": (lambda: by_product(nin(), 1), ["direct convolutions", "flat rectifiers"]),
    "slice of its head": (lambda: by_point(resnet(head_only=True), 4), ["frozen layers once"]),
    "MLP slice": (lambda: by_point(perceptron(), 128), [*_SMALL, "linear layers once"]),
    "narrow MLP slice": (lambda: by_point(narrow(), 1024), _SMALL),
    "ResNet-20 product": (
        lambda: by_product(resnet(), 1),
        ["kept graphs", "folded graphs", "direct convolutions", "flat rectifiers"],
    ),
    "narrow MLP products": (lambda: by_product(narrow(), 256), ["probes at once"]),
    "ResNet-20 top 3": (whole_search, ["sketched interval"]),
}


@contextmanager
def switched_off(name):
    with ExitStack() as stack:
        for target, value in SWITCHES.get(name, {}).items():
            stack.enter_context(patch(target, value))
        yield


def ratios(prepare, names):
    """The runs take turns, so that the machine's drift falls on all. Long ones run once."""
    runs, seconds = {}, {name: [] for name in ("", *names)}
    for _ in range(_ROUNDS):
        for name, found in seconds.items():
            with switched_off(name):
                run = runs[name] = runs.get(name) or prepare()
                began = time.process_time()
                run()
                found.append(time.process_time() - began)
        if found[-1] > _LONG_SECONDS:
            break
    return {name: min(seconds[name]) / min(seconds[""]) for name in names}


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Work | Switched off | Time over that with it |\n|---|---|---|")
    for title in sys.argv[1:] or WORK:
        for name, ratio in ratios(*WORK[title]).items():
            print(f"| {title} | {name} | {ratio:.2f} |", flush=True)
