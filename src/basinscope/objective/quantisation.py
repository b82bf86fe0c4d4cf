"""Quantisation observers, which ignore evaluation mode and would change their scales in a pass."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from basinscope.runtime.torch_internals import buffers_of


def hold_observers(model: nn.Module) -> None:
    """Have each fake quantiser use its stored scale, unless it is in training mode."""
    for layer in model.modules():
        if isinstance(getattr(layer, "observer_enabled", None), Tensor):
            layer.forward = partial(_quantise, layer)


def _quantise(layer: Any, values: Tensor) -> Any:
    if layer.training or not _is_calibrated(layer.activation_post_process):
        return type(layer).forward(layer, values)
    # Its switch is a buffer, and so a part of the weights, which must stay as they are.
    buffers = buffers_of(layer)
    stored = dict(buffers)
    buffers.update({name: buffer.clone() for name, buffer in stored.items()})
    try:
        layer.disable_observer()
        return type(layer).forward(layer, values)
    finally:
        buffers.update(stored)


def _is_calibrated(observer: nn.Module) -> bool:
    """One that has seen no data has no scale to keep."""
    return all(seen.numel() and seen.isfinite().all() for seen in observer.buffers())
