"""Training the control points of a curve."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from math import cos, pi

import numpy as np
import torch
from torch import Tensor

from basinscope.basins.traced_passes import endless
from basinscope.errors import BasinscopeError
from basinscope.jobs.store import SavePacer
from basinscope.objective.landscape import Landscape
from basinscope.objective.threshold import adam_epsilon
from basinscope.runtime.progress import task
from basinscope.runtime.timing import now
from basinscope.slices.subspaces import Subspace
from basinscope.weights.points import Point

_BATCH_SIZE = 128
_GOLDEN = (5**0.5 - 1) / 2
SECONDS_BETWEEN_SAVES = 1.0


class CurveTrainer:
    """Moves the inner control points, in place, one batch at a time."""

    def __init__(self, landscape: Landscape, controls: list[Point], rate: float) -> None:
        landscape = landscape.variant(batchnorm="batch", held_out=False)
        self.network = landscape.differentiable(controls[0])
        self.tensors = self.network.tensors
        self.bends, self.subspace = controls[1:-1], _all_moving(controls, landscape.layout.names)
        batches = self.network.minibatches(_BATCH_SIZE)
        self.batch_count, self.batches = len(batches), endless(batches, landscape.seed)
        sizes = _sizes(controls[0], controls[-1], landscape.layout.names)
        self.rates = [rate * size for size in sizes.values()]
        self.optimizer = torch.optim.Adam(
            [{"params": [bend[name] for bend in self.bends]} for name in sizes], betas=(0.9, 0.99)
        )
        self.losses: list[float] = []
        self._landscape = landscape

    def run(
        self, shares_at: Callable[[float], list[float]], steps: int, seconds: float | None, key: str
    ) -> None:
        """Take at least one step. A job keeps the state under `key`, and goes on from it."""
        job, device = self._landscape.job, self._landscape.device
        saved = job.recall_tensors(key)
        began = now(device) - (self._restore(saved) if saved else 0)
        saves = SavePacer(SECONDS_BETWEEN_SAVES)
        with task("Training the curve", steps - len(self.losses)) as advance:
            for step in range(len(self.losses), steps):
                spent = (now(device) - began) / seconds if seconds and step else 0
                if spent >= 1:
                    return
                # Golden-ratio steps cover the curve more evenly than random draws do.
                shares = shares_at((0.5 + step * _GOLDEN) % 1)
                self._step(shares, max(step / steps, spent))
                advance()
                if job.stores and saves.due():
                    job.record_tensors(key, self._state(now(device) - began))
                    saves.saved()

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _state(self, seconds: float) -> Point:
        state = {"log": torch.tensor([seconds, *self.losses], dtype=torch.float64)}
        for number, weight in enumerate(self._weights()):
            parts = {"weight": weight, **self.optimizer.state.get(weight, {})}
            state |= {f"{number} {name}": part for name, part in parts.items()}
        return state

    def _restore(self, state: Point) -> float:
        """Returns the seconds already spent."""
        seconds, *self.losses = state.pop("log").tolist()
        parts: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, part in state.items():
            number, name = key.split()
            parts[int(number)][name] = part
        for index, weight in enumerate(self._weights()):
            weight.copy_(parts[index].pop("weight"))
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(parts)})
        self.batches = islice(self.batches, len(self.losses), None)
        return seconds

    def _step(self, shares: list[float], progress: float) -> None:
        self.subspace.write(self.tensors, shares)
        batch = next(self.batches)
        with torch.enable_grad(), self.network.running():
            loss = self.network.loss(batch) * self.batch_count + self.network.penalty()
            gradients = self.network.gradients(loss)
        if not loss.isfinite():
            raise BasinscopeError(
                f"The loss on the curve became {float(loss.detach())} in training. "
                "Lower learning_rate, or check that the loss is finite between the ends."
            )
        for name, gradient in gradients.items():
            for bend, share in zip(self.bends, shares[1:-1], strict=True):
                bend[name].grad = gradient.contiguous() * share
        self.losses.append(float(loss.detach()))
        factor = min(0.05 + 20 * progress, 1) * (1 + cos(pi * progress)) / 2
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"], group["eps"] = rate * factor, adam_epsilon(self.losses[0])
        self.optimizer.step()
        self.optimizer.zero_grad()


def _all_moving(controls: list[Point], trained: Sequence[str]) -> Subspace:
    """The bends start on the line, so tensors that are alike now may yet part."""
    terms = {name: [control[name] for control in controls] for name in trained}
    return Subspace(controls[0], {**Subspace.through(controls).terms, **terms})


def _sizes(start: Point, end: Point, names: Sequence[str]) -> dict[str, float]:
    """The root mean square of each tensor, but no less than a tenth of the median's."""

    def size(tensor: Tensor) -> float:
        return float(tensor.square().mean().sqrt().nan_to_num())

    sizes = {name: (size(start[name]) + size(end[name])) / 2 for name in names}
    least = 0.1 * float(np.median([value for value in sizes.values() if value] or [1]))
    return {name: max(value, least) for name, value in sizes.items()}
