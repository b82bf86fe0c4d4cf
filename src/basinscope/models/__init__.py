"""Reference models, each with a width factor so that it also runs small."""

from basinscope.models.convolutional import nin, vgg
from basinscope.models.recurrent import lstm
from basinscope.models.residual import resnet
from basinscope.models.shortcut_net import ShortcutNet

__all__ = ["ShortcutNet", "lstm", "nin", "resnet", "vgg"]
