"""How the C library reuses the memory that tensors free."""

import torch


def reuse_freed_memory() -> None:
    """Spare each batch the page faults of getting its activations back from the system.

    glibc keeps free memory up to twice the largest block that was freed, counting those under
    32 MiB (see `M_MMAP_THRESHOLD` in mallopt(3)). This block is never touched, so it is free.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
