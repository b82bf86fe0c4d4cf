"""`make devices` runs these on a stand-in for each accelerator. Otherwise they need a real one."""

import pytest
import torch


@pytest.fixture
def device():
    if not torch.accelerator.is_available():
        pytest.skip("needs an accelerator, or `make devices`")
    return torch.accelerator.current_accelerator()


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    return device
