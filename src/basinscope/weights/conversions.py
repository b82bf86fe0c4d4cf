"""Undoing what `peft` and `transformers` do to a model's tensors when they save it.

Each library is asked how it would save this very model, and its
answer is read backwards.
"""

import re
from collections import OrderedDict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from basinscope.runtime.logs import UNSUPPORTED, attempt
from basinscope.weights.pretrained.loading import PEFT_PREFIX, read_settings
from basinscope.weights.pretrained.parts import active_adapters, adapter_owner, pretrained_in

_STALE = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias|(attn|attention)\.bias)$"
)


def with_adapter_settings(state: dict[str, Any], file: Path) -> dict[str, Any]:
    """`state`, which remembers the settings beside `file` if that is an adapter of `peft`."""
    config = file.with_name("adapter_config.json")
    if file.stem != "adapter_model" or not config.is_file():
        return state
    # An attribute of an OrderedDict, like PyTorch's own `_metadata`: any program can load it.
    adapter: Any = OrderedDict(state)
    adapter.adapter_settings = read_settings(config)
    return adapter


def unconverted(state: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """What `save_pretrained` wrote, as `model` has it. Unknown names stay as they are."""
    for find, undo in ((adapter_owner, _undo_peft), (pretrained_in, _undo_transformers)):
        prefix, owner = find(model)
        if owner is not None:
            with attempt("reading the names as save_pretrained's", ImportError, *UNSUPPORTED):
                return {prefix + name: value for name, value in undo(state, owner).items()}
    return dict(state)


def without_stale_buffers(
    state: Mapping[str, Tensor], model: nn.Module, stored: Collection[str]
) -> dict[str, Tensor]:
    """Without the constants that older versions of `transformers` saved, and `model` does not."""
    if pretrained_in(model)[1] is None:
        return dict(state)
    kept = {name.rpartition(".")[2] for name in stored if _STALE.search(name)}
    return {
        name: tensor
        for name, tensor in state.items()
        if not _STALE.search(name) or name.rpartition(".")[2] in kept
    }


def _undo_peft(state: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """`peft` leaves the adapter's name out, and saves the tensors themselves."""
    from peft import get_peft_model_state_dict

    adapter, own = next(iter(active_adapters(model))), model.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in own.items()}
    saved = get_peft_model_state_dict(model, own, adapter, save_embedding_layers=False)
    renamed = {name.removeprefix(PEFT_PREFIX): name for name in own}
    renamed |= {
        k.removeprefix(PEFT_PREFIX): names[id(v)] for k, v in saved.items() if id(v) in names
    }
    renamed["prompt_embeddings"] = f"prompt_encoder.{adapter}.embedding.weight"  # Saved as a copy.
    return {renamed.get(k.removeprefix(PEFT_PREFIX), k): v for k, v in state.items()}


def _undo_transformers(state: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """`transformers` renames, splits and transposes: number the entries and see where they go."""
    from transformers.core_model_loading import revert_weight_conversion

    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    total = sum(shape.numel() for shape in shapes.values())

    def by_name(vector: Tensor) -> dict[str, Tensor]:
        parts = zip(shapes.items(), vector.split([s.numel() for s in shapes.values()]), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    numbers = by_name(torch.arange(total, dtype=torch.int32 if total < 2**31 else torch.int64))
    names = {id(tensor): name for name, tensor in numbers.items()}
    double = any(tensor.dtype == torch.float64 for tensor in state.values())
    entries = torch.empty(total, dtype=torch.float64 if double else torch.float32)
    filled = torch.zeros(total, dtype=torch.bool)
    rest, found = dict(state), {}
    for name, places in revert_weight_conversion(model, numbers).items():
        if name in rest and id(places) in names:
            found[names[id(places)]] = rest.pop(name)
        elif name in rest and rest[name].shape == places.shape:
            entries[places], filled[places] = rest.pop(name).to("cpu", entries.dtype), True
    complete = {name for name, part in by_name(filled).items() if part.all()}
    if partial := [n for n, part in by_name(filled).items() if n not in complete and part.any()]:
        raise LookupError(f"a part of {partial[0]} is missing")
    return rest | found | {k: v.clone() for k, v in by_name(entries).items() if k in complete}
