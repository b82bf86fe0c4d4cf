"""Small models and data on which every measurement is checked against an oracle."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import basinscope as bs


@dataclass
class Case:
    model: nn.Module
    loss: Any
    inputs: torch.Tensor
    targets: torch.Tensor
    batch_size: int = 8
    options: dict = field(default_factory=dict)

    def loader(self):
        return DataLoader(TensorDataset(self.inputs, self.targets), batch_size=self.batch_size)

    def objective(self, **options):
        return bs.Objective(self.model, self.loss, self.loader(), **(self.options | options))

    def moved(self, seed, scale=0.3):
        """Another state dict of the model: other trainable weights and other statistics."""
        generator = torch.Generator().manual_seed(seed)
        new = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            value = tensor.detach().clone()
            if tensor.requires_grad or name.endswith("running_mean"):
                value += scale * torch.randn(value.shape, generator=generator)
            elif name.endswith("running_var"):
                value *= 1 + torch.rand(value.shape, generator=generator)
            new.setdefault(id(tensor), value)
        return {k: new[id(v)] for k, v in self.model.state_dict(keep_vars=True).items()}


class Tagger(nn.Module):
    """Tokens to logits of shape (batch, vocabulary, time)."""

    def __init__(self, body, tied=False):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(6, 4), body, nn.Linear(4, 6)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.body(self.embed(tokens))
        return self.head(hidden[0] if isinstance(hidden, tuple) else hidden).transpose(1, 2)


class PartlyUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(5, 6).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.middle, self.head = nn.Linear(6, 4), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.head(self.middle(self.trunk(inputs).tanh()).tanh())


def _mlp(outputs=3):
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Dropout(0.5), nn.Linear(6, outputs))


def _vectors(model, examples=24, loss=F.cross_entropy, **options):
    inputs, targets = torch.randn(examples, 5), torch.randint(3, (examples,))
    return Case(model, loss, inputs, targets, options=options)


def _tokens(model):
    return Case(model, F.cross_entropy, torch.randint(6, (24, 5)), torch.randint(6, (24, 5)))


def _batchnorm_cnn():
    model = nn.Sequential(
        *(nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh()),
        *(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(8, 3)),
    )
    inputs = torch.randn(24, 2, 4, 4)
    model(inputs)
    return Case(model, F.cross_entropy, inputs, torch.randint(3, (24,)))


def _ignored_targets():
    case = _tokens(Tagger(nn.Tanh()))
    case.targets[torch.rand(24, 5) < 0.4] = -100
    case.targets[8:17] = -100  # One whole batch, and one more example.
    return case


def _penalty(model):
    return 0.01 * sum(parameter.square().sum() for parameter in model.parameters())


def _seeded(build):
    def built():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return build()

    return built


_BUILDERS = {
    "mlp": lambda: _vectors(_mlp()),
    "batchnorm_cnn": _batchnorm_cnn,
    "lstm": lambda: _tokens(Tagger(nn.LSTM(4, 4, batch_first=True))),
    "attention": lambda: _tokens(
        Tagger(nn.TransformerEncoderLayer(4, 2, 6, activation="gelu", batch_first=True))
    ),
    "tied": lambda: _tokens(Tagger(nn.Tanh(), tied=True)),
    "frozen_and_unused": lambda: _vectors(PartlyUsed()),
    "short_last_batch": lambda: _vectors(_mlp(), examples=19),
    "ignored_targets": _ignored_targets,
    "class_weights_and_penalty": lambda: _vectors(
        _mlp(), loss=nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0])), penalty=_penalty
    ),
    "regression": lambda: Case(_mlp(2), F.mse_loss, torch.randn(24, 5), torch.randn(24, 2)),
}
CASES = {name: _seeded(build) for name, build in _BUILDERS.items()}
