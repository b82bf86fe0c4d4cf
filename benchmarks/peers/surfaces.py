"""Surfaces: ours, the careful loop, and loss-landscapes."""

import copy
import json
import time
from functools import cache, partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.batches.fingerprints import fingerprint
from basinscope.objective.landscape import landscape_of
from basinscope.runtime.precision import fast_precisions
from basinscope.slices.subspaces import random_directions
from benchmarks.peers.timing import Entry, Row, Worker, fastest, timed
from benchmarks.peers.workloads import UNSEEN, Workload

TOLERANCE = 0.02


class Loop:
    """What a careful user writes: weights set in place, no gradients, the best batch size."""

    def __init__(self, workload):
        self.workload, self.model = workload, copy.deepcopy(workload.load()[0])
        objective = workload.objective(2)
        self.origin = landscape_of(objective).point()
        self.directions = random_directions(
            landscape_of(objective).layout, self.origin, "filter", seed=0
        )
        tried = workload.examples if workload.name == "mlp" else min(workload.examples, 256)
        sizes = {min(2**power, tried) for power in range(4, 12)}
        runs = {size: partial(self.loss, workload.batches(size, tried)) for size in sizes}
        self.batch_size, _ = fastest(runs, repeats=3)
        self.batches = workload.batches(self.batch_size)

    @torch.no_grad()
    def move(self, cell, points):
        y, x = (2 * index / (points - 1) - 1 for index in cell)
        across, up = self.directions
        for name, weight in self.model.named_parameters():
            if name in across:
                weight.copy_(self.origin[name]).add_(across[name], alpha=x).add_(up[name], alpha=y)
        return self.model

    @torch.inference_mode()
    def loss(self, batches):
        total = sum(cross_entropy(self.model(x), y, reduction="sum") for x, y in batches)
        return float(total) / self.workload.examples

    def at(self, cell, points):
        self.move(cell, points)
        return self.loss(self.batches)


loop_of = cache(Loop)


def run_loop(workload, points, count, seed):
    loop, generator = loop_of(workload), np.random.default_rng(seed)
    cells = [divmod(int(i), points) for i in generator.choice(points**2, count, replace=False)]
    return timed(lambda: {cell: loop.at(cell, points) for cell in cells}), loop.batch_size


def run_landscapes(workload, points, steps):
    """A corner of the same grid. Every other row of its walk starts a step late."""
    import loss_landscapes.metrics

    loop, (_, inputs, targets) = loop_of(workload), workload.load()
    corners = [copy.deepcopy(loop.move(cell, points)) for cell in ((0, 0), (steps, 0), (0, steps))]
    metric = loss_landscapes.metrics.Loss(cross_entropy, inputs, targets)

    def walk():
        found = loss_landscapes.planar_interpolation(*corners, metric, steps)
        return {(i, j + 1 - i % 2): loss for (i, j), loss in np.ndenumerate(found)}

    return timed(walk)


def run_ours(workload, points, tolerance, seed=0):
    bs.surface(workload.objective(2), points=2)  # Imports are not set-up.
    return timed(
        lambda: bs.surface(workload.objective(seed=seed), points=points, tolerance=tolerance)
    )


def stored_surface(workload, points):
    """The exact surface by the loop, in random order and stored as it goes."""
    model, inputs, _ = workload.load()
    digest = fingerprint([*model.state_dict().values(), inputs, points])
    path = workload.setting.out / f"surface-{digest}.npy"
    exact = np.load(path) if path.exists() else np.full((points, points), np.nan)
    deadline = time.monotonic() + workload.setting.reference_seconds
    for cell in np.random.default_rng(0).permutation(np.argwhere(np.isnan(exact))).tolist():
        if time.monotonic() >= deadline:
            break
        exact[tuple(cell)] = loop_of(workload).at(cell, points)
        np.save(path.with_suffix(".next.npy"), exact)
        path.with_suffix(".next.npy").replace(path)
    return exact


def _worst(cells, surface):
    return np.fmax.reduce([abs(loss / surface[cell] - 1) for cell, loss in cells.items()])


def _race(workload, points, *, rounds, loop_points, landscape_steps=(), tolerance=None):
    """Peers, ours, peers, and so on. Errors are against the stored surface, or else the loop."""
    setting, loops, walks, ours = workload.setting, [], [], []
    with Worker(setting) as mine, Worker(setting) as loop, Worker(setting) as landscapes:
        exact = loop(stored_surface, workload, points) if tolerance else None
        for turn in range(rounds + 1):
            loops.append(loop(run_loop, workload, points, loop_points, turn))
            if landscape_steps:
                steps = landscape_steps[turn % len(landscape_steps)]
                walks.append(landscapes(run_landscapes, workload, points, steps))
            if turn < rounds:
                ours.append(mine(run_ours, workload, points, tolerance, turn))
        operations = loop(workload.operations)
    result = ours[-1].value
    evaluated = [int(run.value.evaluated.sum()) for run in ours]
    note = f"{'/'.join(map(str, dict.fromkeys(evaluated)))} points; {json.loads(result.evaluator)}"
    if tolerance:
        note += f"; {result.precision}; checked on {np.isfinite(exact).sum():,} cells"
        bs.save(result, setting.out / "adaptive.nc")
    entries = [Entry("basinscope", note)]
    for run in ours:
        known = [dict(np.ndenumerate(exact))] if tolerance else [each.value for each, _ in loops]
        errors = [abs(run.value.loss.values[c] / v - 1) for each in known for c, v in each.items()]
        entries[0].add(run, error=np.nanmax(errors))
    peers = {f"the loop, batches of {loops[0][1]}": [run for run, _ in loops]}
    for name, runs in (peers | ({"loss-landscapes": walks} if walks else {})).items():
        entry = Entry(name, f"extrapolated from {sum(len(run.value) for run in runs)} points")
        for run in runs:
            error = _worst(run.value, exact if tolerance else result.loss.values)
            entry.add(run, scale=points**2 / len(run.value), error=error)
        entries.append(entry)
    return entries, operations * float(np.median(evaluated))


def _adaptive(setting, name, examples, target):
    workload = Workload(setting, name, setting.size(examples, 4))
    (ours, loop), operations = _race(
        workload,
        setting.size(51, 9),
        rounds=setting.rounds,
        loop_points=25 if examples < 1000 else 4,
        tolerance=TOLERANCE,
    )
    loop.target, shown = target, name.replace("resnet", "ResNet-20")
    return Row(f"51×51 surface to 2%, {shown}, {examples:,} images", ours, [loop], operations)


def adaptive(setting):
    yield _adaptive(setting, "resnet", 256, 10)


def guided(setting):
    yield _adaptive(setting, "resnet", 4096, 30)


def unseen(setting, examples, target):
    """Without bfloat16 instructions, two thirds of the `target` are asked."""
    target = target if fast_precisions(torch.device("cpu")) else 2 * target // 3
    for name in UNSEEN:
        yield _adaptive(setting, name, examples, target)


def exact(setting):
    workload, points = Workload(setting, "resnet", setting.size(1024, 4)), setting.exact_side
    (ours, loop, landscapes), operations = _race(
        workload, points, rounds=1, loop_points=13, landscape_steps=(4, 3)
    )
    loop.target, landscapes.target = 1.4, 5
    yield Row(
        f"{points}×{points} exact surface, ResNet-20, 1,024 images",
        ours,
        [loop, landscapes],
        operations,
    )


def mlp(setting):
    workload, points = Workload(setting, "mlp", setting.size(2048, 32)), setting.size(51, 6)
    side = setting.size(20, 4)
    (ours, *peers), operations = _race(
        workload, points, rounds=3, loop_points=side**2, landscape_steps=(side,)
    )
    peers[0].target = 4.5
    yield Row("51×51 exact surface, MLP, 2,048 MNIST images", ours, peers, operations)
