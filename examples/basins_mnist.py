"""Multilayer perceptrons with three hidden layers of 512, trained apart on MNIST.

python examples/basins_mnist.py runs/mnist
basinscope compare examples/basins_mnist.py:objective runs/mnist/seed0.pt runs/mnist/seed1.pt
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.training.loop import initialise, train


def build() -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in (784, 512, 512):
        layers += [nn.Linear(inputs, 512), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(512, 10))


def objective(examples: int = 10_000) -> "bs.Objective":
    data, held_out = (bs.datasets.load("mnist", split) for split in ("train", "test"))
    return bs.Objective(build(), cross_entropy, data, held_out=held_out, examples=int(examples))


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    data = bs.datasets.load("mnist")
    for seed in (0, 1):
        model = initialise(build, seed)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        history = train(
            model, optimizer, cross_entropy, data, epochs=10, batch_size=256, order_seed=seed
        )
        torch.save(model.state_dict(), folder / f"seed{seed}.pt")
        print(f"seed {seed}: training loss {history.losses[-1]:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
