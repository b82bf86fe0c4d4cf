"""Two processes with half the batch each equal one process with all of it."""

import os
import socket
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

from basinscope.optim import RungeKutta
from tests.optim.problems import closure_of


def trained(rows, wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    inputs, targets = torch.randn(8, 3).double(), torch.randint(2, (8,))
    base = torch.optim.Adam(model.parameters(), lr=1.0)
    optimizer = RungeKutta(base, "rk4", probe="update", tolerance=0.3)
    closure = closure_of(wrap(model), inputs[rows], targets[rows])
    for _ in range(8):
        optimizer.step(closure)
    return model.state_dict(), optimizer.state_dict()["step_size_control"]


def with_batch_norm(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = RungeKutta(torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(3):
        optimizer.step(closure_of(wrapped, torch.randn(4, 3), torch.randint(2, (4,))))
    return model.state_dict()


def worker(rank, folder):
    names = [name for _, name in socket.if_nameindex()]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if "lo" in names else "lo0"
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )

    def wrap(model):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    torch.save((trained(slice(rank, None, 2), wrap), with_batch_norm(rank)), folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_gloo_available(), reason="this torch has no gloo")
def test_every_stage_is_synchronised(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    ranks = [torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2)]
    alone = trained(slice(None), lambda model: model)
    assert alone[1]["accepted"] and alone[1]["rejected"]
    for halves, normalised in ranks:
        assert_close(halves, alone)
        assert normalised["1.num_batches_tracked"] == 3
        assert torch.equal(normalised["0.weight"], ranks[0][1]["0.weight"])
