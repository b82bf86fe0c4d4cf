"""The networks of Li, Jiao, Han and Weissman, "Demystifying ResNet" (arXiv 1611.01186)."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from basinscope.errors import BasinscopeError
from basinscope.models import shortcut_parts as parts
from basinscope.models.shortcut_parts import Activation, Unit

_POOLS: dict[str, Callable[..., Tensor]] = {
    "average": functional.avg_pool2d,
    "max": functional.max_pool2d,
}


class ShortcutNet(nn.Module):
    """`units` residual units, each skipping `shortcut` square matrices without biases.

        x ← x + post(Wₙ mid(… mid(W₁ pre(x))))

    An activation is a name ("relu", "tanh", "sigmoid", "centred_sigmoid", ...), an elementwise
    function, or None. `init` is "near_zero" (Xavier times `scale`), "zero", "xavier" or
    "orthogonal". Inputs and outputs have shape (examples, width).

    `after`, an activation on the sum, and `batchnorm`, "before" or "after" each matrix, go beyond
    the paper. They give the standard blocks: `mid="relu", after="relu", batchnorm="after"` is
    post-activation, and `pre="relu", mid="relu", batchnorm="before"` is pre-activation.
    """

    def __init__(
        self,
        width: int,
        units: int,
        shortcut: int,
        *,
        pre: Activation = None,
        mid: Activation = None,
        post: Activation = None,
        after: Activation = None,
        batchnorm: str | None = None,
        init: str = "near_zero",
        scale: float = 0.01,
    ) -> None:
        super().__init__()
        parts.check_sizes(width=width, units=units, shortcut=shortcut)
        place = parts.choice("batchnorm", batchnorm, ("before", "after")) if batchnorm else None
        self.width, self.shortcut = width, shortcut
        self.units = nn.Sequential()
        for _ in range(units):
            layers = [nn.Linear(width, width, bias=False) for _ in range(shortcut)]
            norms = [nn.BatchNorm1d(width) for _ in layers if place]
            self.units.append(
                Unit(layers, pre=pre, mid=mid, post=post, after=after, norms=norms, batchnorm=place)
            )
        parts.initialise_layers(self, init, scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.units(x)


class PlainNet(nn.Module):
    """What shortcuts are compared with: `depth` square matrices, `activation` between them."""

    def __init__(
        self,
        width: int,
        depth: int,
        *,
        activation: Activation = None,
        init: str = "xavier",
        scale: float = 0.01,
    ) -> None:
        super().__init__()
        parts.check_sizes(width=width, depth=depth)
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        self.activation = parts.activation("activation", activation)
        parts.initialise_layers(self, init, scale)

    def forward(self, x: Tensor) -> Tensor:
        for position, layer in enumerate(self.layers):
            x = layer(self.activation(x) if position else x)
        return x


class ConvShortcutNet(nn.Module):
    """`ShortcutNet` with convolutions: `stages` of `units` units each, 2×2 pooling between.

    `pool` is "average" or "max". Inputs have shape (examples, channels, height, width), and the
    output is the last map, flattened. At zero weights the network is its pooling alone.
    `skip=False` removes the shortcuts, which gives the plain network to compare with.
    """

    def __init__(
        self,
        channels: int,
        units: int,
        shortcut: int,
        *,
        pool: str = "average",
        stages: int = 2,
        kernel: int = 3,
        skip: bool = True,
        pre: Activation = None,
        mid: Activation = None,
        post: Activation = None,
        init: str = "near_zero",
        scale: float = 0.01,
    ) -> None:
        super().__init__()
        parts.check_sizes(
            channels=channels, units=units, shortcut=shortcut, stages=stages, kernel=kernel
        )
        if kernel % 2 == 0:
            raise BasinscopeError(f"kernel={kernel}, but it must be odd to keep the map's size.")
        self.pool = _POOLS[parts.choice("pool", pool, _POOLS)]

        def unit() -> Unit:
            layers = (
                nn.Conv2d(channels, channels, kernel, padding=kernel // 2, bias=False)
                for _ in range(shortcut)
            )
            return Unit(layers, pre=pre, mid=mid, post=post, skip=skip)

        self.stages = nn.ModuleList(
            nn.Sequential(*(unit() for _ in range(units))) for _ in range(stages)
        )
        parts.initialise_layers(self, init, scale)

    def forward(self, x: Tensor) -> Tensor:
        for position, stage in enumerate(self.stages):
            x = stage(self.pool(x, 2) if position else x)
        return x.flatten(1)


def half_squared_error(output: Tensor, target: Tensor) -> Tensor:
    """The paper's loss, ‖Y − f(X)‖² / (2m) over m examples."""
    return (output - target).square().sum() / (2 * len(target))
