"""What the study of shortcuts can be told."""

# ruff: noqa: RUF009  # `powers` gives tuples, which are safe as defaults.

from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch

from basinscope.errors import BasinscopeError, brief
from basinscope.studies.settings import Bound, Count, Positive
from basinscope.studies.shortcuts.data import Problem, load_problem

Depth = Annotated[int, Bound("even and at least 2", lambda depth: depth >= 2 and depth % 2 == 0)]
ConvDepth = Annotated[int, Bound("a multiple of 4", lambda depth: depth >= 4 and depth % 4 == 0)]
Examples = Annotated[int, Bound("at least 50, to whiten", lambda examples: examples >= 50)]
Name = Literal["identity", "relu", "tanh", "sigmoid", "centred_sigmoid"]
_ASCENDING = Bound(
    "two or more different values in ascending order",
    lambda values: len(values) > 1 and list(values) == sorted(set(values)),
)
Series = Annotated[tuple[Positive, ...], _ASCENDING]
ConvDepths = Annotated[tuple[ConvDepth, ...], _ASCENDING]


def powers(base: float, first: int, last: int) -> tuple[float, ...]:
    """`base` to each exponent from `first` to `last`, to six digits."""
    return tuple(float(f"{base**power:.6g}") for power in range(first, last + 1))


@dataclass(frozen=True)
class Setup:
    """What every run has in common."""

    data: Literal["digits", "mnist", "fashion-mnist"] = "mnist"
    examples: Examples = 1000
    test_examples: Count = 10_000
    seeds: Count = 5
    epochs: Count = 1000
    device: str = "cpu"

    def __post_init__(self) -> None:
        try:
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError) as error:
            raise BasinscopeError(
                f'The setting setup.device is "{self.device}", which cannot be used here'
                f' ({brief(error)}). Use "cpu", or a device that PyTorch finds.'
            ) from None

    def problem(self, *, maps: bool = False) -> Problem:
        """The examples, in float64 on the CPU."""
        return load_problem(self.data, self.examples, self.test_examples, maps=maps)


@dataclass(frozen=True)
class Paths:
    """Exact spectra along training: claim 2 at `depth`, question b at `tanh_depth`."""

    depth: Depth = 16
    tanh_depth: Depth = 8
    snapshots: Count = 22
    tanh_snapshots: Count = 11


@dataclass(frozen=True)
class Activations:
    """Question a: trained at `depth`, with spectra at zero for `spectrum_depths`."""

    names: tuple[Name, ...] = ("relu", "tanh", "sigmoid", "centred_sigmoid")
    depth: Depth = 16
    spectrum_depths: Annotated[tuple[Depth, Depth], _ASCENDING] = (2, 8)
    rates: Series = powers(10**0.5, -4, 0)


@dataclass(frozen=True)
class Pooling:
    """Question c. Depths count the layers of both stages."""

    depths: ConvDepths = (4, 16, 32)
    spectrum_depths: ConvDepths = (4, 8, 16)
    rates: Series = powers(10**0.5, -5, 0)
    mid: Name = "identity"


@dataclass(frozen=True)
class Escape:
    """Question e. `scales` are tried besides 0, for at most `steps` steps each."""

    units: Count = 2
    rate: Positive = 0.1
    steps: Count = 30_000
    scales: Series = (1e-12, 1e-9, 1e-6, *powers(10**0.25, -16, 0))
    trained_scales: Series = (1e-12, 1e-6, 0.01, 0.1, 0.3, 1.0)


@dataclass(frozen=True)
class Settings:
    """The cpu scale, unless changed. `scale` multiplies Xavier's draw to start near zero."""

    setup: Setup = field(default_factory=Setup)
    depths: Annotated[tuple[Depth, ...], _ASCENDING] = (2, 4, 8, 16, 32, 64)
    deepest_relu: Depth | None = None
    """For claims 3 and 5. Unlike a linear network's, their cost grows with the examples."""
    scale: Positive = 0.01
    linear_rates: Series = powers(2, -12, 2)
    nonlinear_rates: Series = powers(2, -7, 2)
    paths: Paths = field(default_factory=Paths)
    activations: Activations = field(default_factory=Activations)
    pooling: Pooling = field(default_factory=Pooling)
    escape: Escape = field(default_factory=Escape)

    def depths_with(self, mid: str) -> tuple[int, ...]:
        """Those of `depths` that are trained with this activation: at least two."""
        if mid == "identity" or self.deepest_relu is None:
            return self.depths
        return tuple(d for d in self.depths if d <= max(self.deepest_relu, self.depths[1]))
