"""What a user of the second release ran, in its public names. `make.py` and the tests share it.

Data and weights come from a file, and are float64, so that another processor changes nothing.
"""

from functools import cache
from pathlib import Path

import torch
from torch import nn

import basinscope as bs

STORED = Path(__file__).with_name("stored")
AMPLE = 1e5


@cache
def inputs():
    return torch.load(STORED / "inputs.pt", weights_only=True)


def network(name=None):
    layers = nn.Linear(3, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2)
    model = nn.Sequential(*layers).double()
    if name:
        model.load_state_dict(inputs()["weights"][name])
    return model


def objective(model, task="left"):
    return bs.Objective(model, nn.functional.cross_entropy, inputs()["data"][task])


def weights(*names):
    return [inputs()["weights"][name] for name in names]


def line(out):
    return bs.line(objective(network("base")), *weights("left", "other"), points=7, out=out)


def surface(out):
    return bs.surface(objective(network("left")), directions="hessian", points=3, out=out)


def learning_rate(out):
    model = network("base")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    return bs.find_learning_rate(objective(model), optimizer, steps=200, batch_size=8, out=out)


def inspect(out):
    return bs.inspect(objective(network("dead")), budget=AMPLE, examples=96, out=out)


def compare(out):
    ends = weights("left", "other")
    return bs.compare(
        objective(network("base")), *ends, budget=AMPLE, examples=96, curve=False, out=out
    )


def monitored(model, out, steps, start_step=0):
    """At a rate that is far too high."""
    optimizer = torch.optim.SGD(model.parameters(), lr=3.0)
    examples, labels = inputs()["data"]["left"]
    with bs.Monitor(
        objective(model), optimizer, every=20, out=out, start_step=start_step
    ) as monitor:
        for step in range(start_step, start_step + steps):
            rows = slice(step % 24, None, 24)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(examples[rows]), labels[rows])
            loss.backward()
            optimizer.step()
            monitor.step(loss)
    return monitor


# The checkpoints of each search for the best merge.
MERGES = {"tasks": ("left", "right"), "seeds": ("left", "other", "third")}
