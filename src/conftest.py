"""What the examples in docstrings may use without defining it."""

import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from basinscope.runtime.switches import seeded


@cache
def two_runs():
    inputs, labels = (part[:256] for part in bs.datasets.load("digits"))
    with seeded(0):
        initial = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
    runs = [copy.deepcopy(initial) for _ in range(2)]
    optimizers = (
        torch.optim.SGD(runs[0].parameters(), 0.1, momentum=0.9),
        torch.optim.Adam(runs[1].parameters(), 0.01),
    )
    for model, optimizer in zip(runs, optimizers, strict=True):
        for _ in range(100):
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    held_out = tuple(part[:128] for part in bs.datasets.load("digits", "test"))
    return (inputs, labels), held_out, initial, *runs


@pytest.fixture(autouse=True)
def example_names(request):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    data, held_out, initial, model, other = copy.deepcopy(two_runs())
    request.getfixturevalue("doctest_namespace").update(
        bs=bs,
        torch=torch,
        nn=nn,
        F=F,
        model=model,
        data=data,
        objective=bs.Objective(model, F.cross_entropy, data, held_out=held_out),
        initial=initial.state_dict(),
        first=copy.deepcopy(model.state_dict()),
        second=other.state_dict(),
    )
