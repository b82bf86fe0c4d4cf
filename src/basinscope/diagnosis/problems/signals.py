"""The size of activations and gradients, and the state of the units, layer by layer."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import ceil, isfinite, sqrt
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from basinscope.batches import nested
from basinscope.diagnosis.problems.observed_pass import (
    GradientObserver,
    ObservedPass,
    batches_within,
    observed_pass,
    owner,
)
from basinscope.graph.layers import Layer, layer_at
from basinscope.graph.structure import Node, Value
from basinscope.objective.batch_shares import WeightedBatch
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.objective.landscape import Landscape
from basinscope.objective.provenance import labelled
from basinscope.weights.points import NamedWeights

LEAST_EXAMPLES = 16  # On fewer, a unit may be off, or a held-out loss high, by chance.
# Sizes are read from this many entries of a tensor at most, in float64, which does not overflow.
_MOST_ENTRIES = 2**17
Mask = Callable[[dict[str, Any], Tensor], Tensor | None]


def _clamped_at_zero(bound: str) -> Mask:
    return lambda given, out: (
        out == 0 if isinstance(b := given[bound], int | float) and not b else None
    )


def _input_below(level: float) -> Mask:
    return lambda given, _: given["self"] < level


# Where an activation function is off: its value and its slope are zero, or as good as zero.
_OFF: dict[str, Mask] = {
    "relu": lambda _, out: out == 0,
    "clamp": _clamped_at_zero("min"),
    "clamp_min": _clamped_at_zero("min"),
    "hardtanh": _clamped_at_zero("min_val"),
    "hardswish": _input_below(-3),
    "gelu": _input_below(-4),
    **dict.fromkeys(("silu", "mish", "softplus"), _input_below(-8)),
}
# Where a bounded one has under 2% of its steepest slope.
_SATURATED: dict[str, Mask] = {
    "tanh": lambda _, out: out.abs() > 0.99,
    "sigmoid": lambda _, out: (out - 0.5).abs() > 0.495,
    "hardsigmoid": lambda _, out: (out == 0) | (out == 1),
    "hardtanh": lambda given, out: (
        (out == given["max_val"]) | ((out == given["min_val"]) & (out < 0))
    ),
}


@dataclass
class _Tally:
    """What one layer showed, over all the times that it ran."""

    squares: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # By activation function, and by its number of units.
    always_off: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    observations: int = 0  # Of each unit: examples, times positions.
    saturated: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    features: list[Tensor] = field(default_factory=list)  # Mean squares, if it reads the data.
    weight_slope: float = np.nan
    normalised: bool = False
    counts: bool = False  # Whether the loss is computed from it.

    def row(self) -> dict[str, Any]:
        sizes = ("input_size", "input_spread", "output_size", "output_spread")
        row: dict[str, Any] = {name: _root_mean(self.squares[name]) for name in sizes}
        gradients = self.squares["gradient"]
        shares = [float(off.float().mean()) for off in self.always_off.values()]
        alike = [each for each in self.features if each.shape == self.features[0].shape]
        features = torch.stack(alike).mean(0).sqrt() if alike else torch.zeros(0)
        used = features[features > 0]
        return row | {
            "gradient": sqrt(sum(gradients)) if gradients else np.nan,
            "weight_slope": self.weight_slope,
            "dead": max(shares) if self.observations >= LEAST_EXAMPLES else np.nan,
            "saturated": max(map(np.mean, self.saturated.values()), default=np.nan),
            "largest_feature": float(used.max()) if len(used) else np.nan,
            "median_feature": float(used.median()) if len(used) else np.nan,
            "normalised": self.normalised,
            "trace": np.nan,  # Until the curvature by layer has been measured.
        }


class _SignalObserver:
    """Follows which layer each value came from, so that an activation is put down to it."""

    def __init__(self) -> None:
        self.tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._latest: dict[Value, tuple[str, Layer]] = {}
        self._layers: list[tuple[str, Layer]] = []

    def __call__(
        self, node: Node, arguments: dict[str, Any], outputs: list[Tensor], module: str
    ) -> GradientObserver | None:
        before = [self._latest[value] for value in node.inputs if value in self._latest]
        latest = max(before, key=lambda each: each[1].node.index, default=None)
        layer = layer_at(node) if outputs[0].numel() else None
        if layer is not None and outputs[0].is_floating_point():
            name = layer_name(layer, module)
            self._layers.append((name, layer))
            self._latest[node.outputs[0]] = name, layer
            return _note_layer(self.tallies[name], layer, arguments[layer.reads], outputs[0])
        if latest is not None:
            self._latest.update(dict.fromkeys(node.outputs, latest))
            if outputs[0].ndim > 1 and outputs[0].numel():
                _note_activation(self.tallies[latest[0]], latest[1], node.op, arguments, outputs[0])
        return None

    def finish(self, done: ObservedPass, network: DifferentiableLoss) -> None:
        upstream = done.upstream()
        slopes: dict[str, float] = defaultdict(float)
        for name, gradient in done.gradients.items():
            slopes[owner(name)] += float((gradient * network.parameters[name].detach()).sum().real)
        for name, layer in self._layers:
            tally, output = self.tallies[name], layer.node.outputs[0]
            tally.counts |= output in upstream
            tally.normalised = layer.is_normalised
        for name in slopes.keys() & self.tallies.keys():
            self.tallies[name].weight_slope = np.nansum(
                [self.tallies[name].weight_slope, slopes[name]]
            )
        self._latest, self._layers = {}, []


def signals(landscape: Landscape, point: NamedWeights) -> xr.Dataset:
    """Record a forward and a backward pass over the data, and tabulate them by layer."""
    network, observer = landscape.differentiable(point), _SignalObserver()
    generator = torch.Generator().manual_seed(landscape.seed)
    loss, shuffled, spreads, finite = 0.0, 0.0, [], True
    for weighted in batches_within(network, landscape):
        done = observed_pass(network, weighted, observer)
        observer.finish(done, network)
        loss += done.loss
        finite &= isfinite(loss) and all(each.isfinite().all() for each in done.gradients.values())
        shuffled += _loss_on_other_targets(network, done, weighted, generator)
        if isinstance(done.output, Tensor) and done.output.ndim and done.target is not None:
            spreads.append(_moments(done.output.detach())[1])
        del done
    rows = {name: tally.row() for name, tally in observer.tallies.items() if tally.counts}
    columns = {key: ("layer", np.array([row[key] for row in rows.values()], type(value)))
               for key, value in _Tally().row().items()}  # fmt: skip
    scalars = {"loss": loss, "shuffled_loss": shuffled, "prediction_spread": _root_mean(spreads)}
    result = xr.Dataset(
        columns | scalars | {"finite": finite}, {"layer": np.array(list(rows), dtype=str)}
    )
    return labelled(result, "signals", landscape, {point.name: point})


def layer_name(layer: Layer, running: str) -> str:
    """The weight's module, unless the weight is tied to another's."""
    name = owner(layer.sources[0])
    return name if name.startswith(running) else running


def _note_layer(tally: _Tally, layer: Layer, read: Tensor, output: Tensor) -> GradientObserver:
    for side, tensor, axis in (
        ("input", read, layer.input_dim),
        ("output", output, layer.output_dim),
    ):
        rows = tensor if layer.is_convolution else tensor.movedim(axis, -1).flatten(0, -2)
        size, spread = _moments(rows)
        tally.squares[f"{side}_size"].append(size)
        tally.squares[f"{side}_spread"].append(spread)
    if not layer.node.arguments[layer.reads].from_weights and read.layout == torch.strided:
        tally.features.append(by_unit(read, layer.input_dim).cpu().double().square().mean(0))
    return partial(_note_gradient, tally)


def _note_gradient(tally: _Tally, gradient: Tensor) -> None:
    tally.squares["gradient"].append(_moments(gradient)[0] * gradient.numel())


def _note_activation(
    tally: _Tally, layer: Layer, op: str, arguments: dict[str, Any], output: Tensor
) -> None:
    if op in _OFF and (off := _OFF[op](arguments, output)) is not None:
        units = layer.node.outputs[0].shape[layer.output_dim]
        usual, other = (1, -1) if layer.is_convolution else (-1, 1)
        moved = output.shape[usual] != units and output.shape[other] == units
        never = by_unit(off, other if moved else usual).all(0)
        key = op, len(never)
        tally.observations += off.numel() // len(never)
        tally.always_off[key] = never & tally.always_off.get(key, never)
    if op in _SATURATED and (flat := _SATURATED[op](arguments, output)) is not None:
        tally.saturated[op].append(float(flat.float().mean()))


def by_unit(tensor: Tensor, axis: int) -> Tensor:
    """A column for each unit, and a row for each example and position."""
    return tensor.movedim(axis, -1).flatten(0, -2)


def _moments(rows: Tensor) -> tuple[float, float]:
    """The mean square of the entries, and their variance from one row to the next."""
    table = rows.to_dense().reshape(len(rows), -1)
    # An odd stride does not keep to one column of an image.
    sample = table[:, :: ceil(table.numel() / _MOST_ENTRIES) | 1].cpu()
    sample = sample.abs().double() if sample.is_complex() else sample.double()
    squares = float(sample.square().mean())
    return squares, float((sample - sample.mean(0)).square().mean()) if len(rows) > 1 else np.nan


def _root_mean(squares: list[float]) -> float:
    known = [each for each in squares if not np.isnan(each)]
    return sqrt(np.mean(known)) if known else np.nan


@torch.no_grad()
def _loss_on_other_targets(
    network: DifferentiableLoss,
    done: ObservedPass,
    weighted: WeightedBatch,
    generator: torch.Generator,
) -> float:
    """The loss of a network that ignores its inputs: each output meets another's target."""
    rows = nested.rows(done.target)
    if rows is None or rows < 2 or not nested.tensors(done.target):
        return np.nan
    order = torch.randperm(rows, generator=generator)
    others = nested.take(done.target, order.roll(1)[order.argsort()])
    if all(map(torch.equal, nested.tensors(others), nested.tensors(done.target))):
        return np.nan  # A batch of one class, as sorted data gives.
    return float(network.output_loss(done.output, others, weighted))
