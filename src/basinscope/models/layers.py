"""Pieces that the reference models share."""

import math

from torch import nn

from basinscope.errors import BasinscopeError


def check_sizes(width: float, dropout: float = 0.0, **counts: int) -> None:
    """Refuse options from which no model can be built."""
    if not 0 < width < math.inf:
        raise BasinscopeError(f"width is {width!r}; give a positive factor, such as 0.25 or 1.")
    if not 0 <= dropout < 1:
        raise BasinscopeError(f"dropout is {dropout!r}; give a probability from 0 up to below 1.")
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise BasinscopeError(f"{name} is {count!r}; give a whole number, 1 or more.")


def scaled(units: int, width: float) -> int:
    """The size of a layer that has `units` at width 1."""
    return max(1, round(units * width))


def convolution(
    inputs: int, outputs: int, size: int, *, batchnorm: bool, stride: int = 1, gain: float = 1.0
) -> nn.Conv2d:
    """A padded convolution with He's initialisation, times `gain`."""
    # Batch norm subtracts any bias, which would only add zero eigenvalues to the Hessian.
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=not batchnorm)
    nn.init.normal_(layer.weight, std=gain * math.sqrt(2 / (inputs * size * size)))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def conv_bn_relu(inputs: int, outputs: int, size: int, *, batchnorm: bool) -> list[nn.Module]:
    """Three layers. Without batch norm an identity holds its place, so that names stay put."""
    return [
        convolution(inputs, outputs, size, batchnorm=batchnorm),
        normalisation(outputs, batchnorm=batchnorm),
        nn.ReLU(),
    ]


def normalisation(channels: int, *, batchnorm: bool) -> nn.Module:
    """Batch norm over images, or nothing."""
    return nn.BatchNorm2d(channels) if batchnorm else nn.Identity()
