"""The clock by which work is timed and budgets are kept."""

import time
from collections.abc import Callable

import torch

clock = time.perf_counter


def now(device: torch.device) -> float:
    """The clock's reading once `device` has done the work that is queued on it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return clock()


def timed(device: torch.device, run: Callable[[], object]) -> float:
    """The seconds that `run` takes, with the work that it queues on `device`."""
    start = now(device)
    run()
    return now(device) - start


class Budget:
    """The seconds that a call may take, of which some were `spent` before it began."""

    def __init__(self, seconds: float, device: torch.device, spent: float = 0) -> None:
        self.seconds, self._device = seconds, device
        self._end = clock() + seconds - spent

    @property
    def left(self) -> float:
        return max(self._end - now(self._device), 0)
