"""The networks of Li, Jiao, Han and Weissman, "Demystifying ResNet" (arXiv 1611.01186)."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from basinscope.errors import BasinscopeError
from basinscope.models import shortcut_parts as parts
from basinscope.models.shortcut_parts import Activation, Unit
from basinscope.models.standard import check_sizes

_POOLS: dict[str, Callable[..., Tensor]] = {
    "average": functional.avg_pool2d,
    "max": functional.max_pool2d,
}


class ShortcutNet(nn.Module):
    """A residual network whose shortcuts each skip a chosen number of square matrices.

    Each unit computes x ← x + post(Wₙ mid(… mid(W₁ pre(x)))), without biases (Li et al., 2016).
    Inputs and outputs have shape (examples, width).

    `after` and `batchnorm` go beyond the paper. They give the standard blocks:
    `mid="relu", after="relu", batchnorm="after"` is post-activation, and
    `pre="relu", mid="relu", batchnorm="before"` is pre-activation.

    Parameters
    ----------
    width
        The number of features, in every layer.
    units
        The number of residual units.
    shortcut
        n, the number of matrices that each shortcut skips.
    pre, mid, post
        The activations before a unit's first layer, between its layers, and after its last. Each is
        a name ("relu", "tanh", "sigmoid", "centred_sigmoid", ...), an elementwise function, or
        None.
    after
        An activation on the sum of the shortcut and the branch.
    batchnorm
        "before" or "after" each matrix, or None for no batch norm.
    init
        "near_zero" (Xavier's draw times `scale`), "zero", "xavier" or "orthogonal".
    scale
        The factor for "near_zero".

    Examples
    --------
    >>> network = bs.models.ShortcutNet(4, units=3, shortcut=2, mid="tanh", init="zero")
    >>> x = torch.randn(5, 4)
    >>> torch.equal(network(x), x)  # At zero weights it is the identity.
    True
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
        check_sizes(width=width, units=units, shortcut=shortcut)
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
        """Apply the network to a batch, with one example in each row."""
        return self.units(x)


class PlainNet(nn.Module):
    """A stack of square matrices without shortcuts or biases, to compare `ShortcutNet` with.

    Parameters
    ----------
    width
        The number of features, in every layer.
    depth
        The number of matrices.
    activation
        What stands between the matrices, given as `mid` is in `ShortcutNet`.
    init, scale
        How the weights are drawn, as in `ShortcutNet`.

    Examples
    --------
    >>> network = bs.models.PlainNet(4, depth=6, init="orthogonal")
    >>> x = torch.randn(5, 4)
    >>> torch.allclose(network(x).norm(dim=1), x.norm(dim=1))  # Lengths are kept.
    True
    """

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
        check_sizes(width=width, depth=depth)
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        self.activation = parts.activation("activation", activation)
        parts.initialise_layers(self, init, scale)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the network to a batch, with one example in each row."""
        for position, layer in enumerate(self.layers):
            x = layer(self.activation(x) if position else x)
        return x


class ConvShortcutNet(nn.Module):
    """`ShortcutNet` with convolutions, in stages with 2×2 pooling between them.

    Inputs have shape (examples, channels, height, width), and the output is the last map,
    flattened. At zero weights the network is its pooling alone.

    Parameters
    ----------
    channels
        The number of channels, in every layer.
    units
        The number of residual units in each stage.
    shortcut
        The number of convolutions that each shortcut skips.
    pool
        "average" or "max".
    stages
        The number of stages.
    kernel
        The side of each kernel, an odd number.
    skip
        False removes the shortcuts, which gives the plain network to compare with.
    pre, mid, post
        The activations of a unit, as in `ShortcutNet`.
    init, scale
        How the weights are drawn, as in `ShortcutNet`.

    Examples
    --------
    >>> network = bs.models.ConvShortcutNet(1, units=2, shortcut=2, init="zero")
    >>> images = data[0][:5]
    >>> torch.equal(network(images), F.avg_pool2d(images, 2).flatten(1))
    True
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
        check_sizes(channels=channels, units=units, shortcut=shortcut, stages=stages, kernel=kernel)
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
        """Apply the network to a batch, with one example in each row."""
        for position, stage in enumerate(self.stages):
            x = stage(self.pool(x, 2) if position else x)
        return x.flatten(1)


def half_squared_error(output: Tensor, target: Tensor) -> Tensor:
    """The loss ‖Y − f(X)‖² / (2m) over m examples, as in Li et al. (2016).

    Parameters
    ----------
    output, target
        The network's outputs f(X) and the targets Y, with one example in each row.

    Returns
    -------
    torch.Tensor
        A scalar: summed over the features, and averaged over the examples.

    Examples
    --------
    >>> bs.models.half_squared_error(torch.zeros(3, 3), torch.eye(3))
    tensor(0.5000)
    """
    return (output - target).square().sum() / (2 * len(target))
