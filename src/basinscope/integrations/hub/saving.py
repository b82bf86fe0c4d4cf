"""Writing merged weights as a folder that `from_pretrained` loads."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from basinscope.integrations.hub.companions import Companions, folder_of
from basinscope.weights.pretrained.adapters import unloaded
from basinscope.weights.pretrained.loading import is_adapter, load_adapter_config, load_config
from basinscope.weights.pretrained.parts import has_adapter


def origin_of(name: str) -> tuple[torch.dtype, str]:
    """The precision in which a model or an adapter's base was saved, and a whole model's folder."""
    if is_adapter(name):
        return origin_of(load_adapter_config(name).base_model_name_or_path)[0], ""
    dtype, folder = load_config(name).dtype, folder_of(name, download=True)
    return dtype or torch.float32, str(folder.absolute()) if folder else ""


def save_pretrained(
    model: Any, state: Mapping[str, Any], folder: Path, companions: Companions | None
) -> None:
    """`model` with the weights and precision of `state`, and its tokenizer and settings.

    A model with an adapter is saved as an adapter, unless `state` has changed its base.
    """
    model = copy.deepcopy(model).cpu()
    tensors = model.state_dict(keep_vars=True)
    bases = [
        name
        for name, tensor in model.named_parameters()
        if ".base_layer." in name or not tensor.requires_grad
    ]
    is_folded = any(not tensors[name].equal(state[name].to(tensors[name])) for name in bases)
    for name, tensor in tensors.items():
        if torch.is_tensor(tensor):
            tensor.data = state[name]
    if is_folded and has_adapter(model):
        model = unloaded(model)
    model.save_pretrained(folder)
    if companions is not None:
        companions.write(folder)
