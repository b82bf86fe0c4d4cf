"""The standard architectures, NIN, VGG, ResNet and an LSTM, each with a width factor."""

import math
from collections import OrderedDict

from torch import Tensor, nn

from basinscope.errors import BasinscopeError
from basinscope.runtime.checks import positive_number, whole_number

_VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channels, convolutions


def nin(
    *,
    width: float = 1.0,
    batchnorm: bool = True,
    classes: int = 10,
    channels: int = 3,
    dropout: float = 0.5,
) -> nn.Sequential:
    """Network in Network (Lin et al., 2014), for images of 8×8 and up.

    Three stages, each one wide convolution and two of 1×1, all conv-BN-ReLU:
    192-160-96, 192-192-192 and 192-192-`classes`, the hidden sizes times `width`.
    Pooling and dropout lie between the stages, and a global average gives the logits.

    Parameters
    ----------
    width
        A factor on every hidden size, such as 0.25 for a quick experiment.
    batchnorm
        Whether batch norm follows each convolution. Without it the convolutions have biases.
    classes
        The number of logits.
    channels
        The channels of the input images.
    dropout
        The probability of dropping a unit between the stages.

    Returns
    -------
    torch.nn.Sequential
        A freshly initialised model from images (N, `channels`, H, W) to logits (N, `classes`).

    Examples
    --------
    >>> network = bs.models.nin(width=0.1, channels=1)
    >>> network(data[0][:4]).shape
    torch.Size([4, 10])
    """
    _check_options(width, dropout, classes=classes, channels=channels)
    wide, middle, narrow = (scaled(units, width) for units in (192, 160, 96))

    def stage(inputs: int, size: int, hidden: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(
            *conv_bn_relu(inputs, wide, size, batchnorm=batchnorm),
            *conv_bn_relu(wide, hidden, 1, batchnorm=batchnorm),
            *conv_bn_relu(hidden, outputs, 1, batchnorm=batchnorm),
        )

    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stage1=stage(channels, 5, middle, narrow),
        pool1=nn.MaxPool2d(3, 2, ceil_mode=True),
        dropout1=nn.Dropout(dropout),
        stage2=stage(narrow, 5, wide, wide),
        pool2=nn.AvgPool2d(3, 2, ceil_mode=True),
        dropout2=nn.Dropout(dropout),
        stage3=stage(wide, 3, wide, classes),
        average=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
    )
    return nn.Sequential(layers)


def vgg(
    *,
    width: float = 1.0,
    batchnorm: bool = True,
    classes: int = 10,
    channels: int = 3,
    dropout: float = 0.5,
) -> nn.Sequential:
    """VGG-16 for small images (Simonyan and Zisserman, 2015).

    Thirteen 3×3 conv-BN-ReLU (64×2, 128×2, 256×3, 512×3, 512×3, times `width`) with max pooling
    after each stage, then a head of 512-512-`classes` with dropout before both of its layers.

    Parameters
    ----------
    width, batchnorm, classes, channels
        The factor on hidden sizes, batch norm, and the logits and input channels, as in `nin`.
    dropout
        The probability of dropping a unit in the head.

    Returns
    -------
    torch.nn.Sequential
        A freshly initialised model from images (N, `channels`, H, W) to logits (N, `classes`).

    Examples
    --------
    >>> network = bs.models.vgg(width=0.05, channels=1)
    >>> network(data[0][:4]).shape
    torch.Size([4, 10])
    """
    _check_options(width, dropout, classes=classes, channels=channels)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    features = channels
    for number, (units, convolutions) in enumerate(_VGG_STAGES, start=1):
        stage = []
        for _ in range(convolutions):
            stage += conv_bn_relu(features, scaled(units, width), 3, batchnorm=batchnorm)
            features = scaled(units, width)
        # Rounding up leaves a 1×1 map as it is, so that images below 32×32 pass all five stages.
        layers[f"stage{number}"] = nn.Sequential(*stage, nn.MaxPool2d(2, ceil_mode=True))
    layers["average"] = nn.AdaptiveAvgPool2d(1)
    layers["flatten"] = nn.Flatten()
    layers["head"] = nn.Sequential(
        nn.Dropout(dropout),
        nn.Linear(features, features, bias=not batchnorm),
        nn.BatchNorm1d(features) if batchnorm else nn.Identity(),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(features, classes),
    )
    return nn.Sequential(layers)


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

    Parameters
    ----------
    depth
        The number of layers: 8, 14, 20, 32, 56 and so on.
    width, batchnorm, classes, channels
        The factor on hidden sizes, batch norm, and the logits and input channels, as in `nin`.

    Returns
    -------
    torch.nn.Sequential
        A freshly initialised model from images (N, `channels`, H, W) to logits (N, `classes`).

    Examples
    --------
    >>> network = bs.models.resnet(8, width=0.5, channels=1)
    >>> network(data[0][:4]).shape
    torch.Size([4, 10])
    """
    _check_options(width, depth=depth, classes=classes, channels=channels)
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


class NextTokenLSTM(nn.Module):
    """Embedding, LSTM and a linear head. Each window starts from a zero state."""

    def __init__(self, vocabulary: int, units: int, layers: int, dropout: float, tied: bool):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, units)
        between_layers = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(units, units, layers, batch_first=True, dropout=between_layers)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(units, vocabulary)
        if tied:
            # The head's small weights suit both roles; the embedding's would give huge logits.
            self.embedding.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.dropout(self.embedding(tokens)))
        return self.head(self.dropout(states)).transpose(1, 2)


def lstm(
    vocabulary: int,
    *,
    width: float = 1.0,
    layers: int = 2,
    dropout: float = 0.0,
    tied: bool = False,
) -> nn.Module:
    """An LSTM language model that predicts the next token, with 200 units a layer at width 1.

    Parameters
    ----------
    vocabulary
        The number of different tokens.
    width
        A factor on every hidden size, such as 0.25 for a quick experiment.
    layers
        The number of stacked LSTM layers.
    dropout
        The probability of dropping a unit after the embedding and after each layer.
    tied
        Whether the embedding and the head are one matrix.

    Returns
    -------
    torch.nn.Module
        A model from tokens (batch, time) to logits (batch, vocabulary, time), the order that
        `cross_entropy` expects.

    Examples
    --------
    >>> network = bs.models.lstm(50, width=0.1)
    >>> network(torch.randint(50, (4, 7))).shape
    torch.Size([4, 50, 7])
    """
    _check_options(width, dropout, vocabulary=vocabulary, layers=layers)
    return NextTokenLSTM(vocabulary, scaled(200, width), layers, dropout, tied)


def check_sizes(**counts: int) -> None:
    for name, count in counts.items():
        whole_number(name, count)


def _check_options(width: float, dropout: float = 0.0, **counts: int) -> None:
    positive_number("width", width)
    if not 0 <= dropout < 1:
        raise BasinscopeError(f"dropout is {dropout!r}; give a probability from 0 up to below 1.")
    check_sizes(**counts)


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
