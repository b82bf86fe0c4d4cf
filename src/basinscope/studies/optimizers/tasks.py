"""What is trained: a network, its data and the length of training."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import basinscope as bs
from basinscope.errors import BasinscopeError
from basinscope.studies.optimizers.data import Data, Pair, splits
from basinscope.studies.optimizers.transformer import Transformer
from basinscope.studies.settings import Bound, Count, Positive
from basinscope.training.loop import initialise, steps_per_epoch

Share = Annotated[float, Bound("at least 0 and below 1", lambda value: 0 <= value < 1)]

_READS = {"lstm": ("text",), "transformer": ("text",), "mlp": ("images", "regression")}


@dataclass(frozen=True)
class Net:
    """An architecture. `depth` counts only for resnet, lstm, transformer and mlp."""

    name: Literal["nin", "vgg", "resnet", "lstm", "transformer", "mlp"]
    width: Positive = 1.0
    depth: Count = 2
    dropout: Share = 0.0
    batchnorm: bool = True


@dataclass(frozen=True)
class Task:
    """The rate is constant, but for the last `cooldown` of training, when it falls to zero."""

    net: Net
    data: Data
    epochs: Count
    batch_size: Count
    cooldown: Share = 0.1
    clip: Positive | None = None

    def __post_init__(self) -> None:
        kinds = _READS.get(self.net.name, ("images",))
        if self.data.kind not in kinds:
            raise BasinscopeError(
                f"The net {self.net.name} reads {' or '.join(kinds)}, and {self.data.name} "
                f"is {self.data.kind}. Change the net or the data."
            )

    @property
    def steps(self) -> int:
        """Batches in one epoch."""
        return steps_per_epoch(self.data.train, self.batch_size)

    @property
    def loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        return F.mse_loss if self.data.kind == "regression" else F.cross_entropy

    @property
    def evaluation_batch(self) -> int:
        return 4096 if self.net.name == "mlp" else 128

    def model(self, seed: int) -> nn.Module:
        """The initial point of `seed`, on the accelerator if there is one."""
        return initialise(lambda: _build(self.net, self.data), seed).to(device())

    def objective(
        self, *, batchnorm: str = "keep", held_out: bool = False, examples: int | None = None
    ) -> "bs.Objective":
        """The training loss. The test set, as `held_out`, is for reporting only."""
        parts = splits(self.data)
        return bs.Objective(
            self.model(0),
            self.loss,
            parts.train,
            held_out=parts.test if held_out else None,
            examples=examples and min(examples, self.data.train),
            batchnorm=batchnorm,
            batch_size=self.batch_size if batchnorm == "batch" else self.evaluation_batch,
        )

    @torch.no_grad()
    def scores(self, model: nn.Module) -> dict[str, float]:
        """Loss and error rate on each split. A regression has no error rate."""
        was_training = model.training
        model.eval()
        scores = {}
        for name, pair in splits(self.data)._asdict().items():
            scores[f"{name}_loss"], scores[f"{name}_error"] = self._score(model, pair)
        model.train(was_training)
        return scores

    def _score(self, model: nn.Module, pair: Pair) -> tuple[float, float]:
        loss = error = 0.0
        batches = (part.split(self.evaluation_batch) for part in pair)
        for inputs, targets in zip(*batches, strict=True):
            outputs, targets = model(inputs.to(device())), targets.to(device())
            share = len(inputs) / len(pair[0])
            loss += share * float(self.loss(outputs, targets))
            error += share * float((outputs.argmax(1) != targets).float().mean())
        defined = self.data.kind != "regression" and math.isfinite(loss)
        return loss, error if defined else math.nan


def device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator if accelerator and torch.accelerator.is_available() else torch.device("cpu")


def clock() -> float:
    """Processor time, which other jobs do not inflate; on an accelerator, the wall clock."""
    if device().type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def _build(net: Net, data: Data) -> nn.Module:
    if net.name == "lstm":
        return bs.models.lstm(
            data.vocabulary, width=net.width, layers=net.depth, dropout=net.dropout
        )
    if net.name == "transformer":
        return Transformer(data.vocabulary, data.size, units(net), net.depth, net.dropout)
    if net.name == "mlp":
        return _perceptron(net, data)
    width, batchnorm, channels = net.width, net.batchnorm, _channels(data)
    if net.name == "resnet":
        return bs.models.resnet(net.depth, width=width, batchnorm=batchnorm, channels=channels)
    build = bs.models.nin if net.name == "nin" else bs.models.vgg
    return build(width=width, batchnorm=batchnorm, channels=channels, dropout=net.dropout)


def units(net: Net) -> int:
    """The hidden size of a perceptron or a transformer."""
    return max(1, round(256 * net.width))


def perceptron_sizes(net: Net, data: Data) -> list[int]:
    inputs, outputs = (10, 1) if data.kind == "regression" else (_channels(data) * data.size**2, 10)
    return [inputs, *[units(net)] * net.depth, outputs]


def _perceptron(net: Net, data: Data) -> nn.Module:
    *hidden, last = pairwise(perceptron_sizes(net, data))
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in hidden:
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(net.dropout)]
    return nn.Sequential(*layers, nn.Linear(*last))


def _channels(data: Data) -> int:
    return 1 if data.name == "digits" else 3
