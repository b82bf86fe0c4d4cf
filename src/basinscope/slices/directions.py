"""Random directions in weight space, scaled to the weights."""

import torch
from torch import Tensor

from basinscope.core.weights import Layout, Point

NORMALISATIONS = ("filter", "layer", "weight", "none")


def moving_names(layout: Layout, point: Point) -> list[str]:
    """Biases and norm gains, with fewer than two axes, stay, unless there is nothing else."""
    return [name for name in layout.names if point[name].ndim >= 2] or list(layout.names)


def random_directions(
    layout: Layout, point: Point, normalisation: str, seed: int
) -> tuple[Point, Point]:
    """Two Gaussian directions, each filter rescaled to its weights' norm (Li et al., 2018).

    They are drawn on the CPU, so that a seed means the same on every device.
    """
    generator = torch.Generator().manual_seed(seed)
    names = moving_names(layout, point)

    def draw() -> Point:
        return {
            name: _scaled(
                torch.randn(point[name].shape, generator=generator).to(point[name]),
                point[name],
                normalisation,
            )
            for name in names
        }

    return draw(), draw()


def _scaled(noise: Tensor, weight: Tensor, normalisation: str) -> Tensor:
    if normalisation == "none":
        return noise
    if normalisation == "weight":
        return noise * weight.abs()
    within = tuple(range(1, weight.ndim)) if normalisation == "filter" and weight.ndim > 1 else None
    wanted, drawn = (t.square().sum(within, keepdim=True).sqrt() for t in (weight, noise))
    return torch.as_tensor(noise * (wanted / drawn))
