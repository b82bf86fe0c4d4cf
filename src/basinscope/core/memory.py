"""How much memory is free, so that work can be sized to it, and how freed memory is reused."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def available_bytes(device: torch.device | str) -> int:
    device = torch.device(device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = int(psutil.virtual_memory().available)
    # A container may be allowed far less than its host has.
    with suppress(OSError, ValueError):
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, max(limit - psutil.Process().memory_info().rss, 0))
    return free


def reuse_freed_memory() -> None:
    """Spare each batch the page faults of getting its activations back from the system.

    glibc keeps free memory up to twice the largest block that was freed, counting those under
    32 MiB (see `M_MMAP_THRESHOLD` in mallopt(3)). This block is never touched, so it is free.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
