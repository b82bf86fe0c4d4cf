"""Peak memory at the usual size, and at ten times the points, examples or checkpoints.

    python -m benchmarks.memory

Each figure is the peak resident size of a process of its own, less its size before the data and
the model were made. The process is forked from one that has only imported the libraries.
"""

import tempfile
from pathlib import Path

import psutil
import torch
from torch import nn

import basinscope as bs
from benchmarks.kills import start

FEATURES, WIDTH, RUNS = 64, 1024, 3


def objective(examples, layers=1):
    torch.manual_seed(0)
    hidden = [nn.Linear(WIDTH, WIDTH) for _ in range(layers - 1)]
    model = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh(), *hidden, nn.Linear(WIDTH, 10))
    data = torch.randn(examples, FEATURES), torch.randint(10, (examples,))
    return bs.Objective(model, nn.functional.cross_entropy, data)


def surface_points(side, folder):
    bs.surface(objective(16), points=side, out=folder / "surface.nc")


def line_points(points, folder):
    fixed = objective(512)
    bs.line(fixed, None, moved(fixed), points=points, out=folder / "line.nc")


def line_examples(examples, folder):
    fixed = objective(examples)
    bs.line(fixed, None, moved(fixed), points=5, out=folder / "line.nc")


def product_examples(examples, _):
    bs.eigenvalues(objective(examples), max_products=2, memory=64 * 2**20)


def trajectory_checkpoints(checkpoints, folder):
    fixed = objective(16, layers=2)
    for number in range(checkpoints):
        torch.save(moved(fixed), folder / f"{number}.pt")
    bs.trajectory(fixed, folder, points=3, out=folder / "trajectory.nc")


def line_layers(layers, folder):
    fixed = objective(16, layers + 1)
    bs.line(fixed, None, moved(fixed), points=5, out=folder / "line.nc")


def moved(fixed):
    return {name: value * (1 + torch.rand(())) for name, value in fixed.model.state_dict().items()}


CASES = [
    ("surface, points on a side", surface_points, 51, 161),
    ("line, points", line_points, 25, 250),
    ("line, examples", line_examples, 2048, 20480),
    ("eigenvalues with 64 MiB, examples", product_examples, 2048, 20480),
    ("trajectory of a 4.5 MB model, checkpoints", trajectory_checkpoints, 10, 100),
    ("for contrast: line, layers of 4.2 MB", line_layers, 2, 20),
]


def _measure(work, size, folder):
    import resource

    torch.set_num_threads(1)
    before = psutil.Process().memory_info().rss
    work(size, folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    (folder / "peak").write_text(str(peak - before))


def peak_megabytes(work, size):
    with tempfile.TemporaryDirectory() as folder:
        start(_measure, work, size, Path(folder)).join()
        return int(Path(folder, "peak").read_text()) / 1e6


def spread(work, size):
    """The allocator's luck and the choices made by timing differ from run to run."""
    peaks = [peak_megabytes(work, size) for _ in range(RUNS)]
    return f"{min(peaks):.0f}–{max(peaks):.0f}"


if __name__ == "__main__":
    print("| what grows | usual | MB | tenfold | MB |")
    for name, work, *sizes in CASES:
        cells = (f"{size:,} | {spread(work, size)}" for size in sizes)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
