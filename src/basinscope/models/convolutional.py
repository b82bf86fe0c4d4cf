"""The two image classifiers of Im, Tao and Branson (2016)."""

from collections import OrderedDict

from torch import nn

from basinscope.models.layers import check_sizes, conv_bn_relu, scaled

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
    """
    check_sizes(width, dropout, classes=classes, channels=channels)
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
    """
    check_sizes(width, dropout, classes=classes, channels=channels)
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
