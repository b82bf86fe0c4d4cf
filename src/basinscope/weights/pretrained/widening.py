"""Making room in a model for checkpoints that untied its head or added tokens."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from basinscope.weights.pretrained import loading
from basinscope.weights.pretrained.adapters import plain_layer_name, unloaded
from basinscope.weights.pretrained.numbering import (
    axes_of,
    have_same_files,
    named,
    token_count,
    token_numbering,
    tokenizer_place,
    vocabulary_at,
)
from basinscope.weights.pretrained.parts import (
    active_adapters,
    differ,
    has_adapter,
    network_in,
    pretrained_in,
    tied_names,
    twin,
    untie,
)
from basinscope.weights.pretrained.reading import loaded_for
from basinscope.weights.pretrained.settings import TIED

_MARKER = re.compile(r"[<\[].+[>\]]")  # As special tokens are written.


def make_room(model: Any, names: Sequence[str]) -> None:
    """Change `model` so that it can hold the checkpoints in these folders or on the hub."""
    _note_renamed_tokens(pretrained_in(model)[1], names)
    for name in names:
        if _has_more_tokens(name, model):
            _grow(model, name)
        _name_spare_rows(network_in(model)[1], name)
        found = loading.file_of(name, "adapter_config.json") or loading.file_of(name, "config.json")
        if found and _unties(found.parent, model):
            _untie_head(model)


def widened(model: nn.Module, checkpoints: Sequence[Any]) -> nn.Module | None:
    """A copy of `model` with room for any weights that a user gave, or None if it has room."""
    paths = (Path(each).expanduser() for each in checkpoints if isinstance(each, str | os.PathLike))
    larger = [str(path) for path in paths if path.is_dir() and _has_more_tokens(str(path), model)]
    is_untied = any(_unties(each, model) for each in checkpoints)
    if not larger and not is_untied:
        return None
    other = twin(model)
    make_room(other, larger)
    if is_untied:
        _untie_head(other)
    return other


def _note_renamed_tokens(model: Any, names: Sequence[str]) -> None:
    """A token whose row every fine-tune has given to a special one was spare, whatever its name."""
    place, rows = tokenizer_place(model), token_count(model.config)
    if all(have_same_files(name, place) for name in names):
        return
    theirs = list(filter(None, (vocabulary_at(name, rows) for name in names)))
    if theirs and all(each == theirs[0] for each in theirs):
        special = {number for token, number in theirs[0].items() if _MARKER.fullmatch(token)}
        ours = vocabulary_at(place, rows)
        model.renamed_tokens = {t for t in ours.keys() - theirs[0] if ours[t] in special}


def _name_spare_rows(model: Any, name: str) -> None:
    """Take over a tokenizer that puts tokens in rows which the model has and does not use."""
    if pretrained_in(model)[1] is not model or not (rows := token_count(model.config)):
        return
    if have_same_files(name, tokenizer_place(model)):
        return
    ours, theirs = vocabulary_at(tokenizer_place(model), rows), vocabulary_at(name, 2 * rows)
    kept = {token: ours[token] for token in named(ours, model)}
    adds = theirs.keys() - ours
    if ours and adds and kept.items() < theirs.items() and max(theirs.values()) < rows:
        model.tokenizer_name_or_path = loading.place_of(name)


def _untie_head(model: nn.Module) -> None:
    for names in _tied_to_head(model):
        untie(
            model, names, {name: model.get_parameter(name).detach().clone() for name in names[1:]}
        )


def _unties(checkpoint: Any, model: nn.Module) -> bool:
    """Whether a checkpoint has two values for an embedding that `model` ties to its head."""
    if not (groups := _tied_to_head(model)):
        return False
    if isinstance(checkpoint, Mapping):
        return any(differ(checkpoint, names) for names in groups)
    config, adapters = None, []
    if isinstance(checkpoint, nn.Module):
        config = getattr(pretrained_in(checkpoint)[1], "config", None)
        adapters = list(active_adapters(checkpoint).values())
    elif isinstance(checkpoint, str | os.PathLike):
        folder = Path(checkpoint).expanduser().absolute()
        if (folder / "adapter_config.json").is_file():
            adapters = [loading.load_adapter_config(str(folder))]
        elif folder.is_dir() and loading.is_whole_model(str(folder)):
            config = loading.load_config(str(folder), pretrained_in(model)[1])
    prefix = network_in(model)[0]
    tied = [plain_layer_name(name.removeprefix(prefix)) for names in groups for name in names]
    return not getattr(config, TIED, True) or any(
        _adapts(adapter, name.rpartition(".")[0]) for adapter in adapters for name in tied
    )


def _tied_to_head(model: nn.Module) -> list[list[str]]:
    _, pretrained = pretrained_in(model)
    head = None if pretrained is None else pretrained.get_output_embeddings()
    if head is None:
        return []
    own = {id(parameter) for parameter in head.parameters()}
    weights = ((names, model.get_parameter(names[0])) for names in tied_names(model))
    return [names for names, weight in weights if id(weight) in own and weight.ndim > 1]


def _adapts(adapter: Any, layer: str) -> bool:
    """Whether it changes this layer, and not those that are tied to it."""
    from peft.tuners.tuners_utils import check_target_module_exists

    if adapter.is_prompt_learning or getattr(adapter, "ensure_weight_tying", False):
        return False
    if layer.endswith(tuple(getattr(adapter, "modules_to_save", None) or ())):
        return True
    has_targets = (
        getattr(adapter, "target_modules", None) and adapter.peft_type != "TRAINABLE_TOKENS"
    )
    return bool(has_targets and check_target_module_exists(adapter, layer))


def _has_more_tokens(name: str, model: Any) -> bool:
    """Only a bare pretrained model can grow: an adapter or a wrapper may depend on its size."""
    if pretrained_in(model)[1] is not model or has_adapter(model) or not token_count(model.config):
        return False
    counts = []
    if loading.is_adapter(name):
        counts = loading.saved_token_counts(model, loading.load_adapter_weights(name))
    elif loading.is_whole_model(name):
        counts = [token_count(loading.load_config(name, model))]
    return any(count > token_count(model.config) for count in counts)


@torch.no_grad()
def _grow(model: Any, name: str) -> None:
    """Take over the new rows and the tokenizer of a checkpoint that keeps the model's numbers."""
    theirs, old = unloaded(loaded_for(model, name), name), token_count(model.config)
    place, count = tokenizer_place(theirs), token_count(theirs.config)
    if not token_numbering(place, count, model, name).theirs.equal(torch.arange(old)):
        return
    with loading.quiet_transformers(name):
        model.resize_token_embeddings(count, mean_resizing=False)
    own, state = model.state_dict(), theirs.state_dict()
    for key, axis in reversed(axes_of(model, "vocab_size").items()):  # If tied, the embedding last.
        if key in state and state[key].shape == own[key].shape:
            own[key].narrow(axis, old, count - old).copy_(state[key].narrow(axis, old, count - old))
    if loading.has_tokenizer(place):
        model.tokenizer_name_or_path = place
