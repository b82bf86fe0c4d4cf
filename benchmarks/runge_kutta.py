"""What a Runge-Kutta step costs on ResNet-20, in time and in memory.

    python benchmarks/runge_kutta.py [--cpu-time] [--seconds 60] [--batch 64] [--device cuda]

The target is 1.1 × s gradients + one base step for s stages. Methods alternate within each
round, so a change in the machine's load falls on all of them.
"""

import argparse
import itertools
import statistics
import time
from collections import defaultdict

import torch
from torch.nn import functional as F

from basinscope import models
from basinscope.optim import RungeKutta

VARIANTS = {
    "euler": {"method": "euler"},
    "heun": {"method": "heun"},
    "heun, update probe": {"method": "heun", "probe": "update"},
    "heun, update probe, control": {"method": "heun", "probe": "update", "tolerance": 0.3},
    "rk4": {"method": "rk4"},
    "rk4, update probe": {"method": "rk4", "probe": "update"},
}


class Bench:
    def __init__(self, options):
        torch.manual_seed(0)
        self.device = torch.device(options.device)
        self.timer = time.process_time if options.cpu_time else time.perf_counter
        self.model = models.resnet(20).to(self.device)
        self.inputs = torch.randn(options.batch, 3, 32, 32, device=self.device)
        self.targets = torch.randint(10, (options.batch,), device=self.device)
        # So small a rate that step-size control skips nothing, and every round is alike.
        self.base = torch.optim.Adam(self.model.parameters(), lr=1e-7)
        self.optimizers = {name: RungeKutta(self.base, **how) for name, how in VARIANTS.items()}
        self.in_closure = 0.0

    def clock(self):
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return self.timer()

    def closure(self):
        started = self.clock()
        self.base.zero_grad()
        loss = F.cross_entropy(self.model(self.inputs), self.targets)
        loss.backward()
        self.in_closure += self.clock() - started
        return loss

    def timed(self, optimizer):
        """Seconds for one step, and those of them spent outside the closure."""
        self.in_closure, started = 0.0, self.clock()
        optimizer.step(self.closure)
        total = self.clock() - started
        return total, total - self.in_closure

    def peak_bytes(self, optimizer):
        """The most tensor memory that a step holds beyond weights, moments and the batch."""
        self.base.zero_grad()
        if self.device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats()
            before = torch.accelerator.memory_allocated()
            optimizer.step(self.closure)
            return torch.accelerator.max_memory_allocated() - before
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step(self.closure)
            self.base.zero_grad()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))


def measure(bench, seconds):
    """For each variant and round: its time over that of s gradients and a base step, twice.

    The first ratio takes the gradient's time from the plain steps on either side. The second
    takes it from the step's own closure calls, and so is nearly free of the machine's noise.
    """
    rounds, plain_steps = defaultdict(list), [bench.timed(bench.base)]
    deadline = time.monotonic() + seconds
    while not rounds or time.monotonic() < deadline:
        for name, optimizer in bench.optimizers.items():
            total, outside = bench.timed(optimizer)
            plain_steps.append(bench.timed(bench.base))
            plain, base_step = map(statistics.mean, zip(*plain_steps[-2:], strict=True))
            ideal = optimizer.tableau.stages * (plain - base_step) + base_step
            rounds[name].append((total / ideal, total / (total - outside + base_step)))
    return rounds, plain_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--seconds", type=float, default=55, help="time for the timed rounds")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    bench = Bench(options)
    bench.timed(bench.base)
    rounds, plain_steps = measure(bench, options.seconds)
    plain, base_step = map(statistics.median, zip(*plain_steps, strict=True))
    weights = sum(p.numel() * p.element_size() for p in bench.model.parameters())
    plain_peak = bench.peak_bytes(bench.base)
    peaks = {name: bench.peak_bytes(optimizer) for name, optimizer in bench.optimizers.items()}
    print(
        f"ResNet-20 and Adam, batch {options.batch}, {options.device}, "
        f"{torch.get_num_threads()} threads, {'CPU' if options.cpu_time else 'wall'} time, "
        f"medians of {len(rounds['heun'])} rounds.\n"
        f"A gradient takes {1e3 * (plain - base_step):.0f} ms and a base step "
        f"{1e3 * base_step:.1f} ms. A plain step peaks at {plain_peak / 2**20:.1f} MiB; "
        f"the weights are {weights / 2**20:.2f} MiB.\n\n"
        "| Method | Time over s gradients + a base step (range) | The same, within the step "
        "| Extra peak memory, in copies of the weights |\n|---|---|---|---|"
    )
    for name, peak in peaks.items():
        across, within = zip(*rounds[name], strict=True)
        extra = (peak - plain_peak) / weights
        print(
            f"| {name} | {statistics.median(across):.2f} ({min(across):.2f} to {max(across):.2f}) "
            f"| {statistics.median(within):.3f} | {extra:.1f} |"
        )


if __name__ == "__main__":
    main()
