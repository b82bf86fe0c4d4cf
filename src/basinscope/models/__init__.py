"""Reference models, each with a width factor so that it also runs small."""

from basinscope.models.convolutional import nin, vgg
from basinscope.models.recurrent import lstm
from basinscope.models.residual import resnet
from basinscope.models.shortcut_net import (
    ConvShortcutNet,
    PlainNet,
    ShortcutNet,
    half_squared_error,
)
from basinscope.models.shortcut_theorem import ZeroExpansion

__all__ = [
    "ConvShortcutNet",
    "PlainNet",
    "ShortcutNet",
    "ZeroExpansion",
    "half_squared_error",
    "lstm",
    "nin",
    "resnet",
    "vgg",
]
