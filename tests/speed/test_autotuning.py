"""What is chosen by timing, with the times given."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from basinscope.objective import autotuning
from basinscope.objective.landscape import landscape_of


class ByView(nn.Module):
    def forward(self, maps):
        return maps.view(len(maps), -1)


@pytest.mark.parametrize(
    ("flatten", "seconds", "is_chosen"),
    [(nn.Flatten, 0.5, True), (nn.Flatten, 0.99, False), (ByView, 0.5, False)],
)
def test_channels_last_must_be_faster_and_work(flatten, seconds, is_chosen, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), flatten(), nn.Linear(16, 2))
    images, labels = torch.randn(8, 3, 4, 4), torch.arange(8) % 2
    landscape = landscape_of(bs.Objective(model, F.cross_entropy, (images, labels)))
    replica = landscape.replica
    replica.load(landscape.point())
    times = iter([1, seconds])
    monkeypatch.setattr(autotuning, "_seconds_per_example", lambda *_: next(times))
    with torch.no_grad(), replica.running():
        assert autotuning.channels_last_is_faster(replica, (images, labels)) == is_chosen


@pytest.mark.parametrize(
    ("overhead", "limit", "size"),
    [(0, 4096, 32), (1e-5, 4096, 512), (1e-2, 4096, 4096), (1e-2, 300, 300), (1, 4096, 32)],
)
def test_the_batch_grows_while_that_pays(overhead, limit, size, monkeypatch):
    """A batch takes `overhead`, and a microsecond an example."""
    rows = torch.randn(4096, 1)
    data = landscape_of(bs.Objective(nn.Linear(1, 1), F.mse_loss, (rows, rows))).data
    monkeypatch.setattr(
        autotuning, "_seconds_per_example", lambda _, batch, __: 1e-6 + overhead / len(batch[0])
    )
    assert autotuning.choose_size(None, data, limit, torch.device("cpu")) == size
