"""A small causal transformer, for the question whether the claims hold beyond the paper's nets."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HEADS = 4


class Block(nn.Module):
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
        query, key, value = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class Transformer(nn.Module):
    """Tokens (batch, time) to logits (batch, vocabulary, time), like `models.lstm`."""

    def __init__(self, vocabulary: int, window: int, units: int, layers: int, dropout: float):
        super().__init__()
        units = HEADS * max(1, units // HEADS)
        self.embedding = nn.Embedding(vocabulary, units)
        self.position = nn.Parameter(torch.randn(window, units))
        self.blocks = nn.Sequential(*(Block(units, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(units), nn.Linear(units, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position[: tokens.shape[1]]
        return self.head(self.blocks(x)).transpose(1, 2)
