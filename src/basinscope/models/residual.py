"""Residual networks for small images."""

from collections import OrderedDict

from torch import Tensor, nn

from basinscope.errors import BasinscopeError
from basinscope.models.layers import check_sizes, conv_bn_relu, convolution, normalisation, scaled


class ResidualBlock(nn.Module):
    """ReLU(shortcut(x) + two 3×3 convolutions of x)."""

    def __init__(self, inputs: int, outputs: int, stride: int, *, batchnorm: bool, gain: float):
        super().__init__()
        self.conv1 = convolution(inputs, outputs, 3, batchnorm=batchnorm, stride=stride)
        self.norm1 = normalisation(outputs, batchnorm=batchnorm)
        self.conv2 = convolution(outputs, outputs, 3, batchnorm=batchnorm, gain=gain)
        self.norm2 = normalisation(outputs, batchnorm=batchnorm)
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.shortcut = nn.Sequential(
                convolution(inputs, outputs, 1, batchnorm=batchnorm, stride=stride),
                normalisation(outputs, batchnorm=batchnorm),
            )

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm1(self.conv1(x)).relu()
        return (self.shortcut(x) + self.norm2(self.conv2(hidden))).relu()


def resnet(
    depth: int = 20,
    *,
    width: float = 1.0,
    batchnorm: bool = True,
    classes: int = 10,
    channels: int = 3,
) -> nn.Sequential:
    """The CIFAR ResNet of He et al. (2016), of `depth` 6n + 2, for images of any size.

    Three stages of n blocks have 16, 32 and 64 channels, times `width`. Where the shape changes,
    the shortcut is a 1×1 convolution.
    """
    check_sizes(width, depth=depth, classes=classes, channels=channels)
    blocks, remainder = divmod(depth - 2, 6)
    if blocks < 1 or remainder:
        raise BasinscopeError(f"depth is {depth}; a ResNet's depth is 6n + 2: 8, 14, 20, 32, 56...")
    # Without batch norm each block would double the variance of the signal.
    gain = 1.0 if batchnorm else (3 * blocks) ** -0.5
    features = scaled(16, width)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=nn.Sequential(*conv_bn_relu(channels, features, 3, batchnorm=batchnorm))
    )
    for number, (units, first_stride) in enumerate(((16, 1), (32, 2), (64, 2)), start=1):
        stage, outputs = nn.Sequential(), scaled(units, width)
        for stride in [first_stride] + [1] * (blocks - 1):
            stage.append(ResidualBlock(features, outputs, stride, batchnorm=batchnorm, gain=gain))
            features = outputs
        layers[f"stage{number}"] = stage
    layers["average"] = nn.AdaptiveAvgPool2d(1)
    layers["flatten"] = nn.Flatten()
    layers["head"] = nn.Linear(features, classes)
    return nn.Sequential(layers)
