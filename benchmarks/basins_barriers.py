"""The barrier between two checkpoints after each remedy, as a Markdown table.

python benchmarks/basins_barriers.py examples/basins_mnist.py A.pt B.pt
"""

import argparse
import runpy
import time
from collections.abc import Iterator

import xarray as xr

import basinscope as bs
from basinscope.basins.repair import repaired_line


def paths(objective: bs.Objective, options: argparse.Namespace) -> Iterator[tuple[str, xr.Dataset]]:
    a, b, points = options.a, options.b, options.points
    yield "straight line", bs.line(objective, a, b, points=points)
    yield "repaired only", repaired_line(objective, a, b, points=points)
    for method in ("weights", "activations"):
        began = time.process_time()
        aligned = bs.align(objective, a, b, method=method)
        name = f"aligned by {method} ({time.process_time() - began:.1f} s)"
        yield name, bs.line(objective, a, aligned, points=points)
        yield "and repaired", repaired_line(objective, a, aligned, points=points)
    steps = options.steps
    yield f"Bézier curve, {steps} steps", bs.connect(objective, a, b, steps=steps, points=points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", help="a file whose objective() has held-out data")
    parser.add_argument("a")
    parser.add_argument("b")
    parser.add_argument("--examples", type=int, default=1024, help="and as many held out")
    parser.add_argument("--points", type=int, default=5, help="odd, so that ½ is one")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    objective = runpy.run_path(options.spec)["objective"](options.examples)
    print("| Path | Training barrier | Held-out barrier | Removed | Accuracy at 0, ½, 1 |")
    print("|---|---|---|---|---|")
    straight = None
    for name, path in paths(objective, options):
        straight = float(path.held_out_barrier) if straight is None else straight
        accuracy = path.held_out_accuracy.values[[0, options.points // 2, -1]]
        print(
            f"| {name} | {path.barrier:.3f} ± {path.barrier_se:.3f} "
            f"| {path.held_out_barrier:.3f} ± {path.held_out_barrier_se:.3f} "
            f"| {1 - path.held_out_barrier / straight:.1%} "
            f"| {', '.join(f'{value:.1%}' for value in accuracy)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
