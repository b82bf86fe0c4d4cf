"""Coefficients learned by gradient descent, for each checkpoint or each checkpoint and layer.

These are the learned soup of Wortsman et al. (2022) and, with labels, the layer-wise
coefficients of Yang et al. (2024).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from basinscope.basins.merging.ingredients import Ingredients, Mixture
from basinscope.basins.merging.tasks import MergeTask
from basinscope.formats.recipes import Ingredient
from basinscope.objective.measurement import Array
from basinscope.weights.points import Point

_BATCH_SIZE = 128  # Over all tasks.
_LEAST_BATCHES = 32  # Where time is short, many small steps get further than a few large ones.


class CoefficientLearner:
    """Moves from a mixture toward or away from each ingredient: w = s + Σ dᵢ(wᵢ − s)."""

    def __init__(
        self,
        ingredients: Ingredients,
        tasks: Sequence[MergeTask],
        task_weights: Array,
        start: Mixture,
        keys: Sequence[Ingredient],
        by_layer: bool,
    ) -> None:
        self._ingredients, self._start, self._keys = ingredients, start, keys
        self._names = [name for name in ingredients.moving if name in ingredients.parameters]
        self._origin = ingredients.at(start)
        size = max(_BATCH_SIZE // len(tasks), 16)
        self._tasks = [_Minibatches(each, self._origin, self._names, size) for each in tasks]
        self._steps = torch.zeros(len(keys), len(ingredients.layers) if by_layer else 1).double()
        self._optimizer = torch.optim.Adam([self._steps], betas=(0.9, 0.99), eps=1e-12)
        self._task_weights, self._unit = task_weights.tolist(), 0.0
        # A checkpoint that lies far from the others gets shorter steps.
        lengths = self._products(None).sqrt()
        usual = lengths.where(lengths > 0, torch.nan).nanmedian(0).values
        self._scales = (usual / lengths).nan_to_num(1, 1).clamp(max=1)

    def mixture(self) -> Mixture:
        layers = len(self._ingredients.layers)
        steps = (self._steps * self._scales).expand(-1, layers).numpy()
        rest = 1 - steps.sum(0)
        moves = zip(self._keys, steps, strict=True)
        return {key: step + rest * self._start.get(key, 0) for key, step in moves}

    def slopes(self, number: int) -> list[list[float]]:
        """The loss's gradient by the coefficients, on the minibatch of that number of each task."""
        mixture, gradients = self.mixture(), dict[str, Tensor]()
        weights = {name: self._ingredients.mixed(name, mixture) for name in self._names}
        for task, factor in zip(self._tasks, self._task_weights, strict=True):
            for name, gradient in task.gradients(weights, number).items():
                gradients[name] = factor * gradient + gradients.get(name, 0)
        return (self._products(gradients) * self._scales).tolist()

    def step(self, found: list[list[float]], rate: float) -> None:
        """One step of Adam down those slopes. One that diverges changes nothing."""
        slopes = torch.tensor(found, dtype=torch.float64)
        if slopes.isfinite().all():
            # Adam's epsilon has the units of the gradient, so those are divided out.
            self._unit = self._unit or float(slopes.abs().max())
            self._steps.grad = slopes / (self._unit or 1)
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()

    @torch.no_grad()
    def _products(self, gradients: Point | None) -> Tensor:
        """Of each direction wᵢ − s with the gradient, or else with itself."""
        products = np.zeros(self._steps.shape)
        for name in self._names if gradients is None else gradients:
            column = self._ingredients.layer_of[name] % products.shape[1]
            for row, key in enumerate(self._keys):
                direction = (self._ingredients.tensor(key, name) - self._origin[name]).flatten()
                other = direction if gradients is None else gradients[name].flatten()
                products[row, column] += float(direction @ other)
        return torch.from_numpy(products)


class _Minibatches:
    """The gradient of one task, on one batch at a time."""

    def __init__(self, task: MergeTask, point: Point, names: list[str], size: int) -> None:
        landscape = task.fit
        if landscape.has_batchnorm:
            landscape = landscape.variant(batchnorm="batch")
        else:
            size = int(np.clip(task.affordable / _LEAST_BATCHES, 2, size))
        self._network = network = landscape.differentiable(point)
        for name, tensor in network.parameters.items():
            tensor.requires_grad_(name in names)
        network.parameters = {name: network.tensors[name].requires_grad_() for name in names}
        self._batches = network.minibatches(size)
        self._random, self._order = np.random.default_rng(landscape.seed), list[int]()

    def gradients(self, weights: Point, number: int) -> Point:
        """Batches are numbered from 1, and shuffled anew for each epoch."""
        while len(self._order) < number:
            self._order += self._random.permutation(len(self._batches)).tolist()
        network, batch = self._network, self._batches[self._order[number - 1]]
        with torch.no_grad():
            for name, tensor in network.parameters.items():
                tensor.copy_(weights[name])
        with torch.enable_grad(), network.running():
            return network.gradients(network.loss(batch) * len(self._batches) + network.penalty())
