"""A short training run on a copy of the model, which notices when it diverges."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from basinscope.batches.frozen import count
from basinscope.errors import BasinscopeError, brief
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.runtime.logs import attempt
from basinscope.runtime.switches import seeded
from basinscope.training.minibatches import Examples

# Reading a loss waits for the accelerator, so divergence is not looked for at every step.
_STEPS_BETWEEN_CHECKS = 4


@dataclass(frozen=True)
class Start:
    """Where a run begins, and what it draws. Each has a `new_model`, so none affects another."""

    new_model: Callable[[], DifferentiableLoss]
    examples: Examples
    seed: int


@dataclass(frozen=True)
class Run:
    """A way to train, as a training loop does: on shuffled minibatches, and with dropout."""

    optimizer: Callable[[DifferentiableLoss], Optimizer]
    rates: Sequence[float]  # One for each step.
    batch_size: int
    clip: float | None = None
    ratios: Sequence[float] = (1.0,)  # Of each parameter group's rate to the first one's.

    @classmethod
    def adam(cls, rate: float, steps: int, batch_size: int, eps: float = 1e-8) -> Self:
        """With its rate falling to zero."""
        rates = [rate * (1 - step / steps) for step in range(steps)]
        return cls(lambda m: torch.optim.Adam(m.parameters.values(), eps=eps), rates, batch_size)

    def train(self, model: DifferentiableLoss, start: Start) -> tuple[int, bool]:
        """How many steps were taken, and whether the loss stayed finite."""
        optimizer, device = self.optimizer(model), next(iter(model.parameters.values())).device
        steps = zip(self.rates, self._minibatches(model, start), strict=False)
        with seeded(start.seed, device), torch.inference_mode(False), self._mode(model):
            for step, (rate, minibatch) in enumerate(steps, 1):
                for group, ratio in zip(optimizer.param_groups, self.ratios, strict=True):
                    group["lr"] = rate * ratio
                seen: list[Tensor] = []
                closure: Callable[[], Any] = partial(self._closure, model, minibatch, seen)
                try:
                    optimizer.step(closure)
                except Exception as error:  # It runs the user's model, loss and optimizer.
                    if step > 1 and _may_be_divergence(error) and self._works(start, minibatch):
                        return step, False
                    raise BasinscopeError(
                        f"Step {step} of {type(optimizer).__name__} at a rate of {rate:.3g} failed "
                        f"with {brief(error)}\nDoes the model train on {self.batch_size} examples "
                        "at a time with this optimizer, in a loop of your own?"
                    ) from error
                if step % _STEPS_BETWEEN_CHECKS == 0 and not seen[0].isfinite():
                    return step, False
        return len(self.rates), True

    def _works(self, start: Start, minibatch: Any) -> bool:
        model = start.new_model()
        with (
            attempt("a batch at the starting weights", RuntimeError, ValueError),
            self._mode(model),
        ):
            self._closure(model, minibatch, [])
            return True
        return False

    @torch.enable_grad()
    def _closure(self, model: DifferentiableLoss, minibatch: Any, seen: list[Tensor]) -> Tensor:
        for parameter in model.parameters.values():
            parameter.grad = None
        seen.append(self._backward(model, minibatch))
        if self.clip is not None:
            nn.utils.clip_grad_norm_(model.parameters.values(), self.clip)
        return seen[-1]

    def _mode(self, model: DifferentiableLoss) -> AbstractContextManager[None]:
        return model.training()

    def _minibatches(self, model: DifferentiableLoss, start: Start) -> Iterator[Any]:
        return start.examples.minibatches(self.batch_size, start.seed)

    def _backward(self, model: DifferentiableLoss, minibatch: Any) -> Tensor:
        examples = sum(map(count, minibatch)) if len(minibatch) > 1 else None
        terms = []
        for batch in minibatch:
            loss = _loss(model, batch)
            loss = loss if model.task.penalty is None else loss + model.penalty()
            loss = loss if examples is None else loss * (count(batch) / examples)
            loss.backward()
            terms.append(loss.detach())
        return sum(terms[1:], terms[0])


class Descent(Run):
    """A run on the objective as it is measured: without dropout, and each batch with its share."""

    def _mode(self, model: DifferentiableLoss) -> AbstractContextManager[None]:
        return model.running()

    def _minibatches(self, model: DifferentiableLoss, start: Start) -> Iterator[Any]:
        batches = model.weighted_batches(self.batch_size)
        order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(0)).tolist()
        examples = sum(count(each.batch) for each in batches)
        return cycle((batches[index], examples / count(batches[index].batch)) for index in order)

    def _backward(self, model: DifferentiableLoss, minibatch: Any) -> Tensor:
        weighted, scale = minibatch
        loss = scale * model.loss(weighted) + model.penalty()
        for name, gradient in model.gradients(loss).items():
            model.parameters[name].grad = gradient
        return loss.detach()


@torch.no_grad()
def losses_of(model: DifferentiableLoss, batches: Sequence[Any]) -> list[float]:
    """The loss of each batch, without dropout or penalty."""
    with model.running():
        return torch.stack([_loss(model, batch) for batch in batches]).tolist()


def losses_if_finite(model: DifferentiableLoss, batches: Sequence[Any]) -> list[float]:
    """None of them if the model has diverged. The batches must have worked at other weights."""
    try:
        losses = losses_of(model, batches)
    except (RuntimeError, ValueError) as error:
        if not _may_be_divergence(error):
            raise
        return []
    return losses if all(map(math.isfinite, losses)) else []


def _loss(model: DifferentiableLoss, batch: Any) -> Tensor:
    return model.task.score(*model.forward(batch)).mean()


def _may_be_divergence(error: Exception) -> bool:
    """Some losses, such as binary cross-entropy, raise an error where others give NaN."""
    refused = isinstance(error, RuntimeError | ValueError)
    return refused and not isinstance(error, torch.OutOfMemoryError)
