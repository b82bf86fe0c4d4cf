"""Writing merged weights as a folder that `from_pretrained` loads."""

import copy
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from basinscope.weights.pretrained.adapters import unloaded
from basinscope.weights.pretrained.loading import is_adapter, quiet_transformers
from basinscope.weights.pretrained.parts import has_adapter

# What a tokenizer or a processor keeps beside a model.
_COMPANIONS = (
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*.model",
    "*tokens*.json",
    "*processor_config.json",
    "chat_template*",
)


def origin_of(name: str) -> tuple[torch.dtype, str]:
    """The precision in which a model or an adapter's base was saved, and a whole model's folder."""
    with quiet_transformers(name) as transformers:
        if is_adapter(name):
            import peft

            return origin_of(peft.PeftConfig.from_pretrained(name).base_model_name_or_path)[0], ""
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        folder = _folder_of(name)
        return config.dtype or torch.float32, str(folder.absolute()) if folder else ""


def save_pretrained(
    model: Any, state: Mapping[str, Any], folder: Path, sources: Sequence[str]
) -> None:
    """`model` with the weights and precision of `state`, and the first tokenizer among `sources`.

    A model with an adapter is saved as an adapter, unless `state` has changed its base.
    """
    model = copy.deepcopy(model).cpu()
    tensors = model.state_dict(keep_vars=True)
    bases = (name for name in tensors if ".base_layer." in name)
    is_folded = any(not tensors[name].equal(state[name].to(tensors[name])) for name in bases)
    for name, tensor in tensors.items():
        if torch.is_tensor(tensor):
            tensor.data = state[name]
    if is_folded and has_adapter(model):
        model = unloaded(model)
    places = [*filter(None, map(_folder_of, [*sources, model.config.name_or_path]))]
    with quiet_transformers(str(folder)) as transformers:
        for place in (place for place in places if (place / "config.json").is_file()):
            # The objective switched the cache off, and generation needs it.
            saved = transformers.PretrainedConfig.get_config_dict(place)[0]
            model.config.use_cache = saved.get("use_cache", True)
            break
    model.save_pretrained(folder)
    found = ([file for pattern in _COMPANIONS for file in place.glob(pattern)] for place in places)
    for file in filter(Path.is_file, next(filter(None, found), [])):
        shutil.copyfile(file, folder / file.name)


def _folder_of(name: str) -> Path | None:
    """Where the files of a model that was loaded lie on this machine."""
    from huggingface_hub import snapshot_download

    if not name or Path(name).exists():
        return Path(name) if name and Path(name).is_dir() else None
    try:
        return Path(snapshot_download(name, local_files_only=True, allow_patterns=[*_COMPANIONS]))
    except (OSError, ValueError):
        return None
