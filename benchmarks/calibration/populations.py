"""Small trained networks, each with a pool of examples that stands for the distribution.

A sample is drawn from the pool with replacement, so the value on the whole pool is the truth.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import basinscope as bs

POOL = 2048
Data = tuple[Tensor, Tensor]


@cache
def images(pool: int = POOL) -> Data:
    """MNIST at 7 × 7 pixels."""
    inputs, labels = bs.datasets.load("mnist", examples=pool)
    inputs = F.avg_pool2d(inputs, 4)
    return (inputs - inputs.mean()) / inputs.std(), labels


@cache
def text() -> Data:
    return bs.datasets.load("tinyshakespeare", examples=POOL, window=4)


@cache
def friedman(noise: float, pool: int = POOL) -> Data:
    """The first regression problem of Friedman (1991), scaled to a variance near 1."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(pool, 5, generator=generator)
    a, b, c, d, e = x.T
    y = 10 * torch.sin(torch.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    y = y + noise * torch.randn(pool, generator=generator)
    return (x - 0.5) * 12**0.5, (y[:, None] - 14) / 5


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(49, 32), nn.ReLU(), nn.Linear(32, 10))


def cnn() -> nn.Module:
    def stage(before: int, after: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, stride, bias=False), nn.BatchNorm2d(after), nn.ReLU()]

    return nn.Sequential(*stage(1, 8, 2), *stage(8, 16, 1), nn.Flatten(), nn.Linear(16, 10))


def regressor() -> nn.Module:
    return nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 1))


class Transformer(nn.Module):
    """One causal block that predicts the next character."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(65, 8), nn.Parameter(torch.randn(4, 8) / 2)
        self.block = nn.TransformerEncoderLayer(8, 1, 16, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(8, 65)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(4)
        return self.head(self.block(self.tokens(tokens) + self.places, mask)).transpose(1, 2)


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    data: Callable[[], Data]
    loss: Callable[[Tensor, Tensor], Tensor]
    steps: int
    restarts: bool = True  # Whether the barrier's other end has initial weights of its own.

    def trained(self, start: int, order: int) -> nn.Module:
        """By Adam, from the seed `start`, on batches drawn with the seed `order`."""
        torch.manual_seed(start)
        model, (inputs, targets) = self.build(), self.data()
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        generator = torch.Generator().manual_seed(order)
        for batch in torch.randint(len(inputs), (self.steps, 128), generator=generator):
            optimizer.zero_grad()
            self.loss(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
            schedule.step()
        return model.eval()

    def sample(self, model: nn.Module, examples: int, draw: int) -> bs.Objective:
        generator = torch.Generator().manual_seed(1_000 * examples + draw)
        rows = torch.randint(len(self.data()[0]), (examples,), generator=generator)
        return self._objective(model, rows, draw)

    def population(self, model: nn.Module, batchnorm: str = "keep") -> bs.Objective:
        """Where an example's loss depends on its batch, the pool is shuffled four times over."""
        generator = torch.Generator().manual_seed(0)
        rounds = 4 if batchnorm == "batch" else 1
        orders = [torch.randperm(POOL, generator=generator) for _ in range(rounds)]
        return self._objective(model, torch.cat(orders), 0, batchnorm)

    def _objective(
        self, model: nn.Module, rows: Tensor, seed: int, batchnorm: str = "keep"
    ) -> bs.Objective:
        """Each row has a number: one that is drawn twice is new evidence, and no copy."""
        numbers = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        data = (*(part[rows] for part in self.data()), numbers)
        return bs.Objective(
            model, self.loss, data, forward=_forward, seed=seed, batchnorm=batchnorm
        )


def _forward(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Data:
    inputs, targets, numbers = batch
    return model(inputs), targets[: len(numbers)]  # A column that is never read marks no row.


CASES = {
    "MLP, early": Case(mlp, images, F.cross_entropy, 20),
    "MLP, late": Case(mlp, images, F.cross_entropy, 300),
    "MLP, near zero": Case(mlp, images, F.cross_entropy, 3000, restarts=False),
    "CNN, early": Case(cnn, images, F.cross_entropy, 40),
    "CNN, late": Case(cnn, images, F.cross_entropy, 500),
    "transformer, late": Case(Transformer, text, F.cross_entropy, 400),
    "regression, early": Case(regressor, lambda: friedman(1.0), F.mse_loss, 30),
    "regression, near zero": Case(
        regressor, lambda: friedman(0.0), F.mse_loss, 3000, restarts=False
    ),
}
