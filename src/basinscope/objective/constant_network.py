"""The lowest loss of a network that ignores its inputs: the yardstick for any loss's units.

That is the entropy of the labels for a cross-entropy, and their variance for a squared error. Each
layer's output is replaced by one learnable row, so it needs no access to outputs or targets, and
holds for any number of heads.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from basinscope.batches import nested
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.objective.measurement import Array
from basinscope.objective.replica import is_from_torch_nn
from basinscope.runtime.logs import UNSUPPORTED, attempt

_MOST_PASSES = 25
# A layer, which of its outputs it is, and the width of that.
Key = tuple[nn.Module | None, int, int]
Change = Callable[[Key, Tensor], Tensor]


class _Finished(Exception):
    """The search has gone as far as it needs to."""


class ConstantNetwork:
    """It changes the weights of `network`, which must be loaded again afterwards."""

    def __init__(self, network: DifferentiableLoss, floor: float = 0.0) -> None:
        self._floor = floor
        self._network, self._batches = network, network.weighted_batches()
        self._layers = [
            layer
            for layer in network.module.modules()
            if list(layer.parameters(recurse=False))
            and not isinstance(layer, torch.jit.ScriptModule | ParametrizationList)
            and (layer is not network.module or network.task.loss or is_from_torch_nn(layer))
        ]
        self._rows: dict[Key, Tensor] = {}
        self._unbounded: set[Key] = set()  # The others may be probabilities.

    def lowest_loss(self, enough: float) -> float:
        """Above the floor, without the penalty. The search ends once it is at most `enough`."""
        spreads = self._start_at_means()
        if not any(spreads.values()):  # Nothing depends on the examples, so nothing is left out.
            return self._loss_at_zero() - self._floor
        for key, row in self._rows.items():
            spreads[key] = spreads[key] or float(row.detach().abs().mean()) or 1.0
        # A parameter outside the layers, such as a learned variance, must adapt too.
        loose = [each for each in self._network.parameters.values() if each.ndim < 2]
        free = [*self._rows.values(), *loose]
        first, gradients = self._loss_and_gradients(free)
        steps = [*spreads.values(), *[1.0] * len(loose)]
        used = [place for place, each in enumerate(gradients) if each.any()]
        if not (used and enough < first < math.inf):
            return first
        return self._descend([free[i] for i in used], [steps[i] for i in used], first, enough)

    def _start_at_means(self) -> dict[Key, float]:
        """Set each row to its layer's mean output, and return the spread around that."""
        moments: dict[Key, list[Tensor]] = defaultdict(list)

        def note(key: Key, output: Tensor) -> Tensor:
            table = output.detach().reshape(-1, output.shape[-1]).float()
            moments[key].append(torch.stack(torch.var_mean(table, 0, correction=0)))
            self._rows[key] = moments[key][-1][1].to(output.dtype)
            if table.min() < 0 or table.max() > 1:
                self._unbounded.add(key)
            return output

        with torch.no_grad(), self._network.running():
            list(self.losses(note))
        spreads = {}
        for key, parts in moments.items():
            variances, means = torch.stack(parts).nan_to_num(0, 0, 0).unbind(1)
            self._rows[key] = means.mean(0).to(self._rows[key]).requires_grad_()
            spreads[key] = float((variances.mean() + means.var(0, correction=0).mean()).sqrt())
        return spreads

    @torch.no_grad()
    def _loss_at_zero(self) -> float:
        for parameter in self._network.parameters.values():
            parameter.mul_(2**-10)  # Not quite zero, by which a model may divide.
        with self._network.running():
            return sum(float(loss.detach()) for loss in self.losses(lambda _, output: output))

    def _descend(
        self, free: list[Tensor], steps: list[float], first: float, enough: float
    ) -> float:
        """L-BFGS on the logarithm of the loss, whose gradient has no units."""
        starts, found = [each.detach().clone() for each in free], [first]
        sizes = [each.numel() for each in free]

        def log_loss(moves: Array) -> tuple[float, Array]:
            with torch.no_grad():
                parts = torch.from_numpy(moves).split(sizes)
                for tensor, start, step, part in zip(free, starts, steps, parts, strict=True):
                    tensor.copy_(start + step * part.view(start.shape).to(start))
            loss, gradients = self._loss_and_gradients(free)
            found.append(loss if math.isfinite(loss) else math.inf)
            if found[-1] <= enough or len(found) > _MOST_PASSES:
                raise _Finished
            scaled = zip(steps, gradients, strict=True)
            slope = torch.cat([step * g.flatten().cpu().double() for step, g in scaled]).numpy()
            if not (math.isfinite(loss) and np.isfinite(slope).all()):
                return 1.0, np.zeros_like(moves)  # Worse than the start, so the step is cut.
            return math.log(loss / first), slope / loss

        # A loss may refuse a step too far, as a distribution does a negative scale.
        with attempt("a step toward the best constant", *UNSUPPORTED), suppress(_Finished):
            options = {"ftol": 1e-3}
            minimize(log_loss, np.zeros(sum(sizes)), jac=True, method="L-BFGS-B", options=options)
        return min(found)

    def _loss_and_gradients(self, free: list[Tensor]) -> tuple[float, list[Tensor]]:
        total, gradients = -self._floor, [torch.zeros_like(each) for each in free]
        with self._network.running(), torch.enable_grad():
            for loss in self.losses(self._constant):
                total += float(loss.detach())
                if loss.requires_grad:
                    parts = torch.autograd.grad(loss, free, materialize_grads=True)
                    gradients = [each + part for each, part in zip(gradients, parts, strict=True)]
        return total, gradients

    def _constant(self, key: Key, output: Tensor) -> Tensor:
        if key not in self._rows:  # A branch that only a constant signal takes.
            return output
        # A model that differentiates its own outputs needs them to stay in the graph.
        zeros = 0 * output if self._network.run_mode.gradients else torch.zeros_like(output)
        # On an accelerator, a binary cross-entropy ends the process if it gets anything else.
        row = self._rows[key]
        return zeros + (row if key in self._unbounded else row.clamp(0, 1))

    def losses(self, change: Change, batches: int | None = None) -> Iterator[Tensor]:
        """Of each batch. If no layer can be reached, the model's output stands for the last."""
        network = self._network
        for weighted in self._batches[:batches]:
            with self._changing_layers(change) as reached:
                output, target = network.forward(weighted.batch, weighted.draw)
            if not reached and network.task.loss is not None:
                output = _changed(change, None, output)
            yield network.output_loss(output, target, weighted)

    @contextmanager
    def _changing_layers(self, change: Change) -> Iterator[list[nn.Module]]:
        reached: list[nn.Module] = []

        def hook(layer: nn.Module, _inputs: Any, output: Any) -> Any:
            if reached and reached[-1] is not layer and reached[-1] in layer.modules():
                return output  # A layer within it was changed, and this may end in a softmax.
            reached.append(layer)
            return _changed(change, layer, output)

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(hook))
            yield reached


def _changed(change: Change, layer: nn.Module | None, output: Any) -> Any:
    """`change` is given each tensor with its features on the last axis."""
    has_channels = any(hasattr(layer, n) for n in ("out_channels", "num_features", "num_channels"))
    axis = 1 if has_channels else -1

    def changed(places: Iterator[int], tensor: Tensor) -> Tensor:
        place = next(places)
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if not (is_dense and tensor.is_floating_point() and tensor.ndim and tensor.numel()):
            return tensor
        if tensor.ndim == 1:
            return change((layer, place, 1), tensor[:, None])[:, 0]
        last = tensor.movedim(axis, -1)
        return change((layer, place, last.shape[-1]), last).movedim(-1, axis)

    return nested.map_tensors(partial(changed, count()), output)
