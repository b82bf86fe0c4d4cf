"""The three ways to treat batch-norm statistics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from basinscope.batches import nested
from basinscope.batches.frozen import FrozenData, count
from basinscope.errors import BasinscopeError
from basinscope.objective.footprint import Footprint
from basinscope.runtime.torch_internals import BatchNorm
from basinscope.weights.points import equal

MODES = ("keep", "recompute", "batch")
# Statistics are those of one batch of all the data while its widest activation fits in this.
ONE_BATCH_BYTES = 256 * 2**20
_LEAST_ROUNDING = 1e-6  # An average of equal numbers, as in an EMA, may differ by this share.


def _is_scripted(layer: nn.Module) -> bool:
    return isinstance(layer, torch.jit.ScriptModule)


def named_norm_layers(module: nn.Module) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, BatchNorm)
        or (_is_scripted(layer) and "BatchNorm" in layer.original_name)
    }


def tensor_name(layer: str, tensor: str) -> str:
    return f"{layer}.{tensor}".lstrip(".")


def same_statistics(layer: str, first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Whether two checkpoints agree in them, but for the order of the units and for rounding."""
    for name in (tensor_name(layer, each) for each in ("running_mean", "running_var")):
        if name not in first:
            return False
        one, other = (point[name].sort().values for point in (first, second))
        rounding = max(_rounding(one), _rounding(other))
        if _rounding(one) == _rounding(other):
            rounding = _LEAST_ROUNDING
        if not one.allclose(other, rtol=rounding, atol=rounding * 1e-3):
            return False
    return True


def _rounding(values: Tensor) -> float:
    """The relative error of the half precision in which they were saved, if they were."""
    fitting = (k for k in (torch.bfloat16, torch.float16) if values.to(k).to(values).equal(values))
    return next((torch.finfo(kind).eps for kind in fitting), _LEAST_ROUNDING)


@contextmanager
def batch_statistics(layers: Sequence[Any], *, record: bool = False) -> Iterator[None]:
    """Normalise each batch by its own statistics, as training does."""
    with ExitStack() as undo:
        for layer in layers:
            changes: dict[str, Any] = {"training": True}
            if not _is_scripted(layer):
                changes["track_running_stats"] = record and layer.running_mean is not None
                changes["momentum"] = layer.momentum
            elif not hasattr(layer, "momentum"):
                raise BasinscopeError(
                    "torch.jit.trace has fixed the mode of the model's batch norm, so only its "
                    'stored statistics can be used. Pass batchnorm="keep", or the model untraced.'
                )
            elif not record:  # Its settings are constants, so it writes to copies.
                changes |= {name: buffer.clone() for name, buffer in layer.named_buffers()}
            for name, value in changes.items():
                undo.callback(setattr, layer, name, getattr(layer, name))
                setattr(layer, name, value)
        yield


def statistics_batches(
    data: FrozenData, footprint: Footprint, size: int | None = None
) -> list[Any]:
    """As few batches as fit. They interleave, so that each is a fair sample of sorted data."""
    size = size or footprint.examples_within(ONE_BATCH_BYTES, least=16)
    batches = []
    for block in data.blocks:
        parts = ceil(block.examples / size)
        batches += [nested.take(block.content, slice(i, None, parts)) for i in range(parts)]
    return batches


@torch.no_grad()
def recompute(layers: Sequence[Any], batches: Sequence[Any], run: Callable[[Any], Any]) -> None:
    """Replace the stored statistics by those of `batches`, weighted by their sizes."""
    seen = dict.fromkeys(layers, 0)
    rows = 0

    def weigh(layer: Any, _: Any) -> None:
        # Per call, since a layer may run twice in one pass or not at all.
        if seen[layer] == 0:
            layer.reset_running_stats()
        seen[layer] += rows
        layer.momentum = rows / seen[layer]

    scripted = {layer: {} for layer in layers if _is_scripted(layer)}  # type: ignore[var-annotated]
    with ExitStack() as hooks, batch_statistics(layers, record=True):
        for layer in layers:
            if layer not in scripted:
                hooks.enter_context(layer.register_forward_pre_hook(weigh))
        for batch in batches:
            rows = count(batch)
            for buffer in (buffer for layer in scripted for buffer in layer.buffers()):
                buffer.zero_()
            run(batch)
            for layer, means in scripted.items():
                seen[layer] += rows
                _fold_in(layer, means, rows / seen[layer])


def _fold_in(layer: Any, means: dict[str, Tensor], share: float) -> None:
    """A scripted layer takes no hook. From zero, its moving average is a part of the batch's."""
    calls = int(layer.num_batches_tracked) if layer.running_mean is not None else 0
    part = 1.0 if layer.momentum is None else 1 - (1 - layer.momentum) ** calls
    for name in ("running_mean", "running_var") if calls else ():
        batch = getattr(layer, name) / part
        means[name] = means.get(name, batch).lerp(batch, share)
        getattr(layer, name).copy_(means[name])


def lacking_statistics(
    layers: frozenset[str], given: Mapping[str, Tensor], own: Mapping[str, Tensor]
) -> list[str]:
    """The layers that were trained on, so that the model's `own` statistics cannot stand in."""

    def is_trained(layer: str) -> bool:
        weight = tensor_name(layer, "weight")
        shown_by = [weight] if weight in own else given
        return any(name in given and not equal(given[name], own[name]) for name in shown_by)

    absent = own.keys() - given.keys()
    return sorted(n for n in layers if tensor_name(n, "running_mean") in absent and is_trained(n))


def require_statistics(
    layers: frozenset[str], given: Mapping[str, Tensor], own: Mapping[str, Tensor], label: str
) -> None:
    if lacking := lacking_statistics(layers, given, own):
        raise BasinscopeError(
            f"{label} has its own weights but no {tensor_name(lacking[0], 'running_mean')}, and "
            "the model's statistics belong to other weights. Save model.state_dict(), or use "
            'batchnorm="recompute".'
        )
