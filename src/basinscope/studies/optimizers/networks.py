"""The networks that the optimizers train, and what a gradient of each costs."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import basinscope as bs
from basinscope.studies.optimizers.data import Data
from basinscope.studies.perceptrons import perceptron
from basinscope.studies.settings import Bound, Count, Positive

Share = Annotated[float, Bound("at least 0 and below 1", lambda value: 0 <= value < 1)]

# Milliseconds for the gradient of one 16×16 image: a·width + b·width².
_CONVOLUTIONAL = {"nin": (1.9, 2.4), "vgg": (2.0, 10.0), "resnet": (0.11, 0.0)}
_SECONDS_A_MULTIPLICATION = 1.7e-10
_HEADS = 4


@dataclass(frozen=True)
class Net:
    """An architecture. `depth` counts only for resnet, lstm, transformer and mlp."""

    name: Literal["nin", "vgg", "resnet", "lstm", "transformer", "mlp"]
    width: Positive = 1.0
    depth: Count = 2
    dropout: Share = 0.0
    batchnorm: bool = True


def build(net: Net, data: Data) -> nn.Module:
    """The model, drawn from the global random state."""
    if net.name == "lstm":
        return bs.models.lstm(
            data.vocabulary, width=net.width, layers=net.depth, dropout=net.dropout
        )
    if net.name == "transformer":
        return Transformer(data.vocabulary, data.size, units(net), net.depth, net.dropout)
    if net.name == "mlp":
        return perceptron(perceptron_sizes(net, data), nn.ReLU, lambda: nn.Dropout(net.dropout))
    width, batchnorm, channels = net.width, net.batchnorm, _channels(data)
    if net.name == "resnet":
        return bs.models.resnet(net.depth, width=width, batchnorm=batchnorm, channels=channels)
    classifier = bs.models.nin if net.name == "nin" else bs.models.vgg
    return classifier(width=width, batchnorm=batchnorm, channels=channels, dropout=net.dropout)


def units(net: Net) -> int:
    """The hidden size of a perceptron or a transformer."""
    return max(1, round(256 * net.width))


def perceptron_sizes(net: Net, data: Data) -> list[int]:
    inputs, outputs = (10, 1) if data.kind == "regression" else (_channels(data) * data.size**2, 10)
    return [inputs, *[units(net)] * net.depth, outputs]


def _channels(data: Data) -> int:
    return 1 if data.name == "digits" else 3


def gradient_seconds(net: Net, data: Data, examples: int) -> float:
    """A forward and a backward pass over so many examples, on one core of an AMD EPYC (Zen 3)."""
    if net.name in _CONVOLUTIONAL:
        linear, square = _CONVOLUTIONAL[net.name]
        layers = net.depth - 2 if net.name == "resnet" else 1
        each = (linear * net.width + square * net.width**2) * layers * (data.size / 16) ** 2 / 1e3
        return examples * each
    if net.name == "mlp":
        weights = sum(a * b for a, b in pairwise(perceptron_sizes(net, data)))
    else:
        size, square = (200 * net.width, 8) if net.name == "lstm" else (units(net), 24)
        weights = round(data.size * size * (square * size * net.depth + data.vocabulary))
    return examples * weights * _SECONDS_A_MULTIPLICATION


class TransformerBlock(nn.Module):
    """Pre-norm attention, then a perceptron."""

    def __init__(self, units: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(units), nn.Linear(units, 3 * units))
        self.merge = nn.Sequential(nn.Linear(units, units), nn.Dropout(dropout))
        self.perceptron = nn.Sequential(
            nn.LayerNorm(units),
            nn.Linear(units, 4 * units),
            nn.GELU(),
            nn.Linear(4 * units, units),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class Transformer(nn.Module):
    """Tokens (batch, time) to logits (batch, vocabulary, time), like `models.lstm`."""

    def __init__(self, vocabulary: int, window: int, units: int, layers: int, dropout: float):
        super().__init__()
        units = _HEADS * max(1, units // _HEADS)
        self.embedding = nn.Embedding(vocabulary, units)
        self.position = nn.Parameter(torch.randn(window, units))
        self.blocks = nn.Sequential(*(TransformerBlock(units, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(units), nn.Linear(units, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position[: tokens.shape[1]]
        return self.head(self.blocks(x)).transpose(1, 2)
