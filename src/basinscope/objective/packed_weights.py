"""The weights of `torch.ao`'s quantised layers, which are neither parameters nor buffers.

No point can hold them, so every checkpoint must have the model's own.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from basinscope.batches.fingerprints import fingerprint
from basinscope.errors import BasinscopeError
from basinscope.runtime.torch_internals import plain_name


def packed_entries(module: nn.Module) -> dict[str, Any]:
    """What such layers add to the state dict."""
    layers = tuple(
        f"{name}.".lstrip(".")
        for name, layer in module.named_modules()
        if type(layer).__module__.startswith("torch.ao.nn.")
    )
    if not layers:
        return {}
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return {
        plain_name(name): value
        for name, value in module.state_dict(keep_vars=True).items()
        if name.startswith(layers) and id(value) not in own
    }


class PackedWeights:
    """Holds checkpoints against the packed weights of one model."""

    def __init__(self, module: nn.Module) -> None:
        self._digests = {name: _digest(value) for name, value in packed_entries(module).items()}

    def without(self, state: Mapping[str, Any], label: str) -> Mapping[str, Any]:
        """`state` less its packed weights. Like any frozen ones, they may all be absent."""
        given = {plain_name(str(key)): value for key, value in state.items()}
        if given.keys().isdisjoint(self._digests):
            return state
        for name, digest in self._digests.items():
            if digest and (name not in given or _digest(given[name]) != digest):
                fault = "differs from the model's" if name in given else "cannot be read"
                raise BasinscopeError(
                    f"{name} of {label} belongs to a quantised layer and {fault}. Such weights "
                    "can be neither loaded nor mixed: use the checkpoints from before quantisation."
                )
        return {key: value for key, value in given.items() if key not in self._digests}


def _digest(entry: Any) -> str:
    tensors = list(_tensors(entry))
    return fingerprint(tensors) if tensors else ""


def _tensors(entry: Any) -> Iterator[Tensor]:
    if isinstance(entry, Tensor):
        yield entry.dequantize() if entry.is_quantized else entry.detach()
    elif isinstance(entry, torch.ScriptObject):
        yield from _tensors(entry.__getstate__())
    elif isinstance(entry, list | tuple):
        for part in entry:
            yield from _tensors(part)
