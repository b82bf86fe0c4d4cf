"""The optimizers under study."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import nn, optim

from basinscope.optim import METHODS, RungeKutta

Base = Literal["sgd", "momentum", "rmsprop", "adadelta", "adam", "adagrad"]

NAMES = {
    "sgd": "SGD",
    "momentum": "Momentum",
    "rmsprop": "RMSprop",
    "adadelta": "Adadelta",
    "adam": "Adam",
    "adagrad": "Adagrad",
}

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
