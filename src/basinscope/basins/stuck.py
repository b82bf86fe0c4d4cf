"""Residual branches that sit at a flat stationary point."""

from math import prod

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from basinscope.basins.traced_passes import at_most, batches_of, traced
from basinscope.curvature.hessians import hessian
from basinscope.objective.landscape import Landscape, ObjectiveLike, landscape_of
from basinscope.objective.provenance import labelled
from basinscope.training.residual_branches import Branch, find_branches
from basinscope.weights.points import Point, Weights, weights_name

__all__ = ["stuck_branches"]

# Sizes as shares of the ordinary one: 1/√fan-in for a layer's entries, and 1 for a gain's.
_NEAR_ZERO = 0.05
_PROBES = (0.005, 0.02)
# The ratio between the probes is 1/4 or less for what vanishes at zero, and 1 or more otherwise.
_VANISHES = 0.5
_MOST_EXAMPLES = 256


def stuck_branches(objective: ObjectiveLike, weights: Weights = None) -> xr.Dataset:
    """Find the residual branches that are stuck where both gradient and curvature vanish.

    With n layers near zero, the loss changes as tⁿ along a ray (Li et al., 2016). Two make a
    strict saddle point, which training leaves at once, but three or more make a flat point. A
    branch with that many after its last normalisation is tested by shrinking them fourfold.

    Parameters
    ----------
    objective
        The model, its loss and its data.
    weights
        A checkpoint's path, a state dict, a module, or None for the model's own weights.

    Returns
    -------
    xarray.Dataset
        Along `branch`: its `layers`, and how many are `near_zero`. `gradient_ratio` and
        `curvature_ratio` are what is left of each after the shrinking. The branch is `stuck` if
        both fall by more than half.

    Examples
    --------
    >>> from basinscope.basins.stuck import stuck_branches
    >>> class Block(nn.Sequential):
    ...     def forward(self, x):
    ...         return x + super().forward(x)
    >>> block = Block(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    >>> for layer in block:
    ...     _ = nn.init.zeros_(layer.weight)
    >>> network = nn.Sequential(nn.Flatten(), block, nn.Linear(64, 10))
    >>> stuck_branches(bs.Objective(network, F.cross_entropy, data)).stuck.values.tolist()
    [True]
    """
    landscape = landscape_of(objective)
    point = landscape.point(weights)
    training = at_most(landscape, _MOST_EXAMPLES).variant(batchnorm="batch")
    branches = _branches(training, point)
    trainable = {name: point[name] for name in landscape.layout.names}
    small = [_near_zero(trainable, _factors(branch)) for branch in branches]
    suspects = [index for index, names in enumerate(small) if len(names) > 2]
    ratios = np.full((len(branches), 2), np.nan)
    if suspects:
        shrinking: dict[str, float] = {}
        for index in suspects:
            shrinking |= small[index] | _near_zero(trainable, _biases(branches[index]))
        ratios[suspects] = _ratios(training, point, shrinking, [list(small[i]) for i in suspects])
    variables = {
        "layers": np.array([len(branch.layers) for branch in branches], dtype=int),
        "near_zero": np.array([len(names) for names in small], dtype=int),
        "gradient_ratio": ratios[:, 0],
        "curvature_ratio": ratios[:, 1],
        "stuck": (ratios < _VANISHES).all(axis=1),
    }
    result = xr.Dataset(
        {name: ("branch", values) for name, values in variables.items()},
        {"branch": np.array([branch.name for branch in branches], dtype=str)},
    )
    return labelled(result, "branches", training, {weights_name(weights, "model"): point})


def revived(landscape: Landscape, point: Point, stuck: list[str]) -> Point:
    """`point` with all but the last near-zero tensor of these branches at its ordinary size."""
    generator, drawn = torch.Generator().manual_seed(landscape.seed), {}
    trainable = {name: point[name] for name in landscape.layout.names}
    for branch in (each for each in _branches(landscape, point) if each.name in stuck):
        for name, size in list(_near_zero(trainable, _factors(branch)).items())[:-1]:
            noise = torch.randn(point[name].shape, generator=generator).to(point[name])
            drawn[name] = torch.ones_like(noise) if name in branch.last_gains else size * noise
    return point | drawn


def _branches(landscape: Landscape, point: Point) -> list[Branch]:
    network = landscape.differentiable(point)
    return find_branches(network.module, traced(network, batches_of(landscape, 8)[0]))


def _factors(branch: Branch) -> dict[str, float]:
    """The ordinary size of each tensor that multiplies the branch's signal."""
    sizes = dict.fromkeys(branch.last_gains, 1.0)
    for layer in branch.last_layers:
        shape = layer.operand.shape
        fan_in = prod(shape[1:]) if layer.is_convolution else shape[-3 - layer.output_dim]
        if layer.weight is not None:
            sizes[layer.weight] = fan_in**-0.5
    return sizes


def _biases(branch: Branch) -> dict[str, float]:
    sizes = _factors(branch)
    return {
        layer.bias: sizes[layer.weight]
        for layer in branch.last_layers
        if layer.weight and layer.bias
    }


def _near_zero(tensors: Point, ordinary: dict[str, float]) -> dict[str, float]:
    return {
        name: size
        for name, size in ordinary.items()
        if name in tensors and _size(tensors[name]) < _NEAR_ZERO * size
    }


def _size(tensor: Tensor) -> float:
    return float(tensor.cpu().double().square().mean().sqrt())


def _ratios(
    landscape: Landscape, point: Point, ordinary: dict[str, float], groups: list[list[str]]
) -> np.ndarray:
    """For each group of tensors, the gradient and the curvature at one probe over the other."""
    generator = torch.Generator().manual_seed(landscape.seed)
    noise = {name: torch.randn(point[name].shape, generator=generator) for name in ordinary}
    # At exactly zero there is no direction, and a ReLU's kink would hide a saddle.
    rays = {n: point[n] if _size(point[n]) > 1e-20 else noise[n].to(point[n]) for n in ordinary}
    found = []
    for probe in _PROBES:
        moved = {name: ray * (probe * ordinary[name] / _size(ray)) for name, ray in rays.items()}
        matrix = hessian(landscape, point | moved, parameters=[n for g in groups for n in g])
        vector = torch.randn(matrix.size, generator=generator.manual_seed(landscape.seed + 1))
        parts = [matrix.layout.unflatten(v) for v in (matrix.gradient, matrix @ vector)]
        found.append([[sum(_size(p[name]) for name in names) for p in parts] for names in groups])
    near, far = np.array(found)
    return np.divide(near, far, out=np.zeros_like(near), where=far != 0)
