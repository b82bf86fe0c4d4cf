"""What is trained and how: a network, its data, the length of training, and the optimizer."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

import basinscope as bs
from basinscope.errors import BasinscopeError
from basinscope.optim import METHODS, RungeKutta
from basinscope.studies.optimizers.data import Data, Pair, splits
from basinscope.studies.optimizers.networks import Net, Share, build, gradient_seconds
from basinscope.studies.settings import Count, Positive
from basinscope.training.loop import initialise, steps_per_epoch

Base = Literal["sgd", "momentum", "rmsprop", "adadelta", "adam", "adagrad"]

_BASES: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9),
    "rmsprop": optim.RMSprop,
    "adadelta": optim.Adadelta,
    "adam": optim.Adam,
    "adagrad": optim.Adagrad,
}


@dataclass(frozen=True)
class Method:
    """A base optimizer, alone ("euler") or inside a Runge-Kutta method."""

    base: Base
    tableau: str = "euler"
    probe: Literal["gradient", "update"] = "gradient"
    tolerance: float | None = None

    @property
    def stages(self) -> int:
        return METHODS[self.tableau].stages

    def optimizer(self, model: nn.Module, rate: float) -> optim.Optimizer:
        base = _BASES[self.base](model.parameters(), lr=rate, foreach=True)
        if self.stages == 1:
            return base
        return RungeKutta(
            base, self.tableau, probe=self.probe, tolerance=self.tolerance, model=model
        )


_STEP_SECONDS = 1e-3
_READS = {"lstm": ("text",), "transformer": ("text",), "mlp": ("images", "regression")}


@dataclass(frozen=True)
class Workload:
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

    def seconds(self, examples: int, *, backward: bool = False) -> float:
        """A rough time for one pass over so many examples."""
        return gradient_seconds(self.net, self.data, examples) / (1 if backward else 3)

    @property
    def epoch_seconds(self) -> float:
        return self.seconds(self.data.train, backward=True) + self.steps * _STEP_SECONDS

    @property
    def scoring_seconds(self) -> float:
        return self.seconds(self.data.train + self.data.validation + self.data.test)

    def model(self, seed: int) -> nn.Module:
        """The initial point of `seed`, on the accelerator if there is one."""
        return initialise(lambda: build(self.net, self.data), seed).to(device())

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
